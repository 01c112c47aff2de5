use std::io;

use lock_core::{Error, ErrorKind};
use rusqlite::ErrorCode;

pub(super) fn classify(error: rusqlite::Error) -> Error {
    let (kind, advice) = match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
            (ErrorKind::Unavailable, "; another process is in a transaction")
        }
        Some(ErrorCode::SystemIoFailure | ErrorCode::FileLockingProtocolFailed) => {
            (ErrorKind::Unavailable, "")
        }
        Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly | ErrorCode::PermissionDenied) => (
            ErrorKind::PermissionDenied,
            "; this user must be able to write the file and its directory",
        ),
        Some(ErrorCode::NotADatabase) => (ErrorKind::InvalidInput, "; it was left as it is"),
        Some(ErrorCode::DiskFull) => (ErrorKind::Overloaded, ""),
        _ => (ErrorKind::Other, ""),
    };
    Error::new(kind, format!("{error}{advice}"))
}

pub(super) fn of_io(what: &str, error: io::Error) -> Error {
    let kind = match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => ErrorKind::InvalidInput,
        io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
        _ => ErrorKind::Other,
    };
    Error::new(kind, format!("{what}: {error}"))
}
