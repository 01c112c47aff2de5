//! Session records: renewing one's own, and finding out whether those of others are alive.
//!
//! The body is `<ttl> <renewed> [<id>...]`. The owner writes `-` for `renewed`, which stands for the
//! time of the write. The ids are of entries that somebody has tried to release by force. A client
//! that finds the session overdue adds a [`Sighting`].

use std::{
    fmt,
    num::NonZeroU64,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    pace::look_again,
    records::{Records, SESSIONS, millis, parse, parse_millis},
    traits::Item,
};
use crate::{
    Error, ErrorKind, Result,
    driver::{
        EntryId, Pause,
        recovery::{ServerClock, Sighting},
        timing::renewal_interval,
    },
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
    sighting: Option<Sighting>,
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
            let sighting = words.clone().find_map(Sighting::parse);
            Some(Self {
                ttl,
                renewed,
                suspects: words.filter_map(EntryId::parse).collect(),
                sighting,
            })
        })
    }

    /// Replaces `item` with this body, for another client. It does not lengthen the session's life.
    async fn replace(&self, records: &Records, key: &str, item: &Item) -> Result<bool> {
        let mut words = vec![millis(self.ttl).to_string(), millis(self.renewed).to_string()];
        words.extend(self.suspects.iter().map(EntryId::to_string));
        words.extend(self.sighting.as_ref().map(Sighting::to_string));
        let summary = item.value.lines().next().unwrap_or_default();
        Ok(records.write(key, summary, words.join(" "), Some(&item.version)).await?.is_some())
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
    /// Set when the store has turned out to lack something that this session wrote.
    pub(super) has_gone_back: AtomicBool,
}

impl OwnSession {
    pub(super) async fn open(records: &Records) -> Result<Self> {
        let id = SessionId(NonZeroU64::MIN | random_id()?);
        let key = records.key(SESSIONS, id);
        let version = write_own(records, &key, None).await?;
        let version =
            version.ok_or_else(|| Error::unavailable("the new session's key is taken"))?;
        let (suspects, has_gone_back) = Default::default();
        Ok(Self { id, key, version: Mutex::new(version), suspects, has_gone_back })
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
            let number = |version: &str| version.parse::<u128>().ok();
            if records.store.versions_rise() && number(&item.version) < number(&expected) {
                self.has_gone_back.store(true, Relaxed);
            }
            *self.version.lock() = item.version;
        }
    }

    /// The store's time.
    pub(super) async fn now(&self, records: &Records) -> Option<Duration> {
        Some(records.read(&self.key).await.ok()??.now)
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
    records
        .write(key, &this_client(), format!("{} -", millis(records.timeouts.ttl)), expected)
        .await
}

/// Has `session` look for `entry` at each renewal. Returns the session's TTL, unless it is over.
pub(super) async fn add_suspect(
    records: &Records,
    session: SessionId,
    entry: EntryId,
) -> Result<Option<Duration>> {
    let key = records.key(SESSIONS, session);
    while let Some(item) = records.read(&key).await? {
        let mut body = Body::of(&key, &item)?;
        body.suspects.push(entry);
        if body.replace(records, &key, &item).await? {
            return Ok(Some(body.ttl));
        }
    }
    Ok(None)
}

#[derive(Clone, Debug)]
pub(super) enum Life {
    /// It need not be read again before this instant.
    Until(Instant),
    /// The same, but only a step of the store's clock would leave it alive.
    Overdue(Instant, Pause),
    /// Its record is gone, for good.
    Over,
}

impl Life {
    pub(super) fn until(&self) -> Option<Instant> {
        match self {
            Self::Until(until) | Self::Overdue(until, _) => Some(*until),
            Self::Over => None,
        }
    }
}

/// What is known of other clients' sessions.
pub(super) struct OtherSessions {
    /// With when it was found out.
    known: Mutex<HashMap<SessionId, (Life, Instant)>>,
    /// `None` if the store's clock is to be trusted.
    clock: Option<Arc<ServerClock>>,
}

impl OtherSessions {
    pub(super) fn new(clock: Option<Arc<ServerClock>>) -> Self {
        Self { known: Mutex::default(), clock }
    }

    pub(super) fn is_over(&self, session: SessionId) -> bool {
        matches!(self.known.lock().get(&session), Some((Life::Over, _)))
    }

    /// How long it takes to be sure of the session's end, if it is overdue.
    pub(super) fn overdue(&self, session: SessionId) -> Option<Pause> {
        match self.known.lock().get(&session)? {
            (Life::Overdue(_, pause), _) => Some(pause.clone()),
            _ => None,
        }
    }

    /// Finds out whether a session is alive, and ends it once its time is up for certain.
    pub(super) async fn check(&self, records: &Records, session: SessionId) -> Result<Life> {
        if let Some(life) = self.recall(session) {
            return Ok(life);
        }
        let key = records.key(SESSIONS, session);
        while let Some(item) = records.read(&key).await? {
            if let Some(life) = self.note(records, session, &item)? {
                return Ok(life);
            }
            if let Some(pause) = self.doubt(records, &key, &item).await? {
                let next = Instant::now() + renewal_interval(records.timeouts.ttl);
                return Ok(self.remember(session, Life::Overdue(next.min(pause.until), pause)));
            }
            if records.delete(&key, &item.version).await? {
                break;
            }
        }
        Ok(self.remember(session, Life::Over))
    }

    /// Whether a session is alive by the store's clock. It writes nothing.
    pub(super) async fn is_alive(&self, records: &Records, session: SessionId) -> Result<bool> {
        if let Some(Life::Until(_)) = self.recall(session) {
            return Ok(true);
        }
        let Some(item) = records.read(&records.key(SESSIONS, session)).await? else {
            return Ok(false);
        };
        Ok(self.note(records, session, &item)?.is_some())
    }

    /// What was found out, unless it is time to look again.
    fn recall(&self, session: SessionId) -> Option<Life> {
        let known = self.known.lock().get(&session).map(|(life, _)| life.clone());
        known.filter(|life| life.until().is_none_or(|at| at > Instant::now()))
    }

    /// Takes note of a session's record. Returns `None` if its time is up by the store's clock.
    pub(super) fn note(
        &self,
        records: &Records,
        session: SessionId,
        item: &Item,
    ) -> Result<Option<Life>> {
        if let Some(clock) = &self.clock {
            clock.observe(item.now);
        }
        let left = Body::of(&records.key(SESSIONS, session), item)?.time_left(item.now);
        let life = Life::Until(Instant::now() + look_again(left));
        Ok((!left.is_zero()).then(|| self.remember(session, life)))
    }

    /// How long an overdue session may still be alive. A long wait is noted in its record, for the
    /// clients that come after this one.
    async fn doubt(&self, records: &Records, key: &str, item: &Item) -> Result<Option<Pause>> {
        let (Some(clock), mut body) = (&self.clock, Body::of(key, item)?) else { return Ok(None) };
        let pause = clock.doubt((body.renewed, body.ttl), item.now, body.sighting);
        let is_long = |pause: &Pause| pause.until.duration_since(Instant::now()) > body.ttl / 2;
        if body.sighting.is_none() && pause.as_ref().is_some_and(is_long) {
            body.sighting = Some(Sighting::at(item.now));
            body.replace(records, key, item).await?;
        }
        Ok(pause)
    }

    fn remember(&self, session: SessionId, life: Life) -> Life {
        self.known.lock().insert(session, (life.clone(), Instant::now()));
        life
    }

    pub(super) fn forget_older_than(&self, age: Duration) {
        let mut known = self.known.lock();
        known.retain(|_, (_, found)| found.elapsed() < age);
        known.shrink_to(64);
    }
}
