//! The life of a session: it is opened, renewed, and given up at its deadline. Then the next is opened.

use std::{collections::HashSet, convert::Infallible, pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::{
    session_manager::{Current, SessionManager},
    window::Window,
};
use crate::{
    api::{Error, ErrorKind, FOREVER, Health, Lease, Loss, Persistence, Result, name},
    backend::{Driver, Session},
    config::Settings,
    net::{AbortOnDrop, report_reconnect},
    proto::{
        Backoff, Entry, Renewal, deadline,
        queue::{Event, SessionInfo},
        renewal_interval, this_client,
    },
    system::{HashMap, SleepMeter, random_id, watch},
};

/// No timer counts the time for which the host is suspended, so the deadline is looked at this often.
const SUSPEND_CHECK: Duration = Duration::from_millis(200);

pub(super) struct OpenSession {
    pub(super) session: Arc<dyn Session>,
    pub(super) info: SessionInfo,
    pub(super) warnings: Vec<String>,
    opened: Instant,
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
    async fn open(driver: &dyn Driver, settings: &Settings) -> Result<Self> {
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

    /// Has the driver renew the session, and moves the deadline to nine tenths of the TTL after the renewal
    /// was sent, or after the earlier instant that the driver names. `entries` must have every entry that was sent before `started`.
    async fn renew(&self, entries: &[Entry], started: Instant) -> Result<Renewal> {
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

/// For the client's session task.
impl SessionManager {
    /// Keeps a session open. Whoever awaits its lease, as guards and the names' tasks do, sees it end.
    pub(super) async fn keep_open(&self) -> Infallible {
        let mut backoff = Backoff::new(self.settings.ttl);
        let mut closing_previous = None;
        loop {
            let open = self.open(&mut backoff).await;
            if closing_previous.is_some() {
                report_reconnect("session");
            } else {
                for warning in &open.warnings {
                    tracing::warn!(server = &*self.server, "{warning}");
                }
            }
            self.set_health(Health::Connected);
            self.current.send_replace(Some(Ok(open.clone())));
            tokio::select! {
                biased;
                () = open.info.lease.expire_on_time() => {}
                never = self.keep_renewed(&open, &mut backoff) => match never {},
                () = notice_suspends(&open), if !self.is_simulated() => {}
            }
            tracing::warn!(server = &*self.server, "the session has expired");
            self.set_health(Health::Disconnected);
            let (limit, successor) = (self.settings.request_timeout, self.current.subscribe());
            let close = close_abandoned(open.session.clone(), open.info.ttl, limit, successor);
            closing_previous = Some(AbortOnDrop(tokio::spawn(close).abort_handle()));
            // Only a renewal resets the backoff, so sessions that die at birth come ever slower.
            backoff.pause().await;
        }
    }

    async fn open(&self, backoff: &mut Backoff) -> Arc<OpenSession> {
        loop {
            match OpenSession::open(&*self.driver, &self.settings).await {
                Ok(open) => return Arc::new(open),
                Err(error) => {
                    self.note_failure(&error);
                    self.current.send_replace(Some(Err(error)));
                }
            }
            backoff.pause().await;
        }
    }

    /// Renews every seventh of the TTL.
    async fn keep_renewed(&self, open: &OpenSession, reopening: &mut Backoff) -> Infallible {
        let (mut due, mut retries) =
            (open.opened + renewal_interval(open.info.ttl), Backoff::new(open.info.ttl));
        loop {
            let mut renewal = pin!(self.renew_until_answered(open, due, &mut retries));
            due = tokio::select! {
                biased;
                due = &mut renewal => due,
                () = sleep(open.info.ttl / 3) => {
                    self.set_health(Health::Disconnected);
                    renewal.await
                }
            };
            self.set_health(Health::Connected);
            *reopening = Backoff::new(self.settings.ttl);
        }
    }

    /// Renews at `due`, and again until the server has answered. Returns when to renew next.
    async fn renew_until_answered(
        &self,
        open: &OpenSession,
        mut due: Instant,
        retries: &mut Backoff,
    ) -> Instant {
        let is_urgent = async {
            open.session.needs_renewal().await;
            retries.pause().await;
        };
        if timeout_at(due, is_urgent).await.is_ok() {
            due = Instant::now();
        }
        loop {
            sleep_until(due).await;
            let started = Instant::now();
            let renewal = self.renew_once(open, started).await;
            // A renewal that the server has refused does not count as an answer. `acquire` would take it
            // for a sign that the server works, and report a timeout as a busy lock.
            if !renewal.as_ref().is_ok_and(|renewal| renewal.failure.is_some()) {
                self.observe(open, &renewal);
            }
            match renewal {
                Ok(renewal) if renewal.unconfirmed.is_empty() => {
                    self.forget_failure_older_than(renewal_interval(open.info.ttl));
                    *retries = Backoff::new(open.info.ttl);
                    return started + renewal_interval(open.info.ttl);
                }
                Ok(renewal) => {
                    if let Some(failure) = &renewal.failure {
                        self.note_failure(failure);
                    }
                    return Instant::now() + retries.next();
                }
                Err(_) => due = Instant::now() + retries.next(),
            }
        }
    }

    /// Also tells the names of the entries that are lost: gone from the server, or past a deadline.
    async fn renew_once(&self, open: &OpenSession, started: Instant) -> Result<Renewal> {
        let is_lost = |entry: &Entry| entry.lease.loss().is_some();
        let (lost, entries): (Vec<_>, Vec<_>) =
            self.table.live_entries().into_iter().partition(is_lost);
        let renewal = open.renew(&entries, started).await;
        for entry in lost.into_iter().chain(entries.into_iter().filter(is_lost)) {
            self.table
                .send(&name::unescape(&entry.name).unwrap_or_default(), Event::Lost(entry.id));
        }
        renewal
    }
}

/// Resolves once the session has ended.
async fn notice_suspends(open: &OpenSession) {
    while open.is_alive() {
        sleep(SUSPEND_CHECK).await;
    }
}

/// The server may still have a session that the client has given up, and requests that were stuck
/// on the way may yet revive it or join a queue. Closing it frees their names.
///
/// An attempt that arrives can itself keep the session alive, as on ZooKeeper. So after the first, the
/// next is made only once a `successor` shows that replies come back.
async fn close_abandoned(
    session: Arc<dyn Session>,
    ttl: Duration,
    limit: Duration,
    mut successor: watch::Receiver<Current>,
) {
    let mut backoff = Backoff::new(ttl);
    loop {
        match timeout(limit, session.close()).await {
            Ok(Err(error)) if error.kind() == ErrorKind::Unavailable => {}
            Ok(_) => return,
            Err(_) => {}
        }
        backoff.pause().await;
        // The refusal may be for the very connections that this session still has.
        let is_answered = |current: &Current| match current {
            Some(Ok(open)) => open.is_alive(),
            Some(Err(error)) => error.persistence == Persistence::Temporary,
            None => false,
        };
        if successor.wait_for(is_answered).await.is_err() {
            return;
        }
    }
}
