//! A name's queue as it was at one revision, and the grant rule on it. There is no I/O here.

use std::collections::BTreeMap;

use etcd_client::{Event, EventType};
use foldhash::HashMap;
use lock_core::{Mode, driver::rule};

use crate::protocol::{Snapshot, mode_of, sequence_of};

/// How many entries before its turn a waiter starts to follow every change. That must last for the
/// two round trips which this takes.
const LEAD: usize = 3;
/// Up to this length, telling every waiter of every change costs less than the requests to watch single keys.
const LONG_QUEUE: usize = 40;
/// Many single keys are worth their watches only with this many times as many entries ahead.
const ENTRIES_PER_WATCHED_KEY: usize = 3;

pub(crate) struct View {
    prefix: String,
    pub(crate) revision: i64,
    sequences: HashMap<Vec<u8>, u64>,
    /// Keys that were created together are one entry, until the last of them has gone.
    entries: BTreeMap<u64, (Mode, Vec<Vec<u8>>)>,
    pub(crate) order: rule::Order,
    /// How many of these entries stay between a waiter and the keys that it watches.
    lead: usize,
}

impl View {
    pub(crate) fn new(prefix: &str, snapshot: &Snapshot) -> Self {
        let (sequences, entries, order) = Default::default();
        let mut view = Self {
            prefix: prefix.to_owned(),
            revision: snapshot.revision,
            sequences,
            entries,
            order,
            // Between the entries of a sample there are others already.
            lead: if snapshot.is_sample { 0 } else { LEAD },
        };
        for kv in &snapshot.keys {
            view.add(kv.key(), sequence_of(kv));
        }
        view
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Applies the events of whole revisions. Returns how many were deletions.
    pub(crate) fn apply(&mut self, events: &[Event]) -> usize {
        let (known, mut deletions) = (self.revision, 0);
        for event in events {
            let Some(kv) = event.kv().filter(|kv| kv.mod_revision() > known) else { continue };
            self.revision = kv.mod_revision();
            match event.event_type() {
                EventType::Put => self.add(kv.key(), sequence_of(kv)),
                EventType::Delete => {
                    self.remove(kv.key());
                    deletions += 1;
                }
            }
        }
        deletions
    }

    /// For a waiter far back in a long queue: keys, with their sequences, of which one must go before
    /// it can be near. Until then it need not hear of any other change.
    pub(crate) fn far_blockers(&self, sequence: u64, mode: Mode) -> Option<Vec<(Vec<u8>, u64)>> {
        let ahead = || self.entries.range(..sequence);
        let keys =
            if let Mode::Permit { limit } = mode { usize::try_from(limit).ok()? } else { 1 };
        let far = keys.saturating_mul(ENTRIES_PER_WATCHED_KEY).max(2 * LEAD);
        if self.len() <= far.max(LONG_QUEUE) || ahead().nth(far).is_none() {
            return None;
        }
        let modes: Vec<Mode> = ahead().map(|(_, (mode, _))| *mode).collect();
        let blockers = rule::blockers(&modes[..modes.len() - self.lead], mode)?;
        let entries = ahead().skip(blockers.start).take(blockers.len());
        entries.map(|(sequence, (_, keys))| Some((keys.last()?.clone(), *sequence))).collect()
    }

    fn add(&mut self, key: &[u8], sequence: u64) {
        if self.sequences.contains_key(key) {
            return;
        }
        self.sequences.insert(key.to_vec(), sequence);
        let own_mode = mode_of(&self.prefix, key);
        let (mode, keys) = self.entries.entry(sequence).or_insert((own_mode, Vec::new()));
        if *mode != own_mode {
            *mode = Mode::Exclusive;
        }
        keys.push(key.to_vec());
        self.order.insert(sequence, *mode);
    }

    fn remove(&mut self, key: &[u8]) {
        let Some(sequence) = self.sequences.remove(key) else { return };
        let Some((_, keys)) = self.entries.get_mut(&sequence) else { return };
        keys.retain(|other| other != key);
        if keys.is_empty() {
            self.entries.remove(&sequence);
            self.order.remove(sequence);
        }
    }
}
