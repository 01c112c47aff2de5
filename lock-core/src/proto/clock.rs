//! Tells a holder that is dead from one that only looks so, because the server's clock has stepped
//! forward. That takes a second clock: the client's own, or for one that is short-lived, wall clocks.

use std::{
    fmt,
    time::{Duration, UNIX_EPOCH},
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    proto::{Pause, renewal_interval},
    system::wall_clock,
};

/// The readings that are kept: so many of the latest, and as many earlier ones.
const RECENT: usize = 16;
/// Replies can overtake each other, and a coarse clock ticks in seconds.
const DISORDER: Duration = Duration::from_secs(2);

/// Readings of a server's clock, each with the instant at which this client had it.
#[derive(Debug)]
pub struct ServerClock {
    spacing: Duration,
    readings: Mutex<Vec<(Duration, Instant)>>,
}

/// When a client first found a holder overdue. It is stored, as `seen=<server ms>,<wall ms>`, so that
/// the next client need not start the wait again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeenOverdue {
    on_server: Duration,
    on_client: Duration,
}

impl ServerClock {
    /// For a client with this TTL.
    pub fn new(ttl: Duration) -> Self {
        Self { spacing: renewal_interval(ttl), readings: Mutex::default() }
    }

    /// Takes note of a time that the server has just told.
    pub fn observe(&self, now: Duration) {
        let readings = &mut *self.readings.lock();
        match readings.last() {
            Some((last, _)) if now.saturating_add(DISORDER) < *last => readings.clear(),
            Some((last, _)) if now < last.saturating_add(self.spacing) => return,
            _ => {}
        }
        readings.push((now, Instant::now()));
        if readings.len() > 2 * RECENT {
            // The reading that best agrees with the one before it says least, so steps are remembered.
            let surprise = |at: &usize| {
                let ((earlier, then), (later, now)) = (readings[at - 1], readings[*at]);
                (later - earlier).abs_diff(now - then)
            };
            let least_surprising = (1..=RECENT).min_by_key(surprise).unwrap_or(1);
            readings.remove(least_surprising);
        }
    }

    /// For a holder that is overdue at `now`, by the server's clock: `None` if it is dead for certain,
    /// and else how long its guards may still be valid.
    pub fn may_be_alive(
        &self,
        (renewed, ttl): (Duration, Duration),
        now: Duration,
        seen: Option<SeenOverdue>,
    ) -> Option<Pause> {
        self.observe(now);
        let mut left = ttl.saturating_sub(self.least_age(renewed));
        if let Some(seen) = seen {
            let SeenOverdue { on_server, on_client } = SeenOverdue::at(now);
            let passed = on_server.saturating_sub(seen.on_server);
            let passed = passed.min(on_client.saturating_sub(seen.on_client));
            left = left.min(ttl.saturating_sub(passed));
        }
        let until = Instant::now().checked_add(left).filter(|_| !left.is_zero())?;
        let reason = format!(
            "its holder has stopped renewing, or else the server's clock has stepped, which takes \
             another {left:.1?} to rule out"
        );
        Some(Pause { until, reason })
    }

    /// How long ago the server's clock showed `time`, at the least. A forward step only brings that
    /// moment about sooner than an earlier reading predicts.
    fn least_age(&self, time: Duration) -> Duration {
        let readings = self.readings.lock();
        let (earlier, later) = readings.split_at(readings.partition_point(|(at, _)| *at < time));
        let by_earlier = earlier.last().map(|(at, had)| had.elapsed().saturating_sub(time - *at));
        let by_later = later.first().map(|(_, had)| had.elapsed());
        by_earlier.max(by_later).unwrap_or_default()
    }
}

impl SeenOverdue {
    /// One that is made now, while the server's clock shows `now`.
    pub fn at(now: Duration) -> Self {
        let on_client = wall_clock().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { on_server: now, on_client }
    }

    /// Reads what `Display` wrote.
    pub fn parse(word: &str) -> Option<Self> {
        let (on_server, on_client) = word.strip_prefix("seen=")?.split_once(',')?;
        let time = |millis: &str| millis.parse().ok().map(Duration::from_millis);
        Some(Self { on_server: time(on_server)?, on_client: time(on_client)? })
    }
}

impl fmt::Display for SeenOverdue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seen={},{}", self.on_server.as_millis(), self.on_client.as_millis())
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const TTL: Duration = Duration::from_secs(10);
    const SECOND: Duration = Duration::from_secs(1);

    fn left(pause: Option<Pause>) -> Duration {
        pause.map_or(Duration::ZERO, |pause| pause.until - Instant::now())
    }

    #[tokio::test(start_paused = true)]
    async fn client_that_has_watched_the_clock_waits_only_for_what_a_step_cut_off() {
        // The second holder has been silent for far longer than the recent readings reach.
        for (ttl, silent) in [(TTL, 4), (TTL * 100, 900)] {
            let (clock, mut now, mut renewed) = (ServerClock::new(TTL), TTL, TTL);
            for second in 0..5000 {
                advance(SECOND).await;
                now += if second == 100 { TTL * 1000 } else { SECOND };
                clock.observe(now);
                renewed = if second < 5000 - silent { now } else { renewed };
            }
            now += ttl;
            assert_eq!(left(clock.may_be_alive((renewed, ttl), now, None)), ttl - SECOND * silent);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn newcomer_waits_a_ttl_from_the_first_time_seen_by_the_slower_clock() {
        let (holder, mut now) = ((TTL, TTL), TTL * 1000);
        let newcomer = |now, seen| left(ServerClock::new(TTL).may_be_alive(holder, now, seen));
        assert_eq!(newcomer(now, None), TTL);
        let seen = SeenOverdue::parse(&SeenOverdue::at(now).to_string());
        advance(SECOND * 4).await;
        now += TTL * 1000;
        assert_eq!(newcomer(now, seen).as_secs_f64().round(), 6.0);
        advance(SECOND * 6).await;
        assert_eq!(newcomer(now, seen), Duration::ZERO);
    }
}
