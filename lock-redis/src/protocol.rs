//! Calls `protocol.lua`, which holds the queue protocol, and reads its replies.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::{Arc, LazyLock},
    time::Duration,
};

use lock_core::{
    Result,
    driver::{Entry, EntryId, Op, Stored, util::label},
};
use redis::{Cmd, Pipeline, RedisWrite, Value, aio::MultiplexedConnection};

use crate::{
    config::Config,
    error::{classify, classify_text, malformed},
    keys::HELPERS,
    script::{Script, is_unknown, with_prelude},
};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(with_prelude!("protocol.lua")));

/// An operation, and the name that it is on.
pub(crate) type NamedOp = (Arc<str>, Op);

/// The id under which the script tells a session of changes to `name`. It is always the same, so a
/// session signs up at most once for a name.
pub(crate) fn watch_id(name: &str) -> EntryId {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(name).into()
}

/// Writes the verb, the id and the record.
fn write_op(cmd: &mut Cmd, (name, op): &NamedOp) {
    let mut write = |verb: &str, id: &dyn std::fmt::Display, record: &[u8]| {
        cmd.write_arg(verb.as_bytes());
        cmd.write_arg_fmt(id);
        cmd.write_arg(record);
    };
    match op {
        Op::Join(entry, record) => {
            write(&label::mode_code(entry.mode), &entry.id, record.as_bytes())
        }
        Op::Check(entry) if entry.is_granted && entry.keep_for.is_none() => {
            write("touch", &entry.id, b"")
        }
        Op::Check(entry) => write("renew", &entry.id, b""),
        Op::Update(entry, record) => write("update", &entry.id, record.as_bytes()),
        Op::Keep(entry, record) => {
            let duration = millis(entry.keep_for.unwrap_or_default());
            write("keep", &entry.id, format!("{duration} {record}").as_bytes());
        }
        Op::Detach(entry) => write("detach", &entry.id, b""),
        Op::Leave(entry) => write("leave", &entry.id, b""),
        Op::Read => write("read", &"", b""),
        Op::Watch => write("watch", &watch_id(name), b""),
        Op::Evict(stored) => write("evict", &stored.key, &stored.record),
        Op::Revoke(stored, record, ttl) => {
            let id = EntryId::parse(&stored.key).map(|id| id.of_placeholder().to_string());
            let head =
                format!("{} {} {} ", id.unwrap_or_default(), millis(*ttl), stored.record.len());
            write(
                "revoke",
                &stored.key,
                &[head.as_bytes(), &stored.record, record.as_bytes()].concat(),
            );
        }
        Op::Extend(stored, duration) => {
            write("extend", &stored.key, millis(*duration).to_string().as_bytes())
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
    /// The marker and the expiries, where a script may name them beside a lock's keys.
    fn gate_keys(&self) -> &[String] {
        if self.gate.is_empty() || self.config.is_sharded() { &[] } else { &self.config.first_gate }
    }

    /// Runs `ops` in one call. In a cluster they must be on one name.
    pub(crate) async fn run(
        &self,
        mut redis: MultiplexedConnection,
        ops: &[NamedOp],
    ) -> Result<Vec<Result<Value>>> {
        let reply =
            SCRIPT.call(&mut redis, ops.len(), |cmd| self.write_arguments(cmd, ops)).await?;
        replies(reply, ops.len())
    }

    /// Runs several calls in one pipeline, and returns the replies to all their operations.
    pub(crate) async fn run_all(
        &self,
        mut redis: MultiplexedConnection,
        calls: &[&[NamedOp]],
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

    fn write_arguments(&self, cmd: &mut Cmd, ops: &[NamedOp]) {
        let (keys, is_cluster) = (&self.config.keys, self.config.is_cluster());
        let gate_keys = self.gate_keys();
        cmd.arg(ops.len() * (1 + HELPERS.len()) + usize::from(is_cluster) + gate_keys.len());
        let mut key = String::with_capacity(128);
        for (name, _) in ops {
            cmd.arg(keys.write_lock(&mut key, name));
            for helper in HELPERS {
                cmd.arg(keys.write_helper(&mut key, name, helper));
            }
        }
        if is_cluster {
            // A key that never exists makes a slot that is moving refuse the whole call. Otherwise
            // the script could fail halfway, at a key that it has just deleted.
            cmd.arg(keys.write_helper(
                &mut key,
                ops.first().map_or("", |(name, _)| name),
                "absent",
            ));
        }
        cmd.arg(gate_keys).arg(millis(self.config.timeouts.ttl)).arg(self.channel);
        cmd.arg(self.not_after.as_micros()).arg(self.gate);
        for op in ops {
            write_op(cmd, op);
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

/// A grant, as the script has replied or published it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) sequence: u64,
    /// The script has found that the server has lost no data. Otherwise the client must look for itself.
    pub(crate) is_safe: bool,
}

/// What the script says of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Found {
    Gone,
    Held(Grant),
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
            Value::Int(number) => {
                Ok(Self::Held(Grant { sequence: number.unsigned_abs(), is_safe: *number > 0 }))
            }
            Value::BulkString(text) => waiting(text).ok_or_else(malformed),
            _ => Err(malformed()),
        }
    }

    /// `Gone` unless this fits what is known of `entry`. After a failover, a replica may have it further
    /// back, or still have as a waiter what its master had granted.
    pub(crate) fn of(self, entry: &Entry) -> Self {
        let has_moved = entry.position.is_some() && self.sequence() != Some(entry.sequence());
        if has_moved || entry.is_granted && !matches!(self, Self::Held(_)) {
            Self::Gone
        } else {
            self
        }
    }

    pub(crate) fn sequence(self) -> Option<u64> {
        match self {
            Self::Gone => None,
            Self::Held(Grant { sequence, .. }) | Self::Waiting { sequence, .. } => Some(sequence),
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
pub(crate) fn read_keep(stored: &mut Stored, now: Duration) {
    let record = String::from_utf8_lossy(&stored.record);
    let time = |key| {
        let mut words = record.lines().next()?.split(' ');
        words.find_map(|word| word.strip_prefix(key)?.parse().ok()).map(Duration::from_millis)
    };
    let until = time("keep=").or(time("kept=")).filter(|until| *until > now);
    stored.keep_left = until.map(|until| until - now);
    stored.is_detached = time("kept=").is_some() || time("live=").is_some_and(|live| live <= now);
}
