//! One client's state for one name, and every decision about it.
//!
//! [`LocalQueue`] is a state machine without I/O. [`Event`]s go in. Out come [`Action`]s, which are
//! mostly replies to callers, and batches of operations for the server.

mod entry;
mod event;
mod local_queue;
mod requests;
#[cfg(test)]
mod tests;

pub(crate) use event::{Action, EntryKind, Event, Leftover, RequestId, SessionInfo, Terms, busy};
pub(crate) use local_queue::LocalQueue;
