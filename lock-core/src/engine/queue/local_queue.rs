use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    vec::Drain,
};

use tokio::time::Instant;

use super::{
    event::{Action, Amendment, EntryKey, EntryKind, Event, NextStep, RequestId},
    local_entry::{LocalEntry, MAX_TURNS, PendingReply, Phase},
};
use crate::{Error, ErrorKind, Loss, Mode, Result, Token};

/// How many waiting requests may have an entry. The rest wait here, in order, so that the cost of
/// a grant does not grow with the crowd. One fair entry can stand for all of them.
const WINDOW: usize = MAX_TURNS;

struct Waiter {
    kind: EntryKind,
    entry: Option<EntryKey>,
}

/// Each waiter is in exactly one of `backlog`, `unfair` and an entry's members.
#[derive(Default)]
pub(crate) struct LocalQueue {
    waiters: BTreeMap<RequestId, Waiter>,
    backlog: BTreeSet<RequestId>,
    unfair: BTreeSet<RequestId>,
    /// Waiters that are to be refused as soon as the server shows a blocker.
    cannot_wait: BTreeSet<RequestId>,
    /// Boxed, so that a queue with one entry stays small.
    entries: BTreeMap<EntryKey, Box<LocalEntry>>,
    next_key: EntryKey,
    /// The newest fair entry. Fair requests that arrive while it joins will share the next one.
    fair_entry: Option<EntryKey>,
    /// The entry that serves `unfair`.
    unfair_entry: Option<EntryKey>,
    /// How many entries are leaving.
    leaving: usize,
    /// The actions of the step that is under way.
    actions: Vec<Action>,
}

impl LocalQueue {
    pub(crate) fn step(&mut self, event: Event, now: Instant) -> Drain<'_, Action> {
        self.actions.shrink_to(4);
        match event {
            Event::Requested { request, kind, may_wait } => self.request(request, kind, may_wait),
            Event::TimedOut(request) => self.refuse_if_blocked(request),
            Event::Cancelled(request) => self.cancel(request),
            Event::Released { request, entry, confirm } => {
                self.release(request, entry, confirm, now);
            }
            Event::Closed(error) => self.close(&error),
            Event::Sending(entry) => self.sending(entry),
            Event::Blocked(entry) => self.set_phase(entry, Phase::Blocked, now),
            Event::Granted { entry, first_token } => self.granted(entry, first_token, now),
            Event::Amended { entry, amendment } => self.amended(entry, amendment, now),
            Event::Failed { entry, error } => self.fail(entry, &error),
            Event::Ended { entry, loss } => self.ended(entry, loss),
            Event::Left { entry, outcome } => self.remove(entry, &outcome),
        }
        self.open_entries();
        self.actions.drain(..)
    }

    pub(crate) fn is_unused(&self) -> bool {
        self.waiters.is_empty() && self.entries.is_empty()
    }

    /// Whether the request has been neither granted nor refused.
    pub(crate) fn is_waiting(&self, request: RequestId) -> bool {
        self.waiters.contains_key(&request)
    }

    pub(crate) fn next_step(&self, key: EntryKey) -> NextStep {
        self.entries.get(&key).map_or(NextStep::Leave, |entry| entry.next_step())
    }

    /// What the entry's record would say now, unless nobody wants the entry any more.
    pub(crate) fn amendment(&self, key: EntryKey) -> Option<Amendment> {
        let entry = self.entries.get(&key)?;
        (entry.phase != Phase::Leaving).then(|| entry.amendment())
    }

    /// The token of the guard that is out on the entry whose tokens start at `first`.
    pub(crate) fn current_token(&self, first: Token) -> Option<Token> {
        self.entries.values().find_map(|entry| match entry.phase {
            Phase::Granted { first_token, .. } if first_token == first => {
                Some(first.at_turn(entry.progress().turn))
            }
            _ => None,
        })
    }

    /// Entries whose guards are out and alone would block a new request of `mode`, if there are any.
    pub(crate) fn holders_in_the_way(&self, mode: Mode) -> Option<Vec<EntryKey>> {
        let mut held = self.entries.iter().filter(|(_, entry)| entry.holder.is_some()).peekable();
        let (&first, entry) = *held.peek()?;
        if entry.kind.mode() == Mode::Exclusive {
            return Some(vec![first]);
        }
        if self.entries.len() < mode.limit() {
            return None;
        }
        let keys: Vec<EntryKey> = held.map(|(key, _)| *key).take(mode.limit()).collect();
        (keys.len() == mode.limit()).then_some(keys)
    }
}

/// Events from callers.
impl LocalQueue {
    fn request(&mut self, request: RequestId, kind: EntryKind, may_wait: bool) {
        let waiting = if kind == EntryKind::Unfair { &mut self.unfair } else { &mut self.backlog };
        waiting.insert(request);
        self.waiters.insert(request, Waiter { kind, entry: None });
        if !may_wait {
            self.refuse_if_blocked(request);
        }
    }

    fn cancel(&mut self, request: RequestId) {
        if let Some(waiter) = self.remove_waiter(request)
            && let Some(key) = self.entry_of(&waiter)
        {
            self.wake_or_retire(key);
        }
    }

    /// Refuses the request now if a blocker is known, and else as soon as one is.
    fn refuse_if_blocked(&mut self, request: RequestId) {
        let Some(waiter) = self.waiters.get(&request) else { return };
        let Some(key) = self.known_blocker(waiter) else {
            self.cannot_wait.insert(request);
            return;
        };
        self.remove_waiter(request);
        // That entry's next write withdraws the request, or at least shows that the server answers.
        if let Some(entry) = self.entries.get_mut(&key) {
            entry.pending.push(PendingReply::Refusal(request));
        }
        self.wake_or_retire(key);
    }

    /// The entry that shows that `waiter` must wait: its own, or for one that has no room on the
    /// server, any whose members wait.
    fn known_blocker(&self, waiter: &Waiter) -> Option<EntryKey> {
        if let Some(key) = self.entry_of(waiter) {
            return self.entries.get(&key)?.blocks_its_members().then_some(key);
        }
        if !self.is_full() {
            return None;
        }
        let has_waiters =
            |entry: &LocalEntry| entry.blocks_its_members() && !entry.members.is_empty();
        self.entries.iter().rev().find(|(_, entry)| has_waiters(entry)).map(|(key, _)| *key)
    }

    fn release(&mut self, request: RequestId, key: EntryKey, confirm: bool, now: Instant) {
        let must_tell_server = self.hand_over(request, key, now);
        match self.entries.get_mut(&key) {
            Some(entry) if must_tell_server => {
                if confirm {
                    entry.pending.push(PendingReply::Release(request));
                }
                self.wake_or_retire(key);
            }
            _ if confirm => self.actions.push(Action::Confirm { request, outcome: Ok(()) }),
            _ => {}
        }
    }

    /// Passes the entry from `request` to its next member. Returns whether the server must be told.
    fn hand_over(&mut self, request: RequestId, key: EntryKey, now: Instant) -> bool {
        let Some(entry) = self.entries.get_mut(&key) else { return false };
        if entry.holder.is_none_or(|(holder, _)| holder != request) {
            return false;
        }
        entry.holder = None;
        let is_unfair = entry.kind == EntryKind::Unfair;
        let handed_on = self.grant_next(key, now);
        !(is_unfair && handed_on)
    }

    fn close(&mut self, error: &Error) {
        for key in self.entries.keys().copied().collect::<Vec<_>>() {
            self.retire(key);
        }
        self.refuse(self.waiters.keys().copied().collect(), error);
    }
}

/// Events from entry tasks.
impl LocalQueue {
    fn sending(&mut self, key: EntryKey) {
        let Some(entry) = self.entries.get(&key) else { return };
        if entry.phase == Phase::Joining && entry.kind == EntryKind::Fair {
            self.add_fair_members(key);
        }
        if let Some(entry) = self.entries.get_mut(&key) {
            entry.written = entry.progress();
        }
    }

    fn granted(&mut self, key: EntryKey, first_token: Token, now: Instant) {
        self.set_phase(key, Phase::Granted { first_token, confirmed_at: now }, now);
        // An entry in its batch delay must now hurry, to be in the queue when this one leaves.
        if let (Some(next), Some(Phase::Joining)) = (self.fair_entry, self.fair_phase()) {
            self.actions.push(Action::Wake(next));
        }
    }

    /// Acts on the server's word of where the entry stands.
    fn set_phase(&mut self, key: EntryKey, phase: Phase, now: Instant) {
        match self.entries.get_mut(&key) {
            Some(entry) if entry.phase != Phase::Leaving => entry.phase = phase,
            _ => return,
        }
        self.grant_next(key, now);
        let Some(entry) = self.entries.get(&key) else { return };
        if entry.kind == EntryKind::Unfair || !entry.members.is_empty() {
            // Newest first. Requests in the backlog are refused because this entry's members wait, so
            // those members must be refused last.
            for request in mem::take(&mut self.cannot_wait).into_iter().rev() {
                self.refuse_if_blocked(request);
            }
        }
    }

    fn amended(&mut self, key: EntryKey, amendment: Amendment, now: Instant) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        entry.written = amendment.progress;
        if let (EntryKind::Fair, Phase::Granted { confirmed_at, .. }) =
            (&entry.kind, &mut entry.phase)
        {
            *confirmed_at = now;
        }
        let allowed = amendment.replies.min(entry.pending.len());
        let replies: Vec<_> = entry.pending.drain(..allowed).collect();
        self.grant_next(key, now);
        self.answer(replies, &Ok(()));
    }

    /// Fails every request on this entry with the error. Its holder keeps the lock.
    fn fail(&mut self, key: EntryKey, error: &Error) {
        let Some(entry) = self.entries.get(&key) else { return };
        let members = if self.unfair_entry == Some(key) { &self.unfair } else { &entry.members };
        self.refuse(members.clone(), error);
        self.wake_or_retire(key);
    }

    fn ended(&mut self, key: EntryKey, loss: Loss) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if entry.holder.is_some() {
            self.actions.push(Action::ReportLoss(loss));
        }
        if loss == Loss::Revoked {
            let replies = mem::take(&mut entry.pending);
            self.answer(replies, &Err(Error::new(ErrorKind::Lost, loss.to_string())));
        }
        self.retire(key);
    }

    fn remove(&mut self, key: EntryKey, outcome: &Result<()>) {
        self.retire(key);
        if let Some(entry) = self.entries.remove(&key) {
            self.leaving -= 1;
            self.answer(entry.pending, outcome);
        }
    }
}

/// Moving requests from the backlog into entries.
impl LocalQueue {
    /// Opens entries for the requests that have room on the server.
    fn open_entries(&mut self) {
        if self.unfair_entry.is_none() && !self.unfair.is_empty() {
            self.open_entry(EntryKind::Unfair);
        }
        while let Some(kind) = self.next_kind_to_open() {
            self.open_entry(kind);
        }
    }

    /// The kind of the backlog's first request, if it may have an entry now.
    fn next_kind_to_open(&self) -> Option<EntryKind> {
        let first = self.backlog.first()?;
        if self.is_full() {
            return None;
        }
        // A request that cannot wait must not be refused because of our own entry that is leaving.
        if self.leaving > 0 && self.cannot_wait.contains(first) {
            return None;
        }
        let kind = &self.waiters.get(first)?.kind;
        if *kind == EntryKind::Fair && self.fair_phase() == Some(Phase::Joining) {
            return None;
        }
        Some(kind.clone())
    }

    fn open_entry(&mut self, kind: EntryKind) {
        let key = self.next_key;
        self.next_key += 1;
        self.entries.insert(key, Box::new(LocalEntry::new(kind.clone())));
        let mut batch_delay = false;
        match kind {
            EntryKind::Unfair => self.unfair_entry = Some(key),
            EntryKind::Solo(_) => self.add_member(key),
            EntryKind::Fair => {
                // Behind an entry of ours that is blocked, a short delay costs nothing.
                batch_delay =
                    self.fair_phase() == Some(Phase::Blocked) && self.cannot_wait.is_empty();
                self.fair_entry = Some(key);
                self.add_fair_members(key);
            }
        }
        self.actions.push(Action::Start { entry: key, kind, batch_delay });
    }

    /// Moves the backlog's first request into the entry.
    fn add_member(&mut self, key: EntryKey) {
        if let Some(request) = self.backlog.pop_first()
            && let Some(waiter) = self.waiters.get_mut(&request)
            && let Some(entry) = self.entries.get_mut(&key)
        {
            waiter.entry = Some(key);
            entry.members.insert(request);
        }
    }

    fn add_fair_members(&mut self, key: EntryKey) {
        while self.room() > 0 && self.backlog_starts_fair() {
            self.add_member(key);
        }
    }

    fn backlog_starts_fair(&self) -> bool {
        let first = self.backlog.first().and_then(|request| self.waiters.get(request));
        first.is_some_and(|waiter| waiter.kind == EntryKind::Fair)
    }

    fn room(&self) -> usize {
        WINDOW.saturating_sub(self.waiters.len() - self.backlog.len() - self.unfair.len())
    }

    /// Whether the backlog waits for room. It moves up in large steps, or a crowd would end up
    /// with an entry for each request. While an entry is being handed on, more room is on its way,
    /// and the step is larger still.
    fn is_full(&self) -> bool {
        let fair_entry = self.fair_entry.and_then(|key| self.entries.get(&key));
        let is_handed_on = fair_entry.is_some_and(|entry| entry.turns > 1);
        let step = if is_handed_on { WINDOW - WINDOW / 16 } else { WINDOW / 2 };
        self.room() < self.backlog.len().clamp(1, step)
    }

    fn fair_phase(&self) -> Option<Phase> {
        Some(self.entries.get(&self.fair_entry?)?.phase)
    }
}

impl LocalQueue {
    /// Gives the entry to its next request, if it is free and still safe. Returns whether it did.
    fn grant_next(&mut self, key: EntryKey, now: Instant) -> bool {
        let Some(entry) = self.entries.get_mut(&key) else { return false };
        let waiting = if entry.kind == EntryKind::Unfair { &self.unfair } else { &entry.members };
        let (Some(&request), Some(token)) = (waiting.first(), entry.next_token(now)) else {
            return false;
        };
        entry.holder = Some((request, now));
        entry.turns += 1;
        self.remove_waiter(request);
        self.actions.push(Action::Grant { request, entry: key, token });
        true
    }

    /// After a request has gone: has the server told, or the entry leave if nobody wants it.
    fn wake_or_retire(&mut self, key: EntryKey) {
        let Some(entry) = self.entries.get(&key) else { return };
        let wanted = match (&entry.kind, entry.phase) {
            _ if entry.holder.is_some() => true,
            (EntryKind::Unfair, Phase::Granted { .. }) => false,
            (EntryKind::Unfair, _) => !self.unfair.is_empty(),
            _ => !entry.members.is_empty(),
        };
        if wanted { self.actions.push(Action::Wake(key)) } else { self.retire(key) }
    }

    /// Has the entry leave. Its members go back to the backlog, in their old order.
    fn retire(&mut self, key: EntryKey) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        if entry.phase == Phase::Leaving {
            return;
        }
        (entry.phase, entry.holder) = (Phase::Leaving, None);
        for request in mem::take(&mut entry.members) {
            self.backlog.insert(request);
            if let Some(waiter) = self.waiters.get_mut(&request) {
                waiter.entry = None;
            }
        }
        if self.unfair_entry == Some(key) {
            self.unfair_entry = None;
        }
        self.leaving += 1;
        self.actions.push(Action::Wake(key));
    }

    fn entry_of(&self, waiter: &Waiter) -> Option<EntryKey> {
        if waiter.kind == EntryKind::Unfair { self.unfair_entry } else { waiter.entry }
    }

    fn remove_waiter(&mut self, request: RequestId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&request)?;
        let waiting = match waiter.entry.and_then(|key| self.entries.get_mut(&key)) {
            Some(entry) => &mut entry.members,
            None if waiter.kind == EntryKind::Unfair => &mut self.unfair,
            None => &mut self.backlog,
        };
        waiting.remove(&request);
        self.cannot_wait.remove(&request);
        Some(waiter)
    }

    fn refuse(&mut self, requests: BTreeSet<RequestId>, error: &Error) {
        for request in requests {
            self.remove_waiter(request);
            self.actions.push(Action::Refuse { request, error: error.clone() });
        }
    }

    fn answer(&mut self, replies: Vec<PendingReply>, outcome: &Result<()>) {
        self.actions.extend(replies.into_iter().map(|reply| reply.answer(outcome)));
    }
}
