//! All policy, written once for every backend.
//!
//! A request waits in its name's [`line`], a state machine without I/O. The line groups requests
//! into [`slot`]s, and for each slot a [`courier`] takes one entry from join to withdrawal,
//! whatever becomes of the callers. The [`watchdog`] task keeps a session open and renewed.

mod acquire;
mod admin;
mod courier;
mod line;
mod slot;
#[cfg(test)]
mod tests;
mod watchdog;

use std::{
    collections::HashMap,
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use self::{line::Line, watchdog::Live};
use super::{
    Driver, Settings,
    support::{Crew, current_runtime, shrink},
};
use crate::{Error, ErrorKind, Loss, Result};

/// How many calls for entries may be under way. It keeps a burst from delaying the renewals.
const MAX_IN_FLIGHT: usize = 128;
const RUNTIME_GONE: &str = "the client's runtime has shut down";

/// A client of one backend. Clones are the same client, which closes once they and all its guards
/// have been dropped.
#[derive(Clone)]
pub struct Engine(Arc<Client>);

/// What users keep alive. Tasks keep only [`Shared`] alive.
struct Client(Arc<Shared>);

impl Drop for Client {
    fn drop(&mut self) {
        self.0.shut_down("the client was dropped");
    }
}

struct Shared {
    driver: Box<dyn Driver>,
    /// For messages: the URL, without credentials or settings.
    server: String,
    settings: Settings,
    crew: OnceLock<Crew>,
    state: Mutex<State>,
    /// The current session, or why there is none.
    session: watch::Sender<Result<Arc<Live>>>,
    /// Lets a burst of requests become entries a few at a time. Otherwise every renewal would have
    /// to cover them all, and releases would wait until the last had joined.
    admission: Semaphore,
    in_flight: Semaphore,
    waiters: AtomicUsize,
    tickets: AtomicU64,
    /// Counts the server's answers, to tell whether it still gives any.
    answers: AtomicU64,
    last_failure: Mutex<Option<Error>>,
    closing: CancellationToken,
    drained: Notify,
    /// How closing went, once it is over.
    closed: watch::Sender<Option<Result<()>>>,
}

#[derive(Default)]
struct State {
    lines: HashMap<Arc<str>, Line>,
    closed: Option<Error>,
}

impl Engine {
    /// Opens the first session, on the current Tokio runtime. `server` stands in messages and logs,
    /// so it must not contain a password.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a session that it had opened expires.
    pub async fn connect(driver: impl Driver, server: String, settings: Settings) -> Result<Self> {
        Self::lazy(driver, server, settings).open(Crew::start()?).await
    }

    pub(super) async fn open(self, crew: Crew) -> Result<Self> {
        let shared = self.shared();
        let limit = shared.settings.request_timeout;
        let live = (timeout(limit, shared.open()).await)
            .unwrap_or_else(|_| Err(Error::unavailable(format!("no answer within {limit:?}"))))
            .map_err(|error| error.context(format_args!("cannot connect to {}", shared.server)))?;
        for warning in &live.warnings {
            tracing::warn!(server = shared.server, "{warning}");
        }
        shared.session.send_modify(|session| *session = Ok(live));
        shared.start(crew);
        Ok(self)
    }

    /// A client that starts on the runtime of its first use.
    pub(crate) fn lazy(driver: impl Driver, server: String, settings: Settings) -> Self {
        Self(Arc::new(Client(Arc::new(Shared {
            driver: Box::new(driver),
            server,
            settings,
            crew: OnceLock::new(),
            state: Mutex::default(),
            session: watch::Sender::new(Err(Error::unavailable("not connected yet"))),
            admission: Semaphore::new(MAX_IN_FLIGHT),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            waiters: AtomicUsize::new(0),
            tickets: AtomicU64::new(0),
            answers: AtomicU64::new(0),
            last_failure: Mutex::default(),
            closing: CancellationToken::new(),
            drained: Notify::new(),
            closed: watch::Sender::new(None),
        }))))
    }

    /// The TTL that the server granted; between two sessions, the one asked for.
    pub fn ttl(&self) -> Duration {
        let session = self.shared().session.borrow();
        session.as_ref().map_or(self.shared().settings.ttl, |live| live.ttl)
    }

    /// What is unsafe or surprising about the server, as found when the session was opened.
    pub fn warnings(&self) -> Vec<String> {
        self.shared().session.borrow().as_ref().map_or(Vec::new(), |live| live.warnings.clone())
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shared { server, settings, .. } = &**self.shared();
        write!(f, "{server} in namespace {}", settings.namespace)
    }
}

impl Shared {
    /// Starts a lazy client on its first use. The caller's own timers need a runtime in any case.
    fn ensure_started(self: &Arc<Self>) -> Result<&Crew> {
        match self.crew.get() {
            Some(crew) => current_runtime().map(|_| crew),
            None => Ok(self.start(Crew::start()?)),
        }
    }

    fn start(self: &Arc<Self>, crew: Crew) -> &Crew {
        let mut first = false;
        let crew = self.crew.get_or_init(|| {
            first = true;
            crew
        });
        if first {
            // A task of its own, so that the deadline is kept whatever the crew is busy with.
            crew.runtime().spawn(self.vital(watchdog::run(self.clone())));
        }
        crew
    }

    /// Wraps a job that the client cannot do without. If it is dropped unfinished, because the
    /// runtime shuts down, every guard ends and the client is closed.
    fn vital<F: Future<Output = ()>>(
        self: &Arc<Self>,
        job: F,
    ) -> impl Future<Output = ()> + use<F> {
        struct Vital(Option<Arc<Shared>>);
        impl Vital {
            fn done(mut self) {
                self.0 = None;
            }
        }
        impl Drop for Vital {
            fn drop(&mut self) {
                if let Some(shared) = self.0.take() {
                    let error = shared.shut_down(RUNTIME_GONE);
                    shared.finish(Err(error));
                }
            }
        }
        let vital = Vital(Some(self.clone()));
        job.map(|()| vital.done())
    }

    /// Changes the line of `name`, if there is one. It spawns nothing, so `Drop` may call it.
    fn with_line<T>(&self, name: &str, change: impl FnOnce(&mut Line) -> T) -> Option<T> {
        let mut state = self.state.lock();
        let line = state.lines.get_mut(name)?;
        let output = change(line);
        if line.is_unused() {
            state.lines.remove(name);
            shrink(&mut state.lines);
            if state.lines.is_empty() && state.closed.is_some() {
                self.drained.notify_one();
            }
        }
        Some(output)
    }

    /// As [`Self::with_line`], and then sends off the requests that now have room on the server.
    fn advance<T>(self: &Arc<Self>, name: &str, change: impl FnOnce(&mut Line) -> T) -> Option<T> {
        let (output, orders) = self.with_line(name, |line| (change(line), line.admit()))?;
        self.dispatch(orders);
        Some(output)
    }

    fn dispatch(self: &Arc<Self>, orders: Vec<line::Order>) {
        let Some(crew) = self.crew.get() else { return };
        for order in orders {
            crew.spawn_behind(self.vital(courier::run(self.clone(), order)));
        }
    }

    /// Fails the waiters and ends the guards. The watchdog does the rest.
    fn shut_down(&self, reason: &str) -> Error {
        let mut state = self.state.lock();
        let error = state.closed.get_or_insert(Error::new(ErrorKind::Closed, reason)).clone();
        if !self.closing.is_cancelled() {
            state.lines.values_mut().for_each(|line| line.close(Loss::Closed, &error));
            self.closing.cancel();
        }
        error
    }

    fn finish(&self, outcome: Result<()>) {
        self.session.send_modify(|session| *session = Err(Error::new(ErrorKind::Closed, "closed")));
        self.closed.send_modify(|closed| *closed = closed.take().or(Some(outcome)));
    }

    /// Waits for a session that is alive. Fails if waiting is futile, as with a wrong password.
    async fn live(&self) -> Result<Arc<Live>> {
        let mut session = self.session.subscribe();
        loop {
            match &*session.borrow_and_update() {
                Ok(live) if live.lease.loss().is_none() => return Ok(live.clone()),
                Err(error) if !error.is_transient() => return Err(error.clone()),
                _ => {}
            }
            let _ = session.changed().await;
        }
    }

    /// Takes note of what a call to the driver says about the server and the session.
    fn observe<T>(&self, live: &Live, result: Result<T>) -> Result<T> {
        match &result {
            Ok(_) => drop(self.answers.fetch_add(1, Ordering::Relaxed)),
            Err(error) => {
                tracing::debug!(server = self.server, %error, "request failed");
                *self.last_failure.lock() = Some(error.clone());
                if error.kind() == ErrorKind::Lost {
                    live.lease.end(Loss::Expired);
                }
            }
        }
        result
    }

    fn no_answer(&self) -> Error {
        Error::unavailable(match &*self.last_failure.lock() {
            Some(failure) => format!("the server did not answer in time (last failure: {failure})"),
            None => "the server did not answer in time".to_owned(),
        })
    }

    fn about(&self, name: &str, error: Error) -> Error {
        error.context(format_args!("lock {name:?} on {}", self.server))
    }
}
