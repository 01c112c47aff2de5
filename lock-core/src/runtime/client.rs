//! A client's parts, and its life from connecting to closing.

use std::{
    any::Any,
    fmt,
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock, atomic::AtomicU64},
    time::Duration,
};

use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::{
    names::{Table, run_jobs},
    session_manager::SessionManager,
};
use crate::{
    api::{Error, ErrorKind, FOREVER, Health, Persistence, Result},
    backend::{Backend, Driver, driver_for},
    config::{LockUrl, Settings},
    net::{AbortOnDrop, ClientRuntime, Spawner, within},
    proto::renewal_interval,
    system::{Process, watch},
};

pub(super) const RUNTIME_GONE: &str = "the client's runtime has shut down";

/// A client of one backend. Clones are the same client, which closes once they and all its guards
/// have been dropped.
#[derive(Clone)]
pub struct Engine(pub(super) Arc<Client>);

/// What users keep alive. The client's tasks hold only the parts that they need.
pub(super) struct Client {
    /// For messages: the URL, without credentials or settings.
    pub(super) server: Arc<str>,
    pub(super) settings: Settings,
    pub(super) table: Arc<Table>,
    pub(super) sessions: Arc<SessionManager>,
    pub(super) next_request: AtomicU64,
    pub(super) process: Process,
    /// Set once the client runs.
    spawner: OnceLock<Arc<Spawner>>,
    /// How closing went, once it is over.
    close_outcome: watch::Sender<Option<Result<()>>>,
}

impl Engine {
    /// Opens the first session, and waits until the server [grants](Self::until_granting). `server`
    /// stands in messages and logs, so it must not contain a password.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a session that it had opened is closed or expires.
    pub async fn connect(driver: impl Driver, server: String, settings: Settings) -> Result<Self> {
        let engine = Self::unstarted(Box::new(driver), server, settings).connected().await?;
        engine.until_granting().await;
        Ok(engine)
    }

    /// As [`connect`](Self::connect), with the driver that `backend` makes for `url`.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a session that it had opened is closed or expires.
    pub async fn connect_to(backend: &dyn Backend, url: &LockUrl) -> Result<Self> {
        let engine = Self::connect_lazy(backend, url)?.connected().await?;
        engine.until_granting().await;
        Ok(engine)
    }

    /// A client that connects in the background. Until it has, requests behave as in any outage.
    pub fn connect_lazy(backend: &dyn Backend, url: &LockUrl) -> Result<Self> {
        let engine =
            Self::unstarted(driver_for(backend, url)?, url.to_string(), url.settings().clone());
        engine.0.started()?;
        Ok(engine)
    }

    /// A client that starts on the runtime of its first use.
    pub(crate) fn unstarted(driver: Box<dyn Driver>, server: String, settings: Settings) -> Self {
        let server: Arc<str> = server.into();
        let sessions = Arc::new(SessionManager::new(driver, server.clone(), &settings));
        Self(Arc::new(Client {
            table: sessions.table.clone(),
            sessions,
            server,
            settings,
            next_request: AtomicU64::new(0),
            process: Process::default(),
            spawner: OnceLock::new(),
            close_outcome: watch::Sender::new(None),
        }))
    }

    /// Starts an [unstarted](Self::unstarted) client now, if the caller is on a runtime.
    pub(crate) fn start_early(&self) {
        let _ = self.0.started();
    }

    /// Waits for a [lazy](Self::connect_lazy) client's first attempt to open a session.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a session that it had opened is closed or expires.
    pub async fn connected(self) -> Result<Self> {
        let outcome = self.until_connected(Some(Duration::ZERO)).await;
        if outcome.is_err() {
            let _ = self.close_within(Duration::ZERO).await;
        }
        outcome.map(|()| self)
    }

    /// Waits for a [lazy](Self::connect_lazy) client's session, on behalf of a request with this
    /// `timeout`. It fails at once if waiting is futile, as with a wrong password or certificate.
    ///
    /// A zero timeout is one attempt. Any other is stretched to two fifths of the request timeout for
    /// the first attempt, so that a server which is up has the time to answer. Without a timeout, the
    /// server has the request timeout to answer, and is then waited for while it refuses for now.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn until_connected(&self, timeout: Option<Duration>) -> Result<()> {
        self.0.started()?;
        let outcome = self.0.until_connected(timeout.map(|timeout| timeout.min(FOREVER))).await;
        outcome.map_err(|error| error.context(format_args!("cannot connect to {}", self.0.server)))
    }

    /// Waits for at most the TTL while a server that may have lost data grants nothing.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn until_granting(&self) {
        let (sessions, latest) = (&self.0.sessions, Instant::now() + self.ttl());
        while Instant::now() < latest
            && let Some(pause) = sessions.latest().and_then(|open| open.session.pause())
        {
            sessions.note_pause(&pause);
            // It may end sooner, or turn into a refusal.
            let look_again = Instant::now() + renewal_interval(self.ttl());
            sleep_until(pause.until.min(look_again).min(latest)).await;
        }
    }

    /// The TTL that the server granted; while there is no session, the one asked for.
    pub fn ttl(&self) -> Duration {
        self.0.sessions.ttl()
    }

    /// What is unsafe or surprising about the server, as found when the session was opened.
    pub fn warnings(&self) -> Vec<String> {
        self.0.sessions.latest().map_or(Vec::new(), |open| open.warnings.clone())
    }

    /// Why the last request or renewal failed, until one renewal after the failures have stopped.
    pub fn last_failure(&self) -> Option<Error> {
        self.0.sessions.last_failure()
    }

    /// The state of the connection. It does no I/O.
    pub fn health(&self) -> Health {
        if self.0.process.is_forked() {
            return Health::Closed;
        }
        let health = *self.0.sessions.health().borrow();
        // The client's own task may be on a runtime that is blocked.
        let expired = || self.0.sessions.latest().is_some_and(|open| !open.is_alive());
        if health == Health::Connected && expired() { Health::Disconnected } else { health }
    }

    /// The state of the connection, and then each change. It ends after [`Health::Closed`], and does
    /// not keep the client open.
    pub fn health_changes(&self) -> impl Stream<Item = Health> + Send + Unpin + use<> {
        let next = async |(mut changes, last): (watch::Receiver<Health>, Option<Health>)| {
            if last == Some(Health::Closed) {
                return None;
            }
            let health = *changes.wait_for(|health| Some(*health) != last).await.ok()?;
            Some((health, (changes, Some(health))))
        };
        Box::pin(stream::unfold((self.0.sessions.health(), None), next).fuse())
    }

    /// As [`close`](crate::LockAdmin::close), for a process that is about to exit. After `limit` it leaves what the
    /// server still has to expire, and takes at most a twentieth of the request timeout
    /// more to stop its requests.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, closing goes on without it.
    pub async fn close_within(&self, limit: Duration) -> Result<()> {
        self.0.started()?;
        if let Ok(outcome) = timeout(limit.min(FOREVER), self.0.close()).await {
            return outcome;
        }
        self.0.sessions.shut_down(self.0.settings.request_timeout / 20).await;
        Err(self.0.sessions.no_answer())
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in namespace {}", self.0.server, self.0.settings.namespace)
    }
}

impl Client {
    /// Starts the client if need be. It fails outside a runtime, which the caller's timers need.
    pub(super) fn started(&self) -> Result<&Arc<Spawner>> {
        self.process.check()?;
        let callers = ClientRuntime::current()?;
        if let Some(spawner) = self.spawner.get() {
            return Ok(spawner);
        }
        let needs_thread = self.settings.own_thread && !self.sessions.is_simulated();
        let runtime = if needs_thread { ClientRuntime::on_own_thread()? } else { callers };
        Ok(self.spawner.get_or_init(|| {
            let table = self.table.clone();
            let on_panic = Box::new(move |panic: &_| drop(table.close(&panic_reason(panic))));
            let spawner = Arc::new(Spawner { runtime, on_panic });
            let session_task = SessionTask {
                sessions: self.sessions.clone(),
                request_timeout: self.settings.request_timeout,
                outcome: None,
                close_outcome: self.close_outcome.clone(),
                _jobs: AbortOnDrop(spawner.spawn(run_jobs(self.sessions.clone())).abort_handle()),
            };
            spawner.spawn(session_task.run());
            spawner
        }))
    }

    pub(super) async fn close(&self) -> Result<()> {
        self.process.check()?;
        self.begin_closing("the client was closed");
        self.started()?;
        let mut closed = self.close_outcome.subscribe();
        let outcome = closed.wait_for(Option::is_some).await.ok().and_then(|closed| closed.clone());
        outcome.unwrap_or(Ok(())).map_err(|error| {
            error.context(format!("some entries on {} are left to expire", self.server))
        })
    }

    async fn until_connected(&self, limit: Option<Duration>) -> Result<()> {
        let (sessions, request, start) =
            (&self.sessions, self.settings.request_timeout, Instant::now());
        let first = match limit {
            None | Some(Duration::ZERO) => request,
            Some(limit) => limit.max(request * 2 / 5),
        };
        let Err(mut failure) = within(first, sessions.first_attempt()).await else { return Ok(()) };
        let mut give_up = start + limit.unwrap_or(request);
        while failure.is_transient() && failure.persistence != Persistence::Permanent {
            if limit.is_none() && failure.persistence == Persistence::Temporary {
                give_up = Instant::now() + request;
            } else if Instant::now() >= give_up {
                break;
            }
            match timeout_at(give_up, sessions.alive()).await {
                Ok(alive) => return alive.map(drop),
                Err(_) => failure = sessions.last_failure().unwrap_or(failure),
            }
        }
        Err(failure)
    }

    /// Fails if the client may only look.
    pub(super) fn check_writable(&self) -> Result<()> {
        let read_only = || Error::new(ErrorKind::Unsupported, "this client is read-only");
        if self.settings.read_only { Err(read_only()) } else { Ok(()) }
    }

    /// Says which lock and server `error` is about.
    pub(super) fn about(&self, name: &str, error: Error) -> Error {
        error.context(format_args!("lock {name:?} on {}", self.server))
    }

    fn begin_closing(&self, reason: &str) {
        self.table.close(reason);
        self.sessions.set_health(Health::Closed);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if !self.process.is_forked() {
            self.begin_closing("the client was dropped");
        }
    }
}

/// Keeps a session open until the client closes. However it ends, also by being dropped with its
/// runtime, every guard ends and the client is closed.
struct SessionTask {
    sessions: Arc<SessionManager>,
    request_timeout: Duration,
    outcome: Option<Result<()>>,
    close_outcome: watch::Sender<Option<Result<()>>>,
    _jobs: AbortOnDrop,
}

impl SessionTask {
    async fn run(mut self) {
        match AssertUnwindSafe(self.until_closed()).catch_unwind().await {
            Ok(outcome) => self.outcome = Some(outcome),
            Err(panic) => {
                self.sessions.table.close(&panic_reason(&*panic));
                // The guards have ended, so others need not wait for the TTL.
                let close = self.sessions.close(self.request_timeout / 2);
                let _ = AssertUnwindSafe(close).catch_unwind().await;
            }
        }
    }

    async fn until_closed(&self) -> Result<()> {
        let half = self.request_timeout / 2;
        let entries_leave = async {
            self.sessions.table.closed().await;
            let _ = timeout(half, self.sessions.table.emptied()).await;
        };
        tokio::select! {
            biased;
            () = entries_leave => {}
            never = self.sessions.keep_open() => match never {},
        }
        self.sessions.close(half).await;
        self.sessions.shut_down(half / 2).await;
        // Once every entry has left, a session that stays behind does no harm.
        if self.sessions.table.is_empty() {
            self.sessions.check_leaves()
        } else {
            Err(self.sessions.no_answer())
        }
    }
}

impl Drop for SessionTask {
    fn drop(&mut self) {
        let error = self.sessions.table.close(RUNTIME_GONE);
        self.sessions.finish(error.clone());
        self.close_outcome.send_replace(Some(self.outcome.take().unwrap_or(Err(error))));
    }
}

/// The reason for closing a client whose driver has panicked. Its state is unknown after that.
pub(super) fn panic_reason(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    format!("the client was closed because its driver panicked: {text}")
}
