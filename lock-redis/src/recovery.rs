//! `recovery_wait`: a server that has restarted or been promoted may lack grants whose guards are
//! still valid. So nothing new is granted on it until those have run out.

use std::time::Duration;

use futures_util::future::join_all;
use lock_core::{Error, ErrorKind, Result};
use redis::aio::MultiplexedConnection;
use tokio::time::Instant;

use crate::{
    config::Config,
    socket::{info_field, query},
};

/// How many keys are tried in a cluster, to find one that this node has.
const CANDIDATES: usize = 64;

pub(crate) struct Recovery {
    /// Changes with every restart and promotion.
    pub(crate) replication_id: String,
    over_at: Instant,
    /// The same moment on the server's clock, which is where sequences come from.
    over_on_server: Duration,
}

impl Recovery {
    /// Works out when the wait is over. `failed_over` is Sentinel's word on whether there was a failover.
    pub(crate) async fn find(
        config: &Config,
        redis: &MultiplexedConnection,
        failed_over: Option<bool>,
    ) -> Result<Self> {
        let (info, now) =
            tokio::join!(query::<String>(redis.clone(), &["INFO"]), server_time(redis));
        let info = info.map_err(|error| {
            Error::new(error.kind(), format!("recovery_wait needs the INFO command: {error}"))
        })?;
        let now = now?;
        let field = |name| {
            let missing = || format!("recovery_wait needs {name}, which this server's INFO lacks");
            info_field(&info, name).ok_or_else(|| Error::new(ErrorKind::Unsupported, missing()))
        };
        let replication_id = field("master_replid")?.to_owned();
        let was_replica = field("master_replid2")?.bytes().any(|digit| digit != b'0');
        // A replica that is promoted during a full sync forgets its past once it gets a replica itself.
        let had_replicas = ["repl_backlog_active", "sync_full"]
            .into_iter()
            .any(|name| info_field(&info, name).is_some_and(|count| count != "0"));
        let age = if was_replica || failed_over.unwrap_or(had_replicas) {
            since_first_seen(config, redis, &replication_id, now).await?
        } else {
            // It is a difference of whole seconds, so it may be one too high.
            let uptime: u64 = field("uptime_in_seconds")?.parse().unwrap_or(0);
            Duration::from_secs(uptime.saturating_sub(1))
        };
        Ok(Self {
            replication_id,
            over_at: Instant::now() + config.recovery_wait.saturating_sub(age),
            over_on_server: (now + config.recovery_wait).saturating_sub(age),
        })
    }

    /// Whether an entry got its sequence while the old master may still have given out higher ones.
    pub(crate) fn is_outdated(&self, sequence: u64) -> bool {
        Duration::from_micros(sequence) < self.over_on_server
    }

    pub(crate) fn allow_grant(&self) -> Result<()> {
        let left = self.over_at.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Ok(());
        }
        let message = format!(
            "the server has just started or been promoted, and grants nothing for another \
             {left:.1?} (recovery_wait)"
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}

pub(crate) async fn server_time(redis: &MultiplexedConnection) -> Result<Duration> {
    let (seconds, micros): (u32, u32) = query(redis.clone(), &["TIME"]).await?;
    Ok(Duration::from_secs(seconds.into()) + Duration::from_micros(micros.into()))
}

/// Redis does not say when it was promoted, so the first client to see it as a master leaves a
/// note: `<replication id> <milliseconds>`. Without one, the wait starts now.
async fn since_first_seen(
    config: &Config,
    redis: &MultiplexedConnection,
    replication_id: &str,
    now: Duration,
) -> Result<Duration> {
    let count = if config.is_cluster() { CANDIDATES } else { 1 };
    let keys: Vec<_> = (0..count).map(|n| config.keys.helper(&n.to_string(), "promoted")).collect();
    let get = async |key: &String| query::<Option<String>>(redis.clone(), &["GET", key]).await;
    let notes = join_all(keys.iter().map(get)).await;
    let Some((key, note)) = keys.iter().zip(notes).find_map(|(key, note)| Some((key, note.ok()?)))
    else {
        return Ok(Duration::ZERO);
    };
    let seen = note.and_then(|note| note.strip_prefix(replication_id)?.trim().parse().ok());
    if let Some(seen) = seen {
        return Ok(now.saturating_sub(Duration::from_millis(seen)));
    }
    let note = format!("{replication_id} {}", now.as_millis() + 1);
    match query::<()>(redis.clone(), &["SET", key, &note]).await {
        Err(error) if error.kind() != ErrorKind::Overloaded => Err(error),
        _ => Ok(Duration::ZERO),
    }
}
