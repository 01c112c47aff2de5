//! Signals, by which a leave wakes the next client. On a server they are the database's own locks,
//! which never decide who holds anything.
//!
//! The connection for requests holds one for each entry. A waiter blocks on its connection for renewals,
//! in rounds that are too short to put a renewal at risk.

use std::collections::BTreeSet;

use parking_lot::Mutex;

/// PostgreSQL's lock table has room for this many for each connection. The newest entries get them.
const MOST_RAISED: usize = 64;
/// Of a burst of entries, most are gone before anyone could wait for them. The rest follow later.
const RAISED_PER_SCRIPT: usize = 4;

/// How many signals a session waits for at once. The names beyond these poll.
pub(crate) const MOST_AWAITED: usize = 32;

/// The signals that a connection should have raised.
#[derive(Default)]
pub(crate) struct Wanted(pub(crate) Mutex<BTreeSet<u64>>);

/// What to do before a script, and after it.
#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) raise: Vec<u64>,
    pub(crate) lower: Vec<u64>,
}

/// The signals that a connection has raised, or `None` if it must do without any.
pub(crate) struct Raised(Mutex<Option<BTreeSet<u64>>>);

impl Raised {
    pub(crate) fn new(has_signals: bool) -> Self {
        Self(Mutex::new(has_signals.then(BTreeSet::new)))
    }

    /// The changes for the next script. From now on they count as made.
    pub(crate) fn changes(&self, wanted: &Wanted) -> Changes {
        let Some(raised) = &mut *self.0.lock() else { return Changes::default() };
        let wanted: BTreeSet<u64> =
            wanted.0.lock().iter().rev().take(MOST_RAISED).copied().collect();
        let lower = raised.difference(&wanted).copied().collect();
        raised.retain(|id| wanted.contains(id));
        let missing = wanted.into_iter().rev().filter(|id| !raised.contains(id));
        let raise: Vec<u64> = missing.take(RAISED_PER_SCRIPT).collect();
        raised.extend(&raise);
        Changes { raise, lower }
    }

    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn has_signals(&self) -> bool {
        self.0.lock().is_some()
    }

    /// After a script has failed, it is not known which of its changes were made. Returns the SQL that ends
    /// its transaction, and `lower_all` if there are signals.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn reset(&self, lower_all: &str) -> Vec<String> {
        let lower = self.0.lock().as_mut().map(BTreeSet::clear).map(|()| lower_all);
        ["ROLLBACK"].into_iter().chain(lower).map(str::to_owned).collect()
    }

    #[cfg(feature = "postgres")]
    pub(crate) fn do_without(&self) {
        *self.0.lock() = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connection_ends_up_with_the_newest_signals_and_no_others() {
        let (wanted, raised) = (Wanted(Mutex::new((0..100).collect())), Raised::new(true));
        while !raised.changes(&wanted).raise.is_empty() {}
        assert_eq!(*raised.0.lock(), Some((36..100).collect()));
        wanted.0.lock().retain(|id| *id == 50);
        assert_eq!(raised.changes(&wanted).lower.len(), 63);
        assert_eq!(*raised.0.lock(), Some([50].into()));
    }
}
