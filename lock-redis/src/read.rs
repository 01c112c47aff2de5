//! Reads a whole queue. The formats are those of `protocol.lua`.

use std::{sync::Arc, time::Duration};

use lock_core::{
    Mode, Result,
    driver::{Op, Stored, util::label},
};
use redis::Value;

use crate::{
    connection::Connection,
    error::{classify, malformed},
    keys::ENTRIES,
    protocol,
    session::RedisSession,
    socket::query,
};

const GROUP: &str = "lock-any/1 group";

pub(crate) async fn read(session: &RedisSession, name: &Arc<str>) -> Result<Vec<Stored>> {
    let RedisSession { config, masters, .. } = session;
    if !config.is_read_only() {
        return stored(protocol::run(masters, name, &Op::Read).await?.0);
    }
    let read = async {
        let link = masters.of(name)?.master.link().await?;
        link.request(config.timeouts.request, read_without_script(&link, name)).await
    };
    read.await.inspect_err(|_| masters.refresh_soon())
}

/// For a user who may not run scripts or write.
async fn read_without_script(link: &Connection, name: &str) -> Result<Vec<Stored>> {
    let keys = &link.config.keys;
    let (get, get_all) = (["GET", &keys.lock(name)], ["HGETALL", &keys.helper(name, ENTRIES)]);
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

/// Takes the script's reply to `read` apart.
fn stored(reply: Value) -> Result<Vec<Stored>> {
    let rows: Vec<Vec<Vec<u8>>> = redis::from_redis_value(reply).map_err(|_| malformed())?;
    let stored = |row: Vec<Vec<u8>>| {
        let [id, sequence, mode, record, now] = <[_; 5]>::try_from(row).map_err(|_| malformed())?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let sequence = text(&sequence).parse().unwrap_or(0);
        let mut stored = Stored::new(text(&id), label::parse_mode(&text(&mode)), sequence, record);
        read_keep(&mut stored, Duration::from_millis(text(&now).parse().map_err(|_| malformed())?));
        Ok(stored)
    };
    let mut queue = rows.into_iter().map(stored).collect::<Result<Vec<_>>>()?;
    queue.sort_by_key(|stored| stored.sequence);
    Ok(queue)
}

/// Fills in what the script has noted of a keep, on the first line of the record.
fn read_keep(stored: &mut Stored, now: Duration) {
    let record = String::from_utf8_lossy(&stored.record);
    let time = |key| {
        let mut words = record.lines().next()?.split(' ');
        words.find_map(|word| word.strip_prefix(key)?.parse().ok()).map(Duration::from_millis)
    };
    let until = time("keep=").or(time("kept=")).filter(|until| *until > now);
    stored.keep_left = until.map(|until| until - now);
    stored.is_detached = time("kept=").is_some() || time("live=").is_some_and(|live| live <= now);
}
