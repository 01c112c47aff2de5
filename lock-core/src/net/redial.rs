//! Finds out that a proxy or a DNS name has moved on to a new server, while the connection stays with
//! the old one. That would renew its holders for ever, though others are granted on the new one.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{link::within, reconnect::Timeouts};
use crate::{
    api::{Error, Result},
    proto::renewal_interval,
};

/// When the URL was last known to lead to a connection's server.
#[derive(Debug)]
pub struct Redial {
    /// Has every second renewal dial, which leaves the time to outlast an outage.
    pause: Duration,
    limit: Duration,
    confirmed: Mutex<Instant>,
    tried: Mutex<Instant>,
    /// Whether a lock has been taken since that.
    was_used: AtomicBool,
}

impl Redial {
    /// For a connection that was dialled at this instant.
    pub fn new(timeouts: Timeouts, dialled: Instant) -> Self {
        Self {
            pause: renewal_interval(timeouts.ttl) * 3 / 2,
            limit: (timeouts.renewal * 2).min(timeouts.request),
            confirmed: Mutex::new(dialled),
            tried: Mutex::new(dialled),
            was_used: AtomicBool::new(false),
        }
    }

    /// How long a dial may take.
    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// A lock is being taken. It may be released again before any renewal sees it.
    pub fn note_use(&self) {
        self.was_used.store(true, Relaxed);
    }

    /// Runs `dial` if it is due. That makes a new connection, and says whether it reached the same server.
    ///
    /// Where a replica may take over, a renewal proves nothing after the last dial that succeeded, and
    /// this returns its instant. Elsewhere only a client that takes locks dials, and a dial that fails does no harm.
    pub async fn confirm(
        &self,
        has_had_replica: bool,
        is_holding: bool,
        dial: impl Future<Output = Result<bool>>,
    ) -> Result<Option<Instant>> {
        let (now, last) =
            (Instant::now(), if has_had_replica { &self.confirmed } else { &self.tried });
        let is_due = now - *last.lock() >= self.pause;
        if is_due && (self.was_used.swap(false, Relaxed) || has_had_replica || is_holding) {
            *self.tried.lock() = now;
            match within(self.limit, dial).await {
                Ok(true) => *self.confirmed.lock() = now,
                Ok(false) => return Err(Error::unavailable("the URL now leads to another server")),
                Err(error) if has_had_replica => {
                    return Err(Error::unavailable(format!(
                        "a replica may have taken over, and a new connection fails: {error}"
                    )));
                }
                Err(_) => {}
            }
        }
        Ok(has_had_replica.then(|| *self.confirmed.lock()))
    }
}
