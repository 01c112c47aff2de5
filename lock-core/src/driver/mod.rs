//! The seam between the engine and a backend. Applications and libraries need nothing from here.
//!
//! A backend implements [`Driver`] and [`Session`], which only speak the server's protocol, and
//! hands the driver to an [`Engine`], which owns all policy: ids, local queues, timeouts,
//! cancellation, retries, renewal and deadlines. [`wrap_engine!`](crate::wrap_engine) then gives
//! the backend's public type its traits.

mod engine;
mod entry;
pub(crate) mod name;
mod record;
pub mod rule;
mod settings;
#[doc(hidden)]
pub mod support;
mod telemetry;
mod timing;
#[allow(missing_docs, reason = "only `support` exports it")]
mod url;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
pub use engine::Engine;
pub use entry::{Entry, EntryId, Place, Renewal, Roster, Standing, Stored, Wake};
pub use settings::Settings;

use crate::Result;

/// Opens sessions on one server or cluster.
#[async_trait]
pub trait Driver: Send + Sync + 'static {
    /// Proves that the server answers, and starts a session that lives for at least its TTL from
    /// the moment of this call. The engine calls it again whenever a session has ended.
    async fn open(&self) -> Result<Arc<dyn Session>>;
}

/// One client's presence on a server, over any number of connections. Its entries end with it.
///
/// Names arrive escaped, as ASCII letters, digits and `._:-%`. A record is text that the driver
/// stores with an entry and need not understand. For one entry the engine makes one call at a time.
///
/// The kind of an error tells the engine what to do. [`Unavailable`](crate::ErrorKind::Unavailable):
/// the outcome is unknown, so call again. [`Lost`](crate::ErrorKind::Lost): the session has ended
/// on the server. Any other kind goes to the caller. No call may hang for ever.
#[async_trait]
pub trait Session: Send + Sync + 'static {
    /// The TTL that the server granted.
    fn ttl(&self) -> Duration;

    /// What makes this server unsafe or slow for locks, in sentences for an operator.
    async fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Adds `entry` to the back of its name's queue, or finds it there if an earlier call landed.
    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)>;

    /// Says where an entry that has joined stands now.
    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing>;

    /// Replaces the entry's record. Returns false if the entry is gone.
    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool>;

    /// Removes the entry, held or waiting. Returns false if it was not there.
    async fn leave(&self, entry: &Entry) -> Result<bool>;

    /// Extends the session, looks for the roster's entries, and removes any that a late `join`
    /// left behind.
    async fn renew(&self, roster: &Roster) -> Result<Renewal>;

    /// The entries of `name`, other libraries' included, in queue order.
    async fn read(&self, name: &str) -> Result<Vec<Stored>>;

    /// Removes an entry that [`read`](Self::read) returned. Returns false if it has changed since.
    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool>;

    /// The escaped names that have entries: at least all those that start with `prefix`.
    async fn names(&self, prefix: &str) -> Result<Vec<String>>;

    /// Ends the session on the server, if there is anything to end.
    async fn close(&self) -> Result<()>;
}

/// Implements [`DistributedLock`](crate::DistributedLock) and [`LockAdmin`](crate::LockAdmin) for a
/// type declared as `struct MyLock(Engine);`.
#[macro_export]
macro_rules! wrap_engine {
    ($lock:ident) => {
        #[$crate::async_trait]
        impl $crate::DistributedLock for $lock {
            async fn acquire(&self, request: $crate::Request) -> $crate::Result<$crate::Guard> {
                self.0.acquire(request).await
            }

            async fn inspect(&self, name: &str) -> $crate::Result<$crate::Status> {
                self.0.inspect(name).await
            }
        }

        #[$crate::async_trait]
        impl $crate::LockAdmin for $lock {
            async fn list(&self, prefix: &str) -> $crate::Result<Vec<String>> {
                self.0.list(prefix).await
            }

            async fn force_release(
                &self,
                name: &str,
                token: $crate::Token,
            ) -> $crate::Result<bool> {
                self.0.force_release(name, token).await
            }

            async fn close(&self) -> $crate::Result<()> {
                self.0.close().await
            }
        }
    };
}
