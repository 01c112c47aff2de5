use std::{error, fmt, iter, sync::Arc};

use crate::system::Process;

/// The result of a lock operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`], for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The server answers, and someone else had the lock for as long as the request waited.
    Busy,
    /// The server did not answer in time.
    Unavailable,
    /// The guard ended before its work did, so someone else may have held the lock meanwhile.
    Lost,
    /// The client was closed, or its runtime has shut down.
    Closed,
    /// An [`Owner`](crate::Owner) asked for more than it holds, and would wait for itself.
    Deadlock,
    /// The client or the server is at a limit. Requests that already wait are unharmed.
    Overloaded,
    /// A name, URL or setting is malformed.
    InvalidInput,
    /// The input is well-formed, but this build or this server cannot do it.
    Unsupported,
    /// The server refused the credentials or the operation.
    PermissionDenied,
    /// Anything else.
    Other,
}

/// What failed, on which lock and server. It never contains a password.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn error::Error + Send + Sync>>,
    pub(crate) persistence: Persistence,
}

/// Whether an [`Unavailable`](ErrorKind::Unavailable) server is worth waiting for, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Persistence {
    /// It has failed in a way that only a change of settings cures.
    Permanent,
    Unknown,
    /// It has answered, and refuses for now.
    Temporary,
}

/// How rustls starts its messages. The client crates pass on only the text of its errors.
const TLS_FAILURES: [&str; 4] = [
    "invalid peer certificate",
    "peer is incompatible",
    "received corrupt message",
    "received fatal alert",
];

impl Error {
    /// Makes an error, for a driver, a wrapper or a test double.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: None, persistence: Persistence::Unknown }
    }

    /// Makes an [`Unavailable`](ErrorKind::Unavailable) for a server that is there, and refuses for
    /// now: it is starting, say, or at its limit of connections.
    pub fn refusal(message: impl Into<String>) -> Self {
        Self { persistence: Persistence::Temporary, ..Self::unavailable(message) }
    }

    /// Makes an error that tells of a client crate's, and of the last in its chain of sources,
    /// which is often the real cause. It has no source of its own, so a report shows each once.
    pub fn from_cause(kind: ErrorKind, cause: impl error::Error) -> Self {
        let message = cause.to_string();
        let root = iter::successors(cause.source(), |cause| cause.source()).last();
        let message = match root.map(ToString::to_string) {
            Some(root) if !message.contains(&root) => format!("{message}: {root}"),
            _ => message,
        };
        let failure =
            match TLS_FAILURES.iter().find_map(|start| message.get(message.find(start)?..)) {
                None => return Self::new(kind, message),
                Some(failure) if failure.contains("UnsupportedCertVersion") => {
                    "the server's certificate is X.509 version 1; issue one with a subjectAltName"
                }
                Some(failure) => failure,
            };
        let message = format!("the TLS handshake failed: {failure}");
        Self { persistence: Persistence::Permanent, ..Self::new(kind, message) }
    }

    /// Attaches the underlying error. The message should make sense without it, and not repeat it.
    #[must_use]
    pub fn with_source(mut self, source: impl error::Error + Send + Sync + 'static) -> Self {
        self.source = Some(Arc::new(source));
        self
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Replaces the message, and keeps all else.
    #[must_use]
    pub fn with_message(self, message: impl Into<String>) -> Self {
        Self { message: message.into(), ..self }
    }

    /// Makes an [`InvalidInput`](ErrorKind::InvalidInput).
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn no_randomness(error: getrandom::Error) -> Self {
        Self::new(ErrorKind::Other, format!("the system gives no random numbers: {error}"))
    }

    /// Makes an [`Unavailable`](ErrorKind::Unavailable): the outcome of a request is unknown.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn context(mut self, context: impl fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Whether trying again can help: no answer came, or the session must be replaced.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::Lost)
    }
}

impl Process {
    /// Fails with [`Closed`](ErrorKind::Closed) in a forked child.
    pub fn check(&self) -> Result<()> {
        if !self.is_forked() {
            return Ok(());
        }
        let message = "the client was made before this process was forked; connect after the fork";
        Err(Error::new(ErrorKind::Closed, message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}
