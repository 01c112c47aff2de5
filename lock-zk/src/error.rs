use lock_core::{Error, ErrorKind, driver::support::wrap};
use zookeeper_client::Error as ZkError;

pub(crate) fn classify(error: ZkError) -> Error {
    let kind = match error {
        ZkError::SessionExpired => ErrorKind::Lost,
        ZkError::NoAuth | ZkError::AuthFailed | ZkError::InvalidAcl => ErrorKind::PermissionDenied,
        ZkError::QuotaExceeded => ErrorKind::Overloaded,
        ZkError::Unimplemented => ErrorKind::Unsupported,
        ZkError::BadArguments(_) | ZkError::NoChildrenForEphemerals => ErrorKind::Other,
        // A broken link shows as several errors, `Custom` among them, so this is the default.
        _ => ErrorKind::Unavailable,
    };
    wrap(kind, error)
}
