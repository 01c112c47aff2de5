use crate::{Mode, Token};

/// Who held a name, and how many waited for it, when the server was asked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub(crate) holders: Vec<Holder>,
    pub(crate) waiting: usize,
}

impl Status {
    /// The holders, oldest first; none if the name is free.
    pub fn holders(&self) -> &[Holder] {
        &self.holders
    }

    /// How many requests wait on the server. A client queues at most 256 per name there, and all
    /// its unfair requests count as one.
    pub fn waiting(&self) -> usize {
        self.waiting
    }
}

/// One holder of a name. Of another library's holder only the mode is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub(crate) mode: Mode,
    pub(crate) token: Option<Token>,
    pub(crate) client: Option<String>,
    pub(crate) metadata: Option<String>,
}

impl Holder {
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
}
