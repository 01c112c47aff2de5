//! Calls `queue.lua`, which holds the protocol, and reads its replies.

use std::{sync::LazyLock, time::Duration};

use lock_core::{
    Result,
    driver::{Entry, Stored, support::label},
};
use redis::{Cmd, RedisWrite, Script, ServerErrorKind, Value, aio::MultiplexedConnection};

use crate::error::{classify, classify_text, malformed};

/// The script's text. Its comments are sent too, but only when the server does not know it yet.
const SOURCE: &str = include_str!("queue.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));
/// The last is sent only in a cluster.
const HELPERS: [&str; 5] = ["queue", "entries", "members", "counter", "absent"];

#[derive(Clone, Copy)]
pub(crate) enum Verb {
    Join,
    Renew,
    Amend,
    Leave,
}

/// One operation of the script.
pub(crate) enum Op {
    OnEntry { verb: Verb, entry: Entry, record: String },
    Read { name: String },
    Evict { name: String, stored: Stored },
}

impl Op {
    pub(crate) fn on(entry: &Entry, verb: Verb, record: &str) -> Self {
        Self::OnEntry { verb, entry: entry.clone(), record: record.to_owned() }
    }

    pub(crate) fn name(&self) -> &str {
        match self {
            Self::OnEntry { entry, .. } => entry.name(),
            Self::Read { name } | Self::Evict { name, .. } => name,
        }
    }

    fn write_arguments(&self, cmd: &mut Cmd) {
        match self {
            Self::OnEntry { verb, entry, record } => {
                match verb {
                    Verb::Join => cmd.write_arg_fmt(label::mode_code(entry.mode())),
                    Verb::Renew => cmd.write_arg(b"renew"),
                    Verb::Amend => cmd.write_arg(b"amend"),
                    Verb::Leave => cmd.write_arg(b"leave"),
                }
                cmd.write_arg_fmt(entry.id());
                cmd.arg(record)
            }
            Self::Read { .. } => cmd.arg("read").arg("").arg(""),
            Self::Evict { stored, .. } => cmd.arg("evict").arg(&stored.key).arg(&stored.record[..]),
        };
    }
}

pub(crate) fn key(namespace: &str, name: &str) -> String {
    format!("{namespace}:{name}")
}

/// The name whose lock or queue `key` is.
pub(crate) fn name_in<'a>(namespace: &str, key: &'a str) -> Option<&'a str> {
    let queue = key.strip_prefix('{').and_then(|key| key.strip_suffix("}:queue"));
    queue.unwrap_or(key).strip_prefix(namespace)?.strip_prefix(':')
}

/// What is the same in all of a session's calls.
pub(crate) struct Caller {
    pub(crate) namespace: String,
    pub(crate) ttl: Duration,
    pub(crate) channel: String,
    pub(crate) in_cluster: bool,
}

impl Caller {
    /// Runs `ops` in one call. In a cluster they must be on one name.
    pub(crate) async fn call(
        &self,
        mut redis: MultiplexedConnection,
        ops: &[Op],
    ) -> Result<Vec<Result<Value>>> {
        let mut command = self.command("EVALSHA", SCRIPT.get_hash(), ops);
        let mut reply = redis.send_packed_command(&command).await;
        if matches!(&reply, Ok(Value::ServerError(error)) if error.kind() == Some(ServerErrorKind::NoScript))
        {
            command = self.command("EVAL", SOURCE, ops);
            reply = redis.send_packed_command(&command).await;
        }
        let failure_or_reply = |reply| match reply {
            Value::BulkString(text) if text.starts_with(b"!") => {
                Err(classify_text(&String::from_utf8_lossy(&text[1..])))
            }
            reply => Ok(reply),
        };
        match reply.map_err(classify)? {
            Value::ServerError(error) => Err(classify(error.into())),
            reply if ops.len() == 1 => Ok(vec![failure_or_reply(reply)]),
            Value::Array(replies) if replies.len() == ops.len() => {
                Ok(replies.into_iter().map(failure_or_reply).collect())
            }
            _ => Err(malformed()),
        }
    }

    fn command(&self, command: &str, script: &str, ops: &[Op]) -> Cmd {
        let mut cmd = Cmd::with_capacity(6 + 8 * ops.len(), 128 + 320 * ops.len());
        // A key that never exists makes a slot that is moving refuse the whole call. Otherwise
        // the script could fail halfway, at a key that it has just deleted.
        let helpers = &HELPERS[..HELPERS.len() - usize::from(!self.in_cluster)];
        cmd.arg(command).arg(script).arg(ops.len() * (1 + helpers.len()));
        let mut key = String::with_capacity(128);
        for op in ops {
            key.clear();
            key.extend(["{", &self.namespace, ":", op.name()]);
            let end = key.len();
            cmd.arg(&key[1..]);
            for helper in helpers {
                key.truncate(end);
                key.extend(["}:", helper]);
                cmd.arg(&key);
            }
        }
        cmd.arg(self.ttl.as_nanos().div_ceil(1_000_000)).arg(&self.channel);
        ops.iter().for_each(|op| op.write_arguments(&mut cmd));
        cmd
    }
}

/// Where the script says that an entry stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Found {
    Gone,
    Held { sequence: u64 },
    Waiting { sequence: u64, look_again: Duration },
}

impl Found {
    pub(crate) fn parse(reply: &Value) -> Result<Self> {
        let waiting = |text| {
            let (sequence, wait) = str::from_utf8(text).ok()?.split_once(' ')?;
            let look_again = Duration::from_millis(wait.parse().ok()?);
            Some(Self::Waiting { sequence: sequence.parse().ok()?, look_again })
        };
        match reply {
            Value::Int(0) => Ok(Self::Gone),
            Value::Int(sequence @ 1..) => Ok(Self::Held { sequence: sequence.unsigned_abs() }),
            Value::BulkString(text) => waiting(text).ok_or_else(malformed),
            _ => Err(malformed()),
        }
    }

    pub(crate) fn sequence(self) -> Option<u64> {
        match self {
            Self::Gone => None,
            Self::Held { sequence } | Self::Waiting { sequence, .. } => Some(sequence),
        }
    }
}

/// The reply to `leave` and `evict`.
pub(crate) fn removed(reply: &Value) -> Result<bool> {
    match reply {
        Value::Int(found) => Ok(*found == 1),
        _ => Err(malformed()),
    }
}

/// The reply to `read`.
pub(crate) fn stored(reply: Value) -> Result<Vec<Stored>> {
    let rows: Vec<Vec<Vec<u8>>> = redis::from_redis_value(reply).map_err(|_| malformed())?;
    let stored = |row: Vec<Vec<u8>>| {
        let [id, sequence, mode, record] = <[_; 4]>::try_from(row).map_err(|_| malformed())?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let sequence = text(&sequence).parse().unwrap_or(0);
        Ok(Stored::new(text(&id), label::parse_mode(&text(&mode)), sequence, record))
    };
    let mut queue = rows.into_iter().map(stored).collect::<Result<Vec<_>>>()?;
    queue.sort_by_key(|stored| stored.sequence);
    Ok(queue)
}
