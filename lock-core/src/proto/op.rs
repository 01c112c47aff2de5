//! What the engine asks a driver to do, and what the driver answers.

use std::{fmt, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::api::{Error, Lease, Mode};

/// Tells an entry from all others. It is chosen before any I/O, and shown as 16 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryId(pub(crate) u64);

impl EntryId {
    /// Reads what `Display` wrote.
    pub fn parse(text: &str) -> Option<Self> {
        let hex = text.len() == 16 && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
        u64::from_str_radix(text, 16).ok().filter(|_| hex).map(Self)
    }

    /// An id for this entry's placeholder after a forced release. No entry of its session has it.
    #[must_use]
    pub fn of_placeholder(self) -> Self {
        Self(self.0 ^ 1 << 63)
    }
}

impl From<u64> for EntryId {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// One of this session's entries in a name's queue, as the engine knew it when it made the call.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The escaped name.
    pub name: Arc<str>,
    /// The entry's id.
    pub id: EntryId,
    /// The entry's mode.
    pub mode: Mode,
    /// For how long [`Op::Keep`] is to keep the entry once it is granted.
    pub keep_for: Option<Duration>,
    /// Where it is, once a join has been answered.
    pub position: Option<Position>,
    /// Whether a join of it went unanswered. That join may have landed, or may land yet, so the
    /// engine repeats its leave now and then, until one on which this is false.
    pub has_unanswered_join: bool,
    /// Whether it has been granted. A server that shows it waiting after that has lost data.
    pub is_granted: bool,
    pub(crate) lease: Arc<Lease>,
}

impl Entry {
    /// The sequence of its position, or 0 before it has one.
    pub fn sequence(&self) -> u64 {
        self.position.map_or(0, |position| position.sequence)
    }
}

/// Where the server put an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Position {
    /// Greater than that of every earlier entry of the name, ever, and below 2<sup>55</sup>. Tokens
    /// are made from it.
    pub sequence: u64,
    /// For the driver's own use, if it needs more than the id to address the entry.
    pub handle: u64,
    /// Set if the driver has sent a second copy of the join, which may land at any later time.
    pub has_unanswered_join: bool,
}

impl Position {
    /// A position without a handle.
    pub fn new(sequence: u64) -> Self {
        Self { sequence, handle: 0, has_unanswered_join: false }
    }
}

/// One operation on a name's queue. Each is answered with [`Outcome::Done`] or [`Outcome::GONE`],
/// unless it says otherwise, and must be safe to repeat. A `String` is a record: text that the driver
/// stores with the entry, and need not understand.
#[derive(Clone, Debug)]
pub enum Op {
    /// Adds the entry to the back of the queue, or finds it there. Answered with [`Outcome::Joined`].
    Join(Entry, String),
    /// Asks whether an entry that has joined is granted. Answered with [`Outcome::Status`]. Where
    /// entries expire one by one, as on Redis, it may also extend the entry.
    Check(Entry),
    /// Replaces the entry's record.
    Update(Entry, String),
    /// Removes the entry, held or waiting, with its keep if it has one.
    Leave(Entry),

    /// Reads all entries, other libraries' included. Answered with [`Outcome::Queue`].
    Read,
    /// As `Read`. [`Queue::changes`](crate::driver::Queue::changes) must then resolve once the holders
    /// may have changed since, also by an expiry.
    Watch,
    /// Takes a granted entry from its holder, unless it has changed since it was read.
    ///
    /// In one step, a placeholder with this record takes the entry's position, mode and sequence. It
    /// lasts until any deadline of the holder has passed, which is within this TTL. To the holder's
    /// session the entry is gone. An entry that has only its keep left is simply removed.
    Revoke(Stored, String, Duration),
    /// Removes an entry with its keep, unless it has changed since it was read.
    Evict(Stored),

    /// Makes a granted entry last for [`Entry::keep_for`] from now on the server's clock, even if its
    /// session ends, and replaces its record. This and the next two are sent only to a driver that
    /// [can keep](crate::driver::Driver::can_keep).
    Keep(Entry, String),
    /// Ends the session's hold on a kept entry, which stays until its keep is over.
    Detach(Entry),
    /// Makes a keep last for at least this long from now, unless it has run out or changed since it
    /// was read.
    Extend(Stored, Duration),
}

impl Op {
    /// The entry of this session that the operation is about, if any.
    pub fn entry(&self) -> Option<&Entry> {
        match self {
            Self::Join(entry, _) | Self::Update(entry, _) | Self::Keep(entry, _) => Some(entry),
            Self::Check(entry) | Self::Leave(entry) | Self::Detach(entry) => Some(entry),
            Self::Read | Self::Watch | Self::Revoke(..) | Self::Evict(_) | Self::Extend(..) => None,
        }
    }
}

/// The server's answer to an [`Op`].
#[derive(Clone, Debug)]
pub enum Outcome {
    /// The entry is in the queue.
    Joined(Position, EntryStatus),
    /// Whether the entry is granted.
    Status(EntryStatus),
    /// The operation found its entry, and took effect.
    Done,
    /// The entries, in queue order.
    Queue(Vec<Stored>),
}

impl Outcome {
    /// The operation did not find its entry.
    pub const GONE: Self = Self::Status(EntryStatus::Gone);

    /// [`Done`](Self::Done) or [`GONE`](Self::GONE).
    pub fn done_if(is_found: bool) -> Self {
        if is_found { Self::Done } else { Self::GONE }
    }
}

/// Whether an entry holds the lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EntryStatus {
    /// It exists, and the [`rule`](crate::driver::rule) grants it.
    Granted,
    /// It must wait, until [`Queue::changes`](crate::driver::Queue::changes) names it.
    Waiting,
    /// No holder is known to be in its way, but it is not yet safe to grant.
    Paused(Pause),
    /// It no longer exists.
    Gone,
}

/// News of waiting entries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// The driver has proof that these exist and are granted.
    Granted(Vec<EntryId>),
    /// These may be granted or gone. The engine sends [`Op::Check`] for each.
    Check(Vec<EntryId>),
}

impl Change {
    /// For when anything may have happened, as after a lost connection.
    pub fn check_all(waiting: &[Entry]) -> Self {
        Self::Check(waiting.iter().map(|entry| entry.id).collect())
    }
}

/// A time in which nothing may be granted, since a guard that the server does not know may be valid.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pause {
    /// When it is expected to end.
    pub until: Instant,
    /// Why, in a sentence for the user.
    pub reason: String,
}

/// What a renewal achieved. The default is one that found and extended everything.
#[derive(Debug, Default)]
pub struct Renewal {
    /// The session and its entries cannot expire before this instant plus the TTL. `None` stands for
    /// the start of the call. Safety rests on it: give when a request was sent, never when it was answered.
    pub proven: Option<Instant>,
    /// Entries that have a position, and no longer exist.
    pub gone: Vec<EntryId>,
    /// Entries for which `proven` does not hold. They keep their old deadline.
    pub unconfirmed: Vec<EntryId>,
    /// Why some are unconfirmed, for messages.
    pub failure: Option<Error>,
}

/// Any client's entry, as it was read from the server.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stored {
    /// What the driver calls the entry.
    pub key: String,
    /// Exclusive, if the entry is another library's.
    pub mode: Mode,
    /// As in [`Position`].
    pub sequence: u64,
    /// The record, or whatever another library stored.
    pub record: Vec<u8>,
    /// For the driver's own use, to notice a change before it evicts.
    pub version: i64,
    /// If the entry has a keep that has not run out, for how long it lasts at least.
    pub keep_left: Option<Duration>,
    /// Whether its session has left or expired, so that only the keep remains.
    pub is_detached: bool,
}

impl Stored {
    /// An entry without a version or a keep.
    pub fn new(key: String, mode: Mode, sequence: u64, record: Vec<u8>) -> Self {
        Self { key, mode, sequence, record, version: 0, keep_left: None, is_detached: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Entry {
        pub(crate) fn for_test(id: u64, mode: Mode) -> Self {
            let (name, id, lease) = ("a".into(), EntryId(id), Arc::default());
            let (keep_for, position, has_unanswered_join, is_granted) = Default::default();
            Self { name, id, mode, keep_for, position, has_unanswered_join, is_granted, lease }
        }
    }
}
