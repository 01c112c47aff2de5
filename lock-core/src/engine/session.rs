//! One open session, and the entries that it answers for.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::window::Window;
use crate::{
    Loss, Mode, Result,
    driver::{
        entry::{Entry, EntryId, Register, Renewal, Roster},
        session::{Driver, Session},
        timing::deadline,
        util::shrink,
    },
    host::SleepMeter,
    lease::{FOREVER, Lease},
    system::{HashMap, HashSet, random_id},
    url::Settings,
};

pub(super) struct OpenSession {
    pub(super) session: Arc<dyn Session>,
    pub(super) lease: Arc<Lease>,
    pub(super) ttl: Duration,
    pub(super) warnings: Vec<String>,
    pub(super) opened: Instant,
    pub(super) register: Register,
    /// Starts at a random number, so that no two sessions use the same ids.
    next_id: AtomicU64,
    limits: Mutex<HashMap<u64, Arc<CallLimits>>>,
}

/// Limits the work for one server.
pub(super) struct CallLimits {
    /// Lets a burst of requests become entries a few at a time. Otherwise every renewal would have
    /// to cover them all, and releases would wait until the last had joined.
    pub(super) admission: Window,
    /// Keeps a burst of calls from delaying the renewals.
    pub(super) in_flight: Window,
}

impl OpenSession {
    pub(super) async fn open(driver: &dyn Driver, settings: &Settings) -> Result<Self> {
        let first_id = random_id()?;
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
        Ok(Self {
            session,
            lease: Lease::until(deadline(opened, ttl), sleep, last_extension),
            ttl,
            warnings,
            opened,
            register: Register::default(),
            next_id: AtomicU64::new(first_id),
            limits: Mutex::default(),
        })
    }

    pub(super) fn is_alive(&self) -> bool {
        self.lease.loss().is_none()
    }

    /// The limits of the server that has `stored_name`.
    pub(super) fn limits(&self, stored_name: &str) -> Arc<CallLimits> {
        let new = || {
            let [admission, in_flight] = [self.ttl; 2].map(Window::new);
            Arc::new(CallLimits { admission, in_flight })
        };
        let partition = self.session.partition(stored_name);
        self.limits.lock().entry(partition).or_insert_with(new).clone()
    }

    /// Makes an entry, which every renewal covers until [`Self::remove_entry`].
    pub(super) fn add_entry(
        &self,
        name: Arc<str>,
        mode: Mode,
        keep_for: Option<Duration>,
    ) -> Entry {
        let id = EntryId(self.next_id.fetch_add(1, Relaxed));
        let entry = Entry::new(name, id, mode, keep_for, self.lease.child());
        self.register.lock().insert(id, entry.clone());
        entry
    }

    pub(super) fn remove_entry(&self, entry: &Entry) {
        let mut register = self.register.lock();
        register.remove(&entry.id());
        shrink(&mut register);
    }

    /// Renews the session and moves the deadlines.
    pub(super) async fn renew(&self) -> Result<Renewal> {
        let roster = Roster::take(&self.register);
        let renewal = self.session.renew(&roster).await;
        self.lease.set_failure(renewal.as_ref().err());
        let renewal = renewal?;
        self.apply(&roster, &renewal);
        Ok(renewal)
    }

    fn apply(&self, roster: &Roster, renewal: &Renewal) {
        let gone: HashSet<_> = renewal.gone.iter().copied().collect();
        let unconfirmed: HashSet<_> = renewal.unconfirmed.iter().copied().collect();
        // Bad news first, so that no entry has the new deadline even for a moment without proof.
        for (entry, _) in roster.entries() {
            if gone.contains(&entry.id()) {
                entry.lease().end(Loss::Revoked);
            } else if unconfirmed.contains(&entry.id()) {
                entry.lease().pin_deadline();
                entry.lease().set_failure(renewal.failure.as_ref());
            }
        }
        self.lease.extend(renewal.proven, deadline(renewal.proven, self.ttl));
        for (entry, _) in roster.entries() {
            if !unconfirmed.contains(&entry.id()) {
                entry.lease().unpin_deadline();
            }
        }
    }
}
