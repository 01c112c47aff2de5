//! One connection to one server. The crate's own reconnecting connections miss silent links and
//! demoted masters, and its cluster client sends commands twice.

use std::{collections::HashMap, io, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use lock_core::{
    Error, ErrorKind, Result,
    driver::support::{Batcher, Credentials, Crew, Host, Route, Scheme, Target, wrap},
};
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, FromRedisValue, IntoConnectionInfo,
    ProtocolVersion, PushInfo, PushKind, RedisConnectionInfo, Value, aio::MultiplexedConnection,
    cmd, io::tcp::TcpSettings,
};
use tokio::net::{TcpStream, lookup_host};
use tokio_util::sync::CancellationToken;

use crate::{error::classify, node::Context};

/// A connection to a master, which also carries the session's wake-ups.
pub(crate) struct Connection {
    pub(crate) host: Host,
    redis: MultiplexedConnection,
    /// False if the user may not use channels.
    pub(crate) subscribed: bool,
    /// Present if replicas must confirm. An operation is a lock's key, for its cluster slot.
    confirmer: Option<Batcher<String, ()>>,
}

impl Connection {
    pub(crate) async fn dial(
        context: &Context,
        host: Host,
        severed: CancellationToken,
    ) -> Result<Self> {
        let Route { target, crew, .. } = &*context.route;
        let (wakeups, patience) = (context.wakeups.clone(), context.timeouts.patience);
        let (channel, link) = (wakeups.channel.clone(), severed.clone());
        let config = AsyncConnectionConfig::new().set_push_sender(move |push: PushInfo| {
            match (push.kind, push.data.get(1)) {
                (PushKind::Disconnection, _) => link.cancel(),
                (PushKind::Message, Some(Value::BulkString(text))) if !link.is_cancelled() => {
                    wakeups.receive(text)
                }
                _ => {}
            }
            Ok::<(), ()>(())
        });
        let client = client(target, target.credentials.as_ref(), target.db, &host)?;
        let mut redis = match target.tls {
            None => open_on_crew(crew, &client, &host, config, &severed).await?,
            Some(_) => open_with(&client, config).await?,
        };
        expect_master(target.scheme, &mut redis).await?;
        let subscribed = match redis.subscribe(channel).await.map_err(classify) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => false,
            subscribed => subscribed.map(|()| true)?,
        };
        let mut confirmer = None;
        if target.replicas > 0 {
            // WAIT blocks its connection, so it gets one of its own.
            let second = open_with(&client, AsyncConnectionConfig::new()).await?;
            let replicas = target.replicas;
            let confirm =
                move |keys| confirm(second.clone(), keys, replicas, patience / 3, severed.clone());
            confirmer = Some(Batcher::spawn(crew, 1, usize::MAX, confirm));
        }
        Ok(Self { host, redis, subscribed, confirmer })
    }

    pub(crate) fn redis(&self) -> MultiplexedConnection {
        self.redis.clone()
    }

    /// Waits until enough replicas have all that this server has answered so far.
    pub(crate) async fn confirm(&self, key: &str) -> Result<()> {
        match &self.confirmer {
            Some(confirmer) => confirmer.call(key.to_owned()).await,
            None => Ok(()),
        }
    }
}

/// WAIT covers only its own connection's writes. Replication is in order, so one more write, made
/// here, covers all earlier ones.
async fn confirm(
    mut redis: MultiplexedConnection,
    keys: Vec<String>,
    replicas: u32,
    limit: Duration,
    severed: CancellationToken,
) -> Result<Vec<Result<()>>> {
    let marker = format!("{{{}}}:confirm", keys.first().map_or("", String::as_str));
    let mut pipeline = redis::pipe();
    pipeline.cmd("SET").arg(marker).arg(1).arg("PX").arg(1000).ignore();
    pipeline.cmd("WAIT").arg(replicas).arg(limit.as_millis().max(1));
    let answer = pipeline.query_async(&mut redis).await.inspect_err(|_| severed.cancel());
    let (confirmed,): (u32,) = answer.map_err(classify)?;
    if confirmed < replicas {
        let message =
            format!("only {confirmed} of the {replicas} replicas asked for have confirmed");
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    Ok(vec![Ok(()); keys.len()])
}

/// A bare connection to database 0.
pub(crate) async fn open(
    target: &Target,
    credentials: Option<&Credentials>,
    host: &Host,
) -> Result<MultiplexedConnection> {
    open_with(&client(target, credentials, 0, host)?, AsyncConnectionConfig::new()).await
}

async fn open_with(
    client: &Client,
    config: AsyncConnectionConfig,
) -> Result<MultiplexedConnection> {
    client.get_multiplexed_async_connection_with_config(&untimed(config)).await.map_err(classify)
}

/// The crate would run the connection in a task of its own. It leaves that to us only if we bring
/// the stream, which we do where there is no TLS.
async fn open_on_crew(
    crew: &Crew,
    client: &Client,
    host: &Host,
    config: AsyncConnectionConfig,
    severed: &CancellationToken,
) -> Result<MultiplexedConnection> {
    let stream = tcp(host).await.map_err(|error| wrap(ErrorKind::Unavailable, error))?;
    let settings = client.get_connection_info().redis_settings();
    let opened = MultiplexedConnection::new_with_config(settings, stream, untimed(config)).await;
    let (redis, running) = opened.map_err(classify)?;
    crew.serve(severed, running);
    Ok(redis)
}

/// Tries all of the host's addresses at once.
async fn tcp(host: &Host) -> io::Result<TcpStream> {
    let addresses = lookup_host((&*host.name, host.port)).await?;
    let mut attempts: FuturesUnordered<_> = addresses.map(TcpStream::connect).collect();
    let mut failure = io::Error::other("the host has no address");
    while let Some(attempt) = attempts.next().await {
        match attempt {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// A connection's link sets its timeouts.
fn untimed(config: AsyncConnectionConfig) -> AsyncConnectionConfig {
    config.set_connection_timeout(None).set_response_timeout(None)
}

fn client(
    target: &Target,
    credentials: Option<&Credentials>,
    db: u32,
    host: &Host,
) -> Result<Client> {
    let mut settings = RedisConnectionInfo::default()
        .set_protocol(ProtocolVersion::RESP3)
        .set_db(db.into())
        .set_skip_set_lib_name();
    if let Some(Credentials { user, password }) = credentials {
        settings = settings
            .set_username(if user.is_empty() { "default" } else { user })
            .set_password(password);
    }
    let (host, port) = (host.name.clone(), host.port);
    let address = match target.tls {
        None => ConnectionAddr::Tcp(host, port),
        Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
    };
    let info = address.into_connection_info().map_err(classify)?;
    let info = info
        .set_redis_settings(settings)
        .set_tcp_settings(TcpSettings::default().set_nodelay(true));
    let client = match &target.tls {
        #[cfg(feature = "tls")]
        Some(tls) => {
            let pems = tls.load()?;
            let client_tls = pems.identity.map(|(cert, key)| redis::ClientTlsConfig {
                client_cert: cert.into(),
                client_key: key.into(),
            });
            Client::build_with_tls(
                info,
                redis::TlsCertificates { client_tls, root_cert: pems.ca.map(Into::into) },
            )
        }
        _ => Client::open(info),
    };
    client.map_err(classify)
}

pub(crate) async fn query<T: FromRedisValue>(
    mut redis: MultiplexedConnection,
    words: &[&str],
) -> Result<T> {
    redis::Cmd::new().arg(words).query_async(&mut redis).await.map_err(classify)
}

async fn expect_master(scheme: Scheme, redis: &mut MultiplexedConnection) -> Result<()> {
    let hello: HashMap<String, Value> =
        cmd("HELLO").arg(3).query_async(redis).await.map_err(classify)?;
    let says = |field: &str, text: &str| matches!(hello.get(field), Some(Value::BulkString(value)) if value == text.as_bytes());
    let (kind, problem) = if says("mode", "sentinel") {
        (ErrorKind::InvalidInput, "this is a Sentinel; use redis+sentinel://")
    } else if says("mode", "cluster") && scheme != Scheme::RedisCluster {
        (ErrorKind::InvalidInput, "this is a node of a cluster; use redis+cluster://")
    } else if says("role", "replica") {
        (ErrorKind::Unavailable, "this is a read-only replica")
    } else {
        return Ok(());
    };
    Err(Error::new(kind, problem))
}
