//! Calls `queue.lua`, which holds the protocol, and reads its replies.

use std::{fmt::Write, sync::LazyLock, time::Duration};

use lock_core::{
    Mode, Result,
    driver::{Entry, Stored, support::label},
};
use redis::{Cmd, ErrorKind, Script, ServerErrorKind, Value, aio::MultiplexedConnection};

use crate::error::{classify, classify_text, malformed};

/// The script's text. Its comments are sent too, but only when the server does not know it yet.
const SOURCE: &str = include_str!("queue.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));
const HELPERS: [&str; 4] = ["queue", "entries", "members", "counter"];

/// One operation of the script.
pub(crate) struct Op {
    /// The lock's key.
    pub(crate) key: String,
    verb: &'static str,
    id: String,
    mode: Mode,
    record: Vec<u8>,
}

impl Op {
    pub(crate) fn on_entry(
        verb: &'static str,
        namespace: &str,
        entry: &Entry,
        record: &str,
    ) -> Self {
        let (key, id) = (key(namespace, entry.name()), entry.id().to_string());
        Self { key, verb, id, mode: entry.mode(), record: record.into() }
    }

    pub(crate) fn read(namespace: &str, name: &str) -> Self {
        Self {
            key: key(namespace, name),
            verb: "read",
            id: String::new(),
            mode: Mode::Exclusive,
            record: Vec::new(),
        }
    }

    pub(crate) fn evict(namespace: &str, name: &str, stored: &Stored) -> Self {
        Self {
            verb: "evict",
            id: stored.key.clone(),
            record: stored.record.clone(),
            ..Self::read(namespace, name)
        }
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
        let mut reply =
            redis.send_packed_command(&self.command("EVALSHA", SCRIPT.get_hash(), ops)).await;
        if matches!(&reply, Ok(Value::ServerError(error)) if error.kind() == Some(ServerErrorKind::NoScript))
            || reply
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::Server(ServerErrorKind::NoScript))
        {
            reply = redis.send_packed_command(&self.command("EVAL", SOURCE, ops)).await;
        }
        let failure_or_reply = |reply| match reply {
            Value::BulkString(text) => Err(classify_text(&String::from_utf8_lossy(&text))),
            reply => Ok(reply),
        };
        match reply.map_err(classify)? {
            Value::Array(replies) if replies.len() == ops.len() => {
                Ok(replies.into_iter().map(failure_or_reply).collect())
            }
            Value::ServerError(error) => Err(classify(error.into())),
            _ => Err(malformed()),
        }
    }

    fn command(&self, command: &str, script: &str, ops: &[Op]) -> Cmd {
        let mut cmd = Cmd::with_capacity(6 + 9 * ops.len(), 128 + 256 * ops.len());
        cmd.arg(command)
            .arg(script)
            .arg(ops.len() * (1 + HELPERS.len()) + usize::from(self.in_cluster));
        let mut helper = String::new();
        for Op { key, .. } in ops {
            cmd.arg(key);
            for suffix in HELPERS {
                helper.clear();
                let _ = write!(helper, "{{{key}}}:{suffix}");
                cmd.arg(&helper);
            }
        }
        if let Some(Op { key, .. }) = ops.first().filter(|_| self.in_cluster) {
            // A key that never exists makes a slot that is moving refuse the whole call. Otherwise
            // the script could fail halfway, at a key that it has just deleted.
            cmd.arg(format!("{{{key}}}:absent"));
        }
        cmd.arg(self.ttl.as_nanos().div_ceil(1_000_000)).arg(&self.channel);
        for op in ops {
            cmd.arg(op.verb).arg(&op.id).arg(label::mode_code(op.mode)).arg(&op.record[..]);
        }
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
        match reply.as_sequence().unwrap_or_default() {
            [Value::Int(0)] => Ok(Self::Gone),
            [Value::Int(1), sequence] => Ok(Self::Held { sequence: number(sequence)? }),
            [Value::Int(2), sequence, Value::Int(wait)] => Ok(Self::Waiting {
                sequence: number(sequence)?,
                look_again: Duration::from_millis(wait.unsigned_abs()),
            }),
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
    match reply.as_sequence().unwrap_or_default() {
        [Value::Int(found)] => Ok(*found == 1),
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

fn number(value: &Value) -> Result<u64> {
    redis::from_redis_value_ref(value).map_err(|_| malformed())
}
