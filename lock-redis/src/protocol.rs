//! Calls `protocol.lua`, which holds the queue protocol, and reads its replies.

use std::{sync::LazyLock, time::Duration};

use lock_core::{
    Result,
    driver::{Entry, EntryId, Stored, util::label},
};
use redis::{Cmd, Pipeline, RedisWrite, Value, aio::MultiplexedConnection};

use crate::{
    config::Config,
    error::{classify, classify_text, malformed},
    keys::HELPERS,
    script::{Script, is_unknown, with_prelude},
};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(with_prelude!("protocol.lua")));

/// One operation of the script.
#[derive(Clone)]
pub(crate) enum Op {
    Join(Entry, String),
    Renew(Entry),
    Amend(Entry, String),
    Keep(Entry, String),
    Leave(Entry),
    Read(String),
    Watch(String, EntryId),
    Evict(String, Stored),
    /// With the placeholder's record, and the holder's TTL.
    Revoke(String, Stored, String, Duration),
    Extend(String, Stored, Duration),
}

impl Op {
    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Join(entry, _) | Self::Amend(entry, _) | Self::Keep(entry, _) => entry.name(),
            Self::Renew(entry) | Self::Leave(entry) => entry.name(),
            Self::Read(name) | Self::Watch(name, _) => name,
            Self::Evict(name, _) | Self::Revoke(name, ..) | Self::Extend(name, ..) => name,
        }
    }

    /// Writes the verb, the id and the record.
    fn write_arguments(&self, cmd: &mut Cmd) {
        let mut write = |verb: &str, id: &dyn std::fmt::Display, record: &[u8]| {
            cmd.write_arg(verb.as_bytes());
            cmd.write_arg_fmt(id);
            cmd.write_arg(record);
        };
        match self {
            Self::Join(entry, record) => {
                write(&label::mode_code(entry.mode()), &entry.id(), record.as_bytes());
            }
            Self::Renew(entry) if entry.is_granted() && entry.keep_for().is_none() => {
                write("touch", &entry.id(), b"");
            }
            Self::Renew(entry) => write("renew", &entry.id(), b""),
            Self::Amend(entry, record) => write("amend", &entry.id(), record.as_bytes()),
            Self::Keep(entry, record) => {
                let duration = millis(entry.keep_for().unwrap_or_default());
                write("keep", &entry.id(), format!("{duration} {record}").as_bytes());
            }
            Self::Leave(entry) if entry.is_kept() => write("detach", &entry.id(), b""),
            Self::Leave(entry) => write("leave", &entry.id(), b""),
            Self::Read(_) => write("read", &"", b""),
            Self::Watch(_, id) => write("watch", id, b""),
            Self::Evict(_, stored) => write("evict", &stored.key, &stored.record),
            Self::Revoke(_, stored, record, ttl) => {
                let id = EntryId::parse(&stored.key).map(|id| id.of_placeholder().to_string());
                let head =
                    format!("{} {} {} ", id.unwrap_or_default(), millis(*ttl), stored.record.len());
                write(
                    "revoke",
                    &stored.key,
                    &[head.as_bytes(), &stored.record, record.as_bytes()].concat(),
                );
            }
            Self::Extend(_, stored, duration) => {
                write("extend", &stored.key, millis(*duration).to_string().as_bytes());
            }
        }
    }
}

pub(crate) fn millis(duration: Duration) -> u128 {
    duration.as_nanos().div_ceil(1_000_000)
}

/// The script's first arguments.
pub(crate) struct Call<'a> {
    pub(crate) config: &'a Config,
    pub(crate) channel: &'a str,
    /// On the server's clock. A call that arrives later takes and extends nothing.
    pub(crate) not_after: Duration,
    /// As in `prelude.lua`.
    pub(crate) gate: &'a str,
}

impl Call<'_> {
    /// The marker and the leases, where a script may name them beside a lock's keys.
    pub(crate) fn gate_keys(&self) -> &[String] {
        if self.gate.is_empty() || self.config.is_sharded() { &[] } else { &self.config.first_gate }
    }

    /// Runs `ops` in one call. In a cluster they must be on one name.
    pub(crate) async fn run(
        &self,
        mut redis: MultiplexedConnection,
        ops: &[Op],
    ) -> Result<Vec<Result<Value>>> {
        let reply =
            SCRIPT.call(&mut redis, ops.len(), |cmd| self.write_arguments(cmd, ops)).await?;
        replies(reply, ops.len())
    }

    /// Runs several calls in one pipeline, and returns the replies to all their operations.
    pub(crate) async fn run_all(
        &self,
        mut redis: MultiplexedConnection,
        calls: &[&[Op]],
    ) -> Result<Vec<Result<Value>>> {
        let mut pipeline = Pipeline::with_capacity(calls.len());
        for ops in calls {
            pipeline.add_command(SCRIPT.by_hash(ops.len(), |cmd| self.write_arguments(cmd, ops)));
        }
        let mut all = Vec::new();
        for (ops, reply) in calls
            .iter()
            .zip(redis.send_packed_commands(&pipeline, 0, calls.len()).await.map_err(classify)?)
        {
            let replies = if is_unknown(&reply) {
                self.run(redis.clone(), ops).await
            } else {
                replies(reply, ops.len())
            };
            all.extend(replies.unwrap_or_else(|error| vec![Err(error); ops.len()]));
        }
        Ok(all)
    }

    fn write_arguments(&self, cmd: &mut Cmd, ops: &[Op]) {
        let (keys, is_cluster) = (&self.config.keys, self.config.is_cluster());
        let gate_keys = self.gate_keys();
        cmd.arg(ops.len() * (1 + HELPERS.len()) + usize::from(is_cluster) + gate_keys.len());
        let mut key = String::with_capacity(128);
        for op in ops {
            cmd.arg(keys.write_lock(&mut key, op.name()));
            for helper in HELPERS {
                cmd.arg(keys.write_helper(&mut key, op.name(), helper));
            }
        }
        if is_cluster {
            // A key that never exists makes a slot that is moving refuse the whole call. Otherwise
            // the script could fail halfway, at a key that it has just deleted.
            cmd.arg(keys.write_helper(&mut key, ops.first().map_or("", Op::name), "absent"));
        }
        cmd.arg(gate_keys).arg(millis(self.config.timeouts.ttl)).arg(self.channel);
        cmd.arg(self.not_after.as_micros()).arg(self.gate);
        for op in ops {
            op.write_arguments(cmd);
        }
    }
}

/// Takes the reply to a call of `count` operations apart.
fn replies(reply: Value, count: usize) -> Result<Vec<Result<Value>>> {
    let failure_or_reply = |reply| match reply {
        Value::BulkString(text) if text.starts_with(b"!") => {
            Err(classify_text(&String::from_utf8_lossy(&text[1..])))
        }
        reply => Ok(reply),
    };
    match reply {
        Value::ServerError(error) => Err(classify(error.into())),
        reply if count == 1 => Ok(vec![failure_or_reply(reply)]),
        Value::Array(replies) if replies.len() == count => {
            Ok(replies.into_iter().map(failure_or_reply).collect())
        }
        _ => Err(malformed()),
    }
}

/// Has the server learn the script, by a call without operations.
pub(crate) async fn load_script(mut redis: MultiplexedConnection) {
    let no_operations = |cmd: &mut Cmd| {
        cmd.arg(0).arg(&[""; 4]);
    };
    let _ = SCRIPT.with_source(0, no_operations).exec_async(&mut redis).await;
}

/// Where the script says that an entry stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Found {
    Gone,
    /// Unless it `is_safe`, the server must be looked at before the grant is used.
    Held {
        sequence: u64,
        is_safe: bool,
    },
    Waiting {
        sequence: u64,
        look_again: Duration,
    },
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
            Value::Int(number) => {
                Ok(Self::Held { sequence: number.unsigned_abs(), is_safe: *number > 0 })
            }
            Value::BulkString(text) => waiting(text).ok_or_else(malformed),
            _ => Err(malformed()),
        }
    }

    pub(crate) fn sequence(self) -> Option<u64> {
        match self {
            Self::Gone => None,
            Self::Held { sequence, .. } | Self::Waiting { sequence, .. } => Some(sequence),
        }
    }
}

/// The reply to `watch`; and to `leave`, `evict`, `revoke`, `keep` and `extend`, 1 if the entry was there.
pub(crate) fn number(reply: &Value) -> Result<u64> {
    match reply {
        Value::Int(number @ 0..) => Ok(number.unsigned_abs()),
        _ => Err(malformed()),
    }
}

/// The reply to `read`.
pub(crate) fn stored(reply: Value) -> Result<Vec<Stored>> {
    let rows: Vec<Vec<Vec<u8>>> = redis::from_redis_value(reply).map_err(|_| malformed())?;
    let stored = |row: Vec<Vec<u8>>| {
        let [id, sequence, mode, record, kept] =
            <[_; 5]>::try_from(row).map_err(|_| malformed())?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let sequence = text(&sequence).parse().unwrap_or(0);
        let mut stored = Stored::new(text(&id), label::parse_mode(&text(&mode)), sequence, record);
        stored.kept = !kept.is_empty();
        Ok(stored)
    };
    let mut queue = rows.into_iter().map(stored).collect::<Result<Vec<_>>>()?;
    queue.sort_by_key(|stored| stored.sequence);
    Ok(queue)
}
