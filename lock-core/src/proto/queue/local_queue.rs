//! The state machine of one name: which request gets which entry, and what follows from each answer.

use std::{
    collections::BTreeSet,
    mem,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
    vec::Drain,
};

use tokio::time::Instant;

use super::{
    entry::{Entries, LocalEntry, PendingReply, Phase},
    event::{Action, EntryKind, Event, Leftover, RequestId, SessionInfo, Terms, busy},
    requests::{Requests, Waiter},
};
use crate::{
    api::{Error, ErrorKind, Loss, Mode, Result, Token},
    proto::{
        Backoff, Change, Entry, EntryId, EntryStatus, Op, Outcome, Position, late_join_pause,
        renewal_interval,
    },
};

/// How long new fair requests wait for more to share their entry, while an earlier entry waits or
/// holds. A request that shares an entry gets the lock by a local hand-over, without a round trip.
const BATCH_DELAY: Duration = Duration::from_millis(4);
/// A record has the time at which it was written. After a wait longer than this, that is too far
/// from the grant, and the record is written again.
const LONG_WAIT: Duration = Duration::from_millis(50);
/// A hold shorter than this is not worth that write.
const BRIEF_HOLD: Duration = Duration::from_millis(5);

pub(crate) struct LocalQueue {
    /// Escaped.
    pub(crate) name: Arc<str>,
    requests: Requests,
    entries: Entries,
    /// The newest fair entry. Fair requests that arrive while it joins will share the next one.
    fair_entry: Option<EntryId>,
    /// The entry that serves the unfair requests.
    unfair_entry: Option<EntryId>,
    /// When to make entries for the requests that need one.
    join_at: Option<Instant>,
    /// One batch is under way at a time.
    is_sending: bool,
    /// Present since the last failure.
    backoff: Option<Backoff>,
    /// Of the session that the entries belong to.
    ttl: Duration,
    is_closed: bool,
    /// The time of the step that is under way.
    now: Instant,
    actions: Vec<Action>,
}

impl LocalQueue {
    pub(crate) fn new(name: Arc<str>, now: Instant) -> Self {
        Self {
            name,
            requests: Requests::default(),
            entries: Entries::default(),
            fair_entry: None,
            unfair_entry: None,
            join_at: None,
            is_sending: false,
            backoff: None,
            ttl: Duration::ZERO,
            is_closed: false,
            now,
            actions: Vec::new(),
        }
    }

    pub(crate) fn step(&mut self, event: Event, now: Instant) {
        self.now = now;
        match event {
            Event::Requested { request, kind, may_wait } => self.request(request, kind, may_wait),
            Event::TimedOut(request) => self.refuse_if_blocked(request),
            Event::Cancelled(request) => self.cancel(request),
            Event::Released { request, entry, confirm } => self.release(request, entry, confirm),
            Event::Closed(error) => self.close(&error),
            Event::Answered(ops, outcomes) => self.answered(&ops, outcomes),
            Event::Changed(change) => self.changed(change),
            Event::Lost(entry) => self.end(entry, Loss::Expired),
            Event::SessionEnded => self.end_session(),
            Event::NoSession(error) => self.refuse_all(&error),
        }
        self.schedule_joins();
    }

    /// What the steps so far ask for.
    pub(crate) fn take_actions(&mut self) -> Drain<'_, Action> {
        self.actions.shrink_to(4);
        self.actions.drain(..)
    }

    /// When [`Self::next_batch`] will have something to send.
    pub(crate) fn next_send(&self) -> Option<Instant> {
        let first_due = self.entries.due().next().map(|(at, _)| at);
        self.join_at.into_iter().chain(first_due).min().filter(|_| !self.is_sending)
    }

    /// Up to `limit` operations that are due. If there are any, [`Event::Answered`] must follow.
    pub(crate) fn next_batch(
        &mut self,
        session: &SessionInfo,
        limit: usize,
        now: Instant,
    ) -> Vec<Op> {
        (self.now, self.ttl) = (now, session.ttl);
        if self.join_at.take_if(|at| *at <= now).is_some() {
            while let Some(kind) = self.next_kind_to_join() {
                self.add_entry(kind, session);
            }
        }
        let due = self.entries.due().take_while(|(at, _)| *at <= now).take(limit);
        let mut ops = Vec::new();
        for (_, id) in due.collect::<Vec<_>>() {
            if self.entries.get(id).and_then(|local| local.max_hold_at).is_some_and(|at| at <= now)
            {
                self.end(id, Loss::Expired);
            }
            ops.extend(self.entries.update(id, |local| next_op(local, session, now)));
        }
        self.is_sending = !ops.is_empty();
        self.schedule_joins();
        ops
    }

    /// The entries that wait for news from the driver.
    pub(crate) fn waiting(&self) -> Vec<Entry> {
        self.entries.waiting().map(|local| local.entry.clone()).collect()
    }

    /// The entries that a renewal must cover.
    pub(crate) fn live_entries(&self) -> impl Iterator<Item = Entry> {
        self.entries.iter().filter(|local| local.is_live()).map(|local| local.entry.clone())
    }

    /// Whether a request waits, or an entry has yet to leave.
    pub(crate) fn is_in_use(&self) -> bool {
        !self.requests.waiters.is_empty() || self.entries.in_use() > 0
    }

    /// Whether nothing at all is left to do.
    pub(crate) fn is_finished(&self) -> bool {
        !self.is_in_use() && self.entries.iter().next().is_none()
    }

    /// Whether the request has been neither granted nor refused.
    pub(crate) fn is_waiting(&self, request: RequestId) -> bool {
        self.requests.waiters.contains_key(&request)
    }

    /// The token of the guard that is out on the entry whose tokens start at `first`.
    pub(crate) fn current_token(&self, first: Token) -> Option<Token> {
        self.entries.iter().find_map(|local| match local.phase {
            Phase::Granted { first_token, .. } if first_token == first => {
                Some(first.at_turn(local.progress().turn))
            }
            _ => None,
        })
    }
}

/// Events from callers.
impl LocalQueue {
    fn request(&mut self, request: RequestId, kind: EntryKind, may_wait: bool) {
        if !may_wait && self.is_held_against(kind.terms().mode) {
            return self.actions.push(Action::Refuse { request, error: busy() });
        }
        self.requests.insert(request, kind);
        if !may_wait {
            self.refuse_if_blocked(request);
        }
    }

    /// Whether this client's own guards are enough to refuse a request, without asking the server.
    fn is_held_against(&self, mode: Mode) -> bool {
        let is_held =
            |local: &&LocalEntry| local.holder.is_some() && local.entry.lease.loss().is_none();
        let mut held = self.entries.iter().filter(is_held).peekable();
        held.peek().is_some_and(|first| first.entry.mode == Mode::Exclusive)
            || self.entries.in_use() >= mode.limit() && held.nth(mode.limit() - 1).is_some()
    }

    fn cancel(&mut self, request: RequestId) {
        if let Some(id) = self.remove_waiter(request).and_then(|waiter| self.entry_of(&waiter)) {
            self.leave_if_unwanted(id);
        }
    }

    /// Refuses the request if a blocker is known, and else as soon as one is.
    fn refuse_if_blocked(&mut self, request: RequestId) {
        let Some(waiter) = self.requests.waiters.get(&request) else { return };
        let Some(id) = self.known_blocker(waiter) else {
            self.requests.cannot_wait.insert(request);
            return;
        };
        self.remove_waiter(request);
        // That entry's next write withdraws the request, or at least shows that the server answers.
        self.entries.update(id, |local| local.pending.push(PendingReply::Refusal(request)));
        self.leave_if_unwanted(id);
    }

    /// The entry that shows that `waiter` must wait: its own, or for one that has no slot, any whose
    /// members wait.
    fn known_blocker(&self, waiter: &Waiter) -> Option<EntryId> {
        if let Some(id) = self.entry_of(waiter) {
            return self.entries.get(id)?.blocks_its_members().then_some(id);
        }
        if !self.is_full() {
            return None;
        }
        let has_waiters =
            |local: &&LocalEntry| local.blocks_its_members() && !local.members.is_empty();
        self.entries.iter().rfind(has_waiters).map(|local| local.entry.id)
    }

    /// Passes the entry on to its next member, or has it leave.
    fn release(&mut self, request: RequestId, id: EntryId, confirm: bool) {
        let take_back = |local: &mut LocalEntry| local.holder.take_if(|(own, _)| *own == request);
        let was_holder = self.entries.update(id, take_back).flatten().is_some();
        let is_handed_on = was_holder && self.grant_next(id);
        if is_handed_on {
            self.entries.update(id, LocalEntry::delay_first_update);
        }
        // An unfair entry passes among its requests without telling the server.
        let must_tell_server = was_holder && !(is_handed_on && self.unfair_entry == Some(id));
        if confirm && must_tell_server {
            self.entries.update(id, |local| local.pending.push(PendingReply::Release(request)));
        } else if confirm {
            self.actions.push(Action::Confirm { request, outcome: Ok(()) });
        }
        self.leave_if_unwanted(id);
    }

    fn close(&mut self, error: &Error) {
        self.is_closed = true;
        for id in self.entries.ids() {
            self.leave(id, Loss::Closed);
        }
        self.refuse_all(error);
    }
}

/// Events from the server.
impl LocalQueue {
    fn answered(&mut self, ops: &[Op], outcomes: Vec<Result<Outcome>>) {
        self.is_sending = false;
        // Entries that have failed together try again together.
        let mut retry_at = self.now;
        if outcomes.len() < ops.len() || outcomes.iter().any(Result::is_err) {
            retry_at += self.backoff.get_or_insert_with(|| Backoff::new(self.ttl)).next();
        } else {
            self.backoff = None;
        }
        let mut outcomes = outcomes.into_iter();
        for (op, id) in ops.iter().filter_map(|op| Some((op, op.entry()?.id))) {
            let outcome = outcomes.next().unwrap_or_else(|| Err(Error::unavailable("no outcome")));
            let not_before = if outcome.is_ok() { self.now } else { retry_at };
            self.entries.update(id, |local| local.not_before = not_before);
            match (op, outcome) {
                (Op::Leave(_) | Op::Detach(_), outcome) => self.left(id, outcome),
                (_, Err(error)) => self.failed(id, op, &error),
                (_, Ok(Outcome::Joined(position, status))) => self.joined(id, position, status),
                (Op::Check(_), Ok(Outcome::Status(status))) => self.set_status(id, status),
                (_, Ok(Outcome::Status(EntryStatus::Gone))) => self.end(id, Loss::Revoked),
                (Op::Keep(..), Ok(_)) => self.grant(id),
                (_, Ok(_)) => self.updated(id),
            }
        }
    }

    fn joined(&mut self, id: EntryId, position: Position, status: EntryStatus) {
        self.entries.update(id, |local| {
            local.entry.position = Some(position);
            local.entry.has_unanswered_join |= position.has_unanswered_join;
            // A slow answer is not time in the queue, and calls for no second write.
            if status == EntryStatus::Granted && !local.entry.has_unanswered_join {
                local.first_sent = Some(self.now);
            }
        });
        self.set_status(id, status);
    }

    fn changed(&mut self, change: Change) {
        match change {
            Change::Granted(ids) => {
                ids.into_iter().for_each(|id| self.set_status(id, EntryStatus::Granted));
            }
            Change::Check(ids) => {
                for id in ids {
                    self.entries.update(id, |local| local.check_at = Some(self.now));
                }
            }
        }
    }

    fn set_status(&mut self, id: EntryId, status: EntryStatus) {
        self.entries.update(id, |local| local.check_at = None);
        let Some(local) = self.entries.get(id).filter(|local| local.is_live()) else { return };
        match (status, local.entry.is_granted) {
            // A server that takes a grant back has lost data.
            (EntryStatus::Gone, _) | (EntryStatus::Waiting, true) => self.end(id, Loss::Revoked),
            (EntryStatus::Granted | EntryStatus::Paused(_), true) => self.confirmed(id),
            (EntryStatus::Granted, false) if local.entry.keep_for.is_some() => {
                self.entries.update(id, |local| local.phase = Phase::Keeping);
            }
            (EntryStatus::Granted, false) => self.grant(id),
            (EntryStatus::Waiting, false) => {
                self.entries.update(id, |local| local.phase = Phase::Waiting);
                self.confirmed(id);
                self.found_blocker(id);
            }
            (EntryStatus::Paused(pause), false) => {
                // The pause may end sooner, or turn into a refusal.
                let check_at = pause.until.min(self.now + renewal_interval(self.ttl));
                self.entries.update(id, |local| local.check_at = Some(check_at));
                self.confirmed(id);
            }
        }
    }

    /// The entry holds the lock: its first request gets a guard.
    fn grant(&mut self, id: EntryId) {
        let Some(local) = self.entries.get(id).filter(|local| local.is_live()) else { return };
        let sequence = local.entry.position.map(|position| position.sequence);
        let Some(first_token) = sequence.and_then(Token::first_of) else {
            let error =
                Error::new(ErrorKind::Other, "the server's sequence is too large for a token");
            return self.refuse_members(id, &error);
        };
        let (now, Terms { max_hold, keep_for, .. }) = (self.now, local.kind.terms());
        let has_waited = local.first_sent.is_some_and(|sent| now - sent > LONG_WAIT);
        self.entries.update(id, |local| {
            local.phase = Phase::Granted { first_token, confirmed_at: now };
            local.entry.is_granted = true;
            local.update_at = (has_waited && keep_for.is_none()).then(|| now + BRIEF_HOLD);
            local.max_hold_at = max_hold.map(|max_hold| local.entry.lease.cap(now, max_hold));
        });
        self.grant_next(id);
        self.found_blocker(id);
    }

    fn found_blocker(&mut self, blocker: EntryId) {
        let has_members = self.entries.get(blocker).is_some_and(|local| !local.members.is_empty());
        if has_members || self.unfair_entry == Some(blocker) {
            self.refuse_those_that_cannot_wait();
        }
    }

    fn refuse_those_that_cannot_wait(&mut self) {
        // Newest first. Requests in the backlog are refused because an entry's members wait, so those
        // members must be refused last.
        for request in mem::take(&mut self.requests.cannot_wait).into_iter().rev() {
            self.refuse_if_blocked(request);
        }
    }

    fn updated(&mut self, id: EntryId) {
        self.entries.update(id, |local| (local.written, local.update_at) = (local.sent, None));
        self.confirmed(id);
    }

    /// The server has shown that the entry exists. A local hand-over and the pending replies can go ahead.
    fn confirmed(&mut self, id: EntryId) {
        let replies = self.entries.update(id, |local| {
            if let (EntryKind::Fair, Phase::Granted { confirmed_at, .. }) =
                (&local.kind, &mut local.phase)
            {
                *confirmed_at = self.now;
            }
            let allowed = mem::take(&mut local.replies_covered).min(local.pending.len());
            local.pending.drain(..allowed).collect()
        });
        self.grant_next(id);
        self.reply(replies.unwrap_or_default(), &Ok(()));
    }

    /// The operation is tried again. An error that no retry will cure first fails the entry's waiting
    /// requests; a holder keeps its lock whatever goes wrong with those behind it.
    fn failed(&mut self, id: EntryId, op: &Op, error: &Error) {
        // A full server takes no writes, but can still show that the entry exists.
        let checks_instead = matches!(op, Op::Update(..)) && error.kind() == ErrorKind::Overloaded;
        self.entries.update(id, |local| match op {
            Op::Join(..) => local.entry.has_unanswered_join |= error.is_transient(),
            Op::Update(..) if checks_instead => {
                (local.written, local.update_at) = (local.sent, None);
                (local.check_at, local.not_before) = (Some(self.now), self.now);
            }
            Op::Update(..) => local.replies_covered = 0,
            _ => {}
        });
        if !error.is_transient() && !checks_instead {
            self.refuse_members(id, error);
        }
    }

    /// Acts on the answer to a leave.
    fn left(&mut self, id: EntryId, answer: Result<Outcome>) {
        let Some(local) = self.entries.get(id) else { return };
        let (position, is_refused) = (local.entry.position, answer.is_err());
        let Phase::Leaving { is_retry, has_guard } = local.phase else {
            return self.repeat_leave_later(id, is_refused);
        };
        let outcome = match answer {
            Err(error) if error.is_transient() => {
                self.entries
                    .update(id, |local| local.phase = Phase::Leaving { is_retry: true, has_guard });
                return;
            }
            Err(error) => {
                self.actions.extend(position.map(|_| Action::ReportRefusedLeave(error.clone())));
                Err(error)
            }
            // After a retry, the first attempt may be what has removed it.
            Ok(Outcome::Status(EntryStatus::Gone)) if !is_retry => {
                // A guard that is still out has its placeholder removed when it is released.
                let sequence = position.filter(|_| !has_guard).map(|position| position.sequence);
                self.actions.extend(sequence.map(|at| Action::Remove(Leftover::Placeholder, at)));
                Err(revoked())
            }
            Ok(_) => Ok(()),
        };
        self.reply_to_all(id, &outcome);
        self.repeat_leave_later(id, is_refused && position.is_some());
    }

    /// Forgets an entry that has left, unless it may be on the server: because the leave `has_failed`,
    /// or because a join that went unanswered can land at any time. Then it leaves again, ever more rarely.
    fn repeat_leave_later(&mut self, id: EntryId, has_failed: bool) {
        let Some(local) = self.entries.get(id) else { return };
        let since = if let Phase::Left { since } = local.phase { since } else { self.now };
        let may_exist = (has_failed || local.entry.has_unanswered_join) && !self.is_closed;
        let Some(pause) = late_join_pause(self.now - since, self.ttl).filter(|_| may_exist) else {
            return self.entries.remove(id);
        };
        self.entries.update(id, |local| {
            (local.phase, local.not_before) = (Phase::Left { since }, self.now + pause);
            // The last leave tells the driver that it can forget the entry.
            local.entry.has_unanswered_join &=
                late_join_pause(local.not_before - since, self.ttl).is_some();
        });
    }

    /// The guards are lost, and the waiting requests get new entries on the next session.
    fn end_session(&mut self) {
        (self.is_sending, self.backoff) = (false, None);
        let outcome = Err(Error::unavailable("the session ended; the entry expires with it"));
        for id in self.entries.ids() {
            self.end(id, Loss::Expired);
            self.reply_to_all(id, &outcome);
            if let Some(LocalEntry { entry, kind, phase: Phase::Leaving { .. }, .. }) =
                self.entries.get(id)
                && let Some(position) = entry.position
                && entry.keep_for.is_some()
                && !entry.lease.is_kept()
                && !kind.terms().leaves_unconfirmed_keep
            {
                self.actions.push(Action::Remove(Leftover::Keep, position.sequence));
            }
            self.entries.remove(id);
        }
    }
}

/// Making entries for the requests that have none.
impl LocalQueue {
    fn schedule_joins(&mut self) {
        let Some(kind) = self.next_kind_to_join() else {
            // A request that cannot wait has been counting on that join to show it a blocker.
            if self.join_at.take().is_some() && self.is_full() {
                self.refuse_those_that_cannot_wait();
                self.schedule_joins();
            }
            return;
        };
        // A join that is under way would hold up the earlier entry's leave, and with it the next client.
        let is_behind = kind == EntryKind::Fair
            && matches!(self.fair_phase(), Some(Phase::Waiting | Phase::Granted { .. }));
        let may_delay =
            is_behind && self.requests.cannot_wait.is_empty() && !self.requests.has_crowd();
        let wanted = if may_delay { self.now + BATCH_DELAY } else { self.now };
        self.join_at = Some(self.join_at.map_or(wanted, |earlier| earlier.min(wanted)));
    }

    /// The kind of the next entry, if one is needed and may join now.
    fn next_kind_to_join(&self) -> Option<EntryKind> {
        if self.unfair_entry.is_none() && !self.requests.unfair.is_empty() {
            return Some(EntryKind::Unfair);
        }
        let (first, kind) = self.requests.first_in_backlog()?;
        // A request that cannot wait must not be refused because of a release that came before it.
        let awaits_leave = self.entries.is_any_leaving_since_before(first)
            && self.requests.cannot_wait.contains(&first);
        let awaits_join = *kind == EntryKind::Fair && self.fair_phase() == Some(Phase::Joining);
        (!self.is_full() && !awaits_leave && !awaits_join).then(|| kind.clone())
    }

    fn add_entry(&mut self, kind: EntryKind, session: &SessionInfo) {
        let (id, terms) = (EntryId(session.next_id.fetch_add(1, Relaxed)), kind.terms());
        let entry = Entry {
            name: self.name.clone(),
            id,
            mode: terms.mode,
            keep_for: terms.keep_for,
            position: None,
            has_unanswered_join: false,
            is_granted: false,
            lease: session.lease.child(),
        };
        let mut local = LocalEntry::new(entry, kind, self.now);
        match local.kind {
            EntryKind::Unfair => self.unfair_entry = Some(id),
            EntryKind::Fair => {
                (self.fair_entry, local.members) = (Some(id), self.requests.take_members(id))
            }
            EntryKind::Dedicated(_) => local.members = self.requests.take_members(id),
        }
        self.entries.insert(local);
    }

    fn is_full(&self) -> bool {
        let fair_entry = self.fair_entry.and_then(|id| self.entries.get(id));
        self.requests.is_full(fair_entry.is_some_and(|local| local.is_live() && local.turns > 1))
    }

    fn fair_phase(&self) -> Option<Phase> {
        Some(self.entries.get(self.fair_entry?)?.phase)
    }
}

impl LocalQueue {
    /// Gives the entry to its next request, if it is free and still safe. Returns whether it did.
    fn grant_next(&mut self, id: EntryId) -> bool {
        let Some(local) = self.entries.get(id) else { return false };
        let (Some(&request), Some(token)) =
            (self.members(local).first(), local.token_to_grant(self.now))
        else {
            return false;
        };
        self.actions.push(Action::Grant {
            request,
            entry: id,
            token,
            lease: local.entry.lease.child(),
        });
        self.requests.remove(request);
        self.entries.update(id, |local| {
            local.members.remove(&request);
            (local.holder, local.turns) = (Some((request, self.now)), local.turns + 1);
        });
        true
    }

    fn leave_if_unwanted(&mut self, id: EntryId) {
        let Some(local) = self.entries.get(id).filter(|local| local.is_live()) else { return };
        // An unfair entry that is granted and has no holder has used up its time.
        let is_spent = local.kind == EntryKind::Unfair && local.entry.is_granted;
        if local.holder.is_none() && (is_spent || self.members(local).is_empty()) {
            self.leave(id, Loss::Released);
        }
    }

    /// The entry is no longer safe to use, because of `loss` unless its lease knows an earlier cause.
    fn end(&mut self, id: EntryId, loss: Loss) {
        let Some(local) = self.entries.get(id).filter(|local| local.is_live()) else { return };
        let loss = local.entry.lease.end(loss).unwrap_or(loss);
        if local.holder.is_some() {
            self.actions.push(Action::ReportLoss(loss));
        }
        if loss == Loss::Revoked {
            self.reply_to_all(id, &Err(revoked()));
        }
        self.leave(id, loss);
    }

    /// Has the entry leave. Its members wait for another.
    fn leave(&mut self, id: EntryId, loss: Loss) {
        let Some(local) = self.entries.get(id) else { return };
        // Its guard ends first, and so before anyone else can be granted.
        let is_revoked = local.entry.lease.end(loss).unwrap_or(loss) == Loss::Revoked;
        let is_needless = local.first_sent.is_none() || matches!(local.phase, Phase::Left { .. });
        let members = self.entries.update(id, |local| {
            if local.is_live() {
                let has_guard = local.holder.take().is_some() && is_revoked;
                local.phase = Phase::Leaving { is_retry: false, has_guard };
                local.not_before = local.not_before.min(self.now);
                local.newest_request_at_leave = self.requests.newest;
            }
            mem::take(&mut local.members)
        });
        self.requests.put_back(members.unwrap_or_default());
        self.unfair_entry.take_if(|unfair| *unfair == id);
        if is_needless {
            self.entries.remove(id);
        }
    }

    /// The requests that wait for this entry.
    fn members<'a>(&'a self, local: &'a LocalEntry) -> &'a BTreeSet<RequestId> {
        if self.unfair_entry == Some(local.entry.id) {
            &self.requests.unfair
        } else {
            &local.members
        }
    }

    fn entry_of(&self, waiter: &Waiter) -> Option<EntryId> {
        if waiter.kind == EntryKind::Unfair { self.unfair_entry } else { waiter.entry }
    }

    fn remove_waiter(&mut self, request: RequestId) -> Option<Waiter> {
        let waiter = self.requests.remove(request)?;
        if let Some(id) = waiter.entry {
            self.entries.update(id, |local| local.members.remove(&request));
        }
        Some(waiter)
    }

    fn refuse_members(&mut self, id: EntryId, error: &Error) {
        let members = self.entries.get(id).map(|local| self.members(local).clone());
        self.refuse(members.unwrap_or_default(), error);
        self.leave_if_unwanted(id);
    }

    fn refuse_all(&mut self, error: &Error) {
        self.refuse(self.requests.waiters.keys().copied().collect(), error);
    }

    fn refuse(&mut self, requests: BTreeSet<RequestId>, error: &Error) {
        for request in requests {
            self.remove_waiter(request);
            self.actions.push(Action::Refuse { request, error: error.clone() });
        }
    }

    fn reply_to_all(&mut self, id: EntryId, outcome: &Result<()>) {
        let replies = self.entries.update(id, |local| mem::take(&mut local.pending));
        self.reply(replies.unwrap_or_default(), outcome);
    }

    fn reply(&mut self, replies: Vec<PendingReply>, outcome: &Result<()>) {
        self.actions.extend(replies.into_iter().map(|reply| reply.answer(outcome)));
    }
}

/// The operation for an entry that is due: a leave, its join, its keep, a check or an update.
fn next_op(local: &mut LocalEntry, session: &SessionInfo, now: Instant) -> Op {
    let entry = local.entry.clone();
    if !local.is_live() {
        return if entry.lease.is_kept() { Op::Detach(entry) } else { Op::Leave(entry) };
    }
    if local.first_sent.is_none() {
        (local.first_sent, local.written) = (Some(now), local.progress());
    }
    if entry.position.is_none() {
        // Every attempt has the same progress, since any of them may be the one that lands.
        return Op::Join(entry, local.record(local.written, session, now));
    }
    if local.phase == Phase::Keeping {
        return Op::Keep(entry, local.record(local.written, session, now));
    }
    if local.check_at.is_some_and(|at| local.update_due().is_none_or(|update| at <= update)) {
        return Op::Check(entry);
    }
    (local.sent, local.replies_covered) = (local.progress(), local.pending.len());
    Op::Update(entry, local.record(local.progress(), session, now))
}

fn revoked() -> Error {
    Error::new(ErrorKind::Lost, Loss::Revoked.to_string())
}
