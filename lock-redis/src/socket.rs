//! A bare connection to any Redis process: a master, a Sentinel or a node of a cluster.

use std::{io, net::SocketAddr};

use lock_core::{
    Error, ErrorKind, Result,
    driver::{Credentials, Tls, util::Endpoint},
};
use redis::{
    AsyncConnectionConfig, FromRedisValue, ProtocolVersion, RedisConnectionInfo,
    aio::MultiplexedConnection,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use crate::{
    config::Config,
    error::{classify, classify_greeting},
};

/// How to log in.
pub(crate) struct Login<'a> {
    #[cfg_attr(not(feature = "tls"), expect(dead_code))]
    tls: Option<&'a Tls>,
    credentials: Option<Credentials>,
    db: u32,
}

impl<'a> Login<'a> {
    /// For a server with data, with the password as it is now.
    pub(crate) async fn current(config: &'a Config, db: u32) -> Result<Self> {
        Ok(Self { tls: config.url.tls(), credentials: config.url.current_credentials().await?, db })
    }

    pub(crate) fn of_sentinel(config: &'a Config, credentials: Option<Credentials>) -> Self {
        Self { tls: config.url.tls(), credentials, db: 0 }
    }
}

pub(crate) struct Opened {
    pub(crate) redis: MultiplexedConnection,
    pub(crate) protocol: ProtocolVersion,
    /// The connection's own address, if it is over TCP.
    pub(crate) local: Option<SocketAddr>,
}

/// A connection that needs no pushed messages.
pub(crate) async fn open(endpoint: &Endpoint, login: &Login<'_>) -> Result<MultiplexedConnection> {
    Ok(open_with(endpoint, login, AsyncConnectionConfig::new()).await?.redis)
}

/// Speaks RESP3, with `options`; or RESP2, without them, if the server has no `HELLO`.
pub(crate) async fn open_with(
    endpoint: &Endpoint,
    login: &Login<'_>,
    options: AsyncConnectionConfig,
) -> Result<Opened> {
    let (resp2, resp3) = (ProtocolVersion::RESP2, ProtocolVersion::RESP3);
    let opened = match connect(endpoint, login, resp3, options).await {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            connect(endpoint, login, resp2, AsyncConnectionConfig::new()).await?
        }
        connected => connected?,
    };
    // The crate would do this too, but drop the code of a refusal, such as BUSY.
    if login.db != 0 {
        query::<()>(opened.redis.clone(), &["SELECT", &login.db.to_string()]).await?;
    }
    Ok(opened)
}

async fn connect(
    endpoint: &Endpoint,
    login: &Login<'_>,
    protocol: ProtocolVersion,
    options: AsyncConnectionConfig,
) -> Result<Opened> {
    let mut settings =
        RedisConnectionInfo::default().set_protocol(protocol).set_skip_set_lib_name();
    if let Some(Credentials { user, password, .. }) = &login.credentials {
        settings = settings
            .set_username(if user.is_empty() { "default" } else { user })
            .set_password(password);
    }
    // The connection's link sets the timeouts.
    let options = options.set_connection_timeout(None).set_response_timeout(None);
    let unreachable = |error: io::Error| Error::from_cause(ErrorKind::Unavailable, error);
    #[cfg(unix)]
    if let Some(path) = endpoint.host().socket() {
        let stream = tokio::net::UnixStream::connect(path).await.map_err(unreachable)?;
        return Ok(Opened {
            redis: greet(endpoint, stream, &settings, options).await?,
            protocol,
            local: None,
        });
    }
    let stream = TcpStream::connect(endpoint.address()).await.map_err(unreachable)?;
    stream.set_nodelay(true).map_err(unreachable)?;
    let local = stream.local_addr().ok();
    #[cfg(feature = "tls")]
    if let Some(tls) = login.tls {
        let stream = tls.connect(endpoint.host(), stream, &[]).await?;
        return Ok(Opened {
            redis: greet(endpoint, stream, &settings, options).await?,
            protocol,
            local,
        });
    }
    Ok(Opened { redis: greet(endpoint, stream, &settings, options).await?, protocol, local })
}

async fn greet(
    endpoint: &Endpoint,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    settings: &RedisConnectionInfo,
    options: AsyncConnectionConfig,
) -> Result<MultiplexedConnection> {
    let opened = MultiplexedConnection::new_with_config(settings, stream, options).await;
    let (redis, running) = opened.map_err(classify_greeting)?;
    endpoint.spawn(running);
    Ok(redis)
}

pub(crate) async fn query<T: FromRedisValue>(
    mut redis: MultiplexedConnection,
    words: &[&str],
) -> Result<T> {
    redis::Cmd::new().arg(words).query_async(&mut redis).await.map_err(classify)
}

/// The value of `name` in a reply to `INFO`.
pub(crate) fn info_field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}
