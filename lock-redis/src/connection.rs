//! One connection to one master. The crate's own reconnecting connections miss silent links and
//! demoted masters, and its cluster client sends commands twice.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, atomic::AtomicU32},
    time::{Duration, UNIX_EPOCH},
};

use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        EntryStatus,
        recovery::Redial,
        util::{Batcher, Endpoint},
    },
};
use parking_lot::Mutex;
use redis::{AsyncConnectionConfig, PushInfo, PushKind, Value, aio::MultiplexedConnection};
use tokio::time::Instant;

use crate::{
    config::{Config, Deployment},
    error::classify,
    keys::GATE,
    protocol,
    recovery::Recovery,
    socket::{self, Login, Opened, query},
    wakeups::Wakeups,
};

/// A connection to a master, which also carries the session's wake-ups.
pub(crate) struct Connection {
    pub(crate) config: Arc<Config>,
    pub(crate) wakeups: Arc<Wakeups>,
    redis: MultiplexedConnection,
    /// Present if no messages arrive, so that waiters must poll.
    pub(crate) polling_reason: Option<PollingReason>,
    /// The server's time at the last renewal.
    pub(crate) clock: Mutex<Duration>,
    pub(crate) recovery: Arc<Recovery>,
    /// An operation is a name and a sequence, whose grant a script did not find safe.
    reviews: Batcher<(String, u64), EntryStatus>,
    pub(crate) redial: Redial,
    /// Whether no proxy is on the way, so that only its name can come to mean another server.
    pub(crate) is_direct: bool,
    /// Present if replicas must confirm. An operation is a name, for its cluster slot.
    replicas: Option<Batcher<String, ()>>,
}

#[derive(Clone, Copy)]
pub(crate) enum PollingReason {
    NoResp3,
    NoSubscribe,
    NoChannels,
}

impl Connection {
    /// `first_marker` is the number of the first marker that the server may have.
    pub(crate) async fn open(
        config: Arc<Config>,
        wakeups: Arc<Wakeups>,
        endpoint: Endpoint,
        first_marker: Arc<AtomicU32>,
    ) -> Result<Self> {
        let redial = Redial::new(config.timeouts, Instant::now());
        let login = Login::current(&config, config.db).await?;
        let main =
            socket::open_with(&endpoint, &login, receiving(wakeups.clone(), endpoint.clone()));
        // WAIT blocks its connection, so it gets one of its own.
        let second = async {
            if config.replicas == 0 {
                return Ok(None);
            }
            socket::open(&endpoint, &login).await.map(Some)
        };
        let (Opened { redis, protocol, local }, second) = tokio::try_join!(main, second)?;
        // Proxies that know only RESP2 send a script to the server of its first key, and refuse nothing.
        if !protocol.supports_resp3() {
            config.set_sharded();
        }

        let recovery = Arc::new(Recovery::new(config.clone(), redis.clone(), first_marker));
        // In a cluster a renewal is a call for each name, and they would all bring the script.
        let load_script = async {
            if config.is_cluster() {
                protocol::load_script(redis.clone()).await;
            }
        };
        let greet = async {
            if !protocol.supports_resp3() {
                return Ok(Some(PollingReason::NoResp3));
            }
            let (is_master, polling_reason) = tokio::join!(
                expect_master(&config, redis.clone()),
                subscribe(redis.clone(), [wakeups.channel.clone(), config.keys.lock(GATE)])
            );
            is_master.and(polling_reason)
        };
        // A cluster's master must first have a majority. Until then its predecessor may still renew.
        let look = async { if config.is_cluster() { Ok(()) } else { recovery.look().await } };
        let is_direct = async {
            config.deployment == Deployment::Single
                && config.has_gate()
                && is_direct(redis.clone(), &endpoint, local).await
        };
        let (polling_reason, clock, look, is_direct, ()) =
            tokio::join!(greet, server_time(&config, &redis), look, is_direct, load_script);
        let polling_reason = polling_reason?;
        // Any other failure comes again with the first grant, and need not stop a client that only reads.
        if config.has_recovery_wait() {
            look?;
        }
        let reviewer = recovery.clone();
        let reviews = Batcher::spawn(1, usize::MAX, move |grants| {
            let recovery = reviewer.clone();
            async move { recovery.review_grants(grants).await }
        });
        let replicas = second.map(|second| {
            let (config, endpoint) = (config.clone(), endpoint.clone());
            let wait = move |names| {
                wait_for_replicas(config.clone(), second.clone(), endpoint.clone(), names)
            };
            Batcher::spawn(1, usize::MAX, wait)
        });
        Ok(Self {
            config,
            wakeups,
            redis,
            polling_reason,
            clock: Mutex::new(clock?),
            recovery,
            reviews,
            redial,
            is_direct,
            replicas,
        })
    }

    pub(crate) fn redis(&self) -> MultiplexedConnection {
        self.redis.clone()
    }

    pub(crate) async fn read_clock(&self) -> Result<Duration> {
        let now = server_time(&self.config, &self.redis).await?;
        *self.clock.lock() = now;
        Ok(now)
    }

    /// Looks at the server, and says whether a grant that it has made may be used.
    pub(crate) async fn review_grant(&self, name: &str, sequence: u64) -> Result<EntryStatus> {
        self.reviews.call((name.to_owned(), sequence)).await
    }

    /// Waits until enough replicas have all that this server has answered so far.
    pub(crate) async fn replicated(&self, name: &str) -> Result<()> {
        match &self.replicas {
            Some(replicas) => replicas.call(name.to_owned()).await,
            None => Ok(()),
        }
    }
}

/// Passes the script's messages on, and closes `endpoint` when the server hangs up.
fn receiving(wakeups: Arc<Wakeups>, endpoint: Endpoint) -> AsyncConnectionConfig {
    AsyncConnectionConfig::new().set_push_sender(move |push: PushInfo| {
        match (push.kind, push.data.get(1)) {
            (PushKind::Disconnection, _) => {
                endpoint.close();
                wakeups.ask_for_renewal();
            }
            (PushKind::Message, Some(Value::BulkString(text))) if !endpoint.is_closed() => {
                wakeups.receive(text);
            }
            _ => {}
        }
        Ok::<(), ()>(())
    })
}

async fn subscribe(
    mut redis: MultiplexedConnection,
    channels: [String; 2],
) -> Result<Option<PollingReason>> {
    match redis.subscribe(&channels).await.map_err(classify) {
        Ok(()) => Ok(None),
        Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Ok(Some(PollingReason::NoChannels))
        }
        Err(_) => Ok(Some(PollingReason::NoSubscribe)),
    }
}

/// WAIT covers only its own connection's writes. Replication is in order, so one more write, made
/// here, covers all earlier ones.
async fn wait_for_replicas(
    config: Arc<Config>,
    mut redis: MultiplexedConnection,
    endpoint: Endpoint,
    names: Vec<String>,
) -> Result<Vec<Result<()>>> {
    let (replicas, limit) = (config.replicas, config.timeouts.renewal / 3);
    let marker = config.keys.helper(names.first().map_or("", String::as_str), "confirm");
    let mut pipeline = redis::pipe();
    // A full server refuses a script only if its first write can grow memory.
    let write = "redis.call('DEL', KEYS[1]) redis.call('SET', KEYS[1], 1, 'PX', 1000)";
    pipeline.cmd("EVAL").arg(write).arg(1).arg(marker).ignore();
    pipeline.cmd("WAIT").arg(replicas).arg(limit.as_millis().max(1));
    let answer = pipeline.query_async(&mut redis).await.inspect_err(|_| endpoint.close());
    let (confirmed,): (u32,) = answer.map_err(classify)?;
    if confirmed < replicas {
        let message =
            format!("only {confirmed} of the {replicas} replicas asked for have confirmed");
        return Err(Error::unavailable(message));
    }
    Ok(vec![Ok(()); names.len()])
}

/// Whether the server sees the addresses that the client does. Any server may have a loopback address.
async fn is_direct(
    redis: MultiplexedConnection,
    endpoint: &Endpoint,
    local: Option<SocketAddr>,
) -> bool {
    let client: String = query(redis, &["CLIENT", "INFO"]).await.unwrap_or_default();
    let address = |key| client.split(' ').find_map(|word| word.strip_prefix(key)?.parse().ok());
    address("laddr=") == Some(endpoint.address())
        && (!endpoint.address().ip().is_loopback() || local.is_some() && address("addr=") == local)
}

/// `+@read` does not include TIME. A client that is granted nothing can go by its own clock.
async fn server_time(config: &Config, redis: &MultiplexedConnection) -> Result<Duration> {
    match query::<(u32, u32)>(redis.clone(), &["TIME"]).await {
        Ok((seconds, micros)) => {
            Ok(Duration::from_secs(seconds.into()) + Duration::from_micros(micros.into()))
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied && config.is_read_only() => {
            Ok(UNIX_EPOCH.elapsed().unwrap_or_default())
        }
        Err(error) => Err(error),
    }
}

async fn expect_master(config: &Config, redis: MultiplexedConnection) -> Result<()> {
    let hello: HashMap<String, Value> = query(redis, &["HELLO", "3"]).await?;
    let says = |field: &str, text: &str| hello.get(field) == Some(&Value::BulkString(text.into()));
    let (kind, problem) = if says("mode", "sentinel") {
        (ErrorKind::InvalidInput, "this is a Sentinel; use redis+sentinel://")
    } else if says("mode", "cluster") && !config.is_cluster() {
        (ErrorKind::InvalidInput, "this is a node of a cluster; use redis+cluster://")
    } else if says("role", "replica") {
        (ErrorKind::Unavailable, "this is a read-only replica")
    } else {
        return Ok(());
    };
    Err(Error::new(kind, problem))
}
