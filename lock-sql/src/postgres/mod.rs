//! PostgreSQL.

mod commits;
mod config;
mod connection;
mod error;
mod password_file;
mod prepared;
mod probe;
mod service_file;
mod signals;
mod socket;
mod table;
#[cfg(feature = "tls")]
mod tls;

use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use lock_core::{
    Result,
    driver::{Backend, Driver, LockUrl, Session, UrlShape},
    store::StoreDriver,
};

use self::{config::Config, connection::Postgres};
use crate::{
    keys,
    protocol::{Dialect, Table, concat_by_bars, raise_on_conflict, set_returning},
    store,
};

static DIALECT: Dialect = Dialect {
    columns: "(name text COLLATE \"C\" PRIMARY KEY, version bigint NOT NULL, written bigint NOT NULL, value text NOT NULL)",
    now: "(date_part('epoch', clock_timestamp()) * 1000000)::bigint",
    greatest: "GREATEST",
    find: "strpos",
    length: "octet_length",
    concat: concat_by_bars,
    // The connection sets the isolation level and `synchronous_commit`, for its session or with each `BEGIN`.
    begin: &["BEGIN"],
    begin_lazily: &["BEGIN", connection::LAZY],
    // `EXECUTE` takes a read's snapshot before it waits for the table. To such a snapshot, a table that
    // `ALTER TABLE` has just rewritten is empty, and every session looks dead.
    before_reads: |table| Some(format!("LOCK {table} IN ACCESS SHARE MODE")),
    is_server: true,
    keep_existing: "ON CONFLICT (name) DO NOTHING",
    raise_existing: raise_on_conflict,
    set_and_tell: set_returning,
    create: table::create,
    probe: probe::PROBE,
};

/// The backend of `postgres://` and `postgresql://` URLs.
#[derive(Clone, Copy, Debug)]
pub struct PostgresBackend;

impl Backend for PostgresBackend {
    fn schemes(&self) -> &[&str] {
        &["postgres", "postgresql"]
    }

    fn has_alias(&self, scheme: &str) -> bool {
        matches!(keys::database_of(scheme), "postgres" | "postgresql" | "postgis" | "pgsql")
    }

    fn settings(&self) -> &[&str] {
        static SETTINGS: LazyLock<Vec<&str>> = LazyLock::new(|| keys::spellings(keys::POSTGRES));
        &SETTINGS
    }

    fn url_shape(&self, _scheme: &str) -> UrlShape {
        UrlShape::Database
    }

    fn supports_tls(&self) -> bool {
        cfg!(feature = "tls")
    }

    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>> {
        let (name, config) = (crate::config::table(url, '"')?, Arc::new(Config::new(url)?));
        let table = Table { name, dialect: &DIALECT, search_path: config.search_path() };
        let for_sessions = config.clone();
        let connect = move || [(); 2].map(|()| Postgres::new(&for_sessions, &for_sessions.hosts));
        let store = store::driver(url.settings(), table, connect);
        Ok(Box::new(PostgresDriver { store, config }))
    }
}

struct PostgresDriver {
    store: StoreDriver,
    config: Arc<Config>,
}

#[async_trait]
impl Driver for PostgresDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        self.store.open().await
    }

    fn can_keep(&self) -> bool {
        self.store.can_keep()
    }

    async fn shut_down(&self) {
        if self.config.commits.shut_down() {
            Postgres::new(&self.config, &self.config.hosts).connect().await;
        }
    }
}
