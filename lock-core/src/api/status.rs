use std::time::SystemTime;

use crate::api::{Mode, Token};

/// Who held a name, and how many waited for it, when the server was asked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub(crate) holders: Vec<Holder>,
    pub(crate) waiting: usize,
    pub(crate) waiters: Vec<Waiter>,
}

impl Status {
    /// Makes a status, for a wrapper or a mock.
    pub fn new(holders: Vec<Holder>, waiting: usize) -> Self {
        Self { holders, waiting, waiters: Vec::new() }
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

    /// Who waits, in the order of the queue: one for each request that [`waiting`](Self::waiting) counts.
    pub fn waiters(&self) -> &[Waiter] {
        &self.waiters
    }

    /// A corrected time of a grant, a longer keep and a process that has gone are no change of holder.
    pub(crate) fn has_same_holders(&self, other: &Self) -> bool {
        let identity = |holder: &Holder| Holder {
            since: None,
            next_token: None,
            kept_until: None,
            is_present: true,
            ..holder.clone()
        };
        self.holders.iter().map(identity).eq(other.holders.iter().map(identity))
    }
}

/// One holder of a name. Of another library's holder only the mode is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub(crate) mode: Mode,
    pub(crate) token: Option<Token>,
    pub(crate) next_token: Option<Token>,
    pub(crate) client: Option<String>,
    pub(crate) metadata: Option<String>,
    pub(crate) since: Option<SystemTime>,
    pub(crate) kept_until: Option<SystemTime>,
    pub(crate) is_present: bool,
}

impl Holder {
    /// Makes a holder of which only the mode is known, for a wrapper or a mock.
    pub fn new(mode: Mode) -> Self {
        let (token, next_token, client, metadata, since, kept_until) = Default::default();
        Self { mode, token, next_token, client, metadata, since, kept_until, is_present: true }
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

    /// Sets the end of its keep, and whether its process is still there.
    #[must_use]
    pub fn with_keep(mut self, until: SystemTime, is_present: bool) -> Self {
        (self.kept_until, self.is_present) = (Some(until), is_present);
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

    /// On a client with two URLs, its token on the second backend, if it holds on both.
    pub fn next_token(&self) -> Option<Token> {
        self.next_token
    }

    /// Whether `token` is its [`token`](Self::token) or its [`next_token`](Self::next_token).
    pub fn has_token(&self, token: Token) -> bool {
        [self.token, self.next_token].contains(&Some(token))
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

    /// When its [keep](crate::Request::with_keep_for) ends, unless it has none or that is over. It is
    /// the time that the server says is left, added to this host's wall clock.
    pub fn kept_until(&self) -> Option<SystemTime> {
        self.kept_until
    }

    /// Whether the holder's process is still there. It is false if only a keep is left: the guard was
    /// released, or its process has been dead for a TTL.
    pub fn is_present(&self) -> bool {
        self.is_present
    }
}

/// One request that waits for a name. Of another library's only the mode is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Waiter(pub(crate) Holder);

impl Waiter {
    /// The mode asked for.
    pub fn mode(&self) -> Mode {
        self.0.mode
    }

    /// The waiter's process, as `host:pid`.
    pub fn client(&self) -> Option<&str> {
        self.0.client()
    }

    /// The text given to [`Request::with_metadata`](crate::Request::with_metadata).
    pub fn metadata(&self) -> Option<&str> {
        self.0.metadata()
    }

    /// Roughly since when it waits, by its own wall clock.
    pub fn since(&self) -> Option<SystemTime> {
        self.0.since
    }
}
