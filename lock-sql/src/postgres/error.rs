use lock_core::{Error, ErrorKind};

use crate::store::Failure;

pub(super) fn classify(error: tokio_postgres::Error) -> Failure {
    let Some(refusal) = error.as_db_error() else {
        let is_login = error.to_string().starts_with("authentication error");
        let kind = if is_login { ErrorKind::PermissionDenied } else { ErrorKind::Unavailable };
        return Error::from_cause(kind, error).into();
    };
    let (code, message) = (refusal.code().code(), refusal.message());
    let kind = match (code, code.get(..2).unwrap_or_default()) {
        ("42501", _) | (_, "28") => ErrorKind::PermissionDenied,
        // PgBouncer has one code for all its errors.
        ("08P01", _) if message.contains("authentication failed") => ErrorKind::PermissionDenied,
        ("08P01", _) if message.starts_with("no such") || message.starts_with("unsupported") => {
            ErrorKind::InvalidInput
        }
        // Too many connections; starting or stopping.
        ("53300" | "57P03", _) => return Error::refusal(message).into(),
        ("08P01", _) if message.starts_with("no more connections") => {
            return Error::refusal(message).into();
        }
        ("55P03", _) => return Failure::contention("the table is locked by another transaction"),
        // A deadlock.
        (_, "40") => return Failure::contention(message),
        // No such database, or schema.
        (_, "3D" | "3F") => ErrorKind::InvalidInput,
        // The disk is full.
        ("53100", _) => ErrorKind::Overloaded,
        // A prepared statement is outdated or gone. A new connection prepares it again.
        ("0A000", _) if message.starts_with("cached plan") => ErrorKind::Unavailable,
        ("26000", _) => ErrorKind::Unavailable,
        // Read-only; the connection; resources; an object in use; an operator; the system.
        ("25006", _) | (_, "08" | "53" | "55" | "57" | "58") => ErrorKind::Unavailable,
        _ => ErrorKind::Other,
    };
    Failure { lacks_table: code == "42P01", ..Error::new(kind, message).into() }
}
