//! Sends operations to `protocol.lua`, which holds the queue protocol, and reads its replies.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    pin::pin,
    sync::{Arc, LazyLock},
    time::Duration,
};

use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Entry, EntryId, Op,
        util::{Batcher, Link, label},
    },
};
use redis::{Cmd, Pipeline, RedisWrite, Value, aio::MultiplexedConnection};

use crate::{
    connection::Connection,
    error::{classify, classify_text, is_cross_slot, is_refusal, malformed},
    keys::HELPERS,
    script::{Script, is_unknown, with_prelude},
    topology::{Master, Masters},
};

/// Several small batches let the server run one while the client works on the replies to another.
const BATCHES_IN_FLIGHT: usize = 16;
const OPS_PER_BATCH: usize = 128;
/// Keeps one call from blocking the server for more than a few milliseconds.
const OPS_PER_CALL: usize = 250;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(with_prelude!("protocol.lua")));

/// An operation, and the name that it is on.
pub(crate) type NamedOp = (Arc<str>, Op);

/// A reply, and the link on which the wake-ups that follow from it arrive.
pub(crate) type Answer = (Value, Arc<Link<Connection>>);

/// Has the script run `op`, on the master that has `name`. It goes through that master's [`batcher`].
pub(crate) async fn run(masters: &Masters, name: &Arc<str>, op: &Op) -> Result<Answer> {
    let answer = async { masters.of(name)?.batcher.call((name.clone(), op.clone())).await };
    answer.await.inspect_err(|_| masters.refresh_soon())
}

/// Collects the operations that are due together, on any names, and [`send`]s them to `master`.
pub(crate) fn batcher(master: Arc<Master>) -> Batcher<NamedOp, Answer> {
    Batcher::spawn(BATCHES_IN_FLIGHT, OPS_PER_BATCH, move |ops: Vec<NamedOp>| {
        let master = master.clone();
        async move {
            let link = master.link().await?;
            let replies = send(&link, link.config.timeouts.request, &ops).await?;
            Ok(replies.into_iter().map(|reply| Ok((reply?, link.clone()))).collect())
        }
    })
}

/// Sends `ops` at once and in one round trip, and returns the reply to each.
pub(crate) async fn send(
    link: &Link<Connection>,
    limit: Duration,
    ops: &[NamedOp],
) -> Result<Vec<Result<Value>>> {
    let call = Call::new(link);
    let replies = if ops.len() <= OPS_PER_CALL {
        link.request(limit, pin!(call.run(ops))).await?
    } else {
        let calls: Vec<_> = ops.chunks(OPS_PER_CALL).map(|ops| call.run(ops)).collect();
        let replies = link.call_all(limit, calls).await?.into_iter().collect::<Result<Vec<_>>>();
        link.close_if_unavailable(replies)?.into_iter().flatten().collect()
    };
    // A demoted master refuses writes for as long as we stay connected to it. In a cluster, a
    // slot that moves is no reason to close the connection.
    let must_reconnect = |error: &Error| {
        error.kind() == ErrorKind::Unavailable && !is_refusal(error) && !link.config.is_cluster()
    };
    if replies.iter().any(|reply| reply.as_ref().is_err_and(must_reconnect)) {
        link.endpoint().close();
    }
    Ok(replies)
}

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

/// A call of the script on one connection.
struct Call<'a> {
    link: &'a Connection,
    /// On the server's clock. A call that arrives later takes and extends nothing.
    not_after: Duration,
    /// Where the script finds the marker, as `prelude.lua` describes. It is empty if the URL turns the
    /// checks for lost data off.
    gate: String,
}

impl<'a> Call<'a> {
    fn new(link: &'a Connection) -> Self {
        let gate = if link.config.has_gate() { link.recovery.argument() } else { String::new() };
        // The engine gives a session up 0.9 TTL after it sent the last renewal. `link.clock` is the server's
        // time when that renewal arrived, so a further tenth is taken off for the way there.
        // Before a connection's first renewal, it is the time of connecting.
        Self { link, not_after: *link.clock.lock() + link.config.timeouts.ttl * 8 / 10, gate }
    }

    /// Runs `ops` in one call, or where keys are sharded in one for each name.
    async fn run(&self, ops: &[NamedOp]) -> Result<Vec<Result<Value>>> {
        if !self.link.config.is_sharded() {
            match self.run_together(ops).await {
                // A server that says it stands alone may be a proxy in front of many.
                Err(error) if is_cross_slot(&error) => self.link.config.set_sharded(),
                replies => return replies,
            }
        }
        Box::pin(self.run_by_name(ops)).await
    }

    async fn run_together(&self, ops: &[NamedOp]) -> Result<Vec<Result<Value>>> {
        let arguments = |cmd: &mut Cmd| self.write_arguments(cmd, ops);
        replies(SCRIPT.call(&mut self.link.redis(), ops.len(), arguments).await?, ops.len())
    }

    /// The calls share one pipeline.
    async fn run_by_name(&self, ops: &[NamedOp]) -> Result<Vec<Result<Value>>> {
        let calls: Vec<_> = ops.chunk_by(|one, other| one.0 == other.0).collect();
        let mut pipeline = Pipeline::with_capacity(calls.len());
        for ops in &calls {
            pipeline.add_command(SCRIPT.by_hash(ops.len(), |cmd| self.write_arguments(cmd, ops)));
        }
        let (mut redis, mut all) = (self.link.redis(), Vec::new());
        let answers = redis.send_packed_commands(&pipeline, 0, calls.len()).await;
        for (ops, reply) in calls.iter().zip(answers.map_err(classify)?) {
            let replies = if is_unknown(&reply) {
                self.run_together(ops).await
            } else {
                replies(reply, ops.len())
            };
            all.extend(replies.unwrap_or_else(|error| vec![Err(error); ops.len()]));
        }
        Ok(all)
    }

    fn write_arguments(&self, cmd: &mut Cmd, ops: &[NamedOp]) {
        let config = &self.link.config;
        let (keys, is_cluster) = (&config.keys, config.is_cluster());
        // The marker and the expiries, where a script may name them beside a lock's keys.
        let names_gate = !self.gate.is_empty() && !config.is_sharded();
        let gate_keys = if names_gate { &config.first_gate[..] } else { &[] };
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
            let name = ops.first().map_or("", |(name, _)| name);
            cmd.arg(keys.write_helper(&mut key, name, "absent"));
        }
        cmd.arg(gate_keys).arg(millis(config.timeouts.ttl)).arg(&self.link.wakeups.channel);
        cmd.arg(self.not_after.as_micros()).arg(&self.gate);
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

    fn sequence(self) -> Option<u64> {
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
