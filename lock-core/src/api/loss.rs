use std::fmt;

use crate::api::{Error, ErrorKind};

/// Why a guard ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Loss {
    /// No renewal was confirmed in time, or the request's maximum hold ran out.
    Expired,
    /// The entry vanished from the server: a forced release, or lost data.
    Revoked,
    /// The client was closed, its runtime has shut down, or this process is a forked child.
    Closed,
    /// The guard was released or dropped.
    Released,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Expired => "its lease expired",
            Self::Revoked => "it was removed from the server",
            Self::Closed => "its client was closed",
            Self::Released => "it was released",
        })
    }
}

impl Loss {
    pub(crate) fn error(self, name: &str) -> Error {
        let message =
            format!("lock {name:?} was lost: {self}; someone else may have held it since");
        Error::new(ErrorKind::Lost, message)
    }
}
