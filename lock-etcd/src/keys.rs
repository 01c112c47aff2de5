//! Chooses the key of each entry.
//!
//! etcd's index keeps a deleted key until the next compaction, and every read of a queue walks over
//! those of its name. With a new key for each entry, a name would get slower with every grant. So a
//! session uses its keys again, but never one that an unanswered put or delete may still hit.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
};

use lock_core::{
    Mode,
    driver::{
        EntryId,
        support::{label, shrink},
    },
};

/// A key's id is a hash of the lease, the series and a number that is free among its name's entries.
pub(crate) struct Keys {
    lease: i64,
    series: RandomState,
    numbers: HashMap<String, Numbers>,
    assigned: HashMap<EntryId, Assigned>,
}

#[derive(Default)]
struct Numbers {
    issued: usize,
    returned: Vec<usize>,
}

struct Assigned {
    key: String,
    number: usize,
}

impl Keys {
    pub(crate) fn new(lease: i64) -> Self {
        let (series, numbers, assigned) = Default::default();
        Self { lease, series, numbers, assigned }
    }

    /// The entry's key under `prefix`, which is the same until [`Self::give_back`].
    pub(crate) fn assign(&mut self, entry: EntryId, prefix: &str, mode: Mode) -> String {
        let assigned = self.assigned.entry(entry).or_insert_with(|| {
            let numbers = self.numbers.entry(prefix.to_owned()).or_default();
            let number = numbers.returned.pop().unwrap_or(numbers.issued);
            numbers.issued = numbers.issued.max(number + 1);
            let id = self.series.hash_one((self.lease, number));
            Assigned { key: format!("{prefix}{id:016x}-{}", label::mode_code(mode)), number }
        });
        assigned.key.clone()
    }

    pub(crate) fn of(&self, entry: EntryId) -> Option<String> {
        Some(self.assigned.get(&entry)?.key.clone())
    }

    pub(crate) fn give_back(&mut self, entry: EntryId, prefix: &str) {
        let assigned = self.assigned.remove(&entry);
        if let (Some(assigned), Some(numbers)) = (assigned, self.numbers.get_mut(prefix)) {
            numbers.returned.push(assigned.number);
            if numbers.returned.len() == numbers.issued {
                self.numbers.remove(prefix);
            }
        }
        shrink(&mut self.assigned);
        shrink(&mut self.numbers);
    }

    /// No key that has been assigned so far will be assigned again.
    pub(crate) fn start_new_series(&mut self) {
        self.series = RandomState::new();
    }

    /// Those of `found` that belong to no entry. They are safe to delete at any later time.
    pub(crate) fn strays(&mut self, found: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let assigned: HashSet<_> = self.assigned.values().map(|one| one.key.as_bytes()).collect();
        let strays: Vec<_> =
            found.iter().filter(|key| !assigned.contains(&key[..])).cloned().collect();
        if !strays.is_empty() {
            self.start_new_series();
        }
        strays
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(number: u64) -> EntryId {
        EntryId::parse(&format!("{number:016x}")).unwrap()
    }

    fn assign(keys: &mut Keys, entry: u64) -> String {
        keys.assign(id(entry), "locks/a/", Mode::Exclusive)
    }

    #[test]
    fn key_is_used_again_only_after_it_was_given_back() {
        let mut keys = Keys::new(1);
        let (first, second) = (assign(&mut keys, 1), assign(&mut keys, 2));
        assert_ne!(first, second);
        assert_eq!(assign(&mut keys, 1), first);
        keys.give_back(id(1), "locks/a/");
        assert_eq!(assign(&mut keys, 3), first);
        assert!(![&first, &second].contains(&&assign(&mut keys, 4)));
        (2..=4).for_each(|entry| keys.give_back(id(entry), "locks/a/"));
        assert!(keys.numbers.is_empty() && keys.assigned.is_empty());
    }

    #[test]
    fn stray_key_is_never_used_again() {
        let mut keys = Keys::new(1);
        let (left, stays) = (assign(&mut keys, 1), assign(&mut keys, 2));
        keys.give_back(id(1), "locks/a/");
        let found = [&left, &stays].map(|key| key.clone().into_bytes());
        assert_eq!(keys.strays(&found), [left.as_bytes()]);
        assert_ne!(assign(&mut keys, 3), left);
        assert_eq!(keys.of(id(2)), Some(stays));
    }
}
