//! Every interval that follows from the TTL.
//!
//! They are chosen so that a guard outlives an outage of a third of the TTL on the slowest backend.
//! There a proof is at worst three renewals old when the outage begins, and one attempt may still
//! hang when it ends: 3/7 + 1/3 + 1/8 of the TTL, which stays below the 9/10 that a proof lasts.

use std::time::Duration;

use tokio::time::{Instant, sleep};

pub(crate) fn renewal_interval(ttl: Duration) -> Duration {
    ttl / 7
}

/// The margin covers clocks that run at different rates, and the time it takes to tell the holder.
pub(crate) fn deadline(proven: Instant, ttl: Duration) -> Instant {
    proven + (ttl - ttl / 10)
}

/// How long a renewal or a reconnect may go unanswered before another connection is tried.
pub(crate) fn renewal_timeout(ttl: Duration, request_timeout: Duration) -> Duration {
    (ttl / 8).max(Duration::from_millis(250)).min(request_timeout)
}

/// How long after `age` to look again for a join that may land late: soon at first, and then ever more
/// rarely. `None` after an hour, by when TCP has long given the request up.
pub(crate) fn late_join_pause(age: Duration, ttl: Duration) -> Option<Duration> {
    let horizon = Duration::from_hours(1).max(ttl * 2);
    (age < horizon).then(|| renewal_interval(ttl).max(age) / 2)
}

/// Pauses that double, with jitter, up to a fortieth of the TTL or half a second.
#[derive(Debug)]
pub(crate) struct Backoff {
    next: Duration,
    max: Duration,
}

impl Backoff {
    pub(crate) fn new(ttl: Duration) -> Self {
        let max = (ttl / 40).min(Duration::from_millis(500));
        Self { next: max / 32, max }
    }

    pub(crate) fn next(&mut self) -> Duration {
        self.next = (self.next * 2).min(self.max);
        self.next.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    pub(crate) async fn pause(&mut self) {
        sleep(self.next()).await;
    }
}
