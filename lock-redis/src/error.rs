use lock_core::{Error, ErrorKind, driver::support::wrap};
use redis::RedisError;

pub(crate) fn classify(error: RedisError) -> Error {
    match (error.kind(), error.code()) {
        (redis::ErrorKind::AuthenticationFailed, _) => wrap(ErrorKind::PermissionDenied, error),
        (redis::ErrorKind::RESP3NotSupported, _) => Error::new(
            ErrorKind::Unsupported,
            "the server does not speak RESP3; Redis 6.2 or later is needed",
        ),
        (redis::ErrorKind::InvalidClientConfig, _) => wrap(ErrorKind::InvalidInput, error),
        (_, Some(code)) => classify_text(&format!("{code} {}", error.detail().unwrap_or_default())),
        (_, None) => wrap(ErrorKind::Unavailable, error),
    }
}

/// Errors from inside the script arrive as text, with the code anywhere in it.
pub(crate) fn classify_text(text: &str) -> Error {
    const RETRY: [&str; 11] = [
        "READONLY",
        "LOADING",
        "BUSY",
        "MASTERDOWN",
        "NOREPLICAS",
        "MISCONF",
        "MOVED",
        "ASK",
        "TRYAGAIN",
        "CLUSTERDOWN",
        "clients",
    ];
    const DENIED: [&str; 5] = ["NOPERM", "NOAUTH", "WRONGPASS", "ACL", "user"];
    let says = |codes: &[&str]| text.split([' ', ':']).any(|word| codes.contains(&word));
    if let Some((_, rest)) = text.split_once("unknown command") {
        // The server goes on to quote the arguments, and those of HELLO include the password.
        let command = rest.split([',', ' ']).nth(1).unwrap_or_default();
        Error::new(
            ErrorKind::Unsupported,
            format!("the server lacks the command {command}; Redis 6.2 or later is needed"),
        )
    } else if says(&["WRONGTYPE"]) {
        Error::new(
            ErrorKind::Other,
            "one of its helper keys, {namespace:name}:*, has a wrong type; delete that key",
        )
    } else if says(&RETRY) {
        Error::new(ErrorKind::Unavailable, text)
    } else if says(&DENIED) {
        Error::new(ErrorKind::PermissionDenied, text)
    } else if says(&["OOM"]) {
        Error::new(ErrorKind::Overloaded, text)
    } else {
        Error::new(ErrorKind::Other, text)
    }
}

pub(crate) fn malformed() -> Error {
    Error::new(ErrorKind::Other, "the server's reply is not what the lock's script returns")
}
