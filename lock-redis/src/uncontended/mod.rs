//! Two small scripts for names that nobody else wants. They store what `protocol.lua` would, with
//! half its keys and arguments. Each serves all the names of a call, or declines them all.
//!
//! What they decline takes a second round trip. So a connection tries them only after a streak of
//! calls that met no contention.

use std::sync::{
    LazyLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use lock_core::{Mode, Result, driver::Entry};
use redis::{Cmd, RedisWrite, Value, aio::MultiplexedConnection};

use crate::{
    error::{classify, is_cross_slot},
    keys::{COUNTER, ENTRIES},
    protocol::{Call, Op, millis},
    script::{Script, with_prelude},
};

/// Long enough that the second round trips stay rare, whatever the workload.
const STREAK: usize = 64;

static TAKE: LazyLock<Script> = LazyLock::new(|| Script::new(with_prelude!("take.lua")));
static RELEASE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("release.lua")));

/// How many calls in a row have met no contention.
#[derive(Default)]
pub(crate) struct Streak(AtomicUsize);

impl Streak {
    /// Whether the small scripts are worth a try for `ops`.
    pub(crate) fn favours(&self, ops: &[Op]) -> bool {
        self.0.load(Relaxed) >= STREAK && ops.iter().all(is_simple)
    }

    /// Takes note of the replies of `protocol.lua`. Only that to an entry that waits is text.
    pub(crate) fn note(&self, replies: &[Result<Value>]) {
        if replies.iter().any(|reply| matches!(reply, Ok(Value::BulkString(_)))) {
            self.end();
        } else if self.0.load(Relaxed) < STREAK {
            self.0.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn end(&self) {
        self.0.store(0, Relaxed);
    }
}

fn is_simple(op: &Op) -> bool {
    match op {
        Op::Join(entry, _) => entry.mode() == Mode::Exclusive,
        Op::Leave(entry) => {
            entry.mode() == Mode::Exclusive && entry.is_granted() && !entry.is_kept()
        }
        _ => false,
    }
}

/// Returns for each of `ops` the reply that `protocol.lua` would give, or `None` if it was declined.
pub(crate) async fn run(
    call: &Call<'_>,
    redis: MultiplexedConnection,
    ops: &[Op],
) -> Result<Vec<Option<Value>>> {
    let (mut joins, mut leaves) = (Vec::new(), Vec::new());
    for op in ops {
        match op {
            Op::Join(entry, record) => joins.push((entry, record.as_str())),
            Op::Leave(entry) => leaves.push(entry),
            _ => {}
        }
    }
    // Releases go first, since a join may be for the same name.
    let (released, sequence) = tokio::try_join!(
        biased;
        release(call, redis.clone(), &leaves),
        take(call, redis, &joins)
    )?;
    let reply = |op: &Op| match op {
        Op::Join(..) => sequence.map(Value::Int),
        Op::Leave(_) => released.map(|_| Value::Int(1)),
        _ => None,
    };
    Ok(ops.iter().map(reply).collect())
}

async fn take(
    call: &Call<'_>,
    mut redis: MultiplexedConnection,
    joins: &[(&Entry, &str)],
) -> Result<Option<i64>> {
    if joins.is_empty() {
        return Ok(None);
    }
    let arguments = |cmd: &mut Cmd| {
        write_keys(cmd, call, joins.iter().map(|(entry, _)| *entry), &[ENTRIES, COUNTER]);
        cmd.arg(millis(call.config.timeouts.ttl)).arg(call.not_after.as_micros()).arg(call.gate);
        for (entry, record) in joins {
            cmd.write_arg_fmt(entry.id());
            cmd.arg(record);
        }
    };
    // An error counts as declined. A join can be repeated, and `protocol.lua` fails only the name at fault.
    TAKE.call(&mut redis, joins.len(), arguments).await.map(success)
}

async fn release(
    call: &Call<'_>,
    mut redis: MultiplexedConnection,
    leaves: &[&Entry],
) -> Result<Option<i64>> {
    if leaves.is_empty() {
        return Ok(None);
    }
    let arguments = |cmd: &mut Cmd| {
        write_keys(cmd, call, leaves.iter().copied(), &[ENTRIES]);
        cmd.arg(millis(call.config.timeouts.ttl));
        for entry in leaves {
            cmd.write_arg_fmt(entry.id());
        }
    };
    // After a proxy's error the script may have run, and a second leave would report a lost lock.
    match RELEASE.call(&mut redis, leaves.len(), arguments).await?.extract_error().map_err(classify)
    {
        Err(error) if is_cross_slot(&error) => Ok(None),
        reply => reply.map(success),
    }
}

/// Writes the number of keys, every entry's lock, each helper for every entry, and the gate's keys.
fn write_keys<'a>(
    cmd: &mut Cmd,
    call: &Call<'_>,
    entries: impl ExactSizeIterator<Item = &'a Entry> + Clone,
    helpers: &[&str],
) {
    let (keys, mut key, gate_keys) =
        (&call.config.keys, String::with_capacity(128), call.gate_keys());
    cmd.arg(entries.len() * (1 + helpers.len()) + gate_keys.len());
    for entry in entries.clone() {
        cmd.arg(keys.write_lock(&mut key, entry.name()));
    }
    for helper in helpers {
        for entry in entries.clone() {
            cmd.arg(keys.write_helper(&mut key, entry.name(), helper));
        }
    }
    cmd.arg(gate_keys);
}

fn success(reply: Value) -> Option<i64> {
    if let Value::Int(number @ 1..) = reply { Some(number) } else { None }
}
