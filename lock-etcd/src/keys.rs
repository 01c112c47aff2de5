//! Chooses the key of each entry, and remembers those that a late write may still create.
//!
//! etcd's index keeps a deleted key until the next compaction, and every read of a queue walks over
//! those of its name. With a new key for each entry, a name would get slower with every grant. So a
//! session uses its keys again, but never one that an unanswered put or delete may still hit.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use lock_core::{
    Mode,
    driver::{
        EntryId,
        util::{label, shrink},
    },
};
use tokio::time::Instant;

use crate::protocol::twin_of;

/// Keys in doubt are deleted at every renewal, until there are this many or the first has been for
/// this many TTLs. Then the leases are replaced, since no put can land on one that has expired.
const MAX_IN_DOUBT: usize = 512;
const TTLS_IN_DOUBT: u32 = 30;

/// A key's id is a hash of the series and a number that is free among its name's entries.
#[derive(Default)]
pub(crate) struct Keys {
    series: RandomState,
    numbers: HashMap<String, Numbers>,
    assigned: HashMap<EntryId, Assigned>,
    /// With the time at which each came into doubt.
    in_doubt: HashMap<String, Instant>,
    /// Keys in doubt whose leases have been replaced, and when those have expired.
    fenced: Vec<(String, Instant)>,
}

#[derive(Default)]
struct Numbers {
    issued: usize,
    returned: Vec<usize>,
}

#[derive(Clone)]
pub(crate) struct Assigned {
    pub(crate) key: String,
    pub(crate) has_twin: bool,
    /// Which of the session's leases it is on.
    pub(crate) slot: usize,
    number: usize,
}

impl Assigned {
    pub(crate) fn keys(&self) -> impl Iterator<Item = String> {
        [self.key.clone()].into_iter().chain(self.has_twin.then(|| twin_of(&self.key)))
    }
}

impl Keys {
    /// The entry's key under `prefix`, which is the same until [`Self::give_back`], and how many
    /// entries the session has there.
    pub(crate) fn assign(
        &mut self,
        (entry, mode, has_twin): (EntryId, Mode, bool),
        prefix: &str,
        take_slot: impl FnOnce() -> usize,
    ) -> (Assigned, usize) {
        let numbers = self.numbers.entry(prefix.to_owned()).or_default();
        let assigned = self.assigned.entry(entry).or_insert_with(|| {
            let number = numbers.returned.pop().unwrap_or(numbers.issued);
            numbers.issued = numbers.issued.max(number + 1);
            // A twin outlives its entry, so its key is never used again.
            let reused = EntryId::parse(&format!("{:016x}", self.series.hash_one(number)));
            let id = reused.filter(|_| !has_twin).unwrap_or(entry);
            Assigned {
                key: format!("{prefix}{}", label::of(id, mode)),
                has_twin,
                slot: take_slot(),
                number,
            }
        });
        (assigned.clone(), numbers.issued - numbers.returned.len())
    }

    pub(crate) fn of(&self, entry: EntryId) -> Option<&Assigned> {
        self.assigned.get(&entry)
    }

    /// All keys. None of them will be assigned again, since its move may land late.
    pub(crate) fn take_for_moving(&mut self) -> impl Iterator<Item = &Assigned> {
        self.series = RandomState::new();
        self.assigned.values()
    }

    /// Returns the entry's slot.
    pub(crate) fn give_back(&mut self, entry: EntryId, prefix: &str) -> Option<usize> {
        let assigned = self.assigned.remove(&entry)?;
        if let Some(numbers) = self.numbers.get_mut(prefix) {
            numbers.returned.push(assigned.number);
            if numbers.returned.len() == numbers.issued {
                self.numbers.remove(prefix);
            }
        }
        shrink(&mut self.assigned);
        shrink(&mut self.numbers);
        Some(assigned.slot)
    }

    /// For an entry that is leaving, and to which a write went unanswered. No key that has been
    /// assigned so far will be assigned again.
    pub(crate) fn put_in_doubt(&mut self, entry: EntryId) {
        self.series = RandomState::new();
        for key in self.assigned.get(&entry).into_iter().flat_map(Assigned::keys) {
            self.in_doubt.entry(key).or_insert_with(Instant::now);
        }
    }

    /// Keys that belong to no entry, but may exist. They are safe to delete at any later time.
    pub(crate) fn possible_strays(&mut self) -> Vec<String> {
        self.fenced.retain(|(_, until)| Instant::now() < *until);
        self.in_doubt.keys().chain(self.fenced.iter().map(|(key, _)| key)).cloned().collect()
    }

    pub(crate) fn needs_fence(&self, ttl: Duration) -> bool {
        let is_old = |since: &Instant| since.elapsed() > ttl * TTLS_IN_DOUBT;
        self.in_doubt.len() > MAX_IN_DOUBT || self.in_doubt.values().any(is_old)
    }

    /// The leases have been replaced.
    pub(crate) fn fence(&mut self, ttl: Duration) {
        let until = Instant::now() + ttl * 2;
        self.fenced.extend(std::mem::take(&mut self.in_doubt).into_keys().map(|key| (key, until)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(number: u64) -> EntryId {
        EntryId::parse(&format!("{number:016x}")).unwrap()
    }

    fn assign(keys: &mut Keys, entry: u64) -> String {
        keys.assign((id(entry), Mode::Exclusive, false), "locks/a/", || 0).0.key
    }

    #[test]
    fn key_is_used_again_only_after_it_was_given_back() {
        let mut keys = Keys::default();
        let (first, second) = (assign(&mut keys, 1), assign(&mut keys, 2));
        assert_ne!(first, second);
        assert_eq!(assign(&mut keys, 1), first);
        keys.give_back(id(1), "locks/a/");
        assert_eq!(assign(&mut keys, 3), first);
        assert!(![&first, &second].contains(&&assign(&mut keys, 4)));
        for entry in 2..=4 {
            keys.give_back(id(entry), "locks/a/");
        }
        assert!(keys.numbers.is_empty() && keys.assigned.is_empty());
    }

    #[test]
    fn stray_key_is_never_used_again() {
        let mut keys = Keys::default();
        let (left, stays) = (assign(&mut keys, 1), assign(&mut keys, 2));
        keys.put_in_doubt(id(1));
        keys.give_back(id(1), "locks/a/");
        assert_eq!(keys.possible_strays(), [&*left]);
        assert_ne!(assign(&mut keys, 3), left);
        assert_eq!(keys.of(id(2)).unwrap().key, stays);
    }

    #[tokio::test(start_paused = true)]
    async fn stray_key_is_forgotten_only_after_its_lease_has_expired() {
        let (mut keys, ttl) = (Keys::default(), Duration::from_secs(1));
        assign(&mut keys, 1);
        keys.put_in_doubt(id(1));
        assert!(!keys.needs_fence(ttl));
        tokio::time::advance(ttl * (TTLS_IN_DOUBT + 1)).await;
        assert!(keys.needs_fence(ttl));
        keys.fence(ttl);
        assert!(!keys.needs_fence(ttl) && keys.possible_strays().len() == 1);
        tokio::time::advance(ttl * 2).await;
        assert!(keys.possible_strays().is_empty());
    }
}
