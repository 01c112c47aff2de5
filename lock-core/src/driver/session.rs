//! The two traits that speak a server's protocol.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::{BoxFuture, pending};
use tokio::time::{Instant, sleep};

use super::entry::{Entry, Pause, Place, Renewal, Roster, Standing, Stored};
use crate::{Error, ErrorKind, Result, lock::POLL_INTERVAL};

/// Opens sessions on one server or cluster.
#[async_trait]
pub trait Driver: Send + Sync + 'static {
    /// Proves that the server answers, and starts a session that lives for at least its TTL from
    /// the moment of this call. The engine calls it again whenever a session has ended.
    async fn open(&self) -> Result<Arc<dyn Session>>;

    /// Whether its sessions last without renewals. Its client then needs no thread of its own.
    fn is_in_process(&self) -> bool {
        false
    }

    /// Called last, and given little time. It stops the requests that the server would otherwise go on
    /// with after the process has ended.
    async fn shut_down(&self) {}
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

    /// The rights that a lock needs and this user lacks, where a refusal would not name them, or
    /// where the lock goes on without them. Only `lockctl doctor` asks.
    async fn missing_rights(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Which of several independent servers has `name`. The engine limits its calls to each one
    /// separately, so that a server that hangs holds up no other.
    fn partition(&self, _name: &str) -> u64 {
        0
    }

    /// As [`Renewal::proven`], for a backend that knows it without I/O. The engine asks just before
    /// it would give the session up, and the call must not block or use an [`Entry`].
    fn proven(&self) -> Option<Instant> {
        None
    }

    /// The pause that the server is in for all names, as far as is known without I/O. Connecting
    /// waits for its end.
    fn pause(&self) -> Option<Pause> {
        None
    }

    /// Resolves when the server may have lost data. The engine then renews at once.
    async fn disturbed(&self) {
        pending().await
    }

    /// Adds `entry` to the back of its name's queue, or finds it there if an earlier call landed.
    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)>;

    /// Says where an entry that has joined stands now.
    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing>;

    /// Replaces the entry's record. Returns false if the entry is gone.
    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool>;

    /// Removes the entry, held or waiting, but see [`Entry::is_kept`]. Returns false if it was not
    /// there.
    async fn leave(&self, entry: &Entry) -> Result<bool>;

    /// Extends the session, looks for the roster's entries, and removes any that a late `join`
    /// left behind.
    async fn renew(&self, roster: &Roster) -> Result<Renewal>;

    /// The entries of `name`, other libraries' included, in queue order.
    async fn read(&self, name: &str) -> Result<Vec<Stored>>;

    /// Returns a future that resolves once the holders of `name` may have changed since this call,
    /// also by an expiry. The default polls twice a second.
    async fn watch(&self, _name: &str) -> Result<BoxFuture<'static, ()>> {
        Ok(Box::pin(sleep(POLL_INTERVAL)))
    }

    /// Whether [`keep`](Self::keep) and [`extend`](Self::extend) are implemented.
    fn can_keep(&self) -> bool {
        false
    }

    /// Makes a granted entry last for [`Entry::keep_for`] from now on the server's clock, even if it
    /// leaves or its session ends, and replaces its record. Returns false if the entry is gone.
    async fn keep(&self, _entry: &Entry, _place: Place, _record: &str) -> Result<bool> {
        Err(cannot_keep())
    }

    /// Makes the keep of an entry that [`read`](Self::read) returned last for at least `duration`
    /// from now. Returns false if the entry has changed since, or its keep has run out.
    async fn extend(&self, _name: &str, _stored: &Stored, _duration: Duration) -> Result<bool> {
        Err(cannot_keep())
    }

    /// Takes a granted entry that [`read`](Self::read) returned from its holder. Returns false if it
    /// has changed since.
    ///
    /// In one step, a placeholder with `record` takes the entry's position, mode and sequence. It lasts
    /// until any deadline of the holder has passed, which is within `ttl`. To the holder's session the
    /// entry is gone. An entry that has only its keep left is simply removed.
    async fn revoke(
        &self,
        _name: &str,
        _stored: &Stored,
        _record: &str,
        _ttl: Duration,
    ) -> Result<bool> {
        let message = "this backend cannot take a lock from its holder without making a second one";
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Removes an entry that [`read`](Self::read) returned, with its keep. Returns false if it has
    /// changed since.
    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool>;

    /// The escaped names that have entries: at least all those that start with `prefix`.
    async fn names(&self, prefix: &str) -> Result<Vec<String>>;

    /// Ends the session on the server, if there is anything to end. For a session that it has
    /// given up, the engine calls this until it is answered, so that no late request lives on.
    /// Any error but `Unavailable` counts as an answer.
    async fn close(&self) -> Result<()>;
}

pub(crate) fn cannot_keep() -> Error {
    Error::new(ErrorKind::Unsupported, "this backend cannot keep a hold past its holder (keep_for)")
}

pub(crate) fn only_looks() -> Error {
    Error::new(ErrorKind::Unsupported, "this client is read-only")
}
