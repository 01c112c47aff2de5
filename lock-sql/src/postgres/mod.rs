//! PostgreSQL.

mod config;
mod connection;
mod error;
mod listen;
mod prepared;
mod probe;
mod table;
#[cfg(feature = "tls")]
mod tls;

use std::sync::Arc;

use lock_core::{
    Result,
    driver::{Backend, Driver, LockUrl, UrlShape},
};

use self::{config::Config, connection::Postgres};
use crate::{
    protocol::{Dialect, Table, raise_on_conflict, set_returning},
    store,
};

static DIALECT: Dialect = Dialect {
    columns: "(name text COLLATE \"C\" PRIMARY KEY, version bigint NOT NULL, written bigint NOT NULL, value text NOT NULL)",
    now: "(date_part('epoch', clock_timestamp()) * 1000000)::bigint",
    greatest: "GREATEST",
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

    fn settings(&self) -> &[&str] {
        config::SETTINGS
    }

    fn url_shape(&self, _scheme: &str) -> UrlShape {
        UrlShape::Database
    }

    fn default_port(&self, _scheme: &str) -> Option<u16> {
        Some(config::PORT)
    }

    fn supports_tls(&self) -> bool {
        cfg!(feature = "tls")
    }

    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>> {
        let begin = vec![
            "BEGIN ISOLATION LEVEL READ COMMITTED".to_owned(),
            // A grant must survive a crash, whatever the server's default is.
            "SET LOCAL synchronous_commit = on".to_owned(),
            // Otherwise requests that were given up would pile up behind someone else's transaction.
            format!("SET LOCAL lock_timeout = {}", url.settings().request_timeout.as_millis()),
        ];
        let table = Table { name: crate::config::table(url, '"')?, dialect: &DIALECT, begin };
        let config = Arc::new(Config::new(url)?);
        Ok(Box::new(store::driver(url.settings(), table, move || Postgres::pair(&config))))
    }
}
