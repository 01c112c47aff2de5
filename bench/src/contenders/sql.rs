//! Each database's own lock, and the floor of an insert and a delete, each committed. Both use
//! prepared statements, and a pool of ten connections.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use mysql_async::prelude::Queryable;
use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    task::spawn_blocking,
};
use tokio_postgres::{NoTls, Statement};

use super::{Client, Cloning, Contender, Locker};
use crate::target::{Scheme, Target};

const CREATE: &str = "CREATE TABLE IF NOT EXISTS floor (name VARCHAR(200) PRIMARY KEY)";

pub(super) async fn connect(contender: Contender, target: &Target) -> Box<dyn Client> {
    let is_floor = contender == Contender::Floor;
    let statements = match (target.scheme, is_floor) {
        (Scheme::Postgres, true) => {
            ["INSERT INTO floor VALUES ($1)", "DELETE FROM floor WHERE name = $1"]
        }
        (_, true) => ["INSERT INTO floor VALUES (?)", "DELETE FROM floor WHERE name = ?"],
        (Scheme::Postgres, false) => {
            ["SELECT pg_advisory_lock(hashtext($1))", "SELECT pg_advisory_unlock(hashtext($1))"]
        }
        (Scheme::MySql, false) => ["SELECT GET_LOCK(?, 600)", "SELECT RELEASE_LOCK(?)"],
        (_, false) => ["BEGIN IMMEDIATE", "COMMIT"],
    };
    let url = target
        .url
        .to_string()
        .replace("://", if target.scheme == Scheme::Sqlite { "://" } else { "://admin@" });
    // A file has one writer at a time, so more connections would only make its floor wait and retry.
    let size = if target.scheme == Scheme::Sqlite && is_floor { 1 } else { 10 };
    let mut idle = Vec::new();
    for _ in 0..size {
        idle.push(Connection::open(target.scheme, &url, statements).await);
    }
    let pool =
        Arc::new(Pool { idle: Mutex::new(idle), free: Arc::new(Semaphore::new(size)), statements });
    Box::new(Cloning(move || Pooled {
        pool: pool.clone(),
        is_floor,
        name: String::new(),
        kept: None,
    }))
}

struct Pool {
    idle: Mutex<Vec<Connection>>,
    free: Arc<Semaphore>,
    /// To lock, and to unlock.
    statements: [&'static str; 2],
}

enum Connection {
    Postgres(tokio_postgres::Client, [Statement; 2]),
    MySql(mysql_async::Conn),
    Sqlite(rusqlite::Connection),
}

impl Connection {
    async fn open(scheme: Scheme, url: &str, [lock, unlock]: [&str; 2]) -> Self {
        match scheme {
            Scheme::Postgres => {
                let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
                tokio::spawn(connection);
                client.batch_execute(CREATE).await.unwrap();
                let statements =
                    [client.prepare(lock).await.unwrap(), client.prepare(unlock).await.unwrap()];
                Self::Postgres(client, statements)
            }
            Scheme::MySql => {
                let mut conn = mysql_async::Conn::from_url(format!("{url}?prefer_socket=false"))
                    .await
                    .unwrap();
                conn.query_drop(CREATE).await.unwrap();
                Self::MySql(conn)
            }
            _ => {
                let db =
                    rusqlite::Connection::open(url.replace("sqlite://", "") + ".peer").unwrap();
                db.busy_timeout(Duration::from_secs(600)).unwrap();
                db.execute_batch(&format!(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; {CREATE}"
                ))
                .unwrap();
                Self::Sqlite(db)
            }
        }
    }

    async fn run(mut self, which: usize, sql: &'static str, name: String) -> Self {
        match &mut self {
            Self::Postgres(client, statements) => {
                client.execute(&statements[which], &[&name]).await.unwrap();
            }
            Self::MySql(conn) => conn.exec_drop(sql, (name,)).await.unwrap(),
            Self::Sqlite(_) => {
                let run = move || {
                    if let Self::Sqlite(db) = &self {
                        let mut statement = db.prepare_cached(sql).unwrap();
                        let parameters = std::iter::repeat_n(name, statement.parameter_count());
                        statement.execute(rusqlite::params_from_iter(parameters)).unwrap();
                    }
                    self
                };
                return spawn_blocking(run).await.unwrap();
            }
        }
        self
    }
}

struct Pooled {
    pool: Arc<Pool>,
    is_floor: bool,
    name: String,
    /// A database's lock belongs to its connection.
    kept: Option<(Connection, OwnedSemaphorePermit)>,
}

impl Pooled {
    async fn run(&mut self, which: usize, keep_connection: bool) {
        let (connection, permit) = match self.kept.take() {
            Some(kept) => kept,
            None => {
                let permit = self.pool.free.clone().acquire_owned().await.unwrap();
                (self.pool.idle.lock().await.pop().unwrap(), permit)
            }
        };
        let connection =
            connection.run(which, self.pool.statements[which], self.name.clone()).await;
        if keep_connection {
            self.kept = Some((connection, permit));
        } else {
            self.pool.idle.lock().await.push(connection);
        }
    }
}

#[async_trait]
impl Locker for Pooled {
    async fn lock(&mut self, name: &str) {
        self.name = name.to_owned();
        self.run(0, !self.is_floor).await;
    }

    async fn unlock(&mut self) {
        self.run(1, false).await;
    }
}
