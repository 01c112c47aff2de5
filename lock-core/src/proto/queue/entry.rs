//! All that the client knows of one entry, and when it needs its next operation.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use super::event::{Action, EntryKind, RequestId, SessionInfo, Terms, busy};
use crate::{
    api::{ErrorKind, Result, Token},
    proto::{Entry, EntryId, Progress, Record},
    system::wall_clock,
};

/// How long an entry is handed on without word from the server. Past it an unfair entry leaves, and
/// a fair one asks first, so that a holder that hung and was evicted hands nothing on.
const LOCAL_HAND_OVER_TIME: Duration = Duration::from_millis(5);
/// For this long after its grant, an entry does not tell the server of local hand-overs. If the holds
/// are brief, it has left by then, which saves the next client a round trip of waiting.
const FIRST_UPDATE_DELAY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The server has not yet said whether the entry must wait.
    Joining,
    Waiting,
    /// The server has granted it, and its keep must be written before a guard goes out.
    Keeping,
    Granted {
        first_token: Token,
        confirmed_at: Instant,
    },
    /// `is_retry`: a leave went unanswered. `has_guard`: the entry was revoked under a guard.
    Leaving {
        is_retry: bool,
        has_guard: bool,
    },
    /// It has left, but may be on the server all the same, so the leave is repeated now and then.
    Left {
        since: Instant,
    },
}

/// A caller that is answered once the server has heard that its request has gone.
pub(super) enum PendingReply {
    Release(RequestId),
    Refusal(RequestId),
}

impl PendingReply {
    pub(super) fn answer(self, outcome: &Result<()>) -> Action {
        match (self, outcome) {
            (Self::Release(request), _) => Action::Confirm { request, outcome: outcome.clone() },
            (Self::Refusal(request), Err(error)) if error.kind() != ErrorKind::Lost => {
                Action::Refuse { request, error: error.clone() }
            }
            (Self::Refusal(request), _) => Action::Refuse { request, error: busy() },
        }
    }
}

pub(super) struct LocalEntry {
    /// The part that the driver sees.
    pub(super) entry: Entry,
    pub(super) kind: EntryKind,
    pub(super) phase: Phase,
    /// The requests still to be granted. Unfair ones stay with the queue.
    pub(super) members: BTreeSet<RequestId>,
    /// How many guards it has given out.
    pub(super) turns: usize,
    /// The request whose guard is out, and since when.
    pub(super) holder: Option<(RequestId, Instant)>,
    pub(super) pending: Vec<PendingReply>,
    /// What the record on the server says.
    pub(super) written: Progress,
    /// What the last update said.
    pub(super) sent: Progress,
    /// How many of `pending` were there when that update was sent, and so can go out on its answer.
    pub(super) replies_covered: usize,
    pub(super) first_sent: Option<Instant>,
    /// When it was last answered, or after a failure when to try again.
    pub(super) not_before: Instant,
    /// When to ask the server for its status.
    pub(super) check_at: Option<Instant>,
    /// When to write the time of the grant into its record.
    pub(super) update_at: Option<Instant>,
    pub(super) max_hold_at: Option<Instant>,
    /// Requests after this one were made when the entry had begun to leave.
    pub(super) newest_request_at_leave: RequestId,
}

impl LocalEntry {
    pub(super) fn new(entry: Entry, kind: EntryKind, now: Instant) -> Self {
        Self {
            entry,
            kind,
            phase: Phase::Joining,
            members: BTreeSet::new(),
            turns: 0,
            holder: None,
            pending: Vec::new(),
            written: Progress::default(),
            sent: Progress::default(),
            replies_covered: 0,
            first_sent: None,
            not_before: now,
            check_at: None,
            update_at: None,
            max_hold_at: None,
            newest_request_at_leave: 0,
        }
    }

    pub(super) fn is_live(&self) -> bool {
        !matches!(self.phase, Phase::Leaving { .. } | Phase::Left { .. })
    }

    /// Whether the server has shown that the entry's members must wait.
    pub(super) fn blocks_its_members(&self) -> bool {
        matches!(self.phase, Phase::Waiting | Phase::Granted { .. })
    }

    /// The token of the next guard, if the entry may give one out now.
    pub(super) fn token_to_grant(&self, now: Instant) -> Option<Token> {
        let Phase::Granted { first_token, confirmed_at } = self.phase else { return None };
        let needs_proof = self.turns > 0 && now - confirmed_at >= LOCAL_HAND_OVER_TIME;
        if self.holder.is_some() || needs_proof {
            return None;
        }
        Some(first_token.at_turn(u8::try_from(self.turns).ok()?))
    }

    /// Called after each local hand-over. See [`FIRST_UPDATE_DELAY`].
    pub(super) fn delay_first_update(&mut self) {
        if let (2, Phase::Granted { confirmed_at, .. }) = (self.turns, self.phase) {
            self.not_before = self.not_before.max(confirmed_at + FIRST_UPDATE_DELAY);
        }
    }

    pub(super) fn progress(&self) -> Progress {
        if self.kind == EntryKind::Unfair {
            return Progress::default();
        }
        let holders = usize::from(self.holder.is_some());
        let small = |count: usize| u8::try_from(count).unwrap_or(u8::MAX);
        Progress {
            turn: small(self.turns - holders),
            followers: Some(small((self.members.len() + holders).saturating_sub(1))),
        }
    }

    /// When the record is to be written again. That write also proves that the entry exists, which
    /// is what pending replies and a late local hand-over wait for.
    pub(super) fn update_due(&self) -> Option<Instant> {
        let awaits_proof = matches!(self.phase, Phase::Granted { .. }) && self.holder.is_none();
        let is_urgent = awaits_proof || self.progress() != self.written || !self.pending.is_empty();
        if is_urgent { Some(self.not_before) } else { self.update_at }
    }

    /// When the entry needs its next operation.
    fn due(&self) -> Option<Instant> {
        if !self.is_live() || self.entry.position.is_none() || self.phase == Phase::Keeping {
            return Some(self.not_before);
        }
        let times = [self.check_at, self.update_due(), self.max_hold_at];
        Some(times.into_iter().flatten().min()?.max(self.not_before))
    }

    /// The text to store with the entry.
    pub(super) fn record(&self, progress: Progress, session: &SessionInfo, now: Instant) -> String {
        let Terms { metadata, .. } = self.kind.terms();
        let age = self.holder.map_or(Duration::ZERO, |(_, since)| now - since);
        let record = Record {
            progress,
            client: &session.client,
            since: wall_clock().checked_sub(age),
            ttl: Some(session.ttl),
            is_revoked: false,
            metadata: metadata.as_deref(),
        };
        record.to_text()
    }
}

/// A name's entries, oldest first. They are indexed, so that no event costs more with many holders.
#[derive(Default)]
pub(super) struct Entries {
    /// Boxed, so that a name with one entry stays small.
    by_id: BTreeMap<EntryId, Box<LocalEntry>>,
    index: Index,
}

#[derive(Default)]
struct Index {
    due: BTreeSet<(Instant, EntryId)>,
    /// Those that wait for news from the driver.
    waiting: BTreeSet<EntryId>,
    leaving: BTreeSet<(RequestId, EntryId)>,
    left: usize,
}

impl Index {
    fn insert(&mut self, local: &LocalEntry) {
        self.due.extend(local.due().map(|at| (at, local.entry.id)));
        match local.phase {
            Phase::Waiting if local.check_at.is_none() => drop(self.waiting.insert(local.entry.id)),
            Phase::Leaving { .. } => {
                self.leaving.insert((local.newest_request_at_leave, local.entry.id));
            }
            Phase::Left { .. } => self.left += 1,
            _ => {}
        }
    }

    fn remove(&mut self, local: &LocalEntry) {
        if let Some(at) = local.due() {
            self.due.remove(&(at, local.entry.id));
        }
        match local.phase {
            Phase::Waiting => drop(self.waiting.remove(&local.entry.id)),
            Phase::Leaving { .. } => {
                self.leaving.remove(&(local.newest_request_at_leave, local.entry.id));
            }
            Phase::Left { .. } => self.left -= 1,
            _ => {}
        }
    }
}

impl Entries {
    pub(super) fn get(&self, id: EntryId) -> Option<&LocalEntry> {
        self.by_id.get(&id).map(Box::as_ref)
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = &LocalEntry> {
        self.by_id.values().map(Box::as_ref)
    }

    pub(super) fn ids(&self) -> Vec<EntryId> {
        self.by_id.keys().copied().collect()
    }

    pub(super) fn insert(&mut self, local: LocalEntry) {
        self.index.insert(&local);
        self.by_id.insert(local.entry.id, Box::new(local));
    }

    pub(super) fn update<T>(
        &mut self,
        id: EntryId,
        change: impl FnOnce(&mut LocalEntry) -> T,
    ) -> Option<T> {
        let local = self.by_id.get_mut(&id)?;
        self.index.remove(local);
        let output = change(local);
        self.index.insert(local);
        Some(output)
    }

    pub(super) fn remove(&mut self, id: EntryId) {
        if let Some(local) = self.by_id.remove(&id) {
            self.index.remove(&local);
        }
    }

    /// The entries that need an operation, with its time, soonest first.
    pub(super) fn due(&self) -> impl Iterator<Item = (Instant, EntryId)> {
        self.index.due.iter().copied()
    }

    pub(super) fn waiting(&self) -> impl Iterator<Item = &LocalEntry> {
        self.index.waiting.iter().filter_map(|id| self.get(*id))
    }

    pub(super) fn is_any_leaving_since_before(&self, request: RequestId) -> bool {
        self.index.leaving.first().is_some_and(|(newest, _)| *newest < request)
    }

    /// How many have not left yet.
    pub(super) fn in_use(&self) -> usize {
        self.by_id.len() - self.index.left
    }
}
