use std::{fmt, sync::Arc};

use super::{
    server::Server,
    session::{MemoryBackend, MemoryDriver},
};
use crate::{
    api::Result,
    backend::parse_url,
    config::{Options, Settings},
    runtime::Engine,
};

/// Locks in this process's memory, on the same engine as the other backends.
///
/// It excludes no other process, so it is for tests and single-process programs. Clones are the
/// same client. A client belongs to the Tokio runtime on which it is first used. Its guards survive
/// any jump of Tokio's paused time.
#[derive(Clone)]
pub struct MemoryLock(Engine, MemoryDriver);

wrap_engine!(MemoryLock);

impl MemoryLock {
    /// A client with a store of its own.
    pub fn new() -> Self {
        let driver = MemoryDriver::default();
        Self(
            Engine::unstarted(
                Box::new(driver.clone()),
                "memory://".to_owned(),
                Settings::default(),
            ),
            driver,
        )
    }

    /// A client of the store that all `memory://` URLs in the process share. Its kept holds end by
    /// the clock of whichever runtime looks, so a test on paused time should use a store of its own.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url, Options::new()).await
    }

    /// As [`connect`](Self::connect), with `options` overriding the URL's settings.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn connect_with(url: &str, options: Options) -> Result<Self> {
        let (_, url) = parse_url(&[&MemoryBackend], url, options)?;
        Self::connect_to(Server::of_the_process(), url.settings().clone()).await
    }

    async fn connect_to(store: Arc<Server>, settings: Settings) -> Result<Self> {
        let driver = MemoryDriver::new(store, settings.clone());
        Ok(Self(Engine::connect(driver.clone(), "memory://".to_owned(), settings).await?, driver))
    }
}

impl From<MemoryLock> for Engine {
    fn from(lock: MemoryLock) -> Self {
        // Otherwise its health would say that it is connecting until its first request.
        lock.0.start_early();
        lock.0
    }
}

impl Default for MemoryLock {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryLock").field(&self.0).finish()
    }
}

/// A server in memory whose clients can be cut off, to test what a program does when it loses a
/// lock. Clones are the same server. On Tokio's paused time such a test takes no time at all.
///
/// ```
/// # use lock_core::{DistributedLockExt, Loss, MemoryServer};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> lock_core::Result<()> {
/// let server = MemoryServer::new();
/// let (one, other) = (server.connect().await?, server.connect().await?);
/// let guard = one.lock("report").await?;
///
/// server.cut_off(&one);
/// assert_eq!(guard.lost().await, Loss::Expired);
/// assert!(other.lock("report").await?.token() > guard.token());
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct MemoryServer(Arc<Server>);

impl MemoryServer {
    /// A server without locks.
    pub fn new() -> Self {
        Self::default()
    }

    /// A new client, with the default settings.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn connect(&self) -> Result<MemoryLock> {
        self.connect_with(Options::new()).await
    }

    /// A new client, with `options`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn connect_with(&self, options: Options) -> Result<MemoryLock> {
        MemoryLock::connect_to(self.0.clone(), Settings::new(&options)?).await
    }

    /// Breaks the link of one of this server's clients, as a network would. Its requests get no
    /// answer, its guards are lost within nine tenths of its TTL, and after a whole TTL its locks go
    /// to others.
    pub fn cut_off(&self, client: &MemoryLock) {
        client.1.server.cut_off(&client.1.client);
    }

    /// Mends the link. The client keeps the guards that it has not lost yet.
    pub fn restore(&self, client: &MemoryLock) {
        client.1.server.restore(&client.1.client);
    }
}

impl fmt::Debug for MemoryServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryServer").finish_non_exhaustive()
    }
}
