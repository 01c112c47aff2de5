//! The client's side of one entry: the requests that it stands for, and which of them holds it.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::event::{Action, Amendment, EntryKind, NextStep, RequestId, busy};
use crate::{ErrorKind, Result, Token, engine::record::Progress};

/// A token has eight bits for the turn.
pub(super) const MAX_TURNS: usize = 256;
/// How long an entry is handed on without word from the server. Past it an unfair entry leaves, and
/// a fair one asks first, so that a holder that hung and was evicted hands nothing on.
const HAND_OVER_TIME: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Joining,
    Blocked,
    Granted { first_token: Token, confirmed_at: Instant },
    Leaving,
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
    pub(super) kind: EntryKind,
    pub(super) phase: Phase,
    /// The requests still to be granted. Unfair ones stay with the queue.
    pub(super) members: BTreeSet<RequestId>,
    /// How many guards it has given out.
    pub(super) turns: usize,
    /// The request whose guard is out, and since when.
    pub(super) holder: Option<(RequestId, Instant)>,
    pub(super) pending: Vec<PendingReply>,
    /// What the server was last told.
    pub(super) written: Progress,
}

impl LocalEntry {
    pub(super) fn new(kind: EntryKind) -> Self {
        let (members, turns, holder, pending, written) = Default::default();
        Self { kind, phase: Phase::Joining, members, turns, holder, pending, written }
    }

    /// Whether the server has shown that the entry's members must wait.
    pub(super) fn blocks_its_members(&self) -> bool {
        matches!(self.phase, Phase::Blocked | Phase::Granted { .. })
    }

    /// The token of the next guard, if the entry may give one out now.
    pub(super) fn next_token(&self, now: Instant) -> Option<Token> {
        let Phase::Granted { first_token, confirmed_at } = self.phase else { return None };
        if self.holder.is_some() {
            return None;
        }
        let is_hand_over = self.turns > 0;
        if is_hand_over && now - confirmed_at >= HAND_OVER_TIME {
            return None;
        }
        Some(first_token.at_turn(u8::try_from(self.turns).ok()?))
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

    pub(super) fn amendment(&self) -> Amendment {
        let held_since = self.holder.map(|(_, since)| since);
        Amendment { progress: self.progress(), held_since, replies: self.pending.len() }
    }

    pub(super) fn next_step(&self) -> NextStep {
        let amendment = self.amendment();
        match self.phase {
            Phase::Leaving => NextStep::Leave,
            // The next member waits for fresh word from the server.
            Phase::Granted { .. } if self.holder.is_none() => NextStep::Amend(amendment),
            _ if amendment.progress != self.written => NextStep::Amend(amendment),
            _ if amendment.replies > 0 => NextStep::Amend(amendment),
            _ => NextStep::Wait,
        }
    }
}
