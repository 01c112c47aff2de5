//! The items of sessions: renewing one's own, and finding out whether those of others are alive.
//!
//! The body is `<ttl> <renewed> [<id>...]`. The owner writes `-` for `renewed`, which stands for the
//! time of the write. The ids are of entries that somebody has tried to release by force. A client
//! that finds the session overdue adds a [`SeenOverdue`].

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
    namespace::{Namespace, SESSIONS, millis, parse, parse_millis},
    pace::{POLL, look_again},
    traits::Item,
};
use crate::{
    api::{Error, ErrorKind, Result},
    proto::{EntryId, Pause, SeenOverdue, ServerClock, renewal_interval, this_client},
    system::{HashMap, HashSet, random_id},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SessionId(NonZeroU64);

impl SessionId {
    pub(super) fn random() -> Result<Self> {
        Ok(Self(NonZeroU64::MIN | random_id().map_err(Error::no_randomness)?))
    }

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
    revoked: Vec<EntryId>,
    seen_overdue: Option<SeenOverdue>,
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
            let seen_overdue = words.clone().find_map(SeenOverdue::parse);
            Some(Self {
                ttl,
                renewed,
                revoked: words.filter_map(EntryId::parse).collect(),
                seen_overdue,
            })
        })
    }

    /// Replaces `item` with this body, for another client. It does not lengthen the session's life.
    async fn replace(&self, namespace: &Namespace, key: &str, item: &Item) -> Result<bool> {
        let mut words = vec![millis(self.ttl).to_string(), millis(self.renewed).to_string()];
        words.extend(self.revoked.iter().map(EntryId::to_string));
        words.extend(self.seen_overdue.as_ref().map(SeenOverdue::to_string));
        let summary = item.value.lines().next().unwrap_or_default();
        Ok(namespace.write(key, summary, words.join(" "), Some(&item.version)).await?.is_some())
    }
}

/// How long a session has to live at `now`, by the store's clock.
pub(super) fn time_left(renewed: Duration, ttl: Duration, now: Duration) -> Duration {
    renewed.saturating_add(ttl).saturating_sub(now)
}

/// This client's session.
pub(super) struct OwnSession {
    namespace: Namespace,
    key: String,
    version: Mutex<String>,
    /// Entries that may have been revoked. Each renewal looks for them, for as long as they live.
    pub(super) revoked: Mutex<HashSet<EntryId>>,
    /// Set when the store has turned out to lack something that this session wrote.
    pub(super) has_gone_back: AtomicBool,
}

impl OwnSession {
    pub(super) fn new(namespace: Namespace, id: SessionId) -> Self {
        let (version, revoked, has_gone_back) = Default::default();
        Self { key: namespace.key(SESSIONS, id), namespace, version, revoked, has_gone_back }
    }

    pub(super) async fn create(&self) -> Result<()> {
        let is_written = self.write(&self.namespace.patient(), None).await?;
        if is_written { Ok(()) } else { Err(Error::unavailable("the new session's key is taken")) }
    }

    pub(super) async fn renew(&self) -> Result<()> {
        loop {
            let expected = self.version.lock().clone();
            if self.write(&self.namespace, Some(&expected)).await? {
                return Ok(());
            }
            // A renewal's reply was lost, or somebody has added an id or deleted the item.
            let expired = || Error::new(ErrorKind::Lost, "the session has expired");
            let item = self.namespace.read(&self.key).await?.ok_or_else(expired)?;
            self.revoked.lock().extend(Body::of(&self.key, &item)?.revoked);
            let number = |version: &str| version.parse::<u128>().ok();
            if self.namespace.store.versions_rise() && number(&item.version) < number(&expected) {
                self.has_gone_back.store(true, Relaxed);
            }
            *self.version.lock() = item.version;
        }
    }

    pub(super) async fn read_clock(&self, clock: &ServerClock) {
        if let Ok(Some(item)) = self.namespace.read(&self.key).await {
            clock.observe(item.now);
        }
    }

    pub(super) async fn close(&self) -> Result<()> {
        let mut version = self.version.lock().clone();
        while !self.namespace.delete(&self.key, &version).await? {
            let Some(item) = self.namespace.read(&self.key).await? else { break };
            version = item.version;
        }
        Ok(())
    }

    async fn write(&self, namespace: &Namespace, expected: Option<&str>) -> Result<bool> {
        let body = format!("{} -", millis(namespace.timeouts.ttl));
        let version = namespace.write(&self.key, &this_client(), body, expected).await?;
        Ok(version.map(|version| *self.version.lock() = version).is_some())
    }
}

/// Has the session of a `holder` look for its entry at each renewal. Returns the session's TTL, or zero
/// if it is over.
pub(super) async fn report_revocation(
    namespace: &Namespace,
    holder: Option<(SessionId, EntryId)>,
) -> Result<Duration> {
    let Some((session, entry)) = holder else { return Ok(Duration::ZERO) };
    let key = namespace.key(SESSIONS, session);
    while let Some(item) = namespace.read(&key).await? {
        let mut body = Body::of(&key, &item)?;
        body.revoked.push(entry);
        if body.replace(namespace, &key, &item).await? {
            return Ok(body.ttl);
        }
    }
    Ok(Duration::ZERO)
}

#[derive(Clone, Debug)]
pub(super) enum Life {
    /// It need not be read again before this instant.
    Until(Instant),
    /// The same, but only a step of the store's clock would leave it alive.
    Overdue(Instant, Pause),
    /// Its item is gone, for good.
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
    namespace: Namespace,
    is_read_only: bool,
}

impl OtherSessions {
    pub(super) fn new(
        namespace: Namespace,
        clock: Option<Arc<ServerClock>>,
        is_read_only: bool,
    ) -> Self {
        Self { known: Mutex::default(), clock, namespace, is_read_only }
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
    pub(super) async fn check(&self, session: SessionId) -> Result<Life> {
        let known = self.known.lock().get(&session).map(|(life, _)| life.clone());
        if let Some(life) = known.filter(|life| life.until().is_none_or(|at| at > Instant::now())) {
            return Ok(life);
        }
        let (namespace, key) = (&self.namespace, self.namespace.key(SESSIONS, session));
        while let Some(item) = namespace.read(&key).await? {
            if let Some(life) = self.note(session, &item)? {
                return Ok(life);
            }
            if let Some(pause) = self.may_be_alive(&key, &item).await? {
                let next = Instant::now() + renewal_interval(namespace.timeouts.ttl);
                return Ok(self.remember(session, Life::Overdue(next.min(pause.until), pause)));
            }
            if namespace.delete(&key, &item.version).await? {
                break;
            }
        }
        Ok(self.remember(session, Life::Over))
    }

    /// Takes note of a session's item. Returns `None` if its time is up by the store's clock.
    pub(super) fn note(&self, session: SessionId, item: &Item) -> Result<Option<Life>> {
        if let Some(clock) = &self.clock {
            clock.observe(item.now);
        }
        let Body { renewed, ttl, .. } = Body::of(&self.namespace.key(SESSIONS, session), item)?;
        let left = time_left(renewed, ttl, item.now);
        let life = Life::Until(Instant::now() + look_again(left));
        Ok((!left.is_zero()).then(|| self.remember(session, life)))
    }

    /// For how long an overdue session must not be ended. A long wait is noted in its item, for the
    /// clients that come after this one.
    async fn may_be_alive(&self, key: &str, item: &Item) -> Result<Option<Pause>> {
        if self.is_read_only {
            return Ok(Some(Pause { until: Instant::now() + POLL, reason: String::new() }));
        }
        let (Some(clock), mut body) = (&self.clock, Body::of(key, item)?) else { return Ok(None) };
        let pause = clock.may_be_alive((body.renewed, body.ttl), item.now, body.seen_overdue);
        let is_long = |pause: &Pause| pause.until.duration_since(Instant::now()) > body.ttl / 2;
        if body.seen_overdue.is_none() && pause.as_ref().is_some_and(is_long) {
            body.seen_overdue = Some(SeenOverdue::at(item.now));
            body.replace(&self.namespace, key, item).await?;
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
