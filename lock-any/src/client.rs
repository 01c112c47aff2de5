use std::{fmt, sync::Arc, time::Duration};

use futures_util::{
    Stream, StreamExt,
    future::{join_all, ready, try_join_all},
    stream,
};
use lock_core::{Both, Error, Health, LockAdmin, MemoryLock, Result, driver::Engine};

/// A client of any backend. One serves any number of tasks and names, and reconnects by itself.
///
/// Clones are the same client. It runs on a thread of its own, unless its URL has `thread=runtime`,
/// and closes once all its clones and guards have been dropped.
///
/// For tests, make one from a [`MemoryServer`](crate::MemoryServer)'s client, which can be cut off:
///
/// ```
/// # use futures_util::StreamExt;
/// # use lock_any::{Client, Health, MemoryServer};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> lock_any::Result<()> {
/// let server = MemoryServer::new();
/// let link = server.connect().await?;
/// let client = Client::from(link.clone());
/// let mut health = client.health_changes();
/// assert_eq!(health.next().await, Some(Health::Connected));
///
/// server.cut_off(&link);
/// assert_eq!(health.next().await, Some(Health::Disconnected));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client(Arc<dyn LockAdmin>, Arc<[Engine]>);

lock_core::wrap_engine!(Client);

impl From<MemoryLock> for Client {
    fn from(lock: MemoryLock) -> Self {
        Self::new(lock.into(), None)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.1).finish()
    }
}

/// The state of a client whose connections are in these states.
fn worst(states: impl Iterator<Item = Health>) -> Health {
    let from_best = [Health::Connected, Health::Connecting, Health::Disconnected, Health::Closed];
    let badness = |health: &Health| from_best.iter().position(|own| own == health);
    states.max_by_key(badness).unwrap_or(Health::Closed)
}

impl Client {
    /// With a `second` engine, it takes every lock on both.
    pub(crate) fn new(first: Engine, second: Option<Engine>) -> Self {
        let engines = [first.clone()].into_iter().chain(second.clone());
        match second {
            None => Self(Arc::new(first), engines.collect()),
            Some(second) => Self(Arc::new(Both::new(first, second)), engines.collect()),
        }
    }

    /// Waits for the first attempt to connect.
    pub(crate) async fn connected(self) -> Result<Self> {
        try_join_all(self.1.iter().cloned().map(Engine::connected)).await?;
        Ok(self)
    }

    /// The state of the connection, for a readiness probe. It does no I/O. A dead link shows as
    /// [`Disconnected`](Health::Disconnected) after a third of the TTL, before any guard is lost.
    pub fn health(&self) -> Health {
        worst(self.1.iter().map(Engine::health))
    }

    /// The state of the connection, and then each change. The stream ends after
    /// [`Closed`](Health::Closed), and does not keep the client open.
    ///
    /// # Cancel safety
    ///
    /// Dropping a call to `next` loses nothing.
    pub fn health_changes(&self) -> impl Stream<Item = Health> + Send + Unpin + use<> {
        let changes = |(at, engine): (usize, &Engine)| {
            engine.health_changes().map(move |health| (at, health))
        };
        let (mut states, mut last) = (vec![None; self.1.len()], None);
        stream::select_all(self.1.iter().enumerate().map(changes)).filter_map(
            move |(at, health)| {
                states[at] = Some(health);
                let health =
                    (!states.contains(&None)).then(|| worst(states.iter().flatten().copied()));
                ready(health.filter(|health| last.replace(*health) != Some(*health)))
            },
        )
    }

    /// Waits until a [lazy](crate::Config::connect_lazy) client is connected, on behalf of a request
    /// with this `timeout`. A wrong password or certificate fails at once. Without a timeout, a server
    /// that does not answer gets the request timeout, and one that is starting or full is waited for.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn until_connected(&self, timeout: Option<Duration>) -> Result<()> {
        try_join_all(self.1.iter().map(|engine| engine.until_connected(timeout))).await.map(drop)
    }

    /// As [`close`](crate::LockAdmin::close), for a process that is about to exit. After `limit` it
    /// leaves what the server still has to expire, and takes at most a twentieth of the request timeout
    /// more to stop its requests.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, closing goes on without it.
    pub async fn close_within(&self, limit: Duration) -> Result<()> {
        join_all(self.1.iter().map(|engine| engine.close_within(limit))).await.into_iter().collect()
    }

    /// Waits, for up to a TTL, while a server that has just started or lost data grants nothing.
    /// [`connect`](crate::connect) has done that already.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn until_granting(&self) {
        join_all(self.1.iter().map(Engine::until_granting)).await;
    }

    /// The TTL that the server granted, which may differ from the one in the URL. With two URLs, the shorter.
    pub fn ttl(&self) -> Duration {
        self.1.iter().map(Engine::ttl).min().unwrap_or_default()
    }

    /// What is unsafe or surprising about the server, in sentences for an operator. They are also
    /// logged, once, on connecting.
    pub fn warnings(&self) -> Vec<String> {
        self.1.iter().flat_map(Engine::warnings).collect()
    }

    /// Why the last request or renewal failed, while the client keeps trying. It explains a wait
    /// that does not end, and is `None` again soon after the failures have stopped.
    pub fn last_failure(&self) -> Option<Error> {
        self.1.iter().find_map(Engine::last_failure)
    }

    /// The rights that this user lacks, on servers whose refusals do not name them. It asks the
    /// server, and is meant for diagnosis, as in `lockctl doctor`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn missing_rights(&self) -> Result<Vec<String>> {
        Ok(try_join_all(self.1.iter().map(Engine::missing_rights)).await?.concat())
    }
}
