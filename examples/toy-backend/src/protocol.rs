//! What the driver and the server say to each other. Every call is safe to repeat.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[tarpc::service]
pub(crate) trait Toy {
    async fn run(session: u64, action: Action) -> Reply;
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Action {
    /// Starts the session, with a TTL and the secret.
    Open(Duration, String),
    /// Adds an entry to the queue with this key, unless it is there, and replies with the queue. It
    /// has an id, a mode and a record.
    Join(String, String, String, String),
    /// Replies with the queue that has this key.
    Read(String),
    /// Replies once the queue with this key has changed since a reply with this version.
    Wait(String, u64),
    /// Gives the entry with this id a new record.
    Update(String, String),
    /// Removes the entry with this id. Given a record, it does so only if the entry still has it.
    Remove(String, Option<Vec<u8>>),
    /// If the entry with this id still has the first record, gives it the second, and moves it to a
    /// session of its own that nobody renews.
    Revoke(String, Vec<u8>, String),
    /// Extends the session, and replies with its entries.
    Renew,
    /// Replies with the entries whose keys start with this.
    List(String),
    /// Ends the session, and removes its entries.
    Close,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Reply {
    /// The entries that an action found or changed, in the order of their sequences; and the version.
    Rows(Vec<Row>, u64),
    WrongSecret,
    NoSuchSession,
}

/// An entry as the server stores it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Row {
    pub(crate) key: String,
    pub(crate) id: String,
    pub(crate) session: u64,
    pub(crate) sequence: u64,
    pub(crate) mode: String,
    pub(crate) record: Vec<u8>,
    pub(crate) is_granted: bool,
}
