//! The grant rule: an entry is granted when no exclusive entry is ahead of it, and fewer than its
//! limit (1 if it is exclusive, unlimited if it is shared).
//!
//! Entries only ever join at the back, so an entry that is granted stays granted.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::{
    api::Mode,
    proto::{Change, Entry, EntryStatus},
};

/// Which of the entries `ahead` to watch, or `None` if an entry of `mode` is granted. It cannot be
/// granted until one of them has gone.
pub fn blockers(ahead: &[Mode], mode: Mode) -> Option<Range<usize>> {
    match ahead.len().checked_sub(mode.limit()) {
        Some(nearest) => Some(nearest..ahead.len()),
        None => ahead.iter().rposition(|mode| *mode == Mode::Exclusive).map(|at| at..at + 1),
    }
}

/// For each entry of a queue, whether it is granted.
pub(crate) fn grants(queue: impl IntoIterator<Item = Mode>) -> Vec<bool> {
    let mut open = true;
    let grant = |(ahead, mode): (usize, Mode)| {
        let granted = open && ahead < mode.limit();
        open &= mode != Mode::Exclusive;
        granted
    };
    queue.into_iter().enumerate().map(grant).collect()
}

/// A name's entries by sequence, for a driver that keeps a queue in memory. The cost of applying the
/// rule does not grow with the number of holders.
#[derive(Debug, Default)]
pub struct Order {
    modes: BTreeMap<u64, Mode>,
    exclusives: BTreeSet<u64>,
}

impl Order {
    /// Adds an entry.
    pub fn insert(&mut self, sequence: u64, mode: Mode) {
        self.modes.insert(sequence, mode);
        if mode == Mode::Exclusive {
            self.exclusives.insert(sequence);
        }
    }

    /// Removes an entry.
    pub fn remove(&mut self, sequence: u64) {
        self.modes.remove(&sequence);
        self.exclusives.remove(&sequence);
    }

    /// Whether the entry with this sequence is granted.
    pub fn status(&self, sequence: u64) -> EntryStatus {
        let Some(limit) = self.modes.get(&sequence).map(|mode| mode.limit()) else {
            return EntryStatus::Gone;
        };
        let is_blocked = self.exclusives.first().is_some_and(|first| *first < sequence)
            || limit < self.modes.len() && self.modes.range(..sequence).nth(limit - 1).is_some();
        if is_blocked { EntryStatus::Waiting } else { EntryStatus::Granted }
    }

    /// The news for `waiting`, if any of them is granted or gone.
    pub fn change(&self, waiting: &[Entry]) -> Option<Change> {
        // Behind an entry that waits, only one with a higher limit has a chance.
        let (mut granted, mut blocker) = (Vec::new(), (u64::MAX, 0));
        for entry in waiting {
            let (sequence, limit) = (entry.sequence(), entry.mode.limit());
            if sequence > blocker.0 && limit <= blocker.1 && self.modes.contains_key(&sequence) {
                continue;
            }
            match self.status(sequence) {
                EntryStatus::Granted => granted.push(entry.id),
                EntryStatus::Gone => return Some(Change::Check(vec![entry.id])),
                _ => blocker = (sequence, limit),
            }
        }
        (!granted.is_empty()).then_some(Change::Granted(granted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Position;

    const MODES: [Mode; 5] = [
        Mode::Exclusive,
        Mode::Shared,
        Mode::Permit { limit: 1 },
        Mode::Permit { limit: 2 },
        Mode::Permit { limit: 3 },
    ];

    fn short_queues() -> Vec<Vec<Mode>> {
        let queues: Vec<Vec<Mode>> = (1..=6)
            .flat_map(|len| (0..5usize.pow(len)).map(move |n| (len, n)))
            .map(|(len, n)| (0..len).map(|at| MODES[n / 5usize.pow(at) % 5]).collect())
            .collect();
        assert_eq!(queues.len(), 19_530);
        queues
    }

    #[test]
    fn holders_never_conflict_and_the_first_always_holds() {
        for queue in short_queues() {
            let granted = grants(queue.clone());
            let holders: Vec<Mode> =
                queue.iter().zip(&granted).filter(|(_, held)| **held).map(|(m, _)| *m).collect();
            assert!(granted[0], "{queue:?}");
            assert!(holders.len() == 1 || !holders.contains(&Mode::Exclusive), "{queue:?}");
            assert!(holders.iter().any(|mode| holders.len() <= mode.limit()), "{queue:?}");
            for (at, mode) in queue.iter().enumerate() {
                assert_eq!(blockers(&queue[..at], *mode).is_none(), granted[at], "{queue:?}");
            }
        }
    }

    #[test]
    fn queue_in_memory_applies_the_same_rule() {
        for modes in short_queues() {
            let mut order = Order::default();
            let entry = |(at, mode): (u64, &Mode)| {
                order.insert(at, *mode);
                Entry { position: Some(Position::new(at)), ..Entry::for_test(at, *mode) }
            };
            let waiting: Vec<_> = (0..).zip(&modes).map(entry).collect();
            order.remove(0);
            let granted = waiting[1..].iter().zip(grants(modes[1..].iter().copied()));
            let ids: Vec<_> = granted.filter(|(_, is)| *is).map(|(entry, _)| entry.id).collect();
            let expected = (!ids.is_empty()).then_some(Change::Granted(ids));
            assert_eq!(order.change(&waiting[1..]), expected, "{modes:?}");
            assert_eq!(order.change(&waiting), Some(Change::Check(vec![waiting[0].id])));
        }
    }

    #[test]
    fn no_departure_misses_a_wake_up_or_undoes_a_grant() {
        for queue in short_queues() {
            let (mode, ahead) = queue.split_last().unwrap();
            let watched = blockers(ahead, *mode);
            for leaving in 0..1 << ahead.len() {
                let left = |at: usize| leaving >> at & 1 == 1;
                let rest: Vec<Mode> =
                    (0..ahead.len()).filter(|at| !left(*at)).map(|at| ahead[at]).collect();
                let granted = blockers(&rest, *mode).is_none();
                match watched.clone() {
                    None => assert!(granted, "{queue:?}"),
                    Some(mut watched) => assert!(!granted || watched.any(left), "{queue:?}"),
                }
            }
        }
    }
}
