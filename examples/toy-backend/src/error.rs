//! Sorts errors into kinds. The kind tells the engine what to do next.

use std::io;

use lock_core::{Error, ErrorKind};

use crate::protocol::Refusal;

pub(crate) fn refused(refusal: Refusal) -> Error {
    match refusal {
        // The engine ends the session's guards, and opens another session.
        Refusal::NoSuchSession => Error::new(ErrorKind::Lost, "the session has ended"),
        // Trying again cannot help, so this goes to the caller.
        Refusal::WrongSecret => {
            Error::new(ErrorKind::PermissionDenied, "the secret is wrong; check ?secret=")
        }
    }
}

/// The call may or may not have landed, so the engine makes it again.
pub(crate) fn unanswered() -> Error {
    Error::new(ErrorKind::Unavailable, "the connection broke")
}

pub(crate) fn cannot_connect(cause: io::Error) -> Error {
    Error::from_cause(ErrorKind::Unavailable, cause)
}

pub(crate) fn malformed() -> Error {
    Error::new(ErrorKind::Unavailable, "the server's reply is incomplete")
}
