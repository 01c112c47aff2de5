//! The requests that wait for a name, and which of them may have an entry on the server.

use std::collections::{BTreeMap, BTreeSet};

use super::event::{EntryKind, RequestId};
use crate::proto::EntryId;

/// How many waiting requests may have an entry. The rest wait in the backlog, so that the cost of a
/// grant does not grow with the crowd. A token has eight bits for the turn, so one fair entry can
/// stand for all of them.
const SLOTS: usize = 256;
/// The backlog moves up only once this many slots are free, or a crowd would end up with an entry for
/// each request.
const REFILL: usize = 128;
/// The same while an entry makes local hand-overs, when more slots are about to come free.
const REFILL_IN_HAND_OVER: usize = 240;

pub(super) struct Waiter {
    pub(super) kind: EntryKind,
    pub(super) entry: Option<EntryId>,
}

/// Each waiter is in exactly one of `backlog`, `unfair` and an entry's members.
#[derive(Default)]
pub(super) struct Requests {
    pub(super) waiters: BTreeMap<RequestId, Waiter>,
    backlog: BTreeSet<RequestId>,
    pub(super) unfair: BTreeSet<RequestId>,
    /// Waiters that are to be refused as soon as the server shows a blocker.
    pub(super) cannot_wait: BTreeSet<RequestId>,
    /// The last request that was made, whether or not it still waits.
    pub(super) newest: RequestId,
}

impl Requests {
    pub(super) fn insert(&mut self, request: RequestId, kind: EntryKind) {
        let waiting = if kind == EntryKind::Unfair { &mut self.unfair } else { &mut self.backlog };
        waiting.insert(request);
        self.newest = self.newest.max(request);
        self.waiters.insert(request, Waiter { kind, entry: None });
    }

    /// The caller takes it out of its entry's members.
    pub(super) fn remove(&mut self, request: RequestId) -> Option<Waiter> {
        for set in [&mut self.backlog, &mut self.unfair, &mut self.cannot_wait] {
            set.remove(&request);
        }
        self.waiters.remove(&request)
    }

    pub(super) fn first_in_backlog(&self) -> Option<(RequestId, &EntryKind)> {
        let first = *self.backlog.first()?;
        Some((first, &self.waiters.get(&first)?.kind))
    }

    /// Takes the members of a new entry from the backlog: the first request, and if that is fair, the
    /// fair ones behind it that have a slot.
    pub(super) fn take_members(&mut self, entry: EntryId) -> BTreeSet<RequestId> {
        let mut members = BTreeSet::new();
        while let Some(request) = self.backlog.pop_first()
            && let Some(waiter) = self.waiters.get_mut(&request)
        {
            waiter.entry = Some(entry);
            members.insert(request);
            let is_fair = waiter.kind == EntryKind::Fair;
            let is_next_fair = matches!(self.first_in_backlog(), Some((_, EntryKind::Fair)));
            if !is_fair || !is_next_fair || self.free_slots() == 0 {
                break;
            }
        }
        members
    }

    /// Returns the members of an entry that has ended to the backlog, in their old order.
    pub(super) fn put_back(&mut self, members: BTreeSet<RequestId>) {
        for request in members {
            self.backlog.insert(request);
            if let Some(waiter) = self.waiters.get_mut(&request) {
                waiter.entry = None;
            }
        }
    }

    /// Whether the backlog waits for free slots.
    pub(super) fn is_full(&self, is_handing_over: bool) -> bool {
        let refill = if is_handing_over { REFILL_IN_HAND_OVER } else { REFILL };
        self.free_slots() < self.backlog.len().clamp(1, refill)
    }

    /// Whether the backlog is long enough for an entry, without waiting for more.
    pub(super) fn has_crowd(&self) -> bool {
        self.backlog.len() >= REFILL
    }

    fn free_slots(&self) -> usize {
        SLOTS.saturating_sub(self.waiters.len() - self.backlog.len() - self.unfair.len())
    }
}
