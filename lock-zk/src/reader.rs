//! Spares a session's many entries on one name a listing each, which would cost more with every one.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use lock_core::{Mode, Result, driver::EntryId};
use parking_lot::Mutex;

use crate::listing::{Child, Listing};

/// Up to this many nodes are asked for one by one, in a queue that is much longer.
const MAX_PROBES: usize = 32;

#[derive(Default)]
pub(crate) struct QueueReader {
    /// How many listings have been started.
    started: AtomicU64,
    /// The last listing, and its number. It is locked while the next is under way.
    last: tokio::sync::Mutex<(u64, Arc<Listing>)>,
    open: Mutex<Option<OpenQueue>>,
    /// The last listing, and the positions in it of those that are not known to have gone.
    remaining: Mutex<(Arc<Listing>, BTreeSet<usize>)>,
}

/// A queue is known to have no exclusive entry up to a number, and at most so many entries.
struct OpenQueue {
    container: i64,
    through: u64,
    entries: usize,
}

impl QueueReader {
    /// A listing that was started after this call. Callers that come together share one.
    pub(crate) async fn list<E>(
        &self,
        list: impl Future<Output = Result<Listing, E>>,
    ) -> Result<Arc<Listing>, E> {
        let too_old = self.started.load(Relaxed);
        let mut last = self.last.lock().await;
        if last.0 <= too_old {
            let number = self.started.fetch_add(1, Relaxed) + 1;
            let listing = list.await?;
            let is_open = !listing.modes.contains(&Mode::Exclusive);
            *self.open.lock() = listing.children.last().filter(|_| is_open).map(|last| OpenQueue {
                container: listing.container,
                through: last.number,
                entries: listing.children.len(),
            });
            *last = (number, Arc::new(listing));
            *self.remaining.lock() = (last.1.clone(), (0..last.1.children.len()).collect());
        }
        Ok(last.1.clone())
    }

    /// The entry and all that may still be ahead of it, if those are few and the queue is long.
    /// Entries only join at the back, so an old listing has them all.
    pub(crate) fn few_ahead(&self, id: EntryId, number: u64) -> Option<Vec<Child>> {
        let (listing, remaining) = &*self.remaining.lock();
        let own = listing.position(id, number).filter(|_| remaining.len() > 2 * MAX_PROBES)?;
        let positions = remaining.range(..=own);
        positions
            .clone()
            .nth(MAX_PROBES)
            .is_none()
            .then(|| positions.map(|at| listing.children[*at].clone()).collect())
    }

    pub(crate) fn has_gone(&self, child: &Child) {
        let (listing, remaining) = &mut *self.remaining.lock();
        if let Some(position) = child.id.and_then(|id| listing.position(id, child.number)) {
            remaining.remove(&position);
        }
    }

    /// Whether a new entry is granted for certain, without a listing. The server numbers a
    /// container's children one by one, so nobody else has joined if the number is the next.
    pub(crate) fn grants(&self, container: i64, number: u64, mode: Mode) -> bool {
        let mut open = self.open.lock();
        let Some(open) = open.as_mut().filter(|open| open.container == container) else {
            return false;
        };
        let has_room = match mode {
            Mode::Shared => true,
            Mode::Permit { limit } => {
                u32::try_from(open.entries).is_ok_and(|entries| entries < limit)
            }
            _ => false,
        };
        if !has_room || number > open.through + 1 {
            return false;
        }
        if number > open.through {
            (open.through, open.entries) = (number, open.entries + 1);
        }
        true
    }
}
