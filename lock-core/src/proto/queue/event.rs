//! What a local queue is told, and what it asks for.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use crate::{
    api::{Error, ErrorKind, Lease, Loss, Mode, Result, Token},
    proto::{Change, EntryId, Op, Outcome},
};

/// Numbers a client's requests in the order in which they were made.
pub(crate) type RequestId = u64;

/// The kind of entry that a request needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum EntryKind {
    /// Shared by the plain exclusive requests that were waiting when it was made. None of them
    /// overtakes a request that was queued before it.
    Fair,
    /// Shared by plain exclusive requests, also by latecomers for a short while.
    Unfair,
    /// For one request alone, which has terms of its own.
    Dedicated(Terms),
}

/// The default is a plain exclusive request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Terms {
    pub(crate) mode: Mode,
    pub(crate) metadata: Option<Arc<str>>,
    pub(crate) max_hold: Option<Duration>,
    pub(crate) keep_for: Option<Duration>,
    pub(crate) leaves_unconfirmed_keep: bool,
}

impl EntryKind {
    pub(super) fn terms(&self) -> Terms {
        if let Self::Dedicated(terms) = self { terms.clone() } else { Terms::default() }
    }
}

/// What new entries and their records need from the session.
pub(crate) struct SessionInfo {
    pub(crate) lease: Arc<Lease>,
    pub(crate) ttl: Duration,
    /// This process, as `host:pid`.
    pub(crate) client: Arc<str>,
    pub(crate) next_id: AtomicU64,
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
    Released { request: RequestId, entry: EntryId, confirm: bool },
    /// The client is closing.
    Closed(Error),

    /// The driver has answered the last batch.
    Answered(Vec<Op>, Vec<Result<Outcome>>),
    /// The driver has news of waiting entries.
    Changed(Change),
    /// The entry's lease has ended, as when a renewal did not find it.
    Lost(EntryId),
    /// The session has ended, and all entries with it.
    SessionEnded,
    /// No session can be opened, and waiting will not help.
    NoSession(Error),
}

#[derive(Debug)]
pub(crate) enum Action {
    /// Give the request a guard that ends with `lease`.
    Grant { request: RequestId, entry: EntryId, token: Token, lease: Arc<Lease> },
    /// Fail the request.
    Refuse { request: RequestId, error: Error },
    /// Answer the request's release.
    Confirm { request: RequestId, outcome: Result<()> },
    /// Remove what the entry with this sequence has left on the server.
    Remove(Leftover, u64),
    /// Report that a guard was lost while it was in use.
    ReportLoss(Loss),
    /// Report that the server has refused to remove an entry.
    ReportRefusedLeave(Error),
}

/// What can stay on the server beyond the reach of an entry's own [`Op::Leave`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Leftover {
    /// A keep whose session has ended before any caller got its guard.
    Keep,
    /// What a forced release has put in the entry's position, once no guard of the entry is in use.
    Placeholder,
}

pub(crate) fn busy() -> Error {
    Error::new(ErrorKind::Busy, "someone else holds it or is ahead in the queue")
}
