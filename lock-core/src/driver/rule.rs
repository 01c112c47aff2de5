//! The grant rule: an entry is granted when no exclusive entry is ahead of it, and fewer than its
//! limit (1 if it is exclusive, none if it is shared).
//!
//! Entries only ever join at the back, so an entry that is granted stays granted.

use std::ops::Range;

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
