//! The task that keeps a session open: it renews it, gives it up at its deadline, opens the next,
//! and closes the last.

use std::{
    collections::HashSet,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::Shared;
use crate::{
    Error, ErrorKind, Loss, Mode, Result,
    driver::{
        Entry, EntryId, Renewal, Roster, Session,
        entry::Register,
        support::shrink,
        telemetry,
        timing::{Backoff, deadline, patience, renewal_interval},
    },
    lease::Lease,
};

/// A session, and what the engine knows of it.
pub(super) struct Live {
    pub(super) session: Arc<dyn Session>,
    pub(super) lease: Arc<Lease>,
    pub(super) ttl: Duration,
    pub(super) warnings: Vec<String>,
    opened: Instant,
    pub(super) register: Register,
    /// Starts at a random number, so that no two sessions use the same ids.
    next_id: AtomicU64,
}

impl Live {
    pub(super) fn enrol(&self, stored_name: Arc<str>, mode: Mode) -> Entry {
        let id = EntryId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let entry = Entry::new(stored_name, id, mode, self.lease.child());
        self.register.lock().insert(id, entry.clone());
        entry
    }

    pub(super) fn strike(&self, entry: &Entry) {
        let mut register = self.register.lock();
        register.remove(&entry.id());
        shrink(&mut register);
    }

    fn apply(&self, roster: &Roster, renewal: &Renewal) {
        let gone: HashSet<_> = renewal.gone.iter().copied().collect();
        let unconfirmed: HashSet<_> = renewal.unconfirmed.iter().copied().collect();
        let entries = || roster.entries().iter().map(|(entry, _)| (entry.id(), entry.lease()));
        // Bad news first, so that no entry has the new deadline even for a moment without proof.
        for (id, lease) in entries() {
            if gone.contains(&id) {
                lease.end(Loss::Revoked);
            } else if unconfirmed.contains(&id) {
                lease.fall_behind();
            }
        }
        self.lease.extend(deadline(renewal.proven, self.ttl));
        entries()
            .filter(|(id, _)| !unconfirmed.contains(id))
            .for_each(|(_, lease)| lease.catch_up());
    }
}

pub(super) async fn run(shared: Arc<Shared>) {
    tokio::select! {
        biased;
        () = shared.drain() => {}
        never = shared.keep_a_session() => match never {},
    }
    let outcome = shared.close_session().await;
    shared.finish(outcome);
}

impl Shared {
    pub(super) async fn open(&self) -> Result<Arc<Live>> {
        let first_id = getrandom::u64().map_err(|error| {
            Error::new(ErrorKind::Other, format!("the system gives no random numbers: {error}"))
        })?;
        let opened = Instant::now();
        let session = self.driver.open().await?;
        let (ttl, asked) = (session.ttl(), self.settings.ttl);
        let mut warnings = session.warnings().await;
        if ttl.as_millis() != asked.as_millis() {
            warnings.push(format!("the server granted a TTL of {ttl:?} in place of {asked:?}"));
        }
        let (lease, next_id) = (Lease::until(deadline(opened, ttl)), AtomicU64::new(first_id));
        Ok(Arc::new(Live {
            session,
            lease,
            ttl,
            warnings,
            opened,
            register: Arc::default(),
            next_id,
        }))
    }

    async fn keep_a_session(&self) -> Infallible {
        let mut current = self.session.borrow().clone().ok();
        let mut first = true;
        loop {
            let live = match current.take() {
                Some(live) => live,
                None => self.reopen().await,
            };
            if !std::mem::take(&mut first) {
                telemetry::reconnected("session");
            }
            tokio::select! {
                biased;
                _ = live.lease.enforce() => {}
                never = self.renew(&live) => match never {},
            }
            tracing::warn!(server = self.server, "the session has expired");
            self.session.send_modify(|session| *session = Err(self.no_answer()));
            // If the server still has the session, this frees its locks sooner.
            let limit = patience(live.ttl, self.settings.request_timeout);
            let _ = timeout(limit, live.session.close()).await;
        }
    }

    async fn reopen(&self) -> Arc<Live> {
        let mut backoff = Backoff::new(self.settings.ttl);
        loop {
            let opened = self.open().await;
            self.session.send_modify(|session| session.clone_from(&opened));
            match opened {
                Ok(live) => return live,
                Err(error) => *self.last_failure.lock() = Some(error),
            }
            backoff.pause().await;
        }
    }

    async fn renew(&self, live: &Live) -> Infallible {
        let interval = renewal_interval(live.ttl);
        let mut due = live.opened + interval;
        let mut backoff = Backoff::new(live.ttl);
        loop {
            sleep_until(due).await;
            let roster = Roster::take(&live.register);
            let renewal = self.observe(live, live.session.renew(&roster).await);
            let renewal = renewal.inspect(|renewal| live.apply(&roster, renewal));
            if renewal.is_ok_and(|renewal| renewal.unconfirmed.is_empty()) {
                *self.last_failure.lock() = None;
                backoff = Backoff::new(live.ttl);
                due = roster.taken_at() + interval;
            } else {
                due = Instant::now() + backoff.next();
            }
        }
    }

    /// Waits until the client is closing, and then a while for its entries to leave.
    async fn drain(&self) {
        self.closing.cancelled().await;
        let limit = Instant::now() + self.settings.request_timeout / 2;
        while !self.state.lock().lines.is_empty() {
            if timeout_at(limit, self.drained.notified()).await.is_err() {
                return;
            }
        }
    }

    async fn close_session(&self) -> Result<()> {
        let live = self.session.borrow().clone();
        if let Ok(live) = &live {
            let _ = timeout(self.settings.request_timeout / 2, live.session.close()).await;
        }
        // Once every entry has left, a session that stays behind does no harm.
        let drained = self.state.lock().lines.is_empty();
        if let Ok(live) = live {
            live.lease.end(Loss::Closed);
        }
        if drained { Ok(()) } else { Err(self.no_answer()) }
    }
}
