//! The same locks, without `async`.
//!
//! A client has a thread of its own, so its locks are renewed while the caller computes. A call
//! from inside an async runtime does not panic, but it blocks that runtime's thread.
//!
//! ```
//! let locks = lock_any::blocking::connect("memory://")?;
//! let guard = locks.lock("nightly-report")?;
//! assert!(guard.is_held());
//! guard.release()?;
//! # Ok::<(), lock_any::Error>(())
//! ```

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use lock_core::{
    DistributedLock, DistributedLockExt, Error, ErrorKind, LockAdmin, Loss, Mode, Owner, Request,
    Result, Status, Token,
};
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};

use crate::Config;

/// Connects, as [`crate::connect`] does.
pub fn connect(url: &str) -> Result<Client> {
    Client::connect(&url.parse()?)
}

/// A blocking client. Clones are the same client. Each method does what its async namesake does.
#[derive(Clone, Debug)]
pub struct Client {
    locks: Arc<dyn DistributedLock>,
    background: Arc<Background>,
}

impl Client {
    /// Connects to what `config` names.
    pub fn connect(config: &Config) -> Result<Self> {
        let background = Arc::new(Background::start(config.clone())?);
        Ok(Self { locks: Arc::new(background.client.clone()), background })
    }

    /// A reentrant view of this client: see [`Owner`]. Its clones are the same owner.
    #[must_use]
    pub fn owner(&self) -> Self {
        Self {
            locks: Arc::new(Owner::new(self.locks.clone())),
            background: self.background.clone(),
        }
    }

    /// See [`DistributedLock::acquire`].
    pub fn acquire(&self, request: Request) -> Result<Guard> {
        let locks = self.locks.clone();
        self.background
            .run(async move { locks.acquire(request).await })
            .map(|guard| self.wrap(guard))
    }

    /// See [`DistributedLockExt::lock`].
    pub fn lock(&self, name: &str) -> Result<Guard> {
        self.acquire(Request::new(name))
    }

    /// See [`DistributedLockExt::try_lock`].
    pub fn try_lock(&self, name: &str) -> Result<Option<Guard>> {
        let (locks, name) = (self.locks.clone(), name.to_owned());
        Ok(self
            .background
            .run(async move { locks.try_lock(&name).await })?
            .map(|guard| self.wrap(guard)))
    }

    /// See [`DistributedLockExt::lock_timeout`].
    pub fn lock_timeout(&self, name: &str, timeout: Duration) -> Result<Guard> {
        self.acquire(Request::new(name).with_timeout(timeout))
    }

    /// See [`DistributedLockExt::lock_shared`].
    pub fn lock_shared(&self, name: &str) -> Result<Guard> {
        self.acquire(Request::new(name).with_mode(Mode::Shared))
    }

    /// See [`DistributedLockExt::permit`].
    pub fn permit(&self, name: &str, limit: u32) -> Result<Guard> {
        self.acquire(Request::new(name).with_mode(Mode::Permit { limit }))
    }

    /// See [`DistributedLockExt::lock_all`].
    pub fn lock_all(&self, names: &[&str]) -> Result<Vec<Guard>> {
        let (locks, names) =
            (self.locks.clone(), names.iter().map(ToString::to_string).collect::<Vec<_>>());
        let all = async move {
            locks.lock_all(&names.iter().map(String::as_str).collect::<Vec<_>>()).await
        };
        Ok(self.background.run(all)?.into_iter().map(|guard| self.wrap(guard)).collect())
    }

    /// See [`DistributedLockExt::with_lock`]. Blocking work cannot be interrupted: if the lock is
    /// lost, `work` runs to its end, and only then is the result [`Lost`](ErrorKind::Lost).
    pub fn with_lock<T>(&self, name: &str, work: impl FnOnce(Token) -> T) -> Result<T> {
        let guard = self.lock(name)?;
        let output = work(guard.token());
        match guard.release() {
            Err(error) if error.kind() == ErrorKind::Lost => Err(error),
            _ => Ok(output),
        }
    }

    /// See [`DistributedLock::inspect`].
    pub fn inspect(&self, name: &str) -> Result<Status> {
        let (locks, name) = (self.locks.clone(), name.to_owned());
        self.background.run(async move { locks.inspect(&name).await })
    }

    /// See [`LockAdmin::list`].
    pub fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let (client, prefix) = (self.background.client.clone(), prefix.to_owned());
        self.background.run(async move { client.list(&prefix).await })
    }

    /// See [`LockAdmin::force_release`].
    pub fn force_release(&self, name: &str, token: Token) -> Result<bool> {
        let (client, name) = (self.background.client.clone(), name.to_owned());
        self.background.run(async move { client.force_release(&name, token).await })
    }

    /// See [`LockAdmin::close`].
    pub fn close(&self) -> Result<()> {
        let client = self.background.client.clone();
        self.background.run(async move { client.close().await })
    }

    fn wrap(&self, guard: crate::Guard) -> Guard {
        Guard { guard, background: self.background.clone() }
    }
}

/// A held lock: see [`crate::Guard`]. Dropping it releases the lock without waiting.
#[derive(Debug)]
#[must_use = "dropping a guard releases the lock"]
pub struct Guard {
    guard: crate::Guard,
    background: Arc<Background>,
}

impl Guard {
    /// The name that is locked.
    pub fn name(&self) -> &str {
        self.guard.name()
    }

    /// The mode that was asked for.
    pub fn mode(&self) -> Mode {
        self.guard.mode()
    }

    /// The fencing token of this grant.
    pub fn token(&self) -> Token {
        self.guard.token()
    }

    /// Whether the lock is still held. It does no I/O, so a loop may call it often.
    pub fn is_held(&self) -> bool {
        self.guard.is_held()
    }

    /// How long the lock is safe if no further renewal succeeds.
    pub fn valid_for(&self) -> Duration {
        self.guard.valid_for()
    }

    /// Blocks until the lock is lost.
    pub fn lost(&self) -> Loss {
        let lost = self.guard.lost();
        self.background.run(async { Ok(lost.await) }).unwrap_or(Loss::Closed)
    }

    /// See [`crate::Guard::release`].
    pub fn release(self) -> Result<()> {
        self.background.run(self.guard.release())
    }
}

/// The thread that runs a client. When this is dropped, the thread closes the client and ends.
#[derive(Debug)]
struct Background {
    client: crate::Client,
    runtime: Handle,
    _alive: oneshot::Sender<()>,
}

impl Background {
    fn start(config: Config) -> Result<Self> {
        let (started, outcome) = mpsc::channel();
        let serve = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime.block_on(serve(config, started)),
            Err(error) => drop(started.send(Err(no_thread(error)))),
        };
        thread::Builder::new().name("lock-any".to_owned()).spawn(serve).map_err(no_thread)?;
        outcome.recv().unwrap_or_else(|_| Err(thread_ended()))
    }

    /// Waits on a plain channel: `block_on` would panic inside another runtime.
    fn run<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (reply, replied) = mpsc::channel();
        self.runtime.spawn(async move { drop(reply.send(call.await)) });
        replied.recv().unwrap_or_else(|_| Err(thread_ended()))
    }
}

async fn serve(config: Config, started: mpsc::Sender<Result<Background>>) {
    let client = match config.connect().await {
        Ok(client) => client,
        Err(error) => return drop(started.send(Err(error))),
    };
    let (alive, dropped) = oneshot::channel();
    let _ = started.send(Ok(Background {
        client: client.clone(),
        runtime: Handle::current(),
        _alive: alive,
    }));
    let _ = dropped.await;
    let _ = client.close().await;
}

fn no_thread(error: io::Error) -> Error {
    Error::new(ErrorKind::Other, format!("cannot start the lock client's thread: {error}"))
        .with_source(error)
}

fn thread_ended() -> Error {
    Error::new(ErrorKind::Closed, "the lock client's thread has ended")
}
