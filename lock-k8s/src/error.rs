use http::StatusCode;
use lock_core::{Error, ErrorKind};

/// For an answer that is neither a success nor a failed condition.
pub(crate) fn refusal(status: StatusCode, message: &str) -> Error {
    let kind = match status.as_u16() {
        401 | 403 if !message.contains("exceeded quota") => ErrorKind::PermissionDenied,
        403 | 413 => ErrorKind::Overloaded,
        // The namespace.
        404 => ErrorKind::InvalidInput,
        408 | 410 | 429 | 500.. => ErrorKind::Unavailable,
        _ => ErrorKind::Other,
    };
    Error::new(kind, format!("the API server answers {status}: {message}"))
}

/// `kube` would quote a credential program's environment and output, which may hold a token.
pub(crate) fn of_client(kind: ErrorKind, error: kube::Error) -> Error {
    let error = Error::from_cause(kind, error);
    if ["auth exec command", "auth exec output"]
        .iter()
        .any(|words| error.to_string().contains(words))
    {
        return Error::new(kind, "the kubeconfig's credential program failed; run it to see why");
    }
    error
}

pub(crate) fn malformed(error: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Other,
        format!("the API server's reply is not what was asked for: {error}"),
    )
}
