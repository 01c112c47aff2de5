//! The client's side of one entry: the requests it stands for, and who holds it.
//!
//! Plain exclusive requests share entries, and hand the lock on in memory. A fair entry stands only
//! for requests that were already waiting when it was sent, so none of them overtakes a request
//! that was queued before it was made. An unfair entry also serves latecomers, for a short while.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};

use super::line::Reply;
use crate::{Error, ErrorKind, Mode, Result, Token, driver::record::Progress, lease::Lease};

/// A token has eight bits for the turn.
pub(super) const MAX_TURNS: usize = 256;
/// How long an entry is handed on without word from the server. Past it an unfair entry leaves, and
/// a fair one asks first, so that a holder that hung and was evicted hands nothing on.
const HAND_OVER_TIME: Duration = Duration::from_millis(5);

/// Numbers a client's requests in the order in which they were made.
pub(super) type Ticket = u64;

/// What a request needs from its entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Terms {
    Fair,
    Unfair,
    /// An entry of its own.
    Solo {
        mode: Mode,
        metadata: Option<Arc<str>>,
        max_hold: Option<Duration>,
    },
}

pub(super) enum Phase {
    Joining,
    Blocked,
    Granted(Tenure),
    Leaving,
}

pub(super) struct Tenure {
    pub(super) first_token: Token,
    pub(super) lease: Arc<Lease>,
    pub(super) confirmed: Instant,
}

impl Tenure {
    pub(super) fn is_fresh(&self) -> bool {
        self.confirmed.elapsed() < HAND_OVER_TIME
    }
}

/// A caller that waits for the server to hear that it has gone.
pub(super) enum Departure {
    Release(oneshot::Sender<Result<()>>),
    Refusal(Reply),
}

impl Departure {
    pub(super) fn confirm(self, outcome: &Result<()>) {
        match (self, outcome) {
            (Self::Release(reply), _) => drop(reply.send(outcome.clone())),
            (Self::Refusal(reply), Err(error)) if error.kind() != ErrorKind::Lost => {
                drop(reply.send(Err(error.clone())));
            }
            (Self::Refusal(reply), _) => drop(reply.send(Err(busy()))),
        }
    }
}

pub(super) fn busy() -> Error {
    Error::new(ErrorKind::Busy, "someone else holds it or is ahead in the queue")
}

/// A write that brings the entry's record up to date, and proves that the entry exists.
#[derive(Clone, Copy)]
pub(super) struct Amendment {
    pub(super) progress: Progress,
    /// How many of the slot's departures it confirms.
    pub(super) departures: usize,
}

/// What the slot needs its courier to do.
pub(super) enum Chore {
    Rest,
    Amend(Amendment),
    Leave,
}

pub(super) struct Slot {
    pub(super) terms: Terms,
    pub(super) phase: Phase,
    /// The requests still to be granted. Unfair ones stay with the line.
    pub(super) members: BTreeSet<Ticket>,
    /// How many guards it has given out.
    pub(super) turns: usize,
    /// The lease of the guard that is out.
    pub(super) holder: Option<Arc<Lease>>,
    pub(super) departures: Vec<Departure>,
    /// What the server was last told.
    pub(super) written: Progress,
    /// Wakes the courier.
    pub(super) signal: Arc<Notify>,
}

impl Slot {
    pub(super) fn new(terms: Terms) -> Self {
        let (members, turns, holder, departures, written, signal) = Default::default();
        Self { terms, phase: Phase::Joining, members, turns, holder, departures, written, signal }
    }

    /// Whether the server has shown that the slot's members must wait.
    pub(super) fn is_blocking(&self) -> bool {
        matches!(self.phase, Phase::Blocked | Phase::Granted(_))
    }

    pub(super) fn progress(&self) -> Progress {
        let holders = usize::from(self.holder.is_some());
        let small = |count: usize| u8::try_from(count).unwrap_or(u8::MAX);
        match self.terms {
            Terms::Unfair => Progress::default(),
            _ => Progress {
                turn: small(self.turns - holders),
                followers: Some(small((self.members.len() + holders).saturating_sub(1))),
            },
        }
    }

    pub(super) fn chore(&self) -> Chore {
        let (progress, departures) = (self.progress(), self.departures.len());
        let amend = Chore::Amend(Amendment { progress, departures });
        match self.phase {
            Phase::Leaving => Chore::Leave,
            // The next member waits for fresh word from the server.
            Phase::Granted(_) if self.holder.is_none() => amend,
            _ if progress != self.written || departures > 0 => amend,
            _ => Chore::Rest,
        }
    }
}
