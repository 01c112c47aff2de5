use etcd_client::Error as EtcdError;
use lock_core::{Error, ErrorKind};
use tonic::Code;

pub(crate) fn classify(error: EtcdError) -> Error {
    let status = match error {
        EtcdError::GRpcStatus(status) => status,
        EtcdError::LeaseKeepAliveError(ref text) if text == "lease not found" => {
            return lease_gone();
        }
        _ => return Error::from_cause(ErrorKind::Unavailable, error),
    };
    let says = |words: &str| status.message().contains(words);
    let kind = match status.code() {
        _ if says("lease not found") => return lease_gone(),
        // A new connection logs in again.
        _ if says("invalid auth token") || says("auth store is old") => ErrorKind::Unavailable,
        _ if is_about_the_login(status.message()) => ErrorKind::Unavailable,
        _ if says("space exceeded") => ErrorKind::Overloaded,
        Code::PermissionDenied => ErrorKind::PermissionDenied,
        Code::Unimplemented => ErrorKind::Unsupported,
        Code::InvalidArgument | Code::OutOfRange => ErrorKind::Other,
        _ => ErrorKind::Unavailable,
    };
    match std::error::Error::source(&status) {
        Some(_) => Error::from_cause(kind, status),
        None => Error::new(kind, status.message()),
    }
}

/// On a connection that was good, these mean that the password has changed, or that authentication has
/// been switched on or off. On a new one they are final.
fn is_about_the_login(message: &str) -> bool {
    message.contains("authentication") || message.contains("user name is empty")
}

pub(crate) fn classify_at_login(error: EtcdError) -> Error {
    let error = classify(error);
    match error.to_string() {
        message if is_about_the_login(&message) => Error::new(ErrorKind::PermissionDenied, message),
        _ => error,
    }
}

pub(crate) fn lease_gone() -> Error {
    Error::new(ErrorKind::Lost, "the lease has expired")
}

pub(crate) fn malformed() -> Error {
    Error::unavailable("the server's reply is incomplete")
}
