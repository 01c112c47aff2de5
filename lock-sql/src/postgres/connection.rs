//! One connection to the primary. It uses only simple queries, which any pooler passes on.

use std::{collections::HashSet, slice, sync::Arc};

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use lock_core::{
    Error, Result,
    driver::util::{Endpoint, Reconnector},
};
use parking_lot::Mutex;
use tokio_postgres::SimpleQueryMessage;

use super::{
    commits,
    config::Config,
    error::classify,
    listen::{Listeners, notify},
    prepared::{self, Prepared},
    socket::{Dialer, Socket},
    table,
};
use crate::{
    link::{exchange, lock_wait, reconnector},
    protocol::{Reply, Table},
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
    socket: Socket,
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

    /// Only connects, which cancels the commits that were given up.
    pub(super) async fn connect(&self) {
        let _ = self.reconnector.get(|endpoint| self.open(endpoint)).await;
    }

    async fn open(&self, endpoint: Endpoint) -> Result<Connection> {
        let (config, listeners) =
            (self.config.clone(), self.listens.then(|| self.listeners.clone()));
        let socket = Dialer { config, endpoint: endpoint.clone(), listeners }.log_in().await?;
        // A role that only looks may be read-only by default.
        let is_replica = match self.config.url.settings().read_only {
            true => "CASE WHEN pg_is_in_recovery() THEN 'on' ELSE 'off' END",
            false => "current_setting('transaction_read_only')",
        };
        let mut probe = format!(
            "SELECT {is_replica}, current_setting('fsync'), {}, host(inet_server_addr())",
            socket
                .local
                .map_or("NULL".to_owned(), |local| prepared::probe(local, endpoint.address()))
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
        Ok(Connection {
            syncs_to_disk: setting(1) == Some("on"),
            is_direct: setting(2) == Some("off"),
            is_at_address: setting(3) == Some(&endpoint.address().ip().to_string()),
            socket,
            prepared: Mutex::default(),
            channels: Mutex::default(),
        })
    }
}

/// Puts all of `statements` into transactions, so that no default of the server or the role changes what
/// they see, or how long they wait. Also says of each statement in the script whether it was given.
fn in_transactions(statements: Vec<String>, config: &Config) -> (String, Vec<bool>) {
    let wait = lock_wait(config.url.settings()).as_millis().max(1);
    let begin = [
        "BEGIN ISOLATION LEVEL READ COMMITTED".to_owned(),
        format!("SET LOCAL lock_timeout = {wait}"),
    ];
    let (mut script, mut is_open) = (Vec::new(), false);
    for statement in statements {
        if !is_open {
            script.extend(begin.iter().map(|sql| (sql.clone(), false)));
        }
        is_open = statement != "COMMIT";
        script.push((statement, true));
    }
    script.extend(is_open.then(|| ("COMMIT".to_owned(), false)));
    let (script, is_given): (Vec<_>, _) = script.into_iter().unzip();
    (script.join(";\n"), is_given)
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
        let link = self.reconnector.get(|endpoint| self.open(endpoint)).await?;
        let _in_flight = (self.listens && !link.is_direct).then(|| self.listeners.begin_request());
        let (channels, further) = if self.listens {
            self.listeners.changes(&link.channels.lock())
        } else {
            (HashSet::new(), Vec::from_iter(self.listeners.probe()))
        };
        let ((script, is_given), newly_prepared) = {
            let prepared = link.prepared.lock();
            let (preparing, new) = prepared.plan(if link.is_direct { statements } else { &[] });
            let mut script: Vec<_> =
                statements.iter().map(|statement| prepared.sql(statement)).collect();
            script.extend(preparing.into_iter().chain(further.iter().cloned()));
            (in_transactions(script, &self.config), new)
        };
        let writes = statements.iter().any(|statement| statement.sql == "COMMIT");
        let tag = if writes { self.config.commits.begin(link.endpoint())? } else { String::new() };
        let request = async {
            let outcome = query(&link.socket, &format!("{tag}{script}")).await;
            if !outcome.as_ref().is_err_and(Failure::needs_new_connection) {
                self.config.commits.end(&tag);
            }
            if outcome.as_ref().is_err_and(|failure| !failure.needs_new_connection()) {
                query(&link.socket, "ROLLBACK").await?;
            }
            outcome
        };
        let replies = exchange(&link, request).await;
        if replies.is_err() && !self.listens && !further.is_empty() {
            self.listeners.probe_failed();
        }
        let replies = replies?;
        link.prepared.lock().add(newly_prepared);
        if self.listens && !further.is_empty() {
            // Only now, since a script that fails takes its LISTEN back.
            *link.channels.lock() = channels;
            self.listeners.listening();
        }
        let replies = replies.into_iter().zip(is_given);
        Ok(replies.filter_map(|(reply, is_given)| is_given.then_some(reply)).collect())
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
