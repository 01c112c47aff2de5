//! Signals, by which a leave wakes the next client. On a server they are the database's own locks,
//! which never decide who holds anything.
//!
//! The connection for requests holds one for each entry. A waiter blocks on its connection for renewals,
//! in turns that are too short to put a renewal at risk.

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

impl Wanted {
    /// The changes for a connection that has `raised`, which is updated as if they had been made.
    pub(crate) fn changes(&self, raised: &mut BTreeSet<u64>) -> Changes {
        let wanted: BTreeSet<u64> = self.0.lock().iter().rev().take(MOST_RAISED).copied().collect();
        let lower = raised.difference(&wanted).copied().collect();
        raised.retain(|id| wanted.contains(id));
        let missing = wanted.into_iter().rev().filter(|id| !raised.contains(id));
        let raise: Vec<u64> = missing.take(RAISED_PER_SCRIPT).collect();
        raised.extend(&raise);
        Changes { raise, lower }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connection_ends_up_with_the_newest_signals_and_no_others() {
        let (wanted, mut raised) = (Wanted(Mutex::new((0..100).collect())), BTreeSet::new());
        while !wanted.changes(&mut raised).raise.is_empty() {}
        assert_eq!(raised, (36..100).collect());
        wanted.0.lock().retain(|id| *id == 50);
        assert_eq!(wanted.changes(&mut raised).lower.len(), 63);
        assert_eq!(raised, [50].into());
    }
}
