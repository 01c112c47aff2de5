//! Finds the commands and keys that an ACL forbids. Before Redis 7.2, a script that is refused does
//! not say for which.

use futures_util::future::join_all;
use lock_core::{ErrorKind, Result, driver::util::Link};
use redis::Value;

use crate::{config::Config, connection::Connection, socket::query};

/// No lock has this name, since names are escaped.
pub(crate) const NAME: &str = "%rights";

/// Each is harmless on a key that does not exist, and leaves none behind.
const COMMANDS: [&str; 20] = [
    "eval return 1 KEY",
    "evalsha 0 1 KEY",
    "publish KEY 0",
    "scan 0 COUNT 1",
    "info memory",
    "exists KEY",
    "get KEY",
    "set KEY 0 XX",
    "pexpire KEY 1",
    "pttl KEY",
    "zadd KEY XX 0 a",
    "zrem KEY a",
    "zcount KEY 0 0",
    "zrange KEY 0 0",
    "zrangebyscore KEY 0 0",
    "zscore KEY a",
    "hget KEY a",
    "hset KEY a 0",
    "hdel KEY a",
    "del KEY",
];

pub(crate) async fn missing(config: &Config, link: &Link<Connection>) -> Result<Vec<String>> {
    let (lock, helper) = (config.keys.lock(NAME), config.keys.helper(NAME, "queue"));
    let is_denied = async |command: &str, key: &str| {
        let words: Vec<&str> =
            command.split(' ').map(|word| if word == "KEY" { key } else { word }).collect();
        let answer = query::<Value>(link.redis(), &words).await;
        answer
            .err()
            .filter(|error| error.kind() == ErrorKind::PermissionDenied)
            .map(|error| error.to_string())
    };
    let asked = COMMANDS
        .iter()
        .map(|command| is_denied(command, &lock))
        .chain([is_denied("exists KEY", &helper)]);
    let refusals = link.call(config.timeouts.request, join_all(asked)).await?;

    let keys = COMMANDS.iter().map(|_| &lock).chain([&helper]);
    let mut missing = Vec::new();
    for ((command, key), refusal) in COMMANDS.iter().chain(&["exists"]).zip(keys).zip(refusals) {
        let start = key.split(NAME).next().unwrap_or_default();
        let right = match refusal {
            None => continue,
            Some(text) if text.contains("to run the") => {
                format!("+{}", command.split(' ').next().unwrap_or_default())
            }
            Some(text) if text.contains("channel") => format!("&{start}*"),
            Some(_) => format!("~{start}*"),
        };
        if !missing.contains(&right) {
            missing.push(right);
        }
    }
    Ok(missing)
}
