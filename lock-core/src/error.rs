use std::{error, fmt, iter, sync::Arc};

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
}

impl Error {
    /// Makes an error, for a driver, a wrapper or a test double.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: None }
    }

    /// Makes an error that tells of a client crate's, and of the last in its chain of sources,
    /// which is often the real cause. It has no source of its own, so a report shows each once.
    pub fn from_cause(kind: ErrorKind, cause: impl error::Error) -> Self {
        let message = cause.to_string();
        let root = iter::successors(cause.source(), |cause| cause.source()).last();
        match root.map(ToString::to_string) {
            Some(root) if !message.contains(&root) => Self::new(kind, format!("{message}: {root}")),
            _ => Self::new(kind, message),
        }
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

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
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
