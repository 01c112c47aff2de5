//! One connection to the primary. It uses only simple queries, which any pooler passes on.

use std::{
    slice,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use lock_core::{
    Error, Result,
    driver::{
        Host,
        util::{Endpoint, Link, Reconnector},
    },
    store::SignalWait,
};
use parking_lot::Mutex;
use postgres_protocol::escape::escape_literal;
use tokio_postgres::SimpleQueryMessage;

use super::{
    commits,
    config::Config,
    error::classify,
    prepared::{self, Prepared},
    signals,
    socket::{Dialer, Socket},
    table,
};
use crate::{
    link::{exchange, lock_wait, reconnector},
    protocol::{Reply, Table},
    signals::{Changes, Raised, Wanted},
    statement::Statement,
    store::{Database, Failure},
    waits::{self, Blocking, Waits},
};

/// Has a transaction's commit skip the disk. When one server process crashes, the others restart, and
/// only their closed connections tell of that. A pooler would hide it, so behind one this is left out.
pub(super) const LAZY: &str = "SET LOCAL synchronous_commit = off";
const DURABLE: &str = "SET LOCAL synchronous_commit = on";

pub(super) struct Postgres {
    config: Arc<Config>,
    reconnector: Reconnector<Connection>,
    signals: Wanted,
    waits: Waits,
    /// The connections since the last call of [`Database::has_reconnected`], the one at that time included.
    connections: AtomicU64,
}

struct Connection {
    socket: Socket,
    syncs_to_disk: bool,
    /// Whether no pooler is on the way, so that the connection can keep settings and prepared statements.
    is_direct: bool,
    /// Whether the server also has the very address that was dialled.
    is_at_address: bool,
    prepared: Mutex<Prepared>,
    /// The server's process.
    pid: Option<u64>,
    raised: Raised,
}

impl Postgres {
    pub(super) fn new(config: &Arc<Config>, hosts: &[Host]) -> Self {
        let settings = config.url.settings();
        Self {
            reconnector: reconnector(hosts, settings),
            config: config.clone(),
            signals: Wanted::default(),
            waits: Waits::new(settings),
            connections: AtomicU64::new(0),
        }
    }

    /// Only connects, which cancels the commits that were given up.
    pub(super) async fn connect(&self) {
        let _ = self.reconnector.get(|endpoint| self.open(endpoint)).await;
    }

    async fn open(&self, endpoint: Endpoint) -> Result<Connection> {
        let dialer = Dialer { config: self.config.clone(), endpoint: endpoint.clone() };
        let socket = dialer.log_in().await?;
        // A role that only looks may be read-only by default.
        let is_replica = match self.config.url.settings().read_only {
            true => "CASE WHEN pg_is_in_recovery() THEN 'on' ELSE 'off' END",
            false => "current_setting('transaction_read_only')",
        };
        let is_direct = socket.local.map_or("NULL".to_owned(), |local| {
            prepared::probe(local, endpoint.address(), self.lock_wait())
        });
        let has_signals =
            signals::PROBE.replace('?', &escape_literal(self.config.application_name()));
        let mut probe = format!(
            "SELECT {is_replica}, current_setting('fsync'), {is_direct}, host(inet_server_addr()), \
             pg_backend_pid(), {has_signals}"
        );
        let given_up = self.config.commits.given_up();
        if !given_up.is_empty() {
            probe = format!("{probe}; {}", commits::cancel(&given_up));
        }
        let replies = query(&socket, &probe).await.map_err(|failure| failure.error)?;
        let setting = |at: usize| Some(&**replies.first()?.rows.first()?.get(at)?);
        if setting(0) != Some("off") {
            return Err(Error::unavailable("this is a read-only replica"));
        }
        given_up.iter().for_each(|tag| self.config.commits.end(tag));
        self.connections.fetch_add(1, Relaxed);
        Ok(Connection {
            syncs_to_disk: setting(1) == Some("on"),
            is_direct: setting(2) == Some("t"),
            is_at_address: setting(3) == Some(&endpoint.address().ip().to_string()),
            pid: setting(4).and_then(|pid| pid.parse().ok()),
            raised: Raised::new(setting(5) == Some("t")),
            socket,
            prepared: Mutex::default(),
        })
    }

    fn lock_wait(&self) -> u128 {
        lock_wait(self.config.url.settings()).as_millis().max(1)
    }

    /// Sends `statements` as one request.
    async fn send(
        &self,
        link: &Link<Connection>,
        statements: &[&Statement],
    ) -> Result<Vec<Reply>, Failure> {
        let ((script, is_given), newly_prepared) = if link.is_direct {
            let prepared = link.prepared.lock();
            let (preparing, new) = prepared.plan(statements);
            let given = statements.iter().map(|statement| (prepared.sql(statement), true));
            (given.chain(preparing.into_iter().map(|sql| (sql, false))).unzip(), new)
        } else {
            // A connection has signals only if the server process has read this client's own login.
            let is_unpooled = link.raised.has_signals();
            (in_transactions(statements, self.lock_wait(), is_unpooled), Prepared::default())
        };
        let writes = statements.iter().any(|statement| statement.sql == "COMMIT");
        let tag = if writes { self.config.commits.begin(link.endpoint())? } else { String::new() };
        let outcome = query(&link.socket, &format!("{tag}{}", script.join(";\n"))).await;
        if !outcome.as_ref().is_err_and(Failure::needs_new_connection) {
            self.config.commits.end(&tag);
        }
        if outcome.as_ref().is_err_and(|failure| !failure.needs_new_connection()) {
            query(&link.socket, &link.raised.reset(signals::LOWER_ALL).join(";")).await?;
        }
        let replies = outcome?.into_iter().zip(is_given);
        link.prepared.lock().add(newly_prepared);
        Ok(replies.filter_map(|(reply, is_given)| is_given.then_some(reply)).collect())
    }
}

/// Puts all of `statements` into transactions, so that no default of the server or the role changes what
/// they see, or how long they wait. Also says of each statement in the script whether it was given.
fn in_transactions(
    statements: &[&Statement],
    lock_wait: u128,
    may_be_lazy: bool,
) -> (Vec<String>, Vec<bool>) {
    let (mut script, mut is_open) = (Vec::new(), false);
    for statement in statements {
        if !is_open {
            script.push(("BEGIN ISOLATION LEVEL READ COMMITTED".to_owned(), false));
            script.push((format!("SET LOCAL lock_timeout = {lock_wait}"), false));
        }
        is_open = statement.sql != "COMMIT";
        let is_replaced = statement.sql == "BEGIN" || statement.sql == LAZY && !may_be_lazy;
        let sql =
            if is_replaced { DURABLE.to_owned() } else { statement.with_literals(escape_literal) };
        script.push((sql, true));
    }
    script.extend(is_open.then(|| ("COMMIT".to_owned(), false)));
    script.into_iter().unzip()
}

async fn query(socket: &Socket, script: &str) -> Result<Vec<Reply>, Failure> {
    let (mut replies, mut rows) = (Vec::new(), Vec::<Vec<String>>::new());
    for message in socket.client.simple_query(script).await.map_err(classify)? {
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
        // A wait for signals may be using the connection, and closes it if it times out. So get it after that.
        let _request = self.waits.request().await;
        let link = self.reconnector.get(|endpoint| self.open(endpoint)).await?;
        let request = async {
            let Changes { raise, lower } = link.raised.changes(&self.signals);
            let (raise, lower) = (signals::raise(&raise), signals::lower(&lower));
            let script: Vec<_> = raise.iter().chain(statements).chain(&lower).collect();
            let mut replies = self.send(&link, &script).await?;
            let lowered = lower.and_then(|_| replies.pop());
            let raised = replies.drain(..usize::from(raise.is_some()).min(replies.len())).next();
            // A pooler that the probe has missed.
            if raised.iter().chain(&lowered).any(|reply| reply.number != link.pid) {
                link.raised.do_without();
            }
            Ok(replies)
        };
        exchange(&link, request).await
    }

    async fn find(&self, table: &Table) -> Result<Option<Table>> {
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
        let to = |host| Box::new(Self::new(&self.config, slice::from_ref(host))) as _;
        self.config.hosts.iter().map(to).collect()
    }

    fn warnings(&self) -> Vec<String> {
        let is_unsafe = self.reconnector.current().is_some_and(|link| !link.syncs_to_disk);
        let warning = "fsync is off, so a crash of the server's machine can lose a kept hold";
        Vec::from_iter(is_unsafe.then(|| warning.to_owned()))
    }

    fn has_reconnected(&self) -> bool {
        self.connections.swap(1, Relaxed) > 1
    }

    fn signals(&self) -> &Wanted {
        &self.signals
    }

    fn wait(self: Arc<Self>, ids: &[u64]) -> SignalWait {
        waits::wait(self, ids)
    }
}

#[async_trait]
impl Blocking for Postgres {
    fn waits(&self) -> &Waits {
        &self.waits
    }

    async fn block(&self, ids: &[u64], limit: Duration) -> Option<Vec<u64>> {
        let link = self.reconnector.current().filter(|link| link.raised.has_signals())?;
        let replies = exchange(&link, query(&link.socket, &signals::block(ids, limit))).await;
        // The role may lack the right to PL/pgSQL.
        let replies = replies.inspect_err(|_| link.raised.do_without()).ok()?;
        let id = |row: &Vec<String>| row.first()?.parse().ok().map(i64::cast_unsigned);
        replies.last()?.rows.iter().map(id).collect()
    }
}
