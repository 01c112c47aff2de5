use lock_core::{Error, ErrorKind};
use mysql_async::DriverError;

use crate::store::Failure;

const NO_SUCH_TABLE: u16 = 1146;

pub(super) fn classify(error: mysql_async::Error) -> Failure {
    let refusal = match error {
        mysql_async::Error::Server(refusal) => refusal,
        mysql_async::Error::Driver(
            DriverError::UnknownAuthPlugin { .. }
            | DriverError::MysqlOldPasswordDisabled
            | DriverError::CleartextPluginDisabled,
        ) => return Error::from_cause(ErrorKind::PermissionDenied, error).into(),
        _ => return Error::from_cause(ErrorKind::Unavailable, error).into(),
    };
    let kind = match (refusal.code, refusal.state.get(..2).unwrap_or_default()) {
        // No right to the database, host or table; a locked account; an expired password; TLS is needed.
        (1044 | 1130 | 1142 | 1143 | 3118 | 4151 | 1820 | 1862 | 3159, _) | (_, "28") => {
            ErrorKind::PermissionDenied
        }
        // No such database.
        (1049, _) => ErrorKind::InvalidInput,
        // The disk or the table is full.
        (1021 | 1114, _) => ErrorKind::Overloaded,
        // Too many connections.
        (1040 | 1203 | 1226, _) => return Error::refusal(refusal.message).into(),
        (1205, _) => {
            let message = "the table is locked by another session; if that is a backup, give mysqldump \
                           --single-transaction";
            return Failure::contention(message);
        }
        // A deadlock.
        (_, "40") => return Failure::contention(&refusal.message),
        // Read-only; a failed commit; killed; too slow.
        (1290 | 1792 | 1836 | 1180 | 3024 | 4031, _) => ErrorKind::Unavailable,
        // The connection; interrupted.
        (_, "08" | "70") => ErrorKind::Unavailable,
        _ => ErrorKind::Other,
    };
    Failure {
        lacks_table: refusal.code == NO_SUCH_TABLE,
        ..Error::new(kind, refusal.message).into()
    }
}
