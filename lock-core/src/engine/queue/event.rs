//! What a local queue is told, and what it asks for.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{Error, ErrorKind, Loss, Mode, Result, Token, engine::record::Progress};

/// Numbers a client's requests in the order in which they were made.
pub(crate) type RequestId = u64;
/// Numbers a queue's entries in the order in which they were opened.
pub(crate) type EntryKey = u64;

/// The kind of entry that a request needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum EntryKind {
    /// Shared by the plain exclusive requests that were waiting when it was sent. None of them
    /// overtakes a request that was queued before it was made.
    Fair,
    /// Shared by plain exclusive requests, also by latecomers for a short while.
    Unfair,
    /// For one request alone.
    Solo(Solo),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Solo {
    pub(crate) mode: Mode,
    pub(crate) metadata: Option<Arc<str>>,
    pub(crate) max_hold: Option<Duration>,
    pub(crate) keep_for: Option<Duration>,
}

impl EntryKind {
    pub(crate) fn mode(&self) -> Mode {
        match self {
            Self::Solo(solo) => solo.mode,
            Self::Fair | Self::Unfair => Mode::Exclusive,
        }
    }
}

#[derive(Debug)]
pub(crate) enum Event {
    /// A new request. One that may not wait is refused as soon as a blocker is known.
    Requested { request: RequestId, kind: EntryKind, may_wait: bool },
    /// The request may wait no longer.
    TimedOut(RequestId),
    /// The caller has gone, and needs no reply.
    Cancelled(RequestId),
    /// The request's guard has ended. With `confirm`, the caller waits for an [`Action::Confirm`].
    Released { request: RequestId, entry: EntryKey, confirm: bool },
    /// The client is closing.
    Closed(Error),

    /// The entry is about to be sent: the last moment at which a fair one may take more requests.
    Sending(EntryKey),
    /// The server says that the entry must wait.
    Blocked(EntryKey),
    /// The server says that the entry holds the lock.
    Granted { entry: EntryKey, first_token: Token },
    /// The server has taken the amendment, so the entry still exists.
    Amended { entry: EntryKey, amendment: Amendment },
    /// The server refuses the entry for good.
    Failed { entry: EntryKey, error: Error },
    /// The entry is no longer safe to use.
    Ended { entry: EntryKey, loss: Loss },
    /// The entry's task is done, and this is how leaving went.
    Left { entry: EntryKey, outcome: Result<()> },
}

#[derive(Debug)]
pub(crate) enum Action {
    /// Start a task for a new entry. With `batch_delay`, it first waits a moment for more requests.
    Start { entry: EntryKey, kind: EntryKind, batch_delay: bool },
    /// Have the entry's task ask for its [`NextStep`].
    Wake(EntryKey),
    /// Give the request a guard.
    Grant { request: RequestId, entry: EntryKey, token: Token },
    /// Fail the request.
    Refuse { request: RequestId, error: Error },
    /// Answer the request's release.
    Confirm { request: RequestId, outcome: Result<()> },
    /// Report that a guard was lost while it was in use.
    ReportLoss(Loss),
}

/// What an entry's task is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NextStep {
    Wait,
    Amend(Amendment),
    Leave,
}

/// A write that brings the entry's record up to date, and proves that the entry exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Amendment {
    pub(crate) progress: Progress,
    /// When the present holder got its guard.
    pub(crate) held_since: Option<Instant>,
    /// How many of the entry's pending replies it allows.
    pub(crate) replies: usize,
}

pub(crate) fn busy() -> Error {
    Error::new(ErrorKind::Busy, "someone else holds it or is ahead in the queue")
}
