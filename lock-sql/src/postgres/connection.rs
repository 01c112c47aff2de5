//! One connection to the primary. It uses only simple queries, which any pooler passes on.

use std::{collections::HashSet, future::poll_fn, io, net::SocketAddr, slice, sync::Arc};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use lock_core::{
    Error, ErrorKind, Result,
    driver::util::{Endpoint, Reconnector},
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_postgres::{AsyncMessage, Client, NoTls, SimpleQueryMessage, config, tls::TlsConnect};

use super::{
    config::Config,
    error::classify,
    listen::{Listeners, notify},
    prepared::{self, Prepared},
    table,
};
use crate::{
    link::{exchange, reconnector},
    protocol::{Reply, Table},
    ssl_mode::SslMode,
    statement::Statement,
    store::{Database, Failure},
};

pub(super) struct Postgres {
    config: Arc<Config>,
    reconnector: Reconnector<Connection>,
    listeners: Arc<Listeners>,
    /// Only the connection for requests listens.
    listens: bool,
}

struct Connection {
    client: Client,
    channels: Mutex<HashSet<String>>,
    syncs_to_disk: bool,
    /// Whether no pooler is on the way, so that the connection can keep prepared statements.
    is_direct: bool,
    /// Whether the server also has the very address that was dialled.
    is_at_address: bool,
    prepared: Mutex<Prepared>,
}

impl Postgres {
    /// One for requests, and one for renewals.
    pub(super) fn pair(config: &Arc<Config>) -> [Self; 2] {
        let listeners = Arc::new(Listeners::new());
        [true, false].map(|listens| Self {
            reconnector: reconnector(&config.hosts, config.url.settings()),
            config: config.clone(),
            listeners: listeners.clone(),
            listens,
        })
    }

    async fn open(&self, endpoint: Endpoint) -> Result<Connection> {
        let (client, local) = self.log_in(&endpoint).await?;
        let probe = format!(
            "SELECT current_setting('transaction_read_only'), current_setting('fsync'), {}, host(inet_server_addr())",
            local.map_or("NULL".to_owned(), |local| prepared::probe(local, endpoint.address()))
        );
        let replies = query(&client, &probe).await.map_err(|failure| failure.error)?;
        let setting = |at: usize| Some(&**replies.first()?.rows.first()?.get(at)?);
        if setting(0) != Some("off") {
            return Err(Error::new(ErrorKind::Unavailable, "this is a read-only replica"));
        }
        Ok(Connection {
            syncs_to_disk: setting(1) == Some("on"),
            is_direct: setting(2) == Some("off"),
            is_at_address: setting(3) == Some(&endpoint.address().ip().to_string()),
            client,
            prepared: Mutex::default(),
            channels: Mutex::default(),
        })
    }

    /// Also returns the connection's own address, if it is over TCP.
    async fn log_in(&self, endpoint: &Endpoint) -> Result<(Client, Option<SocketAddr>)> {
        let (mut login, host) = (self.config.login().await?, endpoint.host());
        let unreachable = |error: io::Error| Error::from_cause(ErrorKind::Unavailable, error);
        login.ssl_mode(config::SslMode::Disable);
        #[cfg(unix)]
        if let Some(folder) = host.socket() {
            let stream =
                tokio::net::UnixStream::connect(folder.join(format!(".s.PGSQL.{}", host.port)))
                    .await;
            return Ok((
                self.start(&login, stream.map_err(unreachable)?, NoTls, endpoint).await?,
                None,
            ));
        }
        let stream = TcpStream::connect(endpoint.address()).await.map_err(unreachable)?;
        stream.set_nodelay(true).map_err(unreachable)?;
        let local = Some(stream.local_addr().map_err(unreachable)?);
        login.ssl_mode(match self.config.ssl_mode {
            SslMode::Disable => config::SslMode::Disable,
            SslMode::Prefer => config::SslMode::Prefer,
            _ => config::SslMode::Require,
        });
        #[cfg(feature = "tls")]
        if self.config.ssl_mode != SslMode::Disable {
            let tls = super::tls::connector(self.config.ssl_mode, &self.config.tls, host)?;
            return Ok((self.start(&login, stream, tls, endpoint).await?, local));
        }
        Ok((self.start(&login, stream, NoTls, endpoint).await?, local))
    }

    async fn start<S, T>(
        &self,
        login: &config::Config,
        stream: S,
        tls: T,
        endpoint: &Endpoint,
    ) -> Result<Client>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        T: TlsConnect<S, Stream: Send + 'static>,
    {
        let connected = login.connect_raw(stream, tls).await;
        let (client, mut connection) = connected.map_err(|error| classify(error).error)?;
        let (listeners, closing) = (self.listens.then(|| self.listeners.clone()), endpoint.clone());
        endpoint.spawn(async move {
            while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                if let (AsyncMessage::Notification(heard), Some(listeners)) = (message, &listeners)
                {
                    listeners.hear(heard.channel());
                }
            }
            closing.close();
        });
        Ok(client)
    }
}

async fn query(client: &Client, script: &str) -> Result<Vec<Reply>, Failure> {
    let (mut replies, mut rows) = (Vec::new(), Vec::<Vec<String>>::new());
    for message in client.simple_query(script).await.map_err(classify)? {
        match message {
            SimpleQueryMessage::Row(row) => {
                let column = |at| row.try_get(at).ok().flatten().unwrap_or_default().to_owned();
                rows.push((0..row.len()).map(column).collect());
            }
            SimpleQueryMessage::CommandComplete(affected) => {
                replies.push(Reply::of_rows(affected, std::mem::take(&mut rows)));
            }
            _ => {}
        }
    }
    Ok(replies)
}

#[async_trait]
impl Database for Postgres {
    async fn run(&self, statements: &[Statement]) -> Result<Vec<Reply>, Failure> {
        let link = self.reconnector.get(|endpoint| self.open(endpoint)).await?;
        let _in_flight = (self.listens && !link.is_direct).then(|| self.listeners.begin_request());
        let further = if self.listens {
            self.listeners.changes(&mut link.channels.lock())
        } else {
            Vec::from_iter(self.listeners.probe())
        };
        let (script, newly_prepared) = {
            let prepared = link.prepared.lock();
            let (preparing, new) = prepared.plan(if link.is_direct { statements } else { &[] });
            let mut script: Vec<_> =
                statements.iter().map(|statement| prepared.sql(statement)).collect();
            script.extend(preparing.into_iter().chain(further.iter().cloned()));
            (script.join(";\n"), new)
        };
        let request = async {
            let outcome = query(&link.client, &script).await;
            if outcome.as_ref().is_err_and(|failure| failure.error.kind() != ErrorKind::Unavailable)
            {
                query(&link.client, "ROLLBACK").await?;
            }
            outcome
        };
        let replies = exchange(&link, request).await?;
        link.prepared.lock().add(newly_prepared);
        if self.listens && !further.is_empty() {
            self.listeners.listening();
        }
        Ok(replies)
    }

    async fn find(&self, table: &Table) -> Result<Table> {
        table::find(self, table).await
    }

    fn disconnect(&self) {
        self.reconnector.current().inspect(|link| link.endpoint().close());
    }

    /// Each costs the server a process, so without a proxy it is enough to look the name up.
    async fn new_connections(&self) -> Vec<Box<dyn Database>> {
        if let (Some(link), [_]) = (self.reconnector.current(), &self.config.hosts[..])
            && link.is_direct
            && link.is_at_address
            && link.endpoint().is_only_address().await
        {
            return Vec::new();
        }
        let to = |host| {
            let reconnector = reconnector(slice::from_ref(host), self.config.url.settings());
            let (config, listeners) = (self.config.clone(), Arc::new(Listeners::new()));
            Box::new(Self { config, reconnector, listeners, listens: false }) as _
        };
        self.config.hosts.iter().map(to).collect()
    }

    fn warnings(&self) -> Vec<String> {
        let is_unsafe = self.reconnector.current().is_some_and(|link| !link.syncs_to_disk);
        let warning = "fsync is off, so a crash of the server's machine can lose a kept hold";
        Vec::from_iter(is_unsafe.then(|| warning.to_owned()))
    }

    fn hints(&self, key: &str) -> BoxStream<'static, ()> {
        self.listeners.subscribe(key)
    }

    /// A transaction that notifies takes a lock that all others share, until it has committed. So
    /// this one writes nothing, and does not wait for the disk.
    async fn announce(&self, key: &str) {
        let _ = self.run(&[Statement::plain(notify(key))]).await;
    }
}
