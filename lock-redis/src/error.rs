use lock_core::{Error, ErrorKind};
use redis::RedisError;

const UNKNOWN: &str = "unknown command";

pub(crate) fn classify(error: RedisError) -> Error {
    match (error.kind(), error.code()) {
        // The crate's text is the server's, which quotes the password if it lacks AUTH.
        (redis::ErrorKind::AuthenticationFailed, _) if error.to_string().contains(UNKNOWN) => {
            classify_text(&error.to_string())
        }
        (redis::ErrorKind::AuthenticationFailed, _) => {
            Error::from_cause(ErrorKind::PermissionDenied, error)
        }
        (redis::ErrorKind::RESP3NotSupported, _) | (_, Some("NOPROTO")) => {
            Error::new(ErrorKind::Unsupported, "the server does not speak RESP3")
        }
        (redis::ErrorKind::InvalidClientConfig, _) => {
            Error::from_cause(ErrorKind::InvalidInput, error)
        }
        (_, Some(code)) => classify_text(&format!("{code} {}", error.detail().unwrap_or_default())),
        (_, None) => Error::from_cause(ErrorKind::Unavailable, error),
    }
}

/// As [`classify`], for the first exchange on a connection.
pub(crate) fn classify_greeting(error: RedisError) -> Error {
    let is_foreign = error.kind() == redis::ErrorKind::Parse
        || error.is_connection_dropped() && !error.is_connection_refusal();
    let error = classify(error);
    if !is_foreign {
        return error;
    }
    let message = format!(
        "{error}; the port is open, but no Redis has answered: it may be another kind of server, or \
         one that wants TLS (rediss://)"
    );
    error.with_message(message)
}

/// Errors from inside the script arrive as text, with the code anywhere in it. Redis 6.2 puts a
/// dash before it, and gives none for ACL and cluster errors, which only their words tell.
pub(crate) fn classify_text(text: &str) -> Error {
    const REFUSED_FOR_NOW: [&str; 8] = [
        "LOADING",
        "BUSY",
        "MASTERDOWN",
        "NOREPLICAS",
        "MISCONF",
        "TRYAGAIN",
        "CLUSTERDOWN",
        "clients",
    ];
    const RETRY: [&str; 7] = ["READONLY", "MOVED", "ASK", "LATE", "UNBLOCKED", "KILL", "cluster"];
    const DENIED: [&str; 5] = ["NOPERM", "NOAUTH", "WRONGPASS", "ACL", "user"];
    let says = |codes: &[&str]| text.split([' ', ':', '-', '.']).any(|word| codes.contains(&word));
    if let Some((_, rest)) = text.split_once(UNKNOWN) {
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
    } else if text.contains("cluster support disabled") {
        Error::invalid("this is no node of a cluster; use redis://")
    } else if says(&REFUSED_FOR_NOW) {
        Error::refusal(text)
    } else if says(&RETRY) {
        Error::unavailable(text)
    } else if says(&DENIED) {
        Error::new(ErrorKind::PermissionDenied, text)
    } else if says(&["OOM"]) {
        Error::new(ErrorKind::Overloaded, text)
    } else {
        Error::new(ErrorKind::Other, text)
    }
}

/// Proxies word it in their own ways.
pub(crate) fn is_cross_slot(error: &Error) -> bool {
    let text = error.to_string().to_ascii_lowercase();
    ["crossslot", "cross slot", "same slot", "same shard"].iter().any(|words| text.contains(words))
}

/// Whether the server is sound but refuses writes for now, so that another connection is no help.
pub(crate) fn is_refusal(error: &Error) -> bool {
    let text = error.to_string();
    ["MISCONF", "NOREPLICAS"].iter().any(|code| text.contains(code))
}

pub(crate) fn malformed() -> Error {
    Error::new(ErrorKind::Other, "the server's reply is not what the lock's script returns")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_inside_a_script_are_known_as_redis_6_words_them() {
        for (text, kind) in [
            ("-OOM command not allowed when used memory > 'maxmemory'.", ErrorKind::Overloaded),
            ("-READONLY You can't write against a read only replica.", ErrorKind::Unavailable),
            ("-MISCONF Errors writing to the AOF file", ErrorKind::Unavailable),
            ("-NOREPLICAS Not enough good replicas to write.", ErrorKind::Unavailable),
            (
                "Lua script attempted to access a non local key in a cluster node",
                ErrorKind::Unavailable,
            ),
            ("Script killed by user with SCRIPT KILL...", ErrorKind::Unavailable),
            ("The user executing the script can't run this command", ErrorKind::PermissionDenied),
        ] {
            assert_eq!(classify_text(&format!("@user_script: 9: {text}")).kind(), kind, "{text}");
        }
    }
}
