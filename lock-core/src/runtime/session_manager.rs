//! Keeps a session open: renews it, gives it up at its deadline, opens the next, and closes the last.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::{session::OpenSession, table::Table};
use crate::{
    api::{Error, ErrorKind, Health, Loss, Persistence, Result, name},
    backend::{Driver, Session},
    config::Settings,
    net::{AbortOnDrop, is_time_simulated, report_reconnect},
    proto::{Backoff, Entry, Pause, Renewal, queue::Event, renewal_interval},
    system::watch,
};

/// A shorter pause is not worth a word.
const BRIEF_PAUSE: Duration = Duration::from_millis(100);
/// No timer counts the time for which the host is suspended, so the deadline is looked at this often.
const SUSPEND_CHECK: Duration = Duration::from_millis(200);

/// The newest session, or why the last attempt gave none; `None` until the first attempt has ended.
type Current = Option<Result<Arc<OpenSession>>>;

pub(super) struct SessionManager {
    pub(super) table: Arc<Table>,
    driver: Box<dyn Driver>,
    /// For the log.
    server: Arc<str>,
    settings: Settings,
    current: watch::Sender<Current>,
    health: watch::Sender<Health>,
    /// Counts the server's answers, to tell whether it still gives any.
    answers: AtomicU64,
    /// And when it was.
    last_failure: Mutex<Option<(Error, Instant)>>,
    failure_logged: Mutex<Option<Instant>>,
    /// The end of the last pause that a request has met.
    paused_until: Mutex<Option<Instant>>,
}

/// For those who use a session.
impl SessionManager {
    pub(super) fn new(driver: Box<dyn Driver>, server: Arc<str>, settings: &Settings) -> Self {
        Self {
            table: Arc::new(Table::new(server.clone(), settings.max_waiters)),
            driver,
            server,
            settings: settings.clone(),
            current: watch::Sender::new(None),
            health: watch::Sender::new(Health::Connecting),
            answers: AtomicU64::new(0),
            last_failure: Mutex::default(),
            failure_logged: Mutex::default(),
            paused_until: Mutex::default(),
        }
    }

    /// The session as it is now, alive or not.
    pub(super) fn latest(&self) -> Option<Arc<OpenSession>> {
        self.current.borrow().as_ref()?.as_ref().ok().cloned()
    }

    /// The TTL that the server granted; while there is no session, the one asked for.
    pub(super) fn ttl(&self) -> Duration {
        self.latest().map_or(self.settings.ttl, |open| open.info.ttl)
    }

    /// Waits for a session that is alive. Fails if waiting is futile, as with a wrong password.
    pub(super) async fn alive(&self) -> Result<Arc<OpenSession>> {
        let mut current = self.current.subscribe();
        loop {
            match &*current.borrow_and_update() {
                Some(Ok(open)) if open.is_alive() => return Ok(open.clone()),
                Some(Err(error)) if !error.is_transient() => return Err(error.clone()),
                _ => {}
            }
            let _ = current.changed().await;
        }
    }

    /// Waits for the outcome of the first attempt to open a session.
    pub(super) async fn first_attempt(&self) -> Result<()> {
        let mut current = self.current.subscribe();
        let attempted = current.wait_for(Option::is_some).await;
        match attempted.as_deref() {
            Ok(Some(Err(error))) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    pub(super) fn health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// Takes note of what a call to the driver says about the server and the session.
    pub(super) fn observe<T>(&self, open: &OpenSession, result: &Result<T>) {
        match result {
            Ok(_) => drop(self.answers.fetch_add(1, Relaxed)),
            Err(error) => {
                tracing::debug!(server = &*self.server, %error, "request failed");
                self.note_failure(error);
                if error.kind() == ErrorKind::Lost {
                    open.info.lease.end(Loss::Expired);
                }
            }
        }
    }

    /// Repeats `call` until the server has answered it, on whichever session is open.
    pub(super) async fn call<T, F>(&self, call: impl Fn(Arc<OpenSession>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut backoff = Backoff::new(self.settings.ttl);
        loop {
            let open = self.alive().await?;
            let outcome = tokio::select! {
                biased;
                outcome = call(open.clone()) => outcome,
                () = open.info.lease.enforced() => continue,
            };
            self.observe(&open, &outcome);
            match outcome {
                Err(error) if error.is_transient() => {}
                outcome => return outcome,
            }
            backoff.pause().await;
        }
    }

    pub(super) fn check_can_keep(&self) -> Result<()> {
        let message = "this backend cannot keep a hold past its holder (keep_for)";
        if self.driver.can_keep() {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Unsupported, message))
        }
    }

    /// Whether the client needs no thread of its own, and no host's sleep can cost it a lock.
    pub(super) fn is_simulated(&self) -> bool {
        self.driver.is_in_process() || is_time_simulated()
    }

    pub(super) fn note_pause(&self, pause: &Pause) {
        let mut paused_until = self.paused_until.lock();
        *paused_until = paused_until.max(Some(pause.until));
        drop(paused_until);
        if pause.until > Instant::now() + BRIEF_PAUSE {
            self.note(&Error::unavailable(&pause.reason), "waiting");
        }
    }

    pub(super) fn paused_until(&self) -> Option<Instant> {
        *self.paused_until.lock()
    }

    fn note_failure(&self, error: &Error) {
        self.note(error, "a request failed");
    }

    /// A failure is logged when it starts, and then at most once for each TTL.
    fn note(&self, error: &Error, message: &str) {
        let now = Instant::now();
        *self.last_failure.lock() = Some((error.clone(), now));
        let mut logged = self.failure_logged.lock();
        if logged.is_none_or(|at| now - at > self.settings.ttl) {
            *logged = Some(now);
            drop(logged);
            tracing::warn!(server = &*self.server, %error, "{message}");
        }
    }

    pub(super) fn last_failure(&self) -> Option<Error> {
        self.last_failure.lock().as_ref().map(|(failure, _)| failure.clone())
    }

    /// Fails if the server has refused to remove an entry that may not have expired yet.
    pub(super) fn check_leaves(&self) -> Result<()> {
        match self.table.refused_leave() {
            Some((error, at)) if at.elapsed() < self.settings.ttl => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) fn answers(&self) -> u64 {
        self.answers.load(Relaxed)
    }

    pub(super) fn no_answer(&self) -> Error {
        Error::unavailable(match &*self.last_failure.lock() {
            Some((failure, _)) => {
                format!("the server did not answer in time (last failure: {failure})")
            }
            None => "the server did not answer in time".to_owned(),
        })
    }
}

/// For the client's session task.
impl SessionManager {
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
                () = open.info.lease.enforce() => {}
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

    /// Closes the session on the server, if that takes less than `limit`.
    pub(super) async fn close(&self, limit: Duration) {
        if let Some(open) = self.latest() {
            let _ = timeout(limit, open.session.close()).await;
        }
    }

    /// See [`Driver::shut_down`].
    pub(super) async fn shut_down(&self, limit: Duration) {
        let _ = timeout(limit, self.driver.shut_down()).await;
    }

    /// No session follows. Those who wait for one get `error`.
    pub(super) fn finish(&self, error: Error) {
        if let Some(Ok(open)) = self.current.send_replace(Some(Err(error))) {
            open.info.lease.end(Loss::Closed);
        }
        self.set_health(Health::Closed);
    }

    /// `Closed` is final.
    pub(super) fn set_health(&self, new: Health) {
        self.health.send_if_modified(|health| {
            let changes = *health != new && *health != Health::Closed;
            if changes {
                *health = new;
            }
            changes
        });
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

    async fn keep_renewed(&self, open: &OpenSession, reopening: &mut Backoff) -> Infallible {
        let (mut due, mut retries) =
            (open.opened + renewal_interval(open.info.ttl), Backoff::new(open.info.ttl));
        loop {
            let mut renewal = pin!(self.renew(open, due, &mut retries));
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
    async fn renew(&self, open: &OpenSession, mut due: Instant, retries: &mut Backoff) -> Instant {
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
            // One that the server has refused must not make a timeout look like a busy lock.
            if !renewal.as_ref().is_ok_and(|renewal| renewal.failure.is_some()) {
                self.observe(open, &renewal);
            }
            match renewal {
                Ok(renewal) if renewal.unconfirmed.is_empty() => {
                    // A failure that goes on beside the renewals still explains a timeout.
                    let mut failure = self.last_failure.lock();
                    if failure
                        .as_ref()
                        .is_some_and(|(_, at)| at.elapsed() > renewal_interval(open.info.ttl))
                    {
                        *failure = None;
                    }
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
