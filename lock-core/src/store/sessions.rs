//! Session records: renewing one's own, and finding out whether those of others are alive.
//!
//! The body is `<ttl> <renewed> [<id>...]`. The owner writes `-` for `renewed`, which stands for the
//! time of the write. The ids are of entries that somebody has tried to release by force.

use std::{fmt, num::NonZeroU64, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    pace::look_again,
    records::{Records, SESSIONS, millis, parse, parse_millis},
    traits::Item,
};
use crate::{
    Error, ErrorKind, Result,
    driver::EntryId,
    engine::this_client,
    system::{HashMap, HashSet, random_id},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SessionId(NonZeroU64);

impl SessionId {
    pub(super) fn parse(text: &str) -> Option<Self> {
        NonZeroU64::new(u64::from_str_radix(text, 16).ok()?).map(Self)
    }

    pub(super) fn to_bits(self) -> i64 {
        self.0.get().cast_signed()
    }

    pub(super) fn from_bits(bits: i64) -> Option<Self> {
        NonZeroU64::new(bits.cast_unsigned()).map(Self)
    }
}

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

struct Body {
    ttl: Duration,
    renewed: Duration,
    suspects: Vec<EntryId>,
}

impl Body {
    fn of(key: &str, item: &Item) -> Result<Self> {
        parse(key, item, |body| {
            let mut words = body.split_whitespace();
            let ttl = parse_millis(words.next()?)?;
            let renewed = match words.next()? {
                "-" => item.written,
                time => parse_millis(time)?,
            };
            Some(Self { ttl, renewed, suspects: words.filter_map(EntryId::parse).collect() })
        })
    }

    fn time_left(&self, now: Duration) -> Duration {
        self.renewed.saturating_add(self.ttl).saturating_sub(now)
    }
}

/// This client's session record.
pub(super) struct OwnSession {
    pub(super) id: SessionId,
    key: String,
    version: Mutex<String>,
    /// Entries that may have been removed. Each renewal looks for them, for as long as they live.
    pub(super) suspects: Mutex<HashSet<EntryId>>,
}

impl OwnSession {
    pub(super) async fn open(records: &Records) -> Result<Self> {
        let id = SessionId(NonZeroU64::MIN | random_id()?);
        let key = records.key(SESSIONS, id);
        let version = write_own(records, &key, None).await?;
        let version =
            version.ok_or_else(|| Error::unavailable("the new session's key is taken"))?;
        Ok(Self { id, key, version: Mutex::new(version), suspects: Mutex::default() })
    }

    pub(super) async fn renew(&self, records: &Records) -> Result<()> {
        loop {
            let expected = self.version.lock().clone();
            if let Some(version) = write_own(records, &self.key, Some(&expected)).await? {
                *self.version.lock() = version;
                return Ok(());
            }
            // A renewal's reply was lost, or somebody has added a suspect or deleted the record.
            let expired = || Error::new(ErrorKind::Lost, "the session has expired");
            let item = records.read(&self.key).await?.ok_or_else(expired)?;
            self.suspects.lock().extend(Body::of(&self.key, &item)?.suspects);
            *self.version.lock() = item.version;
        }
    }

    pub(super) async fn close(&self, records: &Records) -> Result<()> {
        let mut version = self.version.lock().clone();
        while !records.delete(&self.key, &version).await? {
            let Some(item) = records.read(&self.key).await? else { break };
            version = item.version;
        }
        Ok(())
    }
}

async fn write_own(records: &Records, key: &str, expected: Option<&str>) -> Result<Option<String>> {
    records.write(key, this_client(), format!("{} -", millis(records.timeouts.ttl)), expected).await
}

/// Has `session` look for `entry` at each renewal. It does not lengthen the session's life.
pub(super) async fn add_suspect(
    records: &Records,
    session: SessionId,
    entry: EntryId,
) -> Result<()> {
    let key = records.key(SESSIONS, session);
    while let Some(item) = records.read(&key).await? {
        let Body { ttl, renewed, suspects } = Body::of(&key, &item)?;
        let suspects: String = suspects.iter().chain([&entry]).map(|id| format!(" {id}")).collect();
        let body = format!("{} {}{suspects}", millis(ttl), millis(renewed));
        let summary = item.value.lines().next().unwrap_or_default();
        if records.write(&key, summary, body, Some(&item.version)).await?.is_some() {
            break;
        }
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Life {
    /// It need not be read again before this instant.
    Until(Instant),
    /// Its record is gone, for good.
    Over,
}

impl Life {
    pub(super) fn until(self) -> Option<Instant> {
        if let Self::Until(until) = self { Some(until) } else { None }
    }
}

/// What is known of other clients' sessions.
#[derive(Default)]
pub(super) struct OtherSessions {
    /// With when it was found out.
    known: Mutex<HashMap<SessionId, (Life, Instant)>>,
}

impl OtherSessions {
    pub(super) fn is_over(&self, session: SessionId) -> bool {
        matches!(self.known.lock().get(&session), Some((Life::Over, _)))
    }

    /// Finds out whether a session is alive, and ends it if its time is up.
    pub(super) async fn check(&self, records: &Records, session: SessionId) -> Result<Life> {
        let known = self.known.lock().get(&session).map(|(life, _)| *life);
        match known {
            Some(Life::Until(until)) if until <= Instant::now() => {}
            Some(life) => return Ok(life),
            None => {}
        }
        let key = records.key(SESSIONS, session);
        while let Some(item) = records.read(&key).await? {
            if let Some(life) = self.note(session, &item)? {
                return Ok(life);
            }
            if records.delete(&key, &item.version).await? {
                break;
            }
        }
        self.known.lock().insert(session, (Life::Over, Instant::now()));
        Ok(Life::Over)
    }

    /// Takes note of a session's record. Returns `None` if its time is up.
    pub(super) fn note(&self, session: SessionId, item: &Item) -> Result<Option<Life>> {
        let left = Body::of(&format!("{SESSIONS}/{session}"), item)?.time_left(item.now);
        if left.is_zero() {
            return Ok(None);
        }
        let life = Life::Until(Instant::now() + look_again(left));
        self.known.lock().insert(session, (life, Instant::now()));
        Ok(Some(life))
    }

    pub(super) fn forget_older_than(&self, age: Duration) {
        let mut known = self.known.lock();
        known.retain(|_, (_, found)| found.elapsed() < age);
        known.shrink_to(64);
    }
}
