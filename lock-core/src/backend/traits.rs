//! The traits that speak a server's protocol.

use std::{future::pending, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::time::Instant;

use crate::{
    api::Result,
    proto::{Change, Entry, Op, Outcome, Pause, Renewal},
};

/// Opens sessions on one server or cluster.
#[async_trait]
pub trait Driver: Send + Sync + 'static {
    /// Proves that the server answers, and starts a session that lives for at least its TTL from
    /// the moment of this call. The engine calls it again whenever a session has ended.
    async fn open(&self) -> Result<Arc<dyn Session>>;

    /// Whether its queues can apply [`Op::Keep`], [`Op::Detach`] and [`Op::Extend`].
    fn can_keep(&self) -> bool {
        false
    }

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
/// The kind of an error tells the engine what to do. [`Unavailable`](crate::ErrorKind::Unavailable):
/// the outcome is unknown, so call again. [`Lost`](crate::ErrorKind::Lost): the session has ended
/// on the server. Any other kind goes to the caller. No call may hang for ever.
#[async_trait]
pub trait Session: Send + Sync + 'static {
    /// The TTL that the server granted.
    fn ttl(&self) -> Duration;

    /// A handle to one name's queue, made without I/O. Names arrive escaped, as ASCII letters, digits
    /// and `._:-%`.
    fn queue(self: Arc<Self>, name: Arc<str>) -> Box<dyn Queue>;

    /// Extends the session, and looks for those of `entries` that have a position. Where entries expire
    /// one by one, it also extends those without a position, if they exist.
    async fn renew(&self, entries: &[Entry]) -> Result<Renewal>;

    /// The escaped names that have entries: at least all those that start with `prefix`.
    async fn names(&self, prefix: &str) -> Result<Vec<String>>;

    /// Ends the session on the server, if there is anything to end. For a session that it has
    /// given up, the engine calls this until it is answered, so that no late request lives on.
    /// Any error but `Unavailable` counts as an answer.
    async fn close(&self) -> Result<()>;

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
    /// it would give the session up, and the call must not block.
    fn proven(&self) -> Option<Instant> {
        None
    }

    /// The pause that the server is in for all names, as far as is known without I/O. Connecting
    /// waits for its end.
    fn pause(&self) -> Option<Pause> {
        None
    }

    /// Resolves when the server may have lost data. The engine then renews at once.
    async fn needs_renewal(&self) {
        pending().await
    }
}

/// One name's queue on the server. Errors are as for a [`Session`].
///
/// All of a session's entries on the name go through one handle, which lasts from before the first
/// joins until after the last has left, so it can remember what it likes. Operations without an entry
/// come on short-lived handles of their own.
#[async_trait]
pub trait Queue: Send + 'static {
    /// Applies `ops`, and returns an outcome for each. They are about different entries, so they may
    /// run together.
    async fn apply(&mut self, ops: &[Op]) -> Vec<Result<Outcome>>;

    /// Resolves when some of `waiting` may be granted. These are the entries whose last status was
    /// [`Waiting`](crate::driver::EntryStatus::Waiting), oldest first; after [`Op::Watch`] there are none.
    ///
    /// The engine drops the future whenever it has operations to apply. So keep a watch or a timer in
    /// `self`, where it loses nothing, and do not write to the server.
    async fn changes(&mut self, waiting: &[Entry]) -> Change;

    /// Runs in place of `changes` while no entry waits, and is dropped in the same way. The handle of a
    /// name without entries is kept until this returns, in case the name is used again.
    async fn idle(&mut self) {}
}
