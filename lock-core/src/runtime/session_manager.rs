//! What a client's tasks share: the session that is open now, and how the server has been answering.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{names::Table, session::OpenSession};
use crate::{
    api::{Error, ErrorKind, Health, Loss, Result},
    backend::Driver,
    config::Settings,
    net::is_time_simulated,
    proto::{Backoff, Pause},
    system::watch,
};

/// A shorter pause is not worth a word.
const BRIEF_PAUSE: Duration = Duration::from_millis(100);

/// The newest session, or why the last attempt gave none; `None` until the first attempt has ended.
pub(super) type Current = Option<Result<Arc<OpenSession>>>;

pub(super) struct SessionManager {
    pub(super) table: Arc<Table>,
    pub(super) driver: Box<dyn Driver>,
    /// For the log.
    pub(super) server: Arc<str>,
    pub(super) settings: Settings,
    pub(super) current: watch::Sender<Current>,
    health: watch::Sender<Health>,
    /// Counts the server's answers, to tell whether it still gives any.
    answers: AtomicU64,
    /// And when it was.
    last_failure: Mutex<Option<(Error, Instant)>>,
    failure_logged: Mutex<Option<Instant>>,
    /// The end of the last pause that a request has met.
    paused_until: Mutex<Option<Instant>>,
}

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
                () = open.info.lease.root_ended() => continue,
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

    pub(super) fn note_failure(&self, error: &Error) {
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

    /// A failure that goes on beside the renewals still explains a timeout, so a recent one stays.
    pub(super) fn forget_failure_older_than(&self, age: Duration) {
        self.last_failure.lock().take_if(|(_, at)| at.elapsed() > age);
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
}
