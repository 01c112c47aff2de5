//! What the last listing of a queue still tells. It spares a session's many entries on one name a
//! listing each, which would cost more with every one. There is no I/O here.

use std::collections::BTreeSet;

use lock_core::{Mode, driver::EntryId};

use crate::listing::{Child, Listing};

/// Up to this many nodes are asked for one by one, in a queue that is much longer.
const MAX_PROBES: usize = 32;

#[derive(Default)]
pub(crate) struct Known {
    pub(crate) listing: Listing,
    /// The indexes in it of those that are not known to have gone.
    remaining: BTreeSet<usize>,
    /// Present if no entry up to this number is exclusive; with the most entries that there can be.
    open: Option<(u64, usize)>,
}

impl Known {
    pub(crate) fn new(listing: Listing) -> Self {
        let (count, is_open) = (listing.children.len(), !listing.modes.contains(&Mode::Exclusive));
        let open = listing.children.last().filter(|_| is_open).map(|last| (last.number, count));
        Self { listing, remaining: (0..count).collect(), open }
    }

    /// The entry and all that may still be ahead of it, if those are few and the queue is long.
    /// Entries only join at the back, so an old listing has them all.
    pub(crate) fn few_ahead(&self, id: EntryId, number: u64) -> Option<Vec<Child>> {
        let own =
            self.listing.index_of(id, number).filter(|_| self.remaining.len() > 2 * MAX_PROBES)?;
        let ahead = self.remaining.range(..=own);
        let are_few = ahead.clone().nth(MAX_PROBES).is_none();
        are_few.then(|| ahead.map(|at| self.listing.children[*at].clone()).collect())
    }

    pub(crate) fn has_gone(&mut self, child: &Child) {
        if let Some(index) = child.id.and_then(|id| self.listing.index_of(id, child.number)) {
            self.remaining.remove(&index);
        }
    }

    pub(crate) fn has_no_exclusive(&self) -> bool {
        self.open.is_some()
    }

    /// Whether a new entry in the container with this czxid is granted for certain. The server numbers a
    /// container's children one by one, so nobody else has joined if the number is the next.
    pub(crate) fn grants(&mut self, container: i64, number: u64, mode: Mode) -> bool {
        let Some((through, entries)) = self.open.filter(|_| self.listing.container == container)
        else {
            return false;
        };
        let is_below_limit = match mode {
            Mode::Shared => true,
            Mode::Permit { limit } => u32::try_from(entries).is_ok_and(|entries| entries < limit),
            _ => false,
        };
        let is_granted = is_below_limit && number == through + 1;
        if is_granted {
            self.open = Some((number, entries + 1));
        }
        is_granted
    }
}
