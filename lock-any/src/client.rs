use std::time::Duration;

use futures_util::Stream;
use lock_core::{Error, Health, Result, driver::Engine};

/// A client of any backend. One serves any number of tasks and names, and reconnects by itself.
///
/// Clones are the same client. It runs on a thread of its own, unless its URL has `thread=runtime`,
/// and closes once all its clones and guards have been dropped.
#[derive(Clone, Debug)]
pub struct Client(pub(crate) Engine);

lock_core::wrap_engine!(Client);

impl Client {
    /// The state of the connection, for a readiness probe. It does no I/O. A dead link shows as
    /// [`Disconnected`](Health::Disconnected) after a third of the TTL, before any guard is lost.
    pub fn health(&self) -> Health {
        self.0.health()
    }

    /// The state of the connection, and then each change. The stream ends after
    /// [`Closed`](Health::Closed), and does not keep the client open.
    ///
    /// # Cancel safety
    ///
    /// Dropping a call to `next` loses nothing.
    pub fn health_changes(&self) -> impl Stream<Item = Health> + Send + Unpin + use<> {
        self.0.health_changes()
    }

    /// Waits until a [lazy](crate::Config::connect_lazy) client is connected, on behalf of a request
    /// with this `timeout`. A wrong password or certificate fails at once. Without a timeout, a server
    /// that does not answer gets the request timeout, and one that is starting or full is waited for.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn until_connected(&self, timeout: Option<Duration>) -> Result<()> {
        self.0.until_connected(timeout).await
    }

    /// As [`close`](crate::LockAdmin::close), for a process that is about to exit. After `limit` it
    /// leaves what the server still has to expire, and takes at most a twentieth of the request timeout
    /// more to stop its requests.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, closing goes on without it.
    pub async fn close_within(&self, limit: Duration) -> Result<()> {
        self.0.close_within(limit).await
    }

    /// Waits, for up to a TTL, while a server that has just started or lost data grants nothing.
    /// [`connect`](crate::connect) has done that already.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn until_granting(&self) {
        self.0.until_granting().await;
    }

    /// The TTL that the server granted, which may differ from the one in the URL.
    pub fn ttl(&self) -> Duration {
        self.0.ttl()
    }

    /// What is unsafe or surprising about the server, in sentences for an operator. They are also
    /// logged, once, on connecting.
    pub fn warnings(&self) -> Vec<String> {
        self.0.warnings()
    }

    /// Why the last request or renewal failed, while the client keeps trying. It explains a wait
    /// that does not end, and is `None` again soon after the failures have stopped.
    pub fn last_failure(&self) -> Option<Error> {
        self.0.last_failure()
    }

    /// The rights that this user lacks, on servers whose refusals do not name them. It asks the
    /// server, and is meant for diagnosis, as in `lockctl doctor`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn missing_rights(&self) -> Result<Vec<String>> {
        self.0.missing_rights().await
    }
}
