//! Chooses the key of each entry.
//!
//! etcd's index keeps a deleted key until the next compaction, and every read of a queue walks over
//! those of its name. With a new key for each entry, a name would get slower with every grant. So a
//! session uses its keys again, but never one that an unanswered put or delete may still hit.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use lock_core::{
    Mode,
    driver::{
        EntryId,
        util::{label, shrink},
    },
};

use crate::protocol::keep_key_of;

/// A key's id is a hash of the series and a number that is free among its name's entries.
#[derive(Default)]
pub(crate) struct Keys {
    series: RandomState,
    assigned: HashMap<EntryId, Assigned>,
}

/// Those of one name.
#[derive(Default)]
pub(crate) struct Numbers {
    issued: usize,
    returned: Vec<usize>,
}

#[derive(Clone)]
pub(crate) struct Assigned {
    pub(crate) key: String,
    pub(crate) has_keep_key: bool,
    /// Which of the session's leases it is on.
    pub(crate) slot: usize,
    number: usize,
}

impl Numbers {
    pub(crate) fn in_use(&self) -> usize {
        self.issued - self.returned.len()
    }
}

impl Assigned {
    pub(crate) fn keys(&self) -> impl Iterator<Item = String> {
        [self.key.clone()].into_iter().chain(self.has_keep_key.then(|| keep_key_of(&self.key)))
    }
}

impl Keys {
    /// The entry's key under `prefix`, which is the same until [`Self::give_back`].
    pub(crate) fn assign(
        &mut self,
        (entry, mode, has_keep_key): (EntryId, Mode, bool),
        (prefix, numbers): (&str, &mut Numbers),
        take_slot: impl FnOnce() -> usize,
    ) -> &Assigned {
        self.assigned.entry(entry).or_insert_with(|| {
            let number = numbers.returned.pop().unwrap_or(numbers.issued);
            numbers.issued = numbers.issued.max(number + 1);
            // A keep key outlives its entry, so it is never used again.
            let id = if has_keep_key { entry } else { self.series.hash_one(number).into() };
            Assigned {
                key: format!("{prefix}{}", label::of(id, mode)),
                has_keep_key,
                slot: take_slot(),
                number,
            }
        })
    }

    pub(crate) fn of(&self, entry: EntryId) -> Option<&Assigned> {
        self.assigned.get(&entry)
    }

    /// All keys. None of them will be assigned again, since its move may land late.
    pub(crate) fn take_for_moving(&mut self) -> impl Iterator<Item = &Assigned> {
        self.start_new_series();
        self.assigned.values()
    }

    /// Returns the entry's slot.
    pub(crate) fn give_back(&mut self, entry: EntryId, numbers: &mut Numbers) -> Option<usize> {
        let assigned = self.assigned.remove(&entry)?;
        numbers.returned.push(assigned.number);
        shrink(&mut self.assigned);
        Some(assigned.slot)
    }

    /// For when a write may land late. No key that has been assigned so far will be assigned again.
    pub(crate) fn start_new_series(&mut self) {
        self.series = RandomState::new();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assign(keys: &mut Keys, numbers: &mut Numbers, entry: u64) -> String {
        keys.assign((entry.into(), Mode::Exclusive, false), ("locks/a/", numbers), || 0).key.clone()
    }

    #[test]
    fn key_is_used_again_only_after_it_was_given_back_in_the_same_series() {
        let (keys, numbers) = &mut <(Keys, Numbers)>::default();
        let (first, second) = (assign(keys, numbers, 1), assign(keys, numbers, 2));
        assert_ne!(first, second);
        assert_eq!(assign(keys, numbers, 1), first);
        keys.give_back(1.into(), numbers);
        assert_eq!(assign(keys, numbers, 3), first);

        keys.start_new_series();
        keys.give_back(3.into(), numbers);
        assert!(![&first, &second].contains(&&assign(keys, numbers, 4)));
        assert_eq!((assign(keys, numbers, 2), numbers.in_use()), (second, 2));
    }
}
