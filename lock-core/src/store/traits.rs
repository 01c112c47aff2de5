//! What a store must do. Nothing here knows of locks.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream};
use tokio::time::Instant;

use super::shortcuts::{Editor, Signals};
use crate::{api::Result, proto::Gate};

/// A key-value store with compare-and-swap, and a clock of its own.
///
/// Keys are `<namespace>/<folder>/<name>`, of ASCII letters, digits and `._:-%`; a name has up to
/// 1,536 bytes. Values are lines of printable ASCII, and the first is a summary for operators. No
/// value is ever written twice, so a hash of the value can serve as its version.
///
/// A call may be dropped at any point, and is dropped if it takes too long. An error of the kind
/// [`Unavailable`](crate::ErrorKind::Unavailable) means that the outcome is unknown: such a write
/// may even land much later. Any other kind goes to the lock's caller.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Reads a key. It must see every write that was answered before this call.
    async fn read(&self, key: &str) -> Result<Option<Item>>;

    /// Writes a key if it has the version `expected`, or, with `None`, if it does not exist. Returns
    /// the new version once the write is durable, or `None` if the condition does not hold.
    ///
    /// A key never gets a version that it has had before, not even after it was deleted.
    async fn write(&self, key: &str, value: &str, expected: Option<&str>)
    -> Result<Option<String>>;

    /// Deletes a key if it has the version `expected`, and returns whether it did.
    async fn delete(&self, key: &str, expected: &str) -> Result<bool>;

    /// The keys that start with `prefix`, which is a folder and perhaps the start of a name.
    async fn list(&self, prefix: &str) -> Result<Vec<(String, Item)>>;

    /// About `limit` of the keys in the folder `prefix`. `from` is empty, or the [`Page::next`] of any
    /// client's earlier call. A client that lives only briefly sweeps one page. The default has all
    /// keys on one.
    async fn list_page(&self, prefix: &str, _from: &str, _limit: usize) -> Result<Page> {
        Ok(Page { items: self.list(prefix).await?, next: String::new() })
    }

    /// Whether versions are decimal numbers that rise with each write to a key, in the order of the
    /// commits and across deletes. Below 2<sup>47</sup>, tokens are then made from them. Otherwise
    /// they come from a counter in the store, which costs each request further writes.
    fn versions_rise(&self) -> bool {
        false
    }

    /// The most bytes that a value may have. It limits the length of a queue.
    fn max_value(&self) -> usize {
        256 * 1024
    }

    /// How far [`Item::now`] can be behind the store's true time, if that clock is coarse.
    fn clock_lag(&self) -> Duration {
        Duration::ZERO
    }

    /// Another way to the same data, such as a connection of its own, so that renewals never wait
    /// behind a burst of requests.
    fn for_renewals(&self) -> Option<Arc<dyn Store>> {
        None
    }

    /// Yields when `key` may have changed. Hints only spare the wait for the next poll.
    fn hints(&self, _key: &str) -> BoxStream<'static, ()> {
        Box::pin(stream::pending())
    }

    /// Whether [`hints`](Self::hints) tell of every write and delete, so that polls can be rare.
    /// They must then also yield after a time in which they could not tell, as when they start.
    fn hints_are_complete(&self) -> bool {
        false
    }

    /// Sends a hint to other clients, in a store that sends none by itself. It is called after a
    /// write that somebody is waiting for.
    async fn announce(&self, _key: &str) {}

    /// For a store that can change a part of a value.
    fn editor(&self) -> Option<&dyn Editor> {
        None
    }

    /// For a store that can wake one client, where [`hints`](Self::hints) would wake all.
    fn signals(&self) -> Option<&dyn Signals> {
        None
    }

    /// For a store that can lose a write that it has answered. The store reviews the gate with each
    /// read and write, before it answers.
    fn gate(&self) -> Option<&Gate> {
        None
    }

    /// After a failover: a version that the old server cannot have reached, and that every new write
    /// exceeds. A request from before it queues again, so that tokens keep rising.
    fn outdated_below(&self) -> u64 {
        0
    }

    /// Called with each renewal. It returns what [`Redial::confirm`](crate::driver::recovery::Redial)
    /// does, in a store that another server can take over from.
    async fn confirm_server(&self, _is_holding: bool) -> Result<Option<Instant>> {
        Ok(None)
    }

    /// What makes this server unsafe or slow for locks, in sentences for an operator.
    async fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// As [`Session::missing_rights`](crate::driver::Session::missing_rights).
    async fn missing_rights(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

/// A part of a folder.
#[derive(Clone, Debug, Default)]
pub struct Page {
    /// Each with its key.
    pub items: Vec<(String, Item)>,
    /// Where the next page starts, as one line of ASCII. Empty after the last.
    pub next: String,
}

/// A value as it was read. Its times are on the store's clock, from any fixed moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Item {
    /// The value.
    pub value: String,
    /// What a write or delete must name to succeed.
    pub version: String,
    /// When the store took the write. A coarse clock must round this up.
    pub written: Duration,
    /// When the store answered this read. A coarse clock must round this down.
    pub now: Duration,
}

impl Item {
    /// An item with these fields.
    pub fn new(value: String, version: String, written: Duration, now: Duration) -> Self {
        Self { value, version, written, now }
    }
}
