//! The grant rule: an entry is granted when no exclusive entry is ahead of it, and fewer than its
//! limit (1 if it is exclusive, none if it is shared).
//!
//! Entries only ever join at the back, so an entry that is granted stays granted.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use crate::Mode;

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
/// rule does not grow with the number of holders. `W` is whatever wakes a waiting entry.
#[derive(Debug)]
pub struct Queue<W> {
    modes: BTreeMap<u64, Mode>,
    exclusives: BTreeSet<u64>,
    waiters: BTreeMap<u64, W>,
}

impl<W> Default for Queue<W> {
    fn default() -> Self {
        Self { modes: BTreeMap::new(), exclusives: BTreeSet::new(), waiters: BTreeMap::new() }
    }
}

impl<W> Queue<W> {
    /// Adds an entry.
    pub fn insert(&mut self, sequence: u64, mode: Mode) {
        self.modes.insert(sequence, mode);
        if mode == Mode::Exclusive {
            self.exclusives.insert(sequence);
        }
    }

    /// Removes an entry, and returns its waiter if it has one.
    pub fn remove(&mut self, sequence: u64) -> Option<W> {
        self.modes.remove(&sequence);
        self.exclusives.remove(&sequence);
        self.waiters.remove(&sequence)
    }

    /// Whether the entry is granted; `None` if there is none.
    pub fn is_granted(&self, sequence: u64) -> Option<bool> {
        let mode = *self.modes.get(&sequence)?;
        if self.exclusives.first().is_some_and(|first| *first < sequence) {
            return Some(false);
        }
        let mut ahead = self.modes.range(..sequence);
        let limit = mode.limit();
        Some(limit >= self.modes.len() || ahead.nth(limit.saturating_sub(1)).is_none())
    }

    /// Keeps `waiter` until the entry is granted or removed.
    pub fn wait(&mut self, sequence: u64, waiter: W) {
        self.waiters.insert(sequence, waiter);
    }

    /// Whether the entry has a waiter.
    pub fn is_waiting(&self, sequence: u64) -> bool {
        self.waiters.contains_key(&sequence)
    }

    /// Takes the waiters whose entries are now granted.
    pub fn take_granted(&mut self) -> Vec<W> {
        let last = self.exclusives.first().copied().unwrap_or(u64::MAX);
        let mut granted = Vec::new();
        // Behind a waiter that is refused, only one with a higher limit has a chance.
        let mut refused_limit = 0;
        for (&sequence, _) in self.waiters.range(..=last) {
            let limit = self.modes.get(&sequence).map_or(0, |mode| mode.limit());
            if limit <= refused_limit {
                continue;
            }
            match self.is_granted(sequence) {
                Some(true) => granted.push(sequence),
                _ => refused_limit = limit,
            }
        }
        granted.iter().filter_map(|sequence| self.waiters.remove(sequence)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
            let mut queue = Queue::default();
            for (at, mode) in modes.iter().enumerate() {
                queue.insert(at as u64, *mode);
                queue.wait(at as u64, at);
            }
            assert_eq!(queue.remove(0), Some(0));
            let granted = grants(modes[1..].iter().copied());
            let expected: Vec<usize> = (1..modes.len()).filter(|at| granted[at - 1]).collect();
            assert_eq!(queue.take_granted(), expected, "{modes:?}");
            assert_eq!((queue.take_granted(), queue.is_granted(0)), (Vec::new(), None));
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
