//! Keeps a server that has lost data, or whose clock has stepped, from granting too early.
//!
//! Each script that grants also checks that nothing of the kind has happened (`prelude.lua`). Only if it
//! cannot tell does the client look for itself (`review.lua`), as it does with each renewal.

mod expiries;
mod info;

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        EntryStatus, Pause,
        recovery::{Cause, Gate, ServerClock},
    },
};
use parking_lot::Mutex;
use redis::{Cmd, aio::MultiplexedConnection};
use tokio::time::Instant;

use self::expiries::{Overdue, PER_LOOK};
pub(crate) use self::info::Info;
use crate::{
    config::{Config, Deployment},
    error::{classify, malformed},
    keys::{EXPIRIES, GATE, MARKER},
    protocol::millis,
    script::{Script, with_prelude},
};

static REVIEW: LazyLock<Script> = LazyLock::new(|| Script::new(with_prelude!("review.lua")));

/// A server that keeps evicting has changed again after each write of the marker.
const MARKER_WRITES: usize = 2;

/// What a client remembers of one marker and its server, across connections and sessions.
pub(crate) struct Memory {
    gate: Gate,
    clock: ServerClock,
    /// The server's time until which a master that it has replaced may have granted.
    floor: Mutex<Duration>,
}

impl Memory {
    pub(crate) fn new(config: &Config) -> Option<Self> {
        let gate = Gate::new(config.url.settings(), config.recovery_wait)?;
        Some(Self { gate, clock: ServerClock::new(config.timeouts.ttl), floor: Mutex::default() })
    }

    /// Whether a grant with this sequence counts, if the server's clock shows `now`. An entry from below
    /// the floor queues again, for a token above all of an old master's.
    fn status(&self, sequence: u64, now: Duration) -> Result<EntryStatus> {
        if let Some(pause) = self.gate.admit()? {
            return Ok(EntryStatus::Paused(pause));
        }
        let floor = *self.floor.lock();
        Ok(if Duration::from_micros(sequence) >= floor {
            EntryStatus::Granted
        } else if now < floor {
            let reason =
                "the server's clock is behind the tokens of the master before it".to_owned();
            EntryStatus::Paused(Pause { until: Instant::now() + (floor - now), reason })
        } else {
            EntryStatus::Gone
        })
    }

    fn raise_floor(&self, config: &Config, now: Duration) {
        let Some((cause, end)) = self.gate.reopening() else { return };
        // One that has restarted may have been promoted just before.
        let may_be_promoted = config.deployment != Deployment::Single || config.has_recovery_wait();
        let floor = &mut *self.floor.lock();
        if cause == Cause::Failover || cause == Cause::Start && may_be_promoted {
            *floor = end.max(*floor);
        }
        // After a long step back of the clock, the wait would last as long.
        *floor = end.max(now).min(*floor);
    }
}

/// The checks on one connection.
pub(crate) struct Recovery {
    config: Arc<Config>,
    redis: MultiplexedConnection,
    /// The number of the first marker that this server may have.
    first_marker: Arc<AtomicU32>,
    /// `None` until the first look.
    info: Mutex<Option<Info>>,
}

impl Recovery {
    pub(crate) fn new(
        config: Arc<Config>,
        redis: MultiplexedConnection,
        first_marker: Arc<AtomicU32>,
    ) -> Self {
        Self { config, redis, first_marker, info: Mutex::default() }
    }

    pub(crate) fn info(&self) -> Info {
        self.info.lock().clone().unwrap_or_default()
    }

    /// The scripts' argument `gate`.
    pub(crate) fn argument(&self) -> String {
        let has_info = u8::from(self.info.lock().as_ref().is_none_or(Info::is_known));
        let wait =
            self.config.recovery_wait.map_or("-".to_owned(), |wait| millis(wait).to_string());
        let (first, start) = (self.first_marker.load(Relaxed), self.config.keys.start_of_gates());
        format!("{first} {has_info} {wait} {start}")
    }

    /// The pause that the last look has found for all names.
    pub(crate) fn pause(&self) -> Option<Pause> {
        self.memory()?.gate.admit().ok()?
    }

    /// Whether a grant that a script has found safe is so by what this client knows.
    pub(crate) fn allows(&self, sequence: u64) -> bool {
        self.memory().is_none_or(|memory| {
            matches!(memory.status(sequence, Duration::MAX), Ok(EntryStatus::Granted))
        })
    }

    /// Looks at the server, and says for each name and sequence that it has granted whether that counts.
    pub(crate) async fn review_grants(
        &self,
        grants: Vec<(String, u64)>,
    ) -> Result<Vec<Result<EntryStatus>>> {
        let Some(memory) = self.memory() else { return Err(malformed()) };
        let is_proxy = self.config.is_proxy();
        let mut statuses = Vec::with_capacity(grants.len());
        for on_one_server in grants.chunk_by(|one, other| !is_proxy || one.0 == other.0) {
            let locks: Vec<_> =
                on_one_server.iter().map(|(name, _)| self.config.keys.lock(name)).collect();
            let (overdue, now) = self.review(&memory, &locks).await?;
            for ((_, sequence), lock) in on_one_server.iter().zip(&locks) {
                statuses.push(match overdue.pause(lock) {
                    Some(pause) if !self.config.allows_data_loss() => {
                        Ok(EntryStatus::Paused(pause))
                    }
                    _ => memory.status(*sequence, now),
                });
            }
        }
        Ok(statuses)
    }

    /// Looks at the server; behind a proxy, at any of them.
    pub(crate) async fn look(&self) -> Result<()> {
        let Some(memory) = self.memory() else { return Ok(()) };
        self.review(&memory, &[]).await.map(drop)
    }

    fn memory(&self) -> Option<Arc<Memory>> {
        self.config.memory(self.first_marker.load(Relaxed))
    }

    /// Brings the marker and the expiries up to date, on the server that has `locks`. Also returns its time.
    async fn review(&self, memory: &Memory, locks: &[String]) -> Result<(Overdue, Duration)> {
        let (mut marker_change, mut overdue, mut writes) = (None, Overdue::default(), 0);
        loop {
            let (micros, marker, info, listed) = self.call(locks, marker_change, &overdue).await?;
            let (now, info) = (Duration::from_micros(micros), Info(info));
            if !info.is_known() && self.config.has_recovery_wait() {
                let message = "recovery_wait needs the INFO command, which the server refuses";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            let mut server = info.observed(now);
            (server.marker, server.is_one_of_many) = (marker, self.config.is_proxy());
            *self.info.lock() = Some(info);

            memory.clock.observe(now);
            overdue = Overdue::judge(&listed, now, &memory.clock);
            let replacement = memory.gate.review(&server).filter(|_| writes < MARKER_WRITES);
            if replacement.is_none() && overdue.changes.is_empty() {
                memory.raise_floor(&self.config, now);
                return Ok((overdue, now));
            }
            writes += usize::from(replacement.is_some());
            marker_change = replacement.map(|new| (server.marker.unwrap_or_default(), new));
        }
    }

    async fn call(
        &self,
        locks: &[String],
        marker_change: Option<(String, String)>,
        overdue: &Overdue,
    ) -> Result<(u64, Option<String>, String, Vec<String>)> {
        let (keys, first) = (&self.config.keys, self.first_marker.load(Relaxed));
        let routing = if self.config.is_proxy() {
            vec![locks.first().cloned().unwrap_or_else(|| keys.lock(GATE))]
        } else {
            [MARKER, EXPIRIES].map(|helper| keys.of_gate(first, helper)).into()
        };
        let (old, new) = marker_change.unwrap_or_default();
        let arguments = |cmd: &mut Cmd| {
            cmd.arg(routing.len()).arg(&routing).arg(self.argument()).arg(keys.lock(GATE));
            cmd.arg(PER_LOOK).arg(locks.join(" ")).arg(&old).arg(&new).arg(&overdue.changes);
        };
        let reply = REVIEW.call(&mut self.redis.clone(), 1, arguments).await?;
        redis::from_redis_value(reply.extract_error().map_err(classify)?).map_err(|_| malformed())
    }
}
