//! SQLite, for the processes of one host.

mod claim;
mod clock;
mod connection;
mod error;
mod location;
mod read_only;
mod signals;

use std::{path, sync::Arc};

use lock_core::{
    Error, ErrorKind, Result,
    driver::{Backend, Driver, LockUrl, UrlShape, util::Timeouts},
};

use self::connection::{Config, Sqlite};
use crate::{
    config::table,
    protocol::{Dialect, Table, concat_by_bars, raise_on_conflict, set_returning},
    recovery::{Description, Probe},
    statement::Statement,
    store,
};

static DIALECT: Dialect = Dialect {
    columns: "(name TEXT PRIMARY KEY, version INTEGER NOT NULL, written INTEGER NOT NULL, value TEXT NOT NULL) WITHOUT ROWID",
    // The connection binds it.
    now: ":now",
    greatest: "MAX",
    find: "instr",
    length: "length",
    concat: concat_by_bars,
    begin: &["PRAGMA synchronous = FULL", "BEGIN IMMEDIATE"],
    begin_lazily: &[connection::LAZY, "BEGIN IMMEDIATE"],
    before_reads: |_| None,
    is_server: false,
    keep_existing: "ON CONFLICT (name) DO NOTHING",
    raise_existing: raise_on_conflict,
    set_and_tell: set_returning,
    create: |table| table.transaction(table.create().map(Statement::plain)),
    // There is no server, so only an emptied table is to be noticed.
    probe: Probe {
        one_row: |list| format!("SELECT {list}"),
        stamp: "''",
        is_read_only: "0",
        seal: "0",
        is_sealed: "TRUE",
        describe: |_| Vec::new(),
        description: |_| Some(Description::default()),
    },
};

/// The backend of `sqlite://` URLs.
#[derive(Clone, Copy, Debug)]
pub struct SqliteBackend;

impl Backend for SqliteBackend {
    fn schemes(&self) -> &[&str] {
        &["sqlite"]
    }

    /// `cache` has no effect here.
    fn settings(&self) -> &[&str] {
        &["table", "mode", "cache"]
    }

    fn url_shape(&self, _scheme: &str) -> UrlShape {
        UrlShape::File
    }

    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>> {
        if url.credentials().is_some() || url.tls().is_some() {
            return Err(Error::invalid("a file takes neither credentials nor TLS"));
        }
        let may_create = match (url.path().trim_start_matches('/'), url.setting("mode")) {
            ("", _) => return Err(Error::invalid("name a file, as in sqlite:///var/lib/locks.db")),
            (":memory:", _) | (_, Some("memory")) => {
                return Err(Error::invalid(
                    "a database in memory would exclude nobody; name a file, or use memory://",
                ));
            }
            (_, None | Some("rwc")) => true,
            (_, Some("rw")) => false,
            _ => return Err(Error::invalid("mode is rw or rwc, since a lock must write")),
        };
        let table = Table { name: table(url, '"')?, dialect: &DIALECT, search_path: None };
        let settings = url.settings();
        let config = Arc::new(Config {
            // So that a later change of directory does not change the file.
            path: path::absolute(url.path())
                .map_err(|error| Error::from_cause(ErrorKind::InvalidInput, error))?,
            typed_path: url.path().into(),
            may_create,
            is_read_only: settings.read_only,
            table: table.clone(),
            timeouts: Timeouts::new(settings, settings.ttl),
        });
        let driver = store::driver(settings, table, move || [Sqlite::start(config.clone())]);
        Ok(Box::new(driver.with_monotonic_clock()))
    }
}
