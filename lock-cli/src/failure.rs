use std::{fmt::Display, io};

use lock_any::{Error, ErrorKind};

use crate::text;

pub(crate) const LOST: u8 = 76;
pub(crate) const DENIED: u8 = 77;
pub(crate) const TIMED_OUT: u8 = 124;
const OTHER: u8 = 70;

/// An exit status, and what to say about it.
pub(crate) struct Failure {
    code: u8,
    message: String,
}

impl Failure {
    pub(crate) fn new(code: u8, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    pub(crate) fn usage(message: &str) -> Self {
        Self::new(2, message)
    }

    pub(crate) fn report(self) -> u8 {
        text::complain(&self.message);
        self.code
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Unsupported => 2,
            ErrorKind::Unavailable => 69,
            ErrorKind::Busy => 75,
            ErrorKind::Lost => LOST,
            ErrorKind::PermissionDenied => DENIED,
            _ => OTHER,
        };
        Self::new(code, error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(OTHER, error)
    }
}

impl From<nix::Error> for Failure {
    fn from(error: nix::Error) -> Self {
        Self::new(OTHER, error)
    }
}
