//! One connection to the primary.

use std::{slice, sync::Arc, time::Duration};

use async_trait::async_trait;
use lock_core::{
    Error, Result,
    driver::{
        Host,
        util::{Endpoint, Reconnector},
    },
    store::SignalWait,
};
use mysql_async::{Conn, DriverError, OptsBuilder, Row, Value, prelude::Queryable};
use tokio::sync::Mutex;

use super::{config::Config, error::classify, signals};
use crate::{
    link::{exchange, lock_wait, reconnector},
    protocol::Reply,
    signals::{Changes, Raised, Wanted},
    ssl_mode::SslMode,
    statement::Statement,
    store::{Database, Failure},
    waits::{self, Blocking, Waits},
};

pub(super) struct MySql {
    config: Arc<Config>,
    reconnector: Reconnector<Connection>,
    signals: Wanted,
    waits: Waits,
}

struct Connection {
    conn: Mutex<Conn>,
    flushes_commits: bool,
    is_mariadb: bool,
    raised: Raised,
}

impl MySql {
    pub(super) fn new(config: &Arc<Config>, hosts: &[Host]) -> Self {
        let settings = config.url.settings();
        Self {
            reconnector: reconnector(hosts, settings),
            config: config.clone(),
            signals: Wanted::default(),
            waits: Waits::new(settings),
        }
    }

    async fn open(&self, endpoint: Endpoint) -> Result<Connection> {
        let mut conn = self.log_in(&endpoint).await?;
        let wait = lock_wait(self.config.url.settings()).as_secs().max(1);
        // Each undoes a server default that would leave a transaction open, hide rows, shift times, or have
        // requests that were given up pile up behind someone else's transaction.
        let set_up = [
            format!(
                "SET SESSION autocommit = 1, completion_type = 0, sql_select_limit = {}, time_zone = '+00:00', \
                 innodb_lock_wait_timeout = {wait}, lock_wait_timeout = {wait}",
                u64::MAX
            ),
            "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED".to_owned(),
            "SELECT @@read_only, @@innodb_read_only, @@innodb_flush_log_at_trx_commit, VERSION()"
                .to_owned(),
        ];
        let replies = query(&mut conn, &set_up).await.map_err(|error| classify(error).error)?;
        let setting = |at: usize| Some(&**replies.last()?.rows.first()?.get(at)?);
        if ![0, 1].iter().all(|at| matches!(setting(*at), Some("0" | "OFF"))) {
            return Err(Error::unavailable("this is a read-only replica"));
        }
        let has_signals = conn.query_drop(signals::PROBE).await.is_ok();
        Ok(Connection {
            is_mariadb: setting(3).is_some_and(|version| version.contains("MariaDB")),
            raised: Raised::new(has_signals),
            flushes_commits: !matches!(setting(2), Some("0" | "2")),
            conn: Mutex::new(conn),
        })
    }

    async fn log_in(&self, endpoint: &Endpoint) -> Result<Conn> {
        let (config, host) = (&*self.config, endpoint.host());
        let (user, password) =
            config.url.current_credentials().await?.map(|c| (c.user, c.password)).unzip();
        // Given these two, the crate does not ask the server for them.
        let plain = OptsBuilder::default()
            .max_allowed_packet(Some(1 << 30))
            .wait_timeout(Some(28_800))
            .prefer_socket(false)
            .ip_or_hostname(&host.name)
            .resolved_ips(Some([endpoint.address().ip()]))
            .tcp_port(host.port)
            .socket(host.socket().map(|_| &host.name))
            .user(user.filter(|user| !user.is_empty()).or(Some("root".to_owned())))
            .pass(password)
            .db_name(config.database.clone());
        let may_be_plain = config.ssl_mode == SslMode::Prefer;
        let connected = match Conn::new(with_tls(plain.clone(), config, endpoint)?).await {
            Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                if may_be_plain =>
            {
                Conn::new(plain).await
            }
            connected => connected,
        };
        connected.map_err(|error| classify(error).error)
    }
}

#[cfg(feature = "tls")]
fn with_tls(options: OptsBuilder, config: &Config, endpoint: &Endpoint) -> Result<OptsBuilder> {
    use mysql_async::{ClientIdentity, SslOpts};

    let (mode, host) = (config.ssl_mode, endpoint.host());
    if mode == SslMode::Disable || host.socket().is_some() {
        return Ok(options);
    }
    let pems = config.tls.load()?;
    let has_own_roots = pems.ca.is_some();
    let roots = match pems.ca {
        Some(ca) => vec![ca.into_bytes()],
        None if mode >= SslMode::VerifyCa => {
            let system = rustls_native_certs::load_native_certs().certs;
            system.iter().map(|certificate| certificate.to_vec()).collect()
        }
        None => Vec::new(),
    };
    let identity = |(cert, key): (String, String)| {
        ClientIdentity::new(cert.into_bytes().into(), key.into_bytes().into())
    };
    let tls = SslOpts::default()
        .with_root_certs(roots.into_iter().map(Into::into).collect())
        .with_disable_built_in_roots(has_own_roots)
        .with_client_identity(pems.identity.map(identity))
        .with_danger_accept_invalid_certs(mode < SslMode::VerifyCa)
        .with_danger_skip_domain_validation(mode < SslMode::VerifyFull)
        .with_danger_tls_hostname_override(Some(config.tls.name_of(host).to_owned()));
    // Cloud tokens are sent as they are, so only to a server that has proven who it is.
    Ok(options.ssl_opts(tls).enable_cleartext_plugin(mode >= SslMode::VerifyCa))
}

#[cfg(not(feature = "tls"))]
fn with_tls(options: OptsBuilder, _: &Config, _: &Endpoint) -> Result<OptsBuilder> {
    Ok(options)
}

/// A hexadecimal literal means the same in every character set and `sql_mode`.
fn quote(text: &str) -> String {
    format!("X'{}'", hex::encode(text))
}

async fn query(conn: &mut Conn, statements: &[String]) -> mysql_async::Result<Vec<Reply>> {
    let text = |value| match value {
        Value::Bytes(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        _ => String::new(),
    };
    let mut results = conn.query_iter(statements.join(";\n")).await?;
    let mut replies = Vec::with_capacity(statements.len());
    for _ in statements {
        let (affected, number) = (results.affected_rows(), results.last_insert_id());
        let rows: Vec<Row> = results.collect().await?;
        let rows =
            rows.into_iter().map(|row| row.unwrap().into_iter().map(text).collect()).collect();
        replies.push(Reply { affected, number, rows });
    }
    results.drop_result().await?;
    Ok(replies)
}

#[async_trait]
impl Database for MySql {
    async fn run(&self, statements: &[Statement]) -> Result<Vec<Reply>, Failure> {
        // A wait for signals may be using the connection, and closes it if it times out. So get it after that.
        let _request = self.waits.request().await;
        let link = self.reconnector.get(|endpoint| self.open(endpoint)).await?;
        let request = async {
            let Changes { raise, lower } = link.raised.changes(&self.signals);
            let mut script = Vec::from_iter(signals::raise(&raise));
            let first = script.len();
            script.extend(statements.iter().map(|statement| statement.with_literals(quote)));
            script.extend(signals::lower(&lower));

            let conn = &mut *link.conn.lock().await;
            let outcome = query(conn, &script).await;
            // A statement that fails ends the script, but not always its transaction.
            if matches!(outcome, Err(mysql_async::Error::Server(_))) {
                query(conn, &link.raised.reset(signals::LOWER_ALL)).await.map_err(classify)?;
            }
            Ok(outcome.map_err(classify)?.into_iter().skip(first).take(statements.len()).collect())
        };
        exchange(&link, request).await
    }

    fn disconnect(&self) {
        self.reconnector.current().inspect(|link| link.endpoint().close());
    }

    async fn new_connections(&self) -> Vec<Box<dyn Database>> {
        let to = |host| Box::new(Self::new(&self.config, slice::from_ref(host))) as _;
        self.config.hosts.iter().map(to).collect()
    }

    fn signals(&self) -> &Wanted {
        &self.signals
    }

    fn wait(self: Arc<Self>, ids: &[u64]) -> SignalWait {
        waits::wait(self, ids)
    }

    fn warnings(&self) -> Vec<String> {
        let is_unsafe = self.reconnector.current().is_some_and(|link| !link.flushes_commits);
        let warning = "innodb_flush_log_at_trx_commit is not 1, so a crash of the server can lose a kept hold";
        Vec::from_iter(is_unsafe.then(|| warning.to_owned()))
    }
}

#[async_trait]
impl Blocking for MySql {
    fn waits(&self) -> &Waits {
        &self.waits
    }

    async fn block(&self, ids: &[u64], limit: Duration) -> Option<Vec<u64>> {
        let link = self.reconnector.current().filter(|link| link.raised.has_signals())?;
        let request = async {
            let conn = &mut *link.conn.lock().await;
            match query(conn, &signals::block(ids, limit, link.is_mariadb)).await {
                Err(mysql_async::Error::Server(refusal)) => {
                    conn.query_drop(signals::LOWER_ALL).await.map_err(classify)?;
                    Ok(Err(refusal.code))
                }
                outcome => outcome.map(Ok).map_err(classify),
            }
        };
        let replies = match exchange(&link, request).await.ok()? {
            Ok(replies) => replies,
            Err(code) => return (code == signals::TIMED_OUT).then(Vec::new),
        };
        let answers = ids.iter().zip(replies.last()?.rows.first()?);
        Some(answers.filter(|(_, answer)| *answer != "0").map(|(id, _)| *id).collect())
    }
}
