//! Holds new grants back after a server may have lost data, until every earlier guard has run out.
//!
//! Clients share a marker on the server. It names the server as it was last seen, and says when a loss
//! was first seen. Whoever finds it missing or outdated writes it anew, which starts the wait.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::marker::{Cause, Marker};
use crate::{
    api::{Error, ErrorKind, Result},
    config::Settings,
    proto::Pause,
};

/// How long the marker remembers a TTL after its last use. It outlasts the pause of a daily job.
const TTL_MEMORY: Duration = Duration::from_hours(25);
/// How often a client with the longest TTL notes that it is still in use.
const TTL_REFRESH: Duration = Duration::from_hours(1);

/// What a driver has read from its server, in one step. Its texts have no spaces.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Observed {
    /// The marker, if there is one.
    pub marker: Option<String>,
    /// The server's time.
    pub now: Duration,
    /// When the server started, or a little later.
    pub started: Duration,
    /// Changes with every restart. Empty if the server tells nothing of itself.
    pub run: String,
    /// Changes with every failover, and not with a restart. It may be empty before the first.
    pub lineage: String,
    /// How many keys the server has evicted since its start.
    pub evictions: u64,
    /// Stored as the marker's second word, for the driver's own quick check.
    pub stamp: String,
    /// What a missing marker means; `None` if nothing can have been lost.
    pub if_unmarked: Option<Cause>,
    /// The marker is a copy, as after a restore.
    pub is_copy: bool,
    /// Something that this client has written is missing.
    pub lacks_own_write: bool,
    /// The address leads to several servers, so that what was seen before may be of another.
    pub is_one_of_many: bool,
}

/// One client's view of one marker. It outlives sessions and connections.
#[derive(Debug)]
pub struct Gate {
    ttl: Duration,
    allows_data_loss: bool,
    recovery_wait: Option<Duration>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The last marker that was found in order, and when it last was.
    seen: Option<(Marker, Instant)>,
    wait: Option<Wait>,
    losses: u64,
}

/// The wait after the last loss. It may be over.
#[derive(Clone, Copy, Debug)]
struct Wait {
    cause: Cause,
    since: Duration,
    length: Duration,
    /// On this client's clock, so that no step of the server's ends it early.
    until: Instant,
    /// When the first of the losses was seen whose waits ran into this one.
    first_loss: Duration,
}

impl Gate {
    /// `recovery_wait` replaces the wait after a start or a failover. Returns `None` if the settings
    /// ask for no wait at all.
    pub fn new(settings: &Settings, recovery_wait: Option<Duration>) -> Option<Self> {
        let (ttl, allows_data_loss) = (settings.ttl, settings.allow_data_loss);
        let is_needed = !allows_data_loss || recovery_wait.is_some_and(|wait| !wait.is_zero());
        let ttl = Duration::from_millis(ttl.as_nanos().div_ceil(1_000_000) as u64);
        is_needed.then(|| Self { ttl, allows_data_loss, recovery_wait, state: Mutex::default() })
    }

    /// Judges what the driver has read. If it returns a marker, the driver stores that in place of the
    /// one that it read, unless that has changed, and then reads and calls again.
    pub fn review(&self, server: &Observed) -> Option<String> {
        let state = &mut *self.state.lock();
        let stored = server.marker.as_deref().and_then(Marker::parse);
        let earlier = state.seen.as_ref().filter(|_| !server.is_one_of_many);
        let mut marker = after_any_loss(stored.clone(), server);
        if let Some((earlier, seen)) = earlier {
            self.compare(&mut marker, stored.as_ref(), (earlier, *seen), server);
        }
        self.note_ttl(&mut marker, server.now);
        self.start_wait(state, &marker, server.now);
        if stored.as_ref() != Some(&marker) {
            return Some(marker.to_string());
        }
        state.seen = Some((marker, Instant::now()));
        None
    }

    /// For a driver that has found by itself that the server and its marker are as last reviewed.
    pub fn confirm(&self) {
        if let Some((_, seen)) = &mut self.state.lock().seen {
            *seen = Instant::now();
        }
    }

    /// Whether a grant may be given out: `None` if so, and else for how long it must wait. It must be
    /// asked after the server has been looked at, in the request that showed the grant or later.
    pub fn admit(&self) -> Result<Option<Pause>> {
        let Some(wait) = self.state.lock().wait else { return Ok(None) };
        let left = wait.until.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Ok(None);
        }
        if wait.cause == Cause::Eviction && wait.since >= wait.first_loss + wait.length / 2 {
            let message = "the server keeps evicting keys, so it may drop a held lock at any moment; \
                           give it more memory or `maxmemory-policy noeviction`, or, if two holders do \
                           no harm, set allow_data_loss=true";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let event = wait.cause.event();
        if self.set_wait(wait.cause).is_some() {
            return Err(Error::unavailable(format!(
                "the server {event}, and grants nothing for another {left:.1?} (recovery_wait)"
            )));
        }
        let reason = format!(
            "the server {event}, so nothing is granted for another {left:.1?}, until any lock that it \
             has forgotten has run out (allow_data_loss=true skips this)"
        );
        Ok(Some(Pause { until: wait.until, reason }))
    }

    /// The cause of the last wait, and when it ends on the server's clock. Until then a server that was
    /// replaced may still grant, so only a token from after that time is sure to be the greatest.
    pub fn reopening(&self) -> Option<(Cause, Duration)> {
        let wait = self.state.lock().wait.filter(|wait| !wait.length.is_zero())?;
        Some((wait.cause, wait.since + wait.length))
    }

    /// Rises whenever this client learns that the server may have lost data.
    pub fn losses(&self) -> u64 {
        self.state.lock().losses
    }

    /// Adds what only a client knows that has seen the server before.
    fn compare(
        &self,
        marker: &mut Marker,
        stored: Option<&Marker>,
        (earlier, seen): (&Marker, Instant),
        server: &Observed,
    ) {
        let is_other_run = marker.run != earlier.run;
        let went_back = stored.is_none_or(|stored| stored.since < earlier.since);
        let last_seen = server.now.saturating_sub(seen.elapsed());
        if (is_other_run || went_back || server.lacks_own_write) && marker.since < last_seen {
            let cause = if is_other_run { Cause::Failover } else { Cause::Wipe };
            note_loss(marker, cause, server.now);
        }
        // The marker that knew the TTLs in use may have been lost too.
        if marker.since != earlier.since && seen.elapsed() < earlier.longest {
            marker.wait = marker.wait.max(earlier.longest);
        }
    }

    fn note_ttl(&self, marker: &mut Marker, now: Duration) {
        let unused = now.saturating_sub(marker.longest_used);
        let is_forgotten = unused > marker.longest + TTL_MEMORY;
        let is_due = self.ttl == marker.longest && unused > TTL_REFRESH;
        if self.ttl > marker.longest || is_forgotten || is_due {
            (marker.longest, marker.longest_used) = (self.ttl, whole_millis(now));
        }
    }

    fn start_wait(&self, state: &mut State, marker: &Marker, now: Duration) {
        let &Marker { cause, since, .. } = marker;
        let usual = if self.allows_data_loss { Duration::ZERO } else { marker.wait.max(self.ttl) };
        let length = self.set_wait(cause).unwrap_or(usual);
        if state.wait.is_some_and(|wait| (wait.since, wait.length) == (since, length)) {
            return;
        }
        // A driver looks at least once in a renewal's time, so this much may pass between two losses.
        let runs_on = |wait: &Wait| wait.cause == cause && since < wait.since + length + length / 4;
        let first_loss = state.wait.filter(runs_on).map_or(since, |wait| wait.first_loss);
        let until = Instant::now() + (since + length).saturating_sub(now).min(length);
        state.losses += u64::from(state.wait.is_some_and(|wait| wait.since != since));
        state.wait = Some(Wait { cause, since, length, until, first_loss });
    }

    fn set_wait(&self, cause: Cause) -> Option<Duration> {
        self.recovery_wait.filter(|_| matches!(cause, Cause::Start | Cause::Failover))
    }
}

/// The marker as it must be, by what the server says of itself.
fn after_any_loss(stored: Option<Marker>, server: &Observed) -> Marker {
    let loss = match &stored {
        None => server.if_unmarked,
        Some(stored) => loss_since(stored, server),
    };
    let mut marker = stored.unwrap_or_default();
    match loss {
        Some(Cause::Start) if server.started <= marker.since => {}
        Some(Cause::Start) => note_loss(&mut marker, Cause::Start, server.started),
        Some(cause) => note_loss(&mut marker, cause, server.now),
        None => {}
    }
    // The server's clock has stepped back.
    if marker.since > server.now + Duration::from_secs(1) {
        marker.since = whole_millis(server.now);
    }
    if !server.run.is_empty() {
        (marker.stamp, marker.run) = (server.stamp.clone(), server.run.clone());
        (marker.lineage, marker.evictions) = (server.lineage.clone(), server.evictions);
    }
    marker
}

fn loss_since(marker: &Marker, server: &Observed) -> Option<Cause> {
    let has_restarted = server.run != marker.run;
    if server.is_copy {
        Some(Cause::Wipe)
    } else if server.run.is_empty() {
        None
    } else if !server.lineage.is_empty() && server.lineage != marker.lineage {
        Some(Cause::Failover)
    } else if server.evictions != if has_restarted { 0 } else { marker.evictions } {
        Some(Cause::Eviction)
    } else {
        has_restarted.then_some(Cause::Start)
    }
}

fn note_loss(marker: &mut Marker, cause: Cause, at: Duration) {
    let was_waiting = at < marker.since + marker.wait;
    marker.wait = if was_waiting { marker.wait.max(marker.longest) } else { marker.longest };
    (marker.cause, marker.since) = (cause, whole_millis(at));
}

/// As the marker stores a time.
fn whole_millis(time: Duration) -> Duration {
    Duration::from_millis(time.as_millis() as u64)
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const TTL: Duration = Duration::from_secs(10);
    const SECOND: Duration = Duration::from_secs(1);

    struct Server(Observed);

    impl Server {
        fn up_for(uptime: Duration) -> Self {
            let now = Duration::from_secs(1_800_000_000);
            let (run, if_unmarked) = ("first".to_owned(), Some(Cause::Start));
            Self(Observed { now, started: now - uptime, run, if_unmarked, ..Observed::default() })
        }

        /// How long `gate` has grants wait, once it has looked.
        fn wait(&mut self, gate: &Gate) -> Result<Duration> {
            if let Some(marker) = gate.review(&self.0) {
                (self.0.marker, self.0.is_copy) = (Some(marker), false);
                assert_eq!(gate.review(&self.0), None, "one write must settle it");
            }
            Ok(gate.admit()?.map_or(Duration::ZERO, |pause| pause.until - Instant::now()))
        }

        async fn pass(&mut self, time: Duration) {
            self.0.now += time;
            advance(time).await;
        }
    }

    fn client(ttl: Duration) -> Gate {
        Gate::new(&Settings { ttl, ..Settings::default() }, None).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn wait_counts_from_a_start_and_from_the_first_sight_of_anything_else() {
        type Event = fn(&mut Observed);
        let events: [(Event, u64); 7] = [
            (|_| {}, 0),
            (|server| (server.run, server.started) = ("next".into(), server.now), 6),
            (|server| (server.marker, server.started) = (None, server.now), 6),
            (|server| (server.run, server.lineage) = ("next".into(), "2".into()), 10),
            (|server| (server.marker, server.if_unmarked) = (None, Some(Cause::Wipe)), 10),
            (|server| server.is_copy = true, 10),
            (|server| server.evictions = 3, 10),
        ];
        for (event, seconds) in events {
            let mut server = Server::up_for(TTL);
            assert_eq!(server.wait(&client(TTL)).unwrap(), Duration::ZERO);
            server.pass(TTL).await;
            event(&mut server.0);
            server.pass(SECOND * 4).await;
            assert_eq!(server.wait(&client(TTL)).unwrap().as_secs(), seconds, "{:?}", server.0);
            server.pass(SECOND * 2).await;
            assert_eq!(server.wait(&client(TTL)).unwrap().as_secs(), seconds.saturating_sub(2));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn client_that_saw_the_marker_knows_of_a_loss_that_left_no_sign() {
        let (mut server, old) = (Server::up_for(TTL * 100), client(TTL * 3));
        server.wait(&old).unwrap();
        server.pass(SECOND).await;
        server.0.marker = None;
        assert_eq!(server.wait(&old).unwrap(), TTL * 3);
        assert_eq!(server.wait(&client(TTL)).unwrap(), TTL * 3);
        assert_eq!(old.losses(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn wait_is_the_longest_ttl_of_the_last_day() {
        for (idle, wait) in [(TTL_MEMORY, TTL * 6), (TTL_MEMORY * 2, TTL)] {
            let mut server = Server::up_for(TTL * 100);
            server.wait(&client(TTL * 6)).unwrap();
            server.pass(idle).await;
            assert_eq!(server.wait(&client(TTL)).unwrap(), Duration::ZERO);
            server.0.lineage = "2".to_owned();
            assert_eq!(server.wait(&client(TTL)).unwrap(), wait);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn step_of_the_servers_clock_neither_ends_a_wait_nor_prolongs_it() {
        let (mut server, gate) = (Server::up_for(Duration::ZERO), client(TTL));
        server.wait(&gate).unwrap();
        server.0.now += TTL * 6;
        assert_eq!(server.wait(&gate).unwrap(), TTL);
        server.0.now -= TTL * 60;
        assert_eq!(server.wait(&gate).unwrap(), TTL);
    }

    #[tokio::test(start_paused = true)]
    async fn evictions_that_go_on_are_refused_until_they_stop() {
        let (mut server, gate) = (Server::up_for(TTL), client(TTL));
        server.wait(&gate).unwrap();
        for second in 0..20 {
            server.0.evictions += 1;
            let refusal = server.wait(&gate).err().map(|error| error.kind());
            assert_eq!(refusal, (second >= 5).then_some(ErrorKind::Unsupported));
            server.pass(SECOND).await;
        }
        server.pass(TTL).await;
        assert_eq!(server.wait(&gate).unwrap(), Duration::ZERO);
    }

    #[tokio::test(start_paused = true)]
    async fn client_that_is_told_nothing_of_the_server_leaves_the_marker_alone() {
        let mut server = Server::up_for(TTL);
        server.wait(&client(TTL)).unwrap();
        server.0.run.clear();
        assert_eq!(client(TTL).review(&server.0), None);
    }

    #[test]
    fn marker_is_stored_as_the_manual_says() {
        let text = "lock-any/1 - 1800000000000 10000 30000 failover 1800000000500 4f2a 2 0";
        assert_eq!(Marker::parse(text).unwrap().to_string(), text);
        assert_eq!(Marker::parse(&format!("{text} later")), Marker::parse(text));
        assert_eq!(Marker::parse("lock-any/1 - 1"), None);
    }
}
