//! One name's queue on a store. Each batch of operations is one write, and one poll serves
//! all of the session's waiters.

use std::{
    iter,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::sleep;

use super::{
    liveness::{SessionId, report_revocation},
    poll::Poller,
    shared::Shared,
    stored_queue::{SEQUENCES_PER_NUMBER, StoredQueue},
    swap::{Swapped, Swapper, View},
};
use crate::{
    api::{Error, Result},
    backend::Queue,
    proto::{Change, Entry, EntryId, EntryStatus, Gate, Op, Outcome, Position},
    system::{HashMap, shrink},
};

/// One write can number 256 entries. That must cover these, those that it adds for another client
/// (see `race.rs`), and those of the write before.
const OPS_PER_SWAP: usize = 64;
/// For this long after its last entry has left, a client remembers a queue that others are in. If it
/// joins again meanwhile, it need not read the queue first.
const KEEP_VIEW_FOR: Duration = Duration::from_millis(50);

pub(super) struct StoreQueue {
    shared: Arc<Shared>,
    swapper: Swapper,
    /// The queue as it was last seen; `None` after an error.
    view: Option<View>,
    /// The session's entries in that view: the sequence of each, and whether it is granted.
    own: HashMap<EntryId, (u64, bool)>,
    is_watched: bool,
    poller: Poller,
}

#[async_trait]
impl Queue for StoreQueue {
    async fn apply(&mut self, ops: &[Op]) -> Vec<Result<Outcome>> {
        let mut outcomes = Vec::with_capacity(ops.len());
        for ops in ops.chunks(OPS_PER_SWAP) {
            match self.apply_together(ops.to_vec()).await {
                Ok(answers) => outcomes.extend(answers),
                Err(error) => outcomes.extend(iter::repeat_n(Err(error), ops.len())),
            }
        }
        for (op, outcome) in ops.iter().zip(&outcomes) {
            self.note_outcome(op, outcome);
        }
        outcomes
    }

    async fn changes(&mut self, waiting: &[Entry]) -> Change {
        if self.view.is_none() {
            return Change::check_all(waiting);
        }
        if let Some(change) = self.change_in_view(waiting) {
            return change;
        }
        self.poller.next_poll().await;
        Change::check_all(waiting.get(..1).unwrap_or_default())
    }

    async fn idle(&mut self) {
        let has_rivals =
            self.view.as_ref().is_some_and(|view| view.queue.lines.len() > self.own.len());
        // The view is kept only on a store that can append. On others, joins race, and a client that
        // need not read first would win every time.
        if has_rivals && self.shared.namespace.store.editor().is_some() {
            sleep(KEEP_VIEW_FOR).await;
        }
    }
}

impl StoreQueue {
    pub(super) fn new(shared: Arc<Shared>, name: &str) -> Self {
        let swapper = Swapper::new(shared.clone(), name);
        Self {
            poller: Poller::new(shared.clone(), swapper.key.clone()),
            swapper,
            shared,
            view: Some(View::default()),
            own: HashMap::default(),
            is_watched: false,
        }
    }

    /// The last view shows all of the session's entries, whichever of them it was read for.
    fn change_in_view(&self, waiting: &[Entry]) -> Option<Change> {
        let has_moved =
            |entry: &&Entry| self.own.get(&entry.id) != Some(&(entry.sequence(), false));
        let moved: Vec<_> = waiting.iter().filter(has_moved).collect();
        let may_hold = |entry: &&Entry| {
            matches!(self.status(entry, entry.sequence()), Ok(EntryStatus::Granted))
        };
        let change = if moved.iter().all(may_hold) { Change::Granted } else { Change::Check };
        (!moved.is_empty()).then(|| change(moved.iter().map(|entry| entry.id).collect()))
    }

    async fn apply_together(&mut self, mut ops: Vec<Op>) -> Result<Vec<Result<Outcome>>> {
        let signals = self.shared.namespace.store.signals();
        for op in &mut ops {
            match op {
                Op::Join(entry, _) => {
                    self.shared.entries.lock().insert(entry.id, None);
                    signals.inspect(|signals| signals.raise(entry.id.0));
                }
                // The store lowers it after its next request, which wakes the next client. If that request
                // is not the one that removes the entry, the next client is early, and polls.
                Op::Leave(entry) | Op::Detach(entry) => {
                    signals.inspect(|signals| signals.lower(entry.id.0));
                }
                Op::Watch => self.is_watched = true,
                // The holder is told first, so that it learns of it even if this client dies in between.
                Op::Revoke(stored, _, ttl) => {
                    let holder =
                        SessionId::from_bits(stored.version).zip(EntryId::parse(&stored.key));
                    *ttl = report_revocation(&self.shared.namespace, holder).await?;
                }
                _ => {}
            }
        }
        self.poller.skip_hints();
        let Swapped { view, found, was_helped, next_expiry } =
            self.swapper.run(self.view.take(), &ops).await?;
        self.poller.plan(&view.queue, self.is_watched, next_expiry);
        self.learn(view);
        let outcome = |(op, found): (&Op, Result<bool>)| self.outcome(op, found?, was_helped);
        Ok(ops.iter().zip(found).map(outcome).collect())
    }

    /// Keeps [`Shared::entries`] up to date.
    fn note_outcome(&self, op: &Op, outcome: &Result<Outcome>) {
        let entries = &mut *self.shared.entries.lock();
        match (op, outcome) {
            (Op::Join(entry, _), Ok(Outcome::Joined(position, _))) => {
                self.shared.has_joined.store(true, Relaxed);
                let is_certain = !entry.has_unanswered_join && !position.has_unanswered_join;
                entries.insert(entry.id, is_certain.then_some(position.sequence));
            }
            (_, Err(error)) if error.is_transient() => {}
            (Op::Leave(entry) | Op::Detach(entry), _) => drop(entries.remove(&entry.id)),
            _ => {}
        }
        shrink(entries);
    }

    fn outcome(&self, op: &Op, is_found: bool, was_helped: bool) -> Result<Outcome> {
        Ok(match op {
            Op::Join(entry, _) => {
                let removed = || Error::unavailable("the entry was removed as it joined");
                let mut position = Position::new(self.own.get(&entry.id).ok_or_else(removed)?.0);
                position.has_unanswered_join = was_helped;
                Outcome::Joined(position, self.status(entry, position.sequence)?)
            }
            Op::Check(entry) => Outcome::Status(self.status(entry, entry.sequence())?),
            Op::Update(entry, _) => {
                Outcome::done_if(self.status(entry, entry.sequence())? != EntryStatus::Gone)
            }
            Op::Keep(entry, _) => {
                Outcome::done_if(self.status(entry, entry.sequence())? == EntryStatus::Granted)
            }
            Op::Read | Op::Watch => Outcome::Queue(
                self.view.as_ref().map_or(Vec::new(), |view| self.shared.alive(view)),
            ),
            // An entry that was not found has been removed by the client that this one asked for help.
            Op::Leave(_) => Outcome::done_if(is_found || was_helped),
            Op::Detach(_) | Op::Revoke(..) | Op::Evict(_) | Op::Extend(..) => {
                Outcome::done_if(is_found)
            }
        })
    }

    /// Adds to the rule what is known of lost data and of overdue sessions.
    fn status(&self, entry: &Entry, sequence: u64) -> Result<EntryStatus> {
        let (store, found) = (&self.shared.namespace.store, self.own.get(&entry.id).copied());
        match status_by_rule(found, sequence, entry.is_granted) {
            EntryStatus::Granted if !entry.is_granted => {
                admit(sequence, store.gate(), store.outdated_below())
            }
            EntryStatus::Waiting => {
                let alive = self.view.as_ref().and_then(|view| self.shared.without_overdue(view));
                let is_next = |(queue, _): &(StoredQueue, _)| queue.grants(entry.id);
                Ok(alive
                    .filter(is_next)
                    .map_or(EntryStatus::Waiting, |(_, pause)| EntryStatus::Paused(pause)))
            }
            status => Ok(status),
        }
    }

    fn learn(&mut self, view: View) {
        self.own.clear();
        for (line, is_granted) in view.queue.with_grants() {
            // A join that lands late may add a second line for an entry. The first one counts.
            if line.session == Some(self.shared.session) {
                self.own.entry(line.id).or_insert((line.sequence.unwrap_or(0), is_granted));
            }
        }
        self.view = Some(view);
    }
}

/// The status of the entry that had `sequence`. `found` is the sequence that a queue shows for it, and
/// whether the rule grants it there.
pub(super) fn status_by_rule(
    found: Option<(u64, bool)>,
    sequence: u64,
    was_granted: bool,
) -> EntryStatus {
    // With another sequence, it had gone, and a late write has brought it back.
    match found.filter(|(stored, _)| *stored == sequence) {
        Some((_, true)) => EntryStatus::Granted,
        Some((_, false)) if !was_granted => EntryStatus::Waiting,
        _ => EntryStatus::Gone,
    }
}

/// Whether a new grant may be used, on a store that may have lost data.
pub(super) fn admit(
    sequence: u64,
    gate: Option<&Gate>,
    outdated_below: u64,
) -> Result<EntryStatus> {
    Ok(match gate.map_or(Ok(None), Gate::admit)? {
        Some(pause) => EntryStatus::Paused(pause),
        None if sequence / SEQUENCES_PER_NUMBER < outdated_below => EntryStatus::Gone,
        None => EntryStatus::Granted,
    })
}
