//! One name's queue on a store. Each batch of operations is one compare-and-swap, and one poll serves
//! all of the session's waiters.

use std::{future::pending, iter, ops::Range, sync::Arc};

use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use tokio::time::{Instant, sleep_until};

use super::{
    liveness::{SessionId, report_revocation},
    pace::{POLL, Pace, RARE_POLL},
    shared::Shared,
    stored_queue::{SEQUENCES_PER_NUMBER, StoredQueue},
    swap::{Swapped, Swapper, View},
};
use crate::{
    api::{Error, Result},
    backend::Queue,
    proto::{Change, Entry, EntryId, EntryStatus, Gate, Op, Outcome, Position},
    system::HashMap,
};

/// One write can number 256 entries: these, a helped client's, and those of the write before.
const OPS_PER_SWAP: usize = 64;
/// A client that is further back ignores hints, or every write would wake the whole queue.
const NEAR: usize = 2;

pub(super) struct StoreQueue {
    shared: Arc<Shared>,
    swapper: Swapper,
    /// The queue as it was last seen; `None` after an error.
    view: Option<View>,
    /// The session's entries in that view: the sequence of each, and whether it is granted.
    own: HashMap<EntryId, (u64, bool)>,
    is_watched: bool,
    pace: Pace,
    /// The next poll is at the first hint within this time, or else at its end.
    next_poll: Option<Range<Instant>>,
    hints: Option<BoxStream<'static, ()>>,
}

#[async_trait]
impl Queue for StoreQueue {
    async fn apply(&mut self, ops: &[Op]) -> Vec<Result<Outcome>> {
        let mut outcomes = Vec::with_capacity(ops.len());
        for ops in ops.chunks(OPS_PER_SWAP) {
            match self.apply_in_one_swap(ops.to_vec()).await {
                Ok(answers) => outcomes.extend(answers),
                Err(error) => outcomes.extend(iter::repeat_n(Err(error), ops.len())),
            }
        }
        for (op, outcome) in ops.iter().zip(&outcomes) {
            self.shared.note_outcome(op, outcome);
        }
        outcomes
    }

    async fn changes(&mut self, waiting: &[Entry]) -> Change {
        if self.view.is_none() {
            return Change::check_all(waiting);
        }
        // The last swap or poll has shown all of the session's entries, whichever it was for.
        let has_moved =
            |entry: &&Entry| self.own.get(&entry.id) != Some(&(entry.sequence(), false));
        let moved: Vec<_> = waiting.iter().filter(has_moved).collect();
        if !moved.is_empty() {
            let may_hold = |entry: &&Entry| {
                matches!(self.status(entry, entry.sequence()), Ok(EntryStatus::Granted))
            };
            let ids = moved.iter().map(|entry| entry.id).collect();
            return if moved.iter().all(may_hold) {
                Change::Granted(ids)
            } else {
                Change::Check(ids)
            };
        }
        self.until_next_poll().await;
        Change::check_all(waiting.get(..1).unwrap_or_default())
    }
}

impl StoreQueue {
    pub(super) fn new(shared: Arc<Shared>, name: &str) -> Self {
        Self {
            swapper: Swapper::new(shared.clone(), name),
            shared,
            view: Some(View::default()),
            own: HashMap::default(),
            is_watched: false,
            pace: Pace::default(),
            next_poll: None,
            hints: None,
        }
    }

    async fn apply_in_one_swap(&mut self, mut ops: Vec<Op>) -> Result<Vec<Result<Outcome>>> {
        for op in &mut ops {
            match op {
                Op::Join(entry, _) => drop(self.shared.entries.lock().insert(entry.id, None)),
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
        // What follows sees the changes that have been hinted at so far.
        while self.hints.as_mut().and_then(|hints| hints.next().now_or_never()?).is_some() {}
        let Swapped { view, found, was_helped, next_expiry } =
            self.swapper.run(self.view.take(), &ops).await?;
        self.learn(view, next_expiry);
        let outcome = |(op, found): (&Op, Result<bool>)| self.outcome(op, found?, was_helped);
        Ok(ops.iter().zip(found).map(outcome).collect())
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
            // An entry that was not found has been removed by the helper.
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

    /// Takes note of the queue, and plans the next poll. `next_expiry` is that of a session or keep.
    fn learn(&mut self, view: View, next_expiry: Option<Instant>) {
        let (now, store) = (Instant::now(), &self.shared.namespace.store);
        let mut nearest = None::<(EntryId, usize)>;
        self.own.clear();
        for (ahead, (line, is_granted)) in view.queue.with_grants().enumerate() {
            if line.session != Some(self.shared.session) {
                continue;
            }
            self.own.insert(line.id, (line.sequence.unwrap_or(0), is_granted));
            let distance = ahead.saturating_sub(line.mode.limit()) + 1;
            if !is_granted && nearest.is_none_or(|(_, least)| distance < least) {
                nearest = Some((line.id, distance));
            }
        }
        self.view = Some(view);
        self.pace.observe(nearest, now);

        let is_near = self.is_watched || nearest.is_some_and(|(_, distance)| distance <= NEAR);
        if is_near || nearest.is_some() && store.hints_are_complete() {
            self.hints.get_or_insert_with(|| store.hints(&self.swapper.key).fuse().boxed());
        } else {
            self.hints = None;
        }
        let paced = match self.pace.pause(now) {
            POLL => self.shared.next_slow_poll(),
            pause => now + pause,
        };
        let latest = if store.hints_are_complete() { now + RARE_POLL } else { paced };
        let latest = next_expiry.map_or(latest, |expiry| expiry.min(latest));
        self.next_poll = Some(if is_near { now } else { paced.min(latest) }..latest);
    }

    async fn until_next_poll(&mut self) {
        let Some(Range { start: earliest, end: latest }) = self.next_poll else {
            return pending().await;
        };
        let hint = async {
            if earliest > Instant::now() {
                sleep_until(earliest).await;
            }
            self.hints.as_mut()?.next().await
        };
        tokio::select! {
            biased;
            Some(()) = hint => {}
            () = sleep_until(latest) => {}
        }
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
