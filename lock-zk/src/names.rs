//! What a session knows of the names that it uses: their entries, the size of their paths, and which
//! containers to remove.

use std::{
    collections::{HashMap, hash_map},
    sync::Arc,
    time::Duration,
};

use lock_core::{
    Error, ErrorKind, Result,
    driver::{EntryId, util::shrink},
};
use tokio::{sync::Mutex, time::Instant};

use crate::reader::QueueReader;

/// The server logs all of a session's paths in one record when the session ends, and cannot start
/// again if that record is above 2 MiB. A member with a stricter limit takes 1 MiB.
const MAX_PATH_BYTES: usize = 896 * 1024;
/// A container is kept this long after its last entry, in case the name is used again.
pub(crate) const IDLE_TIME: Duration = Duration::from_millis(40);
/// How often, with doubling pauses, to try to remove a container that others still use.
const REMOVAL_ATTEMPTS: u32 = 8;

#[derive(Default)]
pub(crate) struct Names {
    by_name: HashMap<String, Name>,
    /// The bytes of each entry's path.
    entries: HashMap<EntryId, usize>,
    path_bytes: usize,
    /// The names without entries, and when to forget each.
    idle: HashMap<String, Instant>,
}

#[derive(Default)]
struct Name {
    entries: usize,
    /// Whether this session made the container. The server reaps only 10,000 a minute, so with a new
    /// name each time they would pile up.
    is_ours: bool,
    failed_removals: u32,
    reader: Arc<QueueReader>,
    in_batch: Arc<Mutex<()>>,
}

/// What a join needs to know of its name.
pub(crate) struct Usage {
    /// The session has not used the name lately, so its container is likely to be missing.
    pub(crate) is_new: bool,
    pub(crate) entries: usize,
    pub(crate) reader: Arc<QueueReader>,
    /// Locked while an entry of the name joins in a batch, so that later ones do not overtake it.
    pub(crate) in_batch: Arc<Mutex<()>>,
}

impl Names {
    /// Counts the entry, unless it is counted already.
    pub(crate) fn add(&mut self, name: &str, id: EntryId, path: &str) -> Result<Usage> {
        let (bytes, count) = (size_of::<u32>() + path.len(), self.entries.len());
        let is_new = !self.by_name.contains_key(name);
        let is_counted = self.entries.contains_key(&id);
        if !is_counted && self.path_bytes + bytes > MAX_PATH_BYTES {
            let message = format!(
                "this client's {count} entries are as many as one ZooKeeper session can safely have; \
                 release some, or use more clients"
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        let known = self.by_name.entry(name.to_owned()).or_default();
        if !is_counted {
            self.entries.insert(id, bytes);
            self.path_bytes += bytes;
            self.idle.remove(name);
            (known.entries, known.failed_removals) = (known.entries + 1, 0);
        }
        let (reader, in_batch) = (known.reader.clone(), known.in_batch.clone());
        Ok(Usage { is_new, entries: known.entries, reader, in_batch })
    }

    pub(crate) fn remove(&mut self, name: &str, id: EntryId) {
        let (Some(bytes), Some(known)) = (self.entries.remove(&id), self.by_name.get_mut(name))
        else {
            return;
        };
        self.path_bytes -= bytes;
        known.entries -= 1;
        if known.entries == 0 {
            self.idle.insert(name.to_owned(), Instant::now() + IDLE_TIME);
        }
        shrink(&mut self.entries);
    }

    pub(crate) fn reader(&self, name: &str) -> Arc<QueueReader> {
        self.by_name.get(name).map(|known| known.reader.clone()).unwrap_or_default()
    }

    pub(crate) fn created_container(&mut self, name: &str) {
        if let Some(known) = self.by_name.get_mut(name) {
            known.is_ours = true;
        }
    }

    pub(crate) fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Forgets the idle names that are due, or all. Returns those whose containers are to be
    /// removed, and how often that has failed.
    pub(crate) fn take_idle(&mut self, all: bool) -> Vec<(String, u32)> {
        let (now, mut ours) = (Instant::now(), Vec::new());
        for (name, _) in self.idle.extract_if(|_, due| all || *due <= now) {
            if let Some(known) = self.by_name.remove(&name).filter(|known| known.is_ours) {
                ours.push((name, known.failed_removals));
            }
        }
        shrink(&mut self.idle);
        shrink(&mut self.by_name);
        ours
    }

    /// Has a container that could not be removed tried again. In the end it is left to the server.
    pub(crate) fn retry_removal(&mut self, name: String, failed_removals: u32) {
        match self.by_name.entry(name) {
            hash_map::Entry::Occupied(mut in_use) => in_use.get_mut().is_ours = true,
            hash_map::Entry::Vacant(_) if failed_removals >= REMOVAL_ATTEMPTS => {}
            hash_map::Entry::Vacant(unused) => {
                self.idle.insert(
                    unused.key().clone(),
                    Instant::now() + IDLE_TIME * (1 << failed_removals),
                );
                unused.insert(Name { is_ours: true, failed_removals, ..Name::default() });
            }
        }
    }
}
