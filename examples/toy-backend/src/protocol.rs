//! What the driver and the server say to each other: lines of JSON, each a tag and a message. A
//! reply has the tag of its call. Every call is safe to repeat.

use std::time::Duration;

use lock_core::{
    Mode,
    driver::{rule, util::label},
};
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
pub(crate) struct Call {
    pub(crate) session: u64,
    pub(crate) action: Action,
}

#[derive(Deserialize, Serialize)]
pub(crate) enum Action {
    /// Starts the session.
    Open { ttl: Duration, secret: String },
    /// Adds the entry unless it is there, and replies with its queue.
    Join { key: String, id: String, mode: String, record: String },
    /// Replies with a queue.
    Read { key: String },
    /// Replies once the entry is granted or gone.
    Wait { key: String, id: String },
    /// Replaces the entry's record.
    Amend { id: String, record: String },
    /// Removes the entry. Given a record, it does so only if the entry still has it.
    Remove { id: String, record: Option<String> },
    /// If the entry still has the record `old`, gives it the record `new`, and moves it to a session of
    /// its own that nobody renews.
    Revoke { id: String, old: String, new: String },
    /// Extends the session, and replies with its entries.
    Renew,
    /// Replies with the entries whose keys start with `prefix`.
    List { prefix: String },
    /// Ends the session, and removes its entries.
    Close,
}

/// The entries that an action found or changed, in the order of their sequences.
pub(crate) type Reply = Result<Vec<Row>, Refusal>;

#[derive(Deserialize, Serialize)]
pub(crate) enum Refusal {
    WrongSecret,
    NoSuchSession,
}

/// An entry as the server stores it.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Row {
    pub(crate) key: String,
    pub(crate) id: String,
    pub(crate) session: u64,
    pub(crate) sequence: u64,
    /// As [`label::mode_code`] writes it.
    pub(crate) mode: String,
    pub(crate) record: String,
}

impl Row {
    pub(crate) fn mode(&self) -> Mode {
        label::parse_mode(&self.mode)
    }
}

/// Whether the entry `id` must wait, or `None` if it is not in `queue`.
pub(crate) fn is_blocked(queue: &[Row], id: &str) -> Option<bool> {
    let position = queue.iter().position(|row| row.id == id)?;
    let ahead: Vec<Mode> = queue[..position].iter().map(Row::mode).collect();
    Some(rule::blockers(&ahead, queue[position].mode()).is_some())
}

pub(crate) fn line(tag: u64, message: impl Serialize) -> String {
    serde_json::to_string(&(tag, message)).expect("every message can be JSON") + "\n"
}
