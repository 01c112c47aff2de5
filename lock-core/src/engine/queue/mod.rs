//! One client's requests for one name, and every decision about them.
//!
//! [`LocalQueue`] is a state machine: an [`Event`] and the time go in, and [`Action`]s come out. It
//! reads no clock, sends on no channel and does no I/O.

mod event;
mod local_entry;
mod local_queue;
#[cfg(test)]
mod tests;

pub(super) use event::{
    Action, Amendment, EntryKey, EntryKind, Event, NextStep, RequestId, Solo, busy,
};
pub(super) use local_queue::LocalQueue;
