//! A bare connection to any Redis process: a master, a Sentinel or a node of a cluster.

use std::net::SocketAddr;

use lock_core::{
    Error, ErrorKind, Result,
    driver::{Credentials, Tls, util::Endpoint},
};
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, FromRedisValue, IntoConnectionInfo,
    ProtocolVersion, RedisConnectionInfo, RedisFuture,
    aio::MultiplexedConnection,
    io::{AsyncDNSResolver, tcp::TcpSettings},
};
use tokio::net::TcpStream;

use crate::{
    config::Config,
    error::{classify, classify_greeting},
};

/// How to log in.
pub(crate) struct Login<'a> {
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
    /// The connection's own address, if it is plain TCP.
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
    let client = client(endpoint, login, protocol)?;
    // The connection's link sets the timeouts.
    let options = options.set_connection_timeout(None).set_response_timeout(None);
    if login.tls.is_some() || endpoint.host().socket().is_some() {
        let options = options.set_dns_resolver(Resolved(endpoint.address()));
        let redis = client.get_multiplexed_async_connection_with_config(&options).await;
        return Ok(Opened { redis: redis.map_err(classify)?, protocol, local: None });
    }
    // The crate runs a connection in a Tokio task of its own, unless we bring the stream.
    let stream = TcpStream::connect(endpoint.address()).await;
    let stream = stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream));
    let stream = stream.map_err(|error| Error::from_cause(ErrorKind::Unavailable, error))?;
    let (settings, local) =
        (client.get_connection_info().redis_settings(), stream.local_addr().ok());
    let opened = MultiplexedConnection::new_with_config(settings, stream, options).await;
    let (redis, running) = opened.map_err(classify_greeting)?;
    endpoint.spawn(running);
    Ok(Opened { redis, protocol, local })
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

/// Makes the crate connect to one address, while TLS verifies the host's name.
struct Resolved(SocketAddr);

impl AsyncDNSResolver for Resolved {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _host: &'b str,
        _port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async { Ok(Box::new([self.0].into_iter()) as Box<dyn Iterator<Item = _> + Send>) })
    }
}

fn client(endpoint: &Endpoint, login: &Login<'_>, protocol: ProtocolVersion) -> Result<Client> {
    let mut settings =
        RedisConnectionInfo::default().set_protocol(protocol).set_skip_set_lib_name();
    if let Some(Credentials { user, password, .. }) = &login.credentials {
        settings = settings
            .set_username(if user.is_empty() { "default" } else { user })
            .set_password(password);
    }
    let (host, port) = (endpoint.host(), endpoint.host().port);
    let address = match (host.socket(), login.tls) {
        (Some(path), _) => ConnectionAddr::Unix(path.into()),
        (None, None) => ConnectionAddr::Tcp(host.name.clone(), port),
        (None, Some(tls)) => {
            let host = tls.name_of(host).to_owned();
            ConnectionAddr::TcpTls { host, port, insecure: tls.unverified, tls_params: None }
        }
    };
    let info = address.into_connection_info().map_err(classify)?;
    let info = info
        .set_redis_settings(settings)
        .set_tcp_settings(TcpSettings::default().set_nodelay(true));
    let client = match login.tls {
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
