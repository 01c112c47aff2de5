//! Checks every interleaving of three clients that each take one name, with a lost reply or a late
//! write, expiry, and a rollback of the store. The store has only compare-and-swap, or edits too.
//!
//! The decisions are the driver's own: how an operation changes a queue, the edit for that, how entries are numbered and
//! pruned, when a session is over, when a guard runs out, what an entry's status is, and the gate. The
//! model supplies the store, the clock, and the order of the requests. A run lasts one TTL, and a rollback
//! comes in its first second, so that its wait ends within the run.

use std::{sync::LazyLock, time::Duration};

use stateright::{Checker, HasDiscoveries, Model, Property};
use tokio::time::Instant;

use super::{
    edit,
    liveness::{SessionId, time_left},
    namespace::COMPLETE,
    queue::{admit, status_by_rule},
    shortcuts::Edit,
    stored_queue::StoredQueue,
};
use crate::{
    api::Mode,
    config::Settings,
    proto::{Entry, EntryId, EntryStatus, Gate, Observed, Op, deadline},
};

/// Time moves in whole seconds, up to [`END`].
const TTL: Duration = Duration::from_secs(2);
const END: u8 = 2;

#[derive(Clone, Copy, PartialEq)]
enum Defect {
    WriteIgnoresVersion,
    NoWaitAfterRollback,
    VersionsRollBackToo,
    SessionEndsEarly,
    EditIgnoresNonce,
}

#[derive(Clone, Copy)]
struct Protocol {
    defect: Option<Defect>,
    /// Whether one write may lose its reply, or land late.
    has_write_fault: bool,
    has_rollback: bool,
    has_edits: bool,
}

const WRITE_FAULT: Protocol =
    Protocol { defect: None, has_write_fault: true, has_rollback: false, has_edits: false };
const ROLLBACK: Protocol =
    Protocol { defect: None, has_write_fault: false, has_rollback: true, has_edits: false };
const EDITS: Protocol = Protocol { has_edits: true, ..WRITE_FAULT };

/// A queue and its version, if it exists.
type View = Option<(u8, StoredQueue)>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Data {
    queue: View,
    /// The version of the last write that was no append.
    nonce: u8,
    /// When each session was last written, if it exists.
    sessions: [Option<u8>; 3],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Phase {
    #[default]
    Unborn,
    Joining {
        is_retry: bool,
    },
    Waiting(u64),
    Holding(u64),
    Leaving,
    Done,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Write {
    /// With the version that was read.
    Swap(Option<u8>, StoredQueue),
    /// With the nonce that was read, unless it is an append.
    Edit(Option<u8>, Edit),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Client {
    phase: Phase,
    proven: u8,
    /// What it is about to send.
    write: Option<Write>,
    is_known_dead: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum Fault {
    #[default]
    Unused,
    /// This write is on its way, and its client has given it up.
    Delayed(Write),
    LandedLate,
    Over,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum Rollback {
    #[default]
    None,
    BackedUp(Data),
    /// With the first version after it, and the marker once a client has noticed.
    Done(u8, Option<String>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    now: u8,
    data: Data,
    last_version: u8,
    clients: [Client; 3],
    fault: Fault,
    rollback: Rollback,
    last_token: u64,
    has_token_fallen: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Tick,
    BackUp,
    RollBack,
    DeliverLate,
    /// The client's next request, which is answered.
    Request(usize),
    LoseReply(usize),
    Delay(usize),
    Renew(usize),
    /// Any client deletes this one's session.
    Expire(usize),
}

fn seconds(time: u8) -> Duration {
    Duration::from_secs(time.into())
}

fn session(client: usize) -> SessionId {
    SessionId::from_bits(client as i64 + 1).unwrap()
}

/// Replaces the random nonce on the second line of `value`, so that equal states stay equal.
fn with_nonce(value: &str, nonce: u8) -> String {
    let end = value.match_indices('\n').nth(1).unwrap().0;
    format!("{}{nonce:016x}{}", &value[..end - 16], &value[end..])
}

impl Data {
    fn value(&self) -> Option<String> {
        Some(with_nonce(&self.queue.as_ref()?.1.to_value().unwrap(), self.nonce))
    }
}

impl State {
    fn is_alive(&self, client: usize) -> bool {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        *START + seconds(self.now) < deadline(*START + seconds(self.clients[client].proven), TTL)
    }

    fn holders(&self) -> usize {
        let holds = |at: &usize| matches!(self.clients[*at].phase, Phase::Holding(_));
        (0..3).filter(holds).filter(|at| self.is_alive(*at)).count()
    }

    /// The queue as a reader sees it.
    fn read(&self) -> StoredQueue {
        let Some((version, mut queue)) = self.data.queue.clone() else {
            return StoredQueue::default();
        };
        queue.number(version.into());
        queue
    }

    /// The sequence of the client's entry, and whether the rule grants it.
    fn find(&self, client: usize) -> Option<(u64, bool)> {
        let (queue, id) = (self.read(), EntryId(client as u64));
        let (line, is_granted) = queue.with_grants().find(|(line, _)| line.id == id)?;
        Some((line.sequence?, is_granted))
    }
}

impl Protocol {
    /// The store applies a write, if its condition holds.
    fn land(&self, state: &mut State, write: Write) -> bool {
        let next = state.last_version + 1;
        let (queue, is_append) = match write {
            Write::Swap(expected, queue) => {
                let version = state.data.queue.as_ref().map(|(version, _)| *version);
                if version != expected && self.defect != Some(Defect::WriteIgnoresVersion) {
                    return false;
                }
                (queue, false)
            }
            Write::Edit(nonce, edit) => {
                let Some(mut value) = state.data.value() else { return false };
                if self.defect == Some(Defect::EditIgnoresNonce) && nonce.is_some() {
                    value = edit.old.clone();
                }
                let Some(value) = edit.apply(&value, next.into()) else { return false };
                let body = value.splitn(3, '\n').nth(2).unwrap();
                (StoredQueue::parse(body, Duration::ZERO).unwrap(), nonce.is_none())
            }
        };
        state.last_version = next;
        state.data.queue = (!queue.lines.is_empty()).then_some((next, queue));
        if self.has_edits && !is_append {
            state.data.nonce = next;
        }
        true
    }

    /// The write that makes `queue` of the one in the store. A retried join must fence, so it is no edit.
    fn plan(&self, state: &State, queue: StoredQueue, op: Op, is_retry: bool) -> Write {
        let value = (self.has_edits && !is_retry).then(|| state.data.value()).flatten();
        let between = |value: String| edit::between((&value, &state.read()), &queue, &[op], 1000);
        match value.map(between).and_then(Result::unwrap) {
            Some(edit) if edit.old == COMPLETE => Write::Edit(None, edit),
            Some(mut edit) => {
                edit.new = with_nonce(&edit.new, 0);
                Write::Edit(Some(state.data.nonce), edit)
            }
            None => Write::Swap(state.data.queue.as_ref().map(|(version, _)| *version), queue),
        }
    }

    fn request(&self, state: &mut State, at: usize) {
        let (entry, phase) = (Entry::for_test(at as u64, Mode::Exclusive), state.clients[at].phase);
        if let Some(write) = state.clients[at].write.take() {
            if self.land(state, write) {
                self.answered(state, at);
            }
            return;
        }
        let op = match phase {
            Phase::Unborn => {
                (state.data.sessions[at], state.clients[at].proven) = (Some(state.now), state.now);
                state.clients[at].phase = Phase::Joining { is_retry: false };
                Op::Join(entry, String::new())
            }
            Phase::Joining { .. } => Op::Join(entry, String::new()),
            Phase::Waiting(_) => Op::Check(entry),
            _ => {
                state.clients[at].phase = Phase::Leaving;
                Op::Leave(entry)
            }
        };
        let (read, now) = (state.read(), seconds(state.now));
        let mut queue = read.clone();
        queue.apply(&op, session(at), now, usize::MAX).unwrap();
        queue.prune(now, |_, entry| state.clients[entry.0 as usize].is_known_dead);
        let is_retry = phase == (Phase::Joining { is_retry: true });
        if queue != read || is_retry {
            state.clients[at].write = Some(self.plan(state, queue, op, is_retry));
        } else {
            self.answered(state, at);
        }
    }

    /// The client has seen the queue as it is now, with its operation applied.
    fn answered(&self, state: &mut State, at: usize) {
        let found = state.find(at);
        let sequence = match (state.clients[at].phase, found) {
            (Phase::Joining { .. }, Some((sequence, _))) | (Phase::Waiting(sequence), _) => {
                sequence
            }
            _ => return state.clients[at].phase = Phase::Done,
        };
        let status = match status_by_rule(found, sequence, false) {
            EntryStatus::Granted => self.admit(state, sequence),
            status => status,
        };
        state.clients[at].phase = match status {
            EntryStatus::Granted => {
                state.has_token_fallen |= sequence <= state.last_token;
                state.last_token = sequence;
                Phase::Holding(sequence)
            }
            EntryStatus::Gone => Phase::Leaving,
            _ => Phase::Waiting(sequence),
        };
    }

    /// Asks the gate of a client that has only the marker to go by.
    fn admit(&self, state: &mut State, sequence: u64) -> EntryStatus {
        let Rollback::Done(floor, marker) = &mut state.rollback else {
            return EntryStatus::Granted;
        };
        let settings = Settings { ttl: TTL, ..Settings::default() };
        let gate = Gate::new(&settings, None).unwrap();
        let old = "lock-any/1 - 0 0 2000 start 0 first 1 0".to_owned();
        let (run, lineage) = ("second".to_owned(), "2".to_owned());
        let now = seconds(state.now) + Duration::from_hours(1);
        let mut server = Observed {
            marker: marker.take().or(Some(old)),
            now,
            run,
            lineage,
            ..Observed::default()
        };
        while let Some(new) = gate.review(&server) {
            server.marker = Some(new);
        }
        *marker = server.marker;
        let gate = Some(&gate).filter(|_| self.defect != Some(Defect::NoWaitAfterRollback));
        admit(sequence, gate, u64::from(*floor)).unwrap()
    }

    /// States that differ only in this are then visited once.
    fn forget_what_cannot_matter(&self, state: &mut State) {
        let backup =
            if let Rollback::BackedUp(data) = &state.rollback { data } else { &state.data };
        let versions =
            [&state.data, backup].map(|data| data.queue.as_ref().map(|(version, _)| *version));
        let nonces = [state.data.nonce, backup.nonce];
        let must_fail = |write: &Write| match write {
            Write::Swap(expected @ Some(_), _) => {
                !versions.contains(expected) && self.defect != Some(Defect::WriteIgnoresVersion)
            }
            Write::Edit(Some(nonce), _) => {
                !nonces.contains(nonce) && self.defect != Some(Defect::EditIgnoresNonce)
            }
            _ => false,
        };
        if matches!(&state.fault, Fault::Delayed(write) if must_fail(write)) {
            state.fault = Fault::Over;
        }
        for at in 0..3 {
            let has_expired = state.clients[at].phase != Phase::Unborn && !state.is_alive(at);
            let client = &mut state.clients[at];
            client.write.take_if(|write| must_fail(write) || has_expired);
            if has_expired && !matches!(client.phase, Phase::Holding(_)) {
                client.phase = Phase::Done;
            }
        }
    }

    /// After a rollback, a renewal also looks for the entry.
    fn renew(state: &mut State, at: usize) -> Option<()> {
        *state.data.sessions[at].as_mut()? = state.now;
        state.clients[at].proven = state.now;
        if let (Phase::Holding(sequence), Rollback::Done(..)) =
            (state.clients[at].phase, &state.rollback)
            && state.find(at).is_none_or(|(stored, _)| stored != sequence)
        {
            state.clients[at].phase = Phase::Leaving;
        }
        Some(())
    }
}

impl Model for Protocol {
    type State = State;
    type Action = Step;

    fn init_states(&self) -> Vec<State> {
        vec![State::default()]
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        steps.extend(
            (state.now < END && !matches!(state.rollback, Rollback::BackedUp(_)))
                .then_some(Step::Tick),
        );
        steps.extend(matches!(state.fault, Fault::Delayed(..)).then_some(Step::DeliverLate));
        match state.rollback {
            Rollback::None if state.now == 0 && self.has_rollback => steps.push(Step::BackUp),
            Rollback::BackedUp(_) => steps.push(Step::RollBack),
            _ => {}
        }
        for (at, client) in state.clients.iter().enumerate() {
            let ttl = if self.defect == Some(Defect::SessionEndsEarly) { TTL / 2 } else { TTL };
            let is_over = |renewed| time_left(seconds(renewed), ttl, seconds(state.now)).is_zero();
            steps.extend(state.data.sessions[at].is_some_and(is_over).then_some(Step::Expire(at)));
            match client.phase {
                // The clients are alike, so they may as well start in order.
                Phase::Unborn if at == 0 || state.clients[at - 1].phase != Phase::Unborn => {
                    steps.push(Step::Request(at));
                }
                Phase::Unborn | Phase::Done => {}
                _ if state.is_alive(at) => {
                    steps.push(Step::Request(at));
                    steps.extend(
                        (client.proven < state.now && state.now < END).then_some(Step::Renew(at)),
                    );
                    if client.write.is_some()
                        && state.fault == Fault::Unused
                        && self.has_write_fault
                    {
                        steps.extend([Step::LoseReply(at), Step::Delay(at)]);
                    }
                }
                _ => {}
            }
        }
    }

    fn next_state(&self, before: &State, step: Step) -> Option<State> {
        let mut state = before.clone();
        match step {
            Step::Tick => state.now += 1,
            Step::BackUp => state.rollback = Rollback::BackedUp(state.data.clone()),
            Step::RollBack => {
                let Rollback::BackedUp(data) = state.rollback else { return None };
                if self.defect == Some(Defect::VersionsRollBackToo) {
                    state.last_version = 0;
                }
                (state.data, state.rollback) = (data, Rollback::Done(state.last_version + 1, None));
            }
            Step::DeliverLate => {
                let Fault::Delayed(write) = state.fault.clone() else { return None };
                let has_landed = self.land(&mut state, write);
                state.fault = if has_landed { Fault::LandedLate } else { Fault::Over };
            }
            Step::Request(at) => self.request(&mut state, at),
            Step::LoseReply(at) | Step::Delay(at) => {
                let write = state.clients[at].write.take()?;
                if let Phase::Joining { is_retry } = &mut state.clients[at].phase {
                    *is_retry = true;
                }
                state.fault = Fault::Delayed(write.clone());
                if step == Step::LoseReply(at) {
                    self.land(&mut state, write);
                    state.fault = Fault::Over;
                }
            }
            Step::Renew(at) => Self::renew(&mut state, at)?,
            Step::Expire(at) => {
                (state.data.sessions[at], state.clients[at].is_known_dead) = (None, true)
            }
        }
        self.forget_what_cannot_matter(&mut state);
        Some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        fn holds(state: &State, client: usize) -> bool {
            matches!(state.clients[client].phase, Phase::Holding(_))
        }
        vec![
            Property::always("one holder", |_, state: &State| state.holders() <= 1),
            Property::always("tokens rise", |_, state: &State| !state.has_token_fallen),
            Property::sometimes("a dead holder is replaced", |_, state: &State| {
                holds(state, 0) && holds(state, 2)
            }),
            Property::sometimes("a write lands late", |this: &Self, state: &State| {
                !this.has_write_fault || state.fault == Fault::LandedLate
            }),
            Property::sometimes("a grant follows a rollback", |this: &Self, state: &State| {
                let is_new = |floor: u8| state.last_token >> 8 >= floor.into();
                !this.has_rollback
                    || matches!(state.rollback, Rollback::Done(floor, _) if is_new(floor))
            }),
        ]
    }
}

fn check(protocol: Protocol) {
    let checker = protocol.checker().spawn_dfs().join();
    println!("{} states", checker.unique_state_count());
    checker.assert_properties();
}

#[test]
fn no_lost_reply_or_late_write_gives_two_holders_or_a_falling_token() {
    check(WRITE_FAULT);
    check(EDITS);
}

#[test]
fn no_rollback_gives_two_holders_or_a_falling_token() {
    check(ROLLBACK);
}

#[test]
fn planted_defects_are_caught() {
    for (protocol, defect, property) in [
        (WRITE_FAULT, Defect::WriteIgnoresVersion, "one holder"),
        (WRITE_FAULT, Defect::SessionEndsEarly, "one holder"),
        (EDITS, Defect::EditIgnoresNonce, "one holder"),
        (ROLLBACK, Defect::NoWaitAfterRollback, "one holder"),
        (ROLLBACK, Defect::VersionsRollBackToo, "tokens rise"),
    ] {
        let checker = Protocol { defect: Some(defect), ..protocol }.checker();
        let until_caught = HasDiscoveries::AnyOf([property].into());
        checker.finish_when(until_caught).spawn_bfs().join().assert_any_discovery(property);
    }
}

mod long {
    use super::*;

    #[test]
    fn no_write_fault_with_a_rollback_gives_two_holders_or_a_falling_token() {
        check(Protocol { has_rollback: true, ..WRITE_FAULT });
    }

    #[test]
    fn no_rollback_of_edits_gives_two_holders_or_a_falling_token() {
        check(Protocol { has_edits: true, ..ROLLBACK });
    }
}
