//! A name's queue as it was at one revision, and the grant rule on it. There is no I/O here.

use std::collections::BTreeMap;

use etcd_client::{Event, EventType};
use foldhash::HashMap;
use lock_core::{Mode, driver::rule};

use crate::protocol::{Snapshot, mode_of, sequence_of};

/// How many entries before its turn a waiter starts to follow every change. That must last for the
/// two round trips which this takes.
const LEAD: usize = 3;
/// Up to this length, telling every waiter of every change costs less than the requests for gates.
const LONG_QUEUE: usize = 40;
/// A gate of many keys is worth its watches only with this many times as many entries ahead.
const ENTRIES_PER_GATE_KEY: usize = 3;

/// `W` wakes a waiter.
pub(crate) struct View<W> {
    prefix: String,
    pub(crate) revision: i64,
    sequences: HashMap<Vec<u8>, u64>,
    /// Keys that were created together are one entry, until the last of them has gone.
    entries: BTreeMap<u64, (Mode, Vec<Vec<u8>>)>,
    pub(crate) queue: rule::Queue<W>,
    /// How many of these entries stay between a waiter and its gate.
    lead: usize,
}

impl<W> View<W> {
    pub(crate) fn new(prefix: &str, snapshot: &Snapshot) -> Self {
        let (sequences, entries, queue) = Default::default();
        let mut view = Self {
            prefix: prefix.to_owned(),
            revision: snapshot.revision,
            sequences,
            entries,
            queue,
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

    /// Applies the events of whole revisions. Returns the waiters whose own entries have gone.
    pub(crate) fn apply(&mut self, events: &[Event]) -> Vec<W> {
        let (known, mut gone) = (self.revision, Vec::new());
        for event in events {
            let Some(kv) = event.kv().filter(|kv| kv.mod_revision() > known) else { continue };
            self.revision = kv.mod_revision();
            match event.event_type() {
                EventType::Put => self.add(kv.key(), sequence_of(kv)),
                EventType::Delete => gone.extend(self.remove(kv.key())),
            }
        }
        gone
    }

    /// For a waiter far back in a long queue: keys, with their sequences, of which one must go before
    /// it can be near. Until then it need not hear of any other change.
    pub(crate) fn gate(&self, sequence: u64, mode: Mode) -> Option<Vec<(Vec<u8>, u64)>> {
        let ahead = || self.entries.range(..sequence);
        let keys =
            if let Mode::Permit { limit } = mode { usize::try_from(limit).ok()? } else { 1 };
        let far = keys.saturating_mul(ENTRIES_PER_GATE_KEY).max(2 * LEAD);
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
        self.queue.insert(sequence, *mode);
    }

    fn remove(&mut self, key: &[u8]) -> Option<W> {
        let sequence = self.sequences.remove(key)?;
        let (_, keys) = self.entries.get_mut(&sequence)?;
        keys.retain(|other| other != key);
        if !keys.is_empty() {
            return None;
        }
        self.entries.remove(&sequence);
        self.queue.remove(sequence)
    }
}
