//! What a store may offer beyond compare-and-swap, to hand a lock from one client to the next sooner.

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::{stored_queue::SEQUENCES_PER_NUMBER, traits::Item};
use crate::api::Result;

/// Changes a value on the server, so that clients that change different parts of it do not race.
///
/// It is for a store whose [versions rise](super::Store::versions_rise).
#[async_trait]
pub trait Editor: Send + Sync {
    /// In one step, gives the key a new version and the value that [`Edit::apply`] makes.
    async fn edit(&self, key: &str, edit: Edit) -> Result<Edited>;

    /// As [`Store::delete`](super::Store::delete), but it may be answered before it is durable. The next
    /// write must make it so.
    async fn delete_lazily(&self, key: &str, expected: &str) -> Result<bool>;

    /// Whether a crash may have undone lazy deletes since the last call. It is asked after each renewal.
    fn may_have_undone_deletes(&self) -> bool;
}

/// A change to a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Edit {
    /// Text that the value must have. No value has it twice.
    pub old: String,
    /// What replaces that text.
    pub new: String,
    /// Lines to add, each as the text before and after its number.
    pub appended: Vec<(String, String)>,
    /// A value that is longer than this is left alone.
    pub max_len: usize,
    /// Whether it may be answered before it is durable, in a store that no client can outlive. In any
    /// other, a crash would hand its version out a second time.
    pub is_lazy: bool,
    /// Whether to fill in [`Edited::item`].
    pub reads_back: bool,
}

impl Edit {
    /// The number of an appended line is the new version times this, plus the line's index.
    pub const NUMBERS_PER_VERSION: u64 = SEQUENCES_PER_NUMBER;

    /// What `value` becomes as it gets `version`, or `None` if the edit does not apply to it.
    pub fn apply(&self, value: &str, version: u64) -> Option<String> {
        if !value.contains(&self.old) || value.len() > self.max_len {
            return None;
        }
        let mut value = value.replace(&self.old, &self.new);
        for (index, (before, after)) in (0..).zip(&self.appended) {
            let number = version.checked_mul(Self::NUMBERS_PER_VERSION)?.checked_add(index)?;
            value.push_str(&format!("{before}{number}{after}"));
        }
        Some(value)
    }
}

/// The answer to an [`Edit`].
#[derive(Clone, Debug)]
pub struct Edited {
    /// False if the key does not exist, or the edit does not apply to its value.
    pub is_applied: bool,
    /// What a read finds after the edit, if that was asked for.
    pub item: Option<Item>,
}

/// Flags that one client raises and others wait for, such as a database's own locks. Each entry has
/// one, so its leave wakes those behind it and nobody else.
///
/// A signal may be missing, or be lowered early. Those who wait for it then poll.
pub trait Signals: Send + Sync {
    /// Raises a signal before the next request takes effect.
    fn raise(&self, id: u64);

    /// Lowers a signal after the next request has taken effect.
    fn lower(&self, id: u64);

    /// Starts to wait until one of `ids` is not raised.
    fn wait(&self, ids: &[u64]) -> SignalWait;
}

/// A wait for [`Signals`]. Dropping it ends the wait.
pub struct SignalWait {
    /// Also resolves if the store cannot tell.
    pub lowered: BoxFuture<'static, ()>,
    /// Until this instant, `lowered` may resolve long after the signal was lowered.
    pub prompt_from: Instant,
}
