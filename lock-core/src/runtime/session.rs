//! One open session: its deadline, and how a renewal moves that.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::window::Window;
use crate::{
    api::{Error, FOREVER, Lease, Loss, Result},
    backend::{Driver, Session},
    config::Settings,
    proto::{Entry, Renewal, deadline, queue::SessionInfo, this_client},
    system::{HashMap, SleepMeter, random_id},
};

pub(super) struct OpenSession {
    pub(super) session: Arc<dyn Session>,
    pub(super) info: SessionInfo,
    pub(super) warnings: Vec<String>,
    pub(super) opened: Instant,
    limits: Mutex<HashMap<u64, Arc<CallLimits>>>,
}

/// Limits the work for one server.
pub(super) struct CallLimits {
    /// For a name's first batch.
    pub(super) admission: Window,
    /// For every operation, so that a burst does not delay the renewals.
    pub(super) in_flight: Window,
}

impl OpenSession {
    pub(super) async fn open(driver: &dyn Driver, settings: &Settings) -> Result<Self> {
        // Random, so that no two sessions use the same ids; and halved, so that they never wrap around.
        let next_id = (random_id().map_err(Error::no_randomness)? / 2).into();
        let (sleep, opened) = (SleepMeter::start(), Instant::now());
        let session = driver.open().await?;
        let ttl = session.ttl().min(FOREVER);
        let mut warnings = session.warnings().await;
        if settings.unverified_tls {
            let warning =
                "with ssl_cert_reqs=none, anyone on the way can pose as the server; use ca=FILE";
            warnings.push(warning.to_owned());
        }
        let asked_ttl = settings.ttl;
        if ttl.as_millis() != asked_ttl.as_millis() {
            warnings.push(format!("the server granted a TTL of {ttl:?} in place of {asked_ttl:?}"));
        }
        let weak = Arc::downgrade(&session);
        let last_extension = move || Some(deadline(weak.upgrade()?.proven()?, ttl));
        let lease = Lease::until(deadline(opened, ttl), sleep, last_extension);
        let info = SessionInfo { lease, ttl, client: this_client(), next_id };
        Ok(Self { session, info, warnings, opened, limits: Mutex::default() })
    }

    pub(super) fn is_alive(&self) -> bool {
        self.info.lease.loss().is_none()
    }

    /// The limits of the server that has the escaped `name`.
    pub(super) fn limits(&self, name: &str) -> Arc<CallLimits> {
        let new = || {
            let [admission, in_flight] = [self.info.ttl; 2].map(Window::new);
            Arc::new(CallLimits { admission, in_flight })
        };
        let partition = self.session.partition(name);
        self.limits.lock().entry(partition).or_insert_with(new).clone()
    }

    /// Renews the session, and moves the deadlines. `entries` must have every entry that was sent before
    /// `started`.
    pub(super) async fn renew(&self, entries: &[Entry], started: Instant) -> Result<Renewal> {
        let renewal = self.session.renew(entries).await;
        self.info.lease.set_failure(renewal.as_ref().err());
        let renewal = renewal?;
        let gone: HashSet<_> = renewal.gone.iter().collect();
        let unconfirmed: HashSet<_> = renewal.unconfirmed.iter().collect();
        // Bad news first, so that no entry has the new deadline even for a moment without proof.
        for entry in entries {
            if gone.contains(&entry.id) {
                entry.lease.end(Loss::Revoked);
            } else if unconfirmed.contains(&entry.id) {
                entry.lease.pin_deadline();
                entry.lease.set_failure(renewal.failure.as_ref());
            }
        }
        let proven = renewal.proven.map_or(started, |proven| proven.min(started));
        self.info.lease.extend(proven, deadline(proven, self.info.ttl));
        for entry in entries.iter().filter(|entry| !unconfirmed.contains(&entry.id)) {
            entry.lease.unpin_deadline();
        }
        Ok(renewal)
    }
}
