//! What the engine and a driver tell each other about entries.

use std::{
    fmt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, Mode, lease::Lease, system::HashMap};

/// Tells an entry from all others. It is chosen before any I/O, and shown as 16 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// One position in a name's queue on the server. Clones are the same entry.
#[derive(Clone, Debug)]
pub struct Entry(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    name: Arc<str>,
    id: EntryId,
    mode: Mode,
    keep_for: Option<Duration>,
    place: OnceLock<Place>,
    in_doubt: AtomicBool,
    granted: AtomicBool,
    lease: Arc<Lease>,
}

impl Entry {
    pub(crate) fn new(
        name: Arc<str>,
        id: EntryId,
        mode: Mode,
        keep_for: Option<Duration>,
        lease: Arc<Lease>,
    ) -> Self {
        let (place, in_doubt, granted) = Default::default();
        Self(Arc::new(Inner { name, id, mode, keep_for, place, in_doubt, granted, lease }))
    }

    /// The escaped name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The entry's id.
    pub fn id(&self) -> EntryId {
        self.0.id
    }

    /// The entry's mode.
    pub fn mode(&self) -> Mode {
        self.0.mode
    }

    /// For how long [`Session::keep`](super::Session::keep) is to keep the entry once it is granted.
    pub fn keep_for(&self) -> Option<Duration> {
        self.0.keep_for
    }

    /// Whether `leave` must let the keep run its time. It is false if no caller got the guard, and
    /// the keep is then withdrawn with the entry.
    pub fn is_kept(&self) -> bool {
        self.0.lease.is_kept()
    }

    /// What `join` returned, once it has succeeded.
    pub fn place(&self) -> Option<Place> {
        self.0.place.get().copied()
    }

    /// Whether a `join` of this entry went unanswered. It may have landed, or may land yet.
    pub fn in_doubt(&self) -> bool {
        self.0.in_doubt.load(Ordering::Relaxed)
    }

    /// Whether the engine has been told that the entry is granted. A server that shows it waiting
    /// after that has lost data, and the entry counts as gone.
    pub fn is_granted(&self) -> bool {
        self.0.granted.load(Ordering::Acquire)
    }

    pub(crate) fn set_granted(&self) {
        self.0.granted.store(true, Ordering::Release);
    }

    pub(crate) fn set_place(&self, place: Place) {
        self.0.place.get_or_init(|| place);
    }

    pub(crate) fn set_in_doubt(&self) {
        self.0.in_doubt.store(true, Ordering::Relaxed);
    }

    pub(crate) fn lease(&self) -> &Arc<Lease> {
        &self.0.lease
    }
}

/// Where the server put an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// Greater than that of every earlier entry of the name, ever, and below 2<sup>55</sup>. Tokens
    /// are made from it.
    pub sequence: u64,
    /// For the driver's own use, if it needs more than the id to address the entry.
    pub handle: u64,
}

impl Place {
    /// A place without a handle.
    pub fn new(sequence: u64) -> Self {
        Self { sequence, handle: 0 }
    }
}

/// Where an entry stands in its queue.
#[non_exhaustive]
pub enum Standing {
    /// It exists, and the [`rule`](super::rule) grants it.
    Granted,
    /// It must wait. The future resolves when that may have changed. It must not write to the
    /// server, since the engine drops it at will.
    Blocked(BoxFuture<'static, Wake>),
    /// No holder is known to be in its way, but it is not yet safe to grant.
    Paused(Pause),
    /// It no longer exists.
    Gone,
}

/// A time in which nothing may be granted, since a guard that the server does not know may be valid.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pause {
    /// When it is expected to end.
    pub until: Instant,
    /// Why, in a sentence for the user.
    pub reason: String,
}

impl Pause {
    /// A pause with these fields.
    pub fn new(until: Instant, reason: String) -> Self {
        Self { until, reason }
    }
}

/// Why a blocked entry woke.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wake {
    /// The driver has proof that the entry exists and is granted.
    Granted,
    /// Something changed, or a change may have been missed: the engine calls `check`.
    Check,
}

/// The entries that a session answers for, from before their `join` until after their `leave`.
pub(crate) type Register = Arc<Mutex<HashMap<EntryId, Entry>>>;

/// The entries to keep alive in one renewal.
pub struct Roster {
    taken_at: Instant,
    entries: Vec<(Entry, Option<Place>)>,
    register: Register,
}

impl Roster {
    pub(crate) fn take(register: &Register) -> Self {
        let taken_at = Instant::now();
        let entries = (register.lock().values())
            .filter(|entry| entry.lease().loss().is_none())
            .map(|entry| (entry.clone(), entry.place()))
            .collect();
        Self { taken_at, entries, register: register.clone() }
    }

    /// An instant before the renewal began, and before any entry that is not listed was sent.
    pub fn taken_at(&self) -> Instant {
        self.taken_at
    }

    /// Every entry, with its place if its `join` had been answered. Where entries expire one by
    /// one, those without a place must be extended too, if they exist.
    pub fn entries(&self) -> &[(Entry, Option<Place>)] {
        &self.entries
    }

    /// Whether any of them has been granted.
    pub fn is_holding(&self) -> bool {
        self.entries.iter().any(|(entry, _)| entry.is_granted())
    }

    /// The entries that must exist on the server.
    pub fn placed(&self) -> impl Iterator<Item = (&Entry, Place)> {
        self.entries.iter().filter_map(|(entry, place)| Some((entry, (*place)?)))
    }

    /// Whether the engine is done with `id`, so that an entry found under it must be removed.
    pub fn is_stray(&self, id: EntryId) -> bool {
        !self.register.lock().contains_key(&id)
    }
}

/// What a renewal achieved.
#[derive(Debug)]
#[non_exhaustive]
pub struct Renewal {
    /// The session and its entries cannot expire before this instant plus the TTL. Safety rests on
    /// it: give when a request was sent, never when its answer came.
    pub proven: Instant,
    /// Placed entries that no longer exist.
    pub gone: Vec<EntryId>,
    /// Entries for which `proven` does not hold. They keep their old deadline.
    pub unconfirmed: Vec<EntryId>,
    /// Why some are unconfirmed, for messages.
    pub failure: Option<Error>,
}

impl Renewal {
    /// A renewal that found and extended everything.
    pub fn new(proven: Instant) -> Self {
        Self { proven, gone: Vec::new(), unconfirmed: Vec::new(), failure: None }
    }
}

/// An entry as it was read from the server.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stored {
    /// What the driver calls the entry.
    pub key: String,
    /// Exclusive, if the entry is another library's.
    pub mode: Mode,
    /// As in [`Place`].
    pub sequence: u64,
    /// The record, or whatever another library stored.
    pub record: Vec<u8>,
    /// For the driver's own use, to notice a change before it evicts.
    pub version: i64,
    /// Whether the entry has a keep that has not run out.
    pub kept: bool,
}

impl Stored {
    /// An entry without a version or a keep.
    pub fn new(key: String, mode: Mode, sequence: u64, record: Vec<u8>) -> Self {
        Self { key, mode, sequence, record, version: 0, kept: false }
    }
}
