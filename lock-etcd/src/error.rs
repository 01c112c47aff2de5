use etcd_client::Error as EtcdError;
use lock_core::{Error, ErrorKind, driver::support::wrap};
use tonic::Code;

pub(crate) fn classify(error: EtcdError) -> Error {
    let status = match error {
        EtcdError::GRpcStatus(status) => status,
        EtcdError::LeaseKeepAliveError(ref text) if text == "lease not found" => {
            return lease_gone();
        }
        _ => return wrap(ErrorKind::Unavailable, error),
    };
    let says = |words: &str| status.message().contains(words);
    let kind = match status.code() {
        _ if says("lease not found") => return lease_gone(),
        // A new connection logs in again.
        _ if says("invalid auth token") || says("auth store is old") => ErrorKind::Unavailable,
        _ if says("authentication") || says("user name is empty") => ErrorKind::PermissionDenied,
        _ if says("space exceeded") => ErrorKind::Overloaded,
        Code::PermissionDenied => ErrorKind::PermissionDenied,
        Code::Unimplemented => ErrorKind::Unsupported,
        Code::InvalidArgument | Code::OutOfRange => ErrorKind::Other,
        _ => ErrorKind::Unavailable,
    };
    match std::error::Error::source(&status) {
        Some(_) => wrap(kind, status),
        None => Error::new(kind, status.message()).with_source(status),
    }
}

pub(crate) fn lease_gone() -> Error {
    Error::new(ErrorKind::Lost, "the lease has expired")
}

pub(crate) fn malformed() -> Error {
    Error::new(ErrorKind::Unavailable, "the server's reply is incomplete")
}
