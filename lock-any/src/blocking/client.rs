use std::{sync::Arc, time::Duration};

use lock_core::{
    DistributedLock, DistributedLockExt, ErrorKind, Health, LockAdmin, Mode, Owner, Request,
    Result, Status, Token,
};

use super::{background::Background, guard::Guard};
use crate::Config;

/// Connects, as [`crate::connect`] does.
pub fn connect(url: &str) -> Result<Client> {
    Client::connect(&url.parse()?)
}

/// A blocking client. Clones are the same client. Each method does what its async namesake does.
///
/// Dropping its last clone and guard closes it, which waits up to the request timeout for the server.
#[derive(Clone, Debug)]
pub struct Client {
    pub(super) locks: Arc<dyn DistributedLock>,
    pub(super) background: Arc<Background>,
}

impl Client {
    /// Connects to what `config` names.
    pub fn connect(config: &Config) -> Result<Self> {
        Background::start(config, false).map(Self::on)
    }

    /// See [`Config::connect_lazy`].
    pub fn connect_lazy(config: &Config) -> Result<Self> {
        Background::start(config, true).map(Self::on)
    }

    fn on(background: Arc<Background>) -> Self {
        Self { locks: Arc::new(background.client.clone()), background }
    }

    /// See [`crate::Client::health`].
    pub fn health(&self) -> Health {
        self.background.client.health()
    }

    /// See [`crate::Client::health_changes`]. The iterator keeps the client open.
    pub fn health_changes(&self) -> impl Iterator<Item = Health> + Send + use<> {
        self.background.iterate(self.background.client.health_changes())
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
        self.acquire_all(names.iter().map(Request::new).collect(), None)
    }

    /// See [`DistributedLockExt::acquire_all`].
    pub fn acquire_all(
        &self,
        requests: Vec<Request>,
        timeout: Option<Duration>,
    ) -> Result<Vec<Guard>> {
        let locks = self.locks.clone();
        let guards =
            self.background.run(async move { locks.acquire_all(requests, timeout).await })?;
        Ok(guards.into_iter().map(|guard| self.wrap(guard)).collect())
    }

    /// See [`DistributedLockExt::with_lock`]. Blocking work cannot be interrupted: if the lock is
    /// lost, `work` runs to its end, and only then is the result [`Lost`](ErrorKind::Lost).
    pub fn with_lock<T>(
        &self,
        request: impl Into<Request>,
        work: impl FnOnce(Token) -> T,
    ) -> Result<T> {
        let guard = self.acquire(request.into())?;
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

    /// See [`DistributedLockExt::watch`].
    pub fn watch(&self, name: &str) -> impl Iterator<Item = Result<Status>> + Send + use<> {
        let (client, name) = (self.clone(), name.to_owned());
        let next_status = move |seen: Option<Status>| {
            let (locks, name) = (client.locks.clone(), name.clone());
            client.background.run(async move { locks.next_status(&name, seen.as_ref()).await })
        };
        // `None` after an error.
        let mut seen = Some(None);
        std::iter::from_fn(move || {
            let status = next_status(seen.take()?);
            seen = status.clone().ok().map(Some);
            Some(status)
        })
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

    /// See [`LockAdmin::extend`].
    pub fn extend(&self, name: &str, token: Token, keep_for: Duration) -> Result<bool> {
        let (client, name) = (self.background.client.clone(), name.to_owned());
        self.background.run(async move { client.extend(&name, token, keep_for).await })
    }

    /// See [`LockAdmin::close`].
    pub fn close(&self) -> Result<()> {
        let client = self.background.client.clone();
        self.background.run(async move { client.close().await })
    }

    fn wrap(&self, guard: crate::Guard) -> Guard {
        Guard::new(guard, &self.background)
    }
}
