//! Reads a queue with plain commands, for a user who may not run scripts or write. The formats are
//! those of `protocol.lua`.

use std::time::Duration;

use lock_core::{
    Mode, Result,
    driver::{Stored, util::label},
};
use redis::Value;

use crate::{
    config::Config, connection::Connection, error::classify, keys::ENTRIES, protocol::read_keep,
    socket::query,
};

const GROUP: &str = "lock-any/1 group";

pub(crate) async fn read(config: &Config, link: &Connection, name: &str) -> Result<Vec<Stored>> {
    let (get, get_all) =
        (["GET", &config.keys.lock(name)], ["HGETALL", &config.keys.helper(name, ENTRIES)]);
    let (mut redis, mut command) = (link.redis(), redis::Cmd::new());
    // The lock first. An entry that is granted in between is then missed, and not seen twice.
    let (lock, entries, now) = tokio::join!(
        biased;
        redis.send_packed_command(command.arg(&get)),
        query::<Vec<(Vec<u8>, Vec<u8>)>>(link.redis(), &get_all),
        link.read_clock(),
    );
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let lock = match lock.map_err(classify)? {
        Value::BulkString(value) => Some(text(&value)),
        // A key of another type blocks like a foreign holder.
        Value::ServerError(error) if error.code() == "WRONGTYPE" => Some(String::new()),
        Value::ServerError(error) => return Err(classify(error.into())),
        _ => None,
    };
    let (is_group, now) = (lock.as_deref() == Some(GROUP), now?);
    let foreign = || Stored::new(String::new(), Mode::Exclusive, 0, Vec::new());
    let holder = lock.filter(|_| !is_group).map(|value| holder(&value).unwrap_or_else(foreign));
    let others = entries?
        .into_iter()
        .filter_map(|(id, value)| entry(text(&id), &text(&value), is_group, now));
    let mut queue: Vec<_> = holder.into_iter().chain(others).collect();
    queue.iter_mut().for_each(|stored| read_keep(stored, now));
    queue.sort_by_key(|stored| stored.sequence);
    Ok(queue)
}

fn holder(value: &str) -> Option<Stored> {
    let words: Vec<_> = value.strip_prefix("lock-any/1 ")?.splitn(3, ' ').collect();
    let [id, sequence, record] = words[..] else { return None };
    Some(Stored::new(id.to_owned(), Mode::Exclusive, sequence.parse().ok()?, record.into()))
}

/// `None` unless it is alive. A member of a group is alive only while the lock is its group's.
fn entry(id: String, value: &str, is_group: bool, now: Duration) -> Option<Stored> {
    let words: Vec<_> = value.splitn(7, ' ').collect();
    let [expiry, _ttl, sequence, mode, state, _channel, record] = words[..] else { return None };
    let is_alive = Duration::from_millis(expiry.parse().ok()?) > now && (state == "w" || is_group);
    let sequence = sequence.parse().ok()?;
    is_alive.then(|| Stored::new(id, label::parse_mode(mode), sequence, record.into()))
}
