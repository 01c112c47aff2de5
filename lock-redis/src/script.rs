//! Calls a Lua script by its hash, and sends its text if the server does not know it.

use lock_core::Result;
use redis::{Cmd, ServerErrorKind, Value, aio::MultiplexedConnection};

use crate::error::classify;

/// The text of a script, with `prelude.lua` before it.
macro_rules! with_prelude {
    ($file:literal) => {
        concat!(
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/recovery/prelude.lua")),
            include_str!($file)
        )
    };
}

pub(crate) use with_prelude;

pub(crate) struct Script {
    source: &'static str,
    hash: String,
}

impl Script {
    pub(crate) fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().to_owned() }
    }

    /// `arguments` writes all that follows the script's name, for `ops` operations. An error of
    /// the server's is a reply like any other.
    pub(crate) async fn call(
        &self,
        redis: &mut MultiplexedConnection,
        ops: usize,
        arguments: impl Fn(&mut Cmd),
    ) -> Result<Value> {
        let reply = redis.send_packed_command(&self.by_hash(ops, &arguments)).await;
        if !reply.as_ref().is_ok_and(is_unknown) {
            return reply.map_err(classify);
        }
        redis.send_packed_command(&self.with_source(ops, arguments)).await.map_err(classify)
    }

    pub(crate) fn by_hash(&self, ops: usize, arguments: impl Fn(&mut Cmd)) -> Cmd {
        command(["EVALSHA", &self.hash], ops, arguments)
    }

    pub(crate) fn with_source(&self, ops: usize, arguments: impl Fn(&mut Cmd)) -> Cmd {
        command(["EVAL", self.source], ops, arguments)
    }
}

fn command(start: [&str; 2], ops: usize, arguments: impl Fn(&mut Cmd)) -> Cmd {
    let mut cmd = Cmd::with_capacity(8 + 8 * ops, 192 + 320 * ops);
    cmd.arg(&start);
    arguments(&mut cmd);
    cmd
}

/// Whether the server says that it does not know the script.
pub(crate) fn is_unknown(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(error) if error.kind() == Some(ServerErrorKind::NoScript))
}
