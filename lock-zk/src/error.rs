use lock_core::{Error, ErrorKind};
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
    Error::from_cause(kind, error)
}

/// The outcome of a request, before its error is sorted into a kind.
pub(crate) type Result<T> = std::result::Result<T, ZkError>;

/// Turns "no such node" into false.
pub(crate) fn existed<T>(result: Result<T>) -> Result<bool> {
    match result {
        Ok(_) => Ok(true),
        Err(ZkError::NoNode | ZkError::BadVersion) => Ok(false),
        Err(error) => Err(error),
    }
}
