use std::time::SystemTime;

use crate::api::{Mode, Token};

/// Who held a name, and how many waited for it, when the server was asked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub(crate) holders: Vec<Holder>,
    pub(crate) waiting: usize,
}

impl Status {
    /// Makes a status, for a wrapper or a mock.
    pub fn new(holders: Vec<Holder>, waiting: usize) -> Self {
        Self { holders, waiting }
    }

    /// The holders, oldest first; none if the name is free.
    pub fn holders(&self) -> &[Holder] {
        &self.holders
    }

    /// How many requests wait on the server. A client queues at most 256 per name there, and all
    /// its unfair requests count as one.
    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// The time of a grant may be corrected shortly after it, and that is no change of holder.
    pub(crate) fn has_same_holders(&self, other: &Self) -> bool {
        let identity = |holder: &Holder| Holder { since: None, ..holder.clone() };
        self.holders.iter().map(identity).eq(other.holders.iter().map(identity))
    }
}

/// One holder of a name. Of another library's holder only the mode is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub(crate) mode: Mode,
    pub(crate) token: Option<Token>,
    pub(crate) client: Option<String>,
    pub(crate) metadata: Option<String>,
    pub(crate) since: Option<SystemTime>,
}

impl Holder {
    /// Makes a holder of which only the mode is known, for a wrapper or a mock.
    pub fn new(mode: Mode) -> Self {
        Self { mode, token: None, client: None, metadata: None, since: None }
    }

    /// Sets the token.
    #[must_use]
    pub fn with_token(mut self, token: Token) -> Self {
        self.token = Some(token);
        self
    }

    /// Sets the holder's process.
    #[must_use]
    pub fn with_client(mut self, client: impl Into<String>) -> Self {
        self.client = Some(client.into());
        self
    }

    /// Sets the metadata.
    #[must_use]
    pub fn with_metadata(mut self, metadata: impl Into<String>) -> Self {
        self.metadata = Some(metadata.into());
        self
    }

    /// Sets the time of the grant.
    #[must_use]
    pub fn with_since(mut self, since: SystemTime) -> Self {
        self.since = Some(since);
        self
    }

    /// How the name is held.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The holder's token; for unfair requests that pass the lock among themselves, the first's.
    pub fn token(&self) -> Option<Token> {
        self.token
    }

    /// The holder's process, as `host:pid`.
    pub fn client(&self) -> Option<&str> {
        self.client.as_deref()
    }

    /// The text given to [`Request::with_metadata`](crate::Request::with_metadata).
    pub fn metadata(&self) -> Option<&str> {
        self.metadata.as_deref()
    }

    /// When the holder was granted the lock, by its own wall clock. It is for people to read, and no
    /// decision rests on it. For a few milliseconds after a long wait, it still shows when the
    /// holder queued. If the server's first answer was the grant, it shows when the holder asked.
    pub fn since(&self) -> Option<SystemTime> {
        self.since
    }
}
