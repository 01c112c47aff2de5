//! One client's requests for one name, and every decision about them. There is no I/O here.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use super::slot::{Amendment, Chore, Departure, MAX_TURNS, Phase, Slot, Tenure, Terms, Ticket};
use crate::{
    Error, Loss, Result, Token,
    driver::{name, record::Progress},
    lease::Lease,
};

/// How many waiting requests may have an entry. The rest wait here, in order, so that the cost of
/// a grant does not grow with the crowd. One fair entry can stand for all of them.
const WINDOW: usize = MAX_TURNS;

pub(super) type SlotId = u64;
pub(super) type Reply = oneshot::Sender<Result<Grant>>;

pub(super) struct Grant {
    pub(super) slot: SlotId,
    pub(super) token: Token,
    pub(super) lease: Arc<Lease>,
}

/// A new slot, which needs a courier.
pub(super) struct Order {
    pub(super) name: Arc<str>,
    pub(super) stored_name: Arc<str>,
    pub(super) slot: SlotId,
    pub(super) terms: Terms,
    pub(super) signal: Arc<Notify>,
    /// An earlier entry of ours is still blocked, so a short wait for company costs nothing.
    pub(super) may_linger: bool,
}

struct Waiter {
    terms: Terms,
    reply: Reply,
    slot: Option<SlotId>,
}

/// Each waiter is in exactly one of `backlog`, `unfair` and a slot's members.
pub(super) struct Line {
    name: Arc<str>,
    stored_name: Arc<str>,
    waiters: BTreeMap<Ticket, Waiter>,
    backlog: BTreeSet<Ticket>,
    unfair: BTreeSet<Ticket>,
    /// Waiters that are to be refused as soon as the server shows a blocker.
    impatient: BTreeSet<Ticket>,
    /// Boxed, so that a line with one slot stays small.
    slots: BTreeMap<SlotId, Box<Slot>>,
    next_slot: SlotId,
    /// The newest fair slot. Fair requests that arrive while it joins will share the next one.
    fair_slot: Option<SlotId>,
    /// The slot that serves `unfair`.
    unfair_slot: Option<SlotId>,
    leaving: usize,
}

/// What callers do.
impl Line {
    pub(super) fn new(name: Arc<str>) -> Self {
        Self {
            stored_name: name::escape(&name).into(),
            name,
            waiters: BTreeMap::new(),
            backlog: BTreeSet::new(),
            unfair: BTreeSet::new(),
            impatient: BTreeSet::new(),
            slots: BTreeMap::new(),
            next_slot: 0,
            fair_slot: None,
            unfair_slot: None,
            leaving: 0,
        }
    }

    pub(super) fn is_unused(&self) -> bool {
        self.waiters.is_empty() && self.slots.is_empty()
    }

    pub(super) fn push(&mut self, ticket: Ticket, terms: Terms, reply: Reply) {
        let queue = if terms == Terms::Unfair { &mut self.unfair } else { &mut self.backlog };
        queue.insert(ticket);
        self.waiters.insert(ticket, Waiter { terms, reply, slot: None });
    }

    /// Removes a waiter without a reply. Returns false if it has had one, or has been refused.
    pub(super) fn cancel(&mut self, ticket: Ticket) -> bool {
        let Some(waiter) = self.take(ticket) else { return false };
        if let Some(id) = self.slot_of(&waiter) {
            self.review(id);
        }
        true
    }

    /// Refuses the waiter now if a blocker is known, and else as soon as one is.
    pub(super) fn lose_patience(&mut self, ticket: Ticket) {
        let Some(waiter) = self.waiters.get(&ticket) else { return };
        let blocker = match self.slot_of(waiter) {
            Some(id) => self.slots.get(&id).filter(|slot| slot.is_blocking()).map(|_| id),
            None if !self.is_full() => None,
            None => (self.slots.iter().rev())
                .find(|(_, slot)| slot.is_blocking() && !slot.members.is_empty())
                .map(|(id, _)| *id),
        };
        let Some(id) = blocker else {
            self.impatient.insert(ticket);
            return;
        };
        // The blocker's next write withdraws the request, or at least shows that the server answers.
        if let (Some(waiter), Some(slot)) = (self.take(ticket), self.slots.get_mut(&id)) {
            slot.departures.push(Departure::Refusal(waiter.reply));
            self.review(id);
        }
    }

    /// Takes back a guard that has ended. `confirm` hears the server's answer; it is dropped unused
    /// if there is none to wait for.
    pub(super) fn release(&mut self, grant: &Grant, confirm: Option<oneshot::Sender<Result<()>>>) {
        let Some(slot) = self.slots.get_mut(&grant.slot) else { return };
        if slot.holder.take_if(|holder| Arc::ptr_eq(holder, &grant.lease)).is_none() {
            return;
        }
        self.offer(grant.slot);
        let Some(slot) = self.slots.get_mut(&grant.slot) else { return };
        if slot.terms != Terms::Unfair || slot.holder.is_none() {
            slot.departures.extend(confirm.map(Departure::Release));
            self.review(grant.slot);
        }
    }

    /// The token of the guard that is out on the fair entry whose tokens start at `first_token`.
    pub(super) fn current_token(&self, first_token: Token) -> Option<Token> {
        self.slots.values().find_map(|slot| match &slot.phase {
            Phase::Granted(tenure) if tenure.first_token == first_token => {
                Some(first_token.at_turn(slot.progress().turn))
            }
            _ => None,
        })
    }

    pub(super) fn close(&mut self, loss: Loss, error: &Error) {
        for id in self.slots.keys().copied().collect::<Vec<_>>() {
            self.retire(id, loss);
        }
        self.refuse(self.waiters.keys().copied().collect(), error);
    }

    /// Makes slots for the requests that have room on the server.
    pub(super) fn admit(&mut self) -> Vec<Order> {
        let mut orders = Vec::new();
        if self.unfair_slot.is_none() && !self.unfair.is_empty() {
            orders.push(self.open_slot(Terms::Unfair));
        }
        while let Some(terms) = self.admissible() {
            orders.push(self.open_slot(terms));
        }
        orders
    }
}

/// What couriers report.
impl Line {
    pub(super) fn chore(&self, id: SlotId) -> Chore {
        self.slots.get(&id).map_or(Chore::Leave, |slot| slot.chore())
    }

    /// The entry is about to be sent, so this is the last moment at which a fair one may take on
    /// more requests. Returns what its record must say, or `None` if nobody wants it any more.
    pub(super) fn seal(&mut self, id: SlotId) -> Option<Progress> {
        let slot = self.slots.get(&id).filter(|slot| matches!(slot.phase, Phase::Joining))?;
        if slot.terms == Terms::Fair {
            self.seat_fair(id);
        }
        let slot = self.slots.get_mut(&id)?;
        slot.written = slot.progress();
        Some(slot.written)
    }

    pub(super) fn is_held(&self, id: SlotId) -> bool {
        self.slots.get(&id).is_some_and(|slot| slot.holder.is_some())
    }

    pub(super) fn blocked(&mut self, id: SlotId) {
        self.enter(id, Phase::Blocked);
    }

    pub(super) fn granted(&mut self, id: SlotId, first_token: Token, lease: Arc<Lease>) {
        self.enter(id, Phase::Granted(Tenure { first_token, lease, confirmed: Instant::now() }));
        // An entry that lingers must now hurry, to be in the queue when this one leaves.
        let next = self.fair_slot.and_then(|id| self.slots.get(&id));
        next.iter()
            .filter(|slot| matches!(slot.phase, Phase::Joining))
            .for_each(|slot| slot.signal.notify_one());
    }

    pub(super) fn amended(&mut self, id: SlotId, amendment: Amendment) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        slot.written = amendment.progress;
        if let (Terms::Fair, Phase::Granted(tenure)) = (&slot.terms, &mut slot.phase) {
            tenure.confirmed = Instant::now();
        }
        let confirmed = amendment.departures.min(slot.departures.len());
        let departures: Vec<_> = slot.departures.drain(..confirmed).collect();
        self.offer(id);
        departures.into_iter().for_each(|departure| departure.confirm(&Ok(())));
    }

    /// The entry cannot be had: its requests fail.
    pub(super) fn fail(&mut self, id: SlotId, error: &Error) {
        let Some(slot) = self.slots.get(&id) else { return };
        let members = if self.unfair_slot == Some(id) { &self.unfair } else { &slot.members };
        self.refuse(members.clone(), error);
        self.review(id);
    }

    /// The entry is over: its guard ends, and its requests go back to the front of the line.
    pub(super) fn retire(&mut self, id: SlotId, loss: Loss) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        if let Some(holder) = slot.holder.take() {
            holder.end(loss);
        }
        if loss == Loss::Revoked {
            let lost = Err(loss.error(&self.name));
            slot.departures.drain(..).for_each(|departure| departure.confirm(&lost));
        }
        for ticket in mem::take(&mut slot.members) {
            self.backlog.insert(ticket);
            self.waiters.entry(ticket).and_modify(|waiter| waiter.slot = None);
        }
        if !matches!(mem::replace(&mut slot.phase, Phase::Leaving), Phase::Leaving) {
            self.leaving += 1;
            self.unfair_slot.take_if(|unfair| *unfair == id);
            slot.signal.notify_one();
        }
    }

    /// The courier is done.
    pub(super) fn remove(&mut self, id: SlotId, outcome: &Result<()>) {
        self.retire(id, Loss::Released);
        if let Some(slot) = self.slots.remove(&id) {
            self.leaving -= 1;
            slot.departures.into_iter().for_each(|departure| departure.confirm(outcome));
        }
    }
}

impl Line {
    fn room(&self) -> usize {
        WINDOW.saturating_sub(self.waiters.len() - self.backlog.len() - self.unfair.len())
    }

    fn slot_of(&self, waiter: &Waiter) -> Option<SlotId> {
        if waiter.terms == Terms::Unfair { self.unfair_slot } else { waiter.slot }
    }

    fn take(&mut self, ticket: Ticket) -> Option<Waiter> {
        let waiter = self.waiters.remove(&ticket)?;
        let queue = match waiter.slot.and_then(|id| self.slots.get_mut(&id)) {
            Some(slot) => &mut slot.members,
            None if waiter.terms == Terms::Unfair => &mut self.unfair,
            None => &mut self.backlog,
        };
        queue.remove(&ticket);
        self.impatient.remove(&ticket);
        Some(waiter)
    }

    fn refuse(&mut self, tickets: BTreeSet<Ticket>, error: &Error) {
        for waiter in tickets.into_iter().filter_map(|ticket| self.take(ticket)) {
            let _ = waiter.reply.send(Err(error.clone()));
        }
    }

    /// Whether the backlog waits for room. It moves up in large steps, or a crowd would end up
    /// with an entry for each request.
    fn is_full(&self) -> bool {
        self.room() < self.backlog.len().clamp(1, WINDOW / 2)
    }

    fn fair_phase(&self) -> Option<&Phase> {
        Some(&self.slots.get(&self.fair_slot?)?.phase)
    }

    /// The terms of the backlog's first request, if it may have a slot now.
    fn admissible(&self) -> Option<Terms> {
        let first = self.backlog.first().filter(|_| !self.is_full())?;
        let terms = &self.waiters.get(first)?.terms;
        // A request that cannot wait must not be refused because of our own entry that is leaving.
        let held_back = self.leaving > 0 && self.impatient.contains(first);
        let shares_next =
            *terms == Terms::Fair && matches!(self.fair_phase(), Some(Phase::Joining));
        (!held_back && !shares_next).then(|| terms.clone())
    }

    fn open_slot(&mut self, terms: Terms) -> Order {
        let (id, slot) = (self.next_slot, Box::new(Slot::new(terms.clone())));
        let signal = slot.signal.clone();
        self.next_slot += 1;
        self.slots.insert(id, slot);
        let mut may_linger = false;
        match terms {
            Terms::Unfair => self.unfair_slot = Some(id),
            Terms::Solo { .. } => self.seat_first(id),
            Terms::Fair => {
                may_linger =
                    matches!(self.fair_phase(), Some(Phase::Blocked)) && self.impatient.is_empty();
                self.fair_slot = Some(id);
                self.seat_fair(id);
            }
        }
        let (name, stored_name) = (self.name.clone(), self.stored_name.clone());
        Order { name, stored_name, slot: id, terms, signal, may_linger }
    }

    fn seat_first(&mut self, id: SlotId) {
        if let (Some(ticket), Some(slot)) = (self.backlog.pop_first(), self.slots.get_mut(&id)) {
            slot.members.insert(ticket);
            self.waiters.entry(ticket).and_modify(|waiter| waiter.slot = Some(id));
        }
    }

    fn seat_fair(&mut self, id: SlotId) {
        let is_fair = |line: &Self, ticket: &Ticket| {
            line.waiters.get(ticket).is_some_and(|w| w.terms == Terms::Fair)
        };
        while self.room() > 0 && self.backlog.first().is_some_and(|ticket| is_fair(self, ticket)) {
            self.seat_first(id);
        }
    }

    /// Acts on an answer from the server.
    fn enter(&mut self, id: SlotId, phase: Phase) {
        match self.slots.get_mut(&id) {
            Some(slot) if !matches!(slot.phase, Phase::Leaving) => slot.phase = phase,
            _ => return,
        }
        self.offer(id);
        if self
            .slots
            .get(&id)
            .is_some_and(|slot| slot.terms == Terms::Unfair || !slot.members.is_empty())
        {
            // Newest first: the backlog needs this slot as its blocker, members and all.
            for ticket in mem::take(&mut self.impatient).into_iter().rev() {
                self.lose_patience(ticket);
            }
        }
    }

    /// Gives a granted entry that nobody holds to its next request, if the entry is still safe.
    fn offer(&mut self, id: SlotId) {
        let Some(slot) = self.slots.get_mut(&id) else { return };
        let Phase::Granted(tenure) = &slot.phase else { return };
        let queue = if slot.terms == Terms::Unfair { &self.unfair } else { &slot.members };
        let (Some(&ticket), Ok(turn)) = (queue.first(), u8::try_from(slot.turns)) else { return };
        if slot.holder.is_some()
            || (turn > 0 && !tenure.is_fresh())
            || tenure.lease.loss().is_some()
        {
            return;
        }
        let lease = tenure.lease.child();
        let grant =
            Grant { slot: id, token: tenure.first_token.at_turn(turn), lease: lease.clone() };
        slot.holder = Some(lease);
        slot.turns += 1;
        if let Some(waiter) = self.take(ticket) {
            // A waiter keeps its receiver until it has been cancelled, so this arrives.
            let _ = waiter.reply.send(Ok(grant));
        }
    }

    /// After a request has gone: sends off an entry that nobody wants, or has the server told.
    fn review(&mut self, id: SlotId) {
        let Some(slot) = self.slots.get(&id) else { return };
        let wanted = match (&slot.terms, &slot.phase) {
            _ if slot.holder.is_some() => true,
            (Terms::Unfair, Phase::Granted(_)) => false,
            (Terms::Unfair, _) => !self.unfair.is_empty(),
            _ => !slot.members.is_empty(),
        };
        if wanted { slot.signal.notify_one() } else { self.retire(id, Loss::Released) }
    }
}
