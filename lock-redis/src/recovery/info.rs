//! What `INFO` says of a server's past, and of what it can keep.

use std::time::Duration;

use lock_core::{
    Error, ErrorKind, Result,
    driver::recovery::{Cause, Observed},
};

use crate::socket::info_field;

/// Some lines of `INFO`; none if the server refuses that command.
#[derive(Clone, Default)]
pub(crate) struct Info(pub(super) String);

impl Info {
    pub(crate) fn run_id(&self) -> &str {
        self.field("run_id")
    }

    /// Whether scripts can tell a restart, a failover and an eviction.
    pub(crate) fn is_known(&self) -> bool {
        ["run_id", "master_replid", "evicted_keys"].iter().all(|name| !self.field(name).is_empty())
    }

    pub(crate) fn has_had_replica(&self) -> bool {
        // The backlog stays for an hour after the last one has gone.
        self.number("connected_slaves") > 0 || self.number("repl_backlog_active") > 0
    }

    /// Fails if the server is known to forget more than a guard's time.
    pub(crate) fn check_keep(&self) -> Result<()> {
        let is_volatile = self.field("aof_enabled") == "0" && self.number("connected_slaves") == 0;
        let (problem, cure) = if self.can_evict() {
            ("can evict keys", "`maxmemory-policy noeviction`")
        } else if is_volatile {
            ("has neither an append-only file nor a replica", "`appendonly yes`")
        } else {
            return Ok(());
        };
        let message = format!(
            "the server {problem}, so it may forget a hold that is kept for longer than the TTL; \
             configure it with {cure}, or, if a second run does no harm, set allow_data_loss=true"
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// What the gate needs to know, at `now` on the server's clock.
    pub(super) fn observed(&self, now: Duration) -> Observed {
        let mut server = Observed::default();
        (server.now, server.started, server.if_unmarked) = (now, now, Some(Cause::Start));
        if !self.is_known() {
            return server;
        }
        // The uptime is a difference of whole seconds, so it may be one too high.
        let uptime = Duration::from_secs(self.number("uptime_in_seconds").saturating_sub(1));
        let (id, evictions) = (self.field("master_replid"), self.number("evicted_keys"));
        (server.started, server.run) = (now.saturating_sub(uptime), self.run_id().to_owned());
        (server.stamp, server.evictions) = (format!("{id}:{evictions}"), evictions);
        // The id also changes when a master gets its first replica, which loses nothing.
        if self.was_replica() {
            (server.lineage, server.if_unmarked) = (id.to_owned(), Some(Cause::Failover));
        } else if evictions > 0 {
            server.if_unmarked = Some(Cause::Eviction);
        } else if self.has_run(&["flushall", "flushdb", "swapdb"]) {
            server.if_unmarked = Some(Cause::Wipe);
        }
        server
    }

    /// A replica that is promoted during a full sync clears its second id once it gets a replica itself.
    fn was_replica(&self) -> bool {
        self.field("master_replid2").bytes().any(|digit| digit != b'0')
            || self.has_run(&["replicaof", "slaveof", "failover", "cluster|failover"])
    }

    pub(crate) fn can_evict(&self) -> bool {
        self.number("maxmemory") > 0 && self.field("maxmemory_policy") != "noeviction"
    }

    fn has_run(&self, commands: &[&str]) -> bool {
        let stats = commands.iter().map(|command| self.field(&format!("cmdstat_{command}")));
        stats.into_iter().any(|stats| !stats.is_empty() && !stats.starts_with("calls=0"))
    }

    fn field(&self, name: &str) -> &str {
        info_field(&self.0, name).unwrap_or_default()
    }

    fn number(&self, name: &str) -> u64 {
        self.field(name).parse().unwrap_or(0)
    }
}
