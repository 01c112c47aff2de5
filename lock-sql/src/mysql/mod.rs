//! MySQL and MariaDB.

mod config;
mod connection;
mod error;
mod probe;
mod signals;

use std::sync::{Arc, LazyLock};

use lock_core::{
    Result,
    driver::{Backend, Driver, LockUrl, UrlShape},
};

use self::{config::Config, connection::MySql};
use crate::{
    keys,
    protocol::{Dialect, Table},
    statement::Statement,
    store,
};

/// Binary columns mean the same in every collation.
static DIALECT: Dialect = Dialect {
    columns: "(name VARBINARY(2048) PRIMARY KEY, version BIGINT NOT NULL, written BIGINT NOT NULL, \
              value MEDIUMBLOB NOT NULL) ENGINE = InnoDB ROW_FORMAT = DYNAMIC",
    now: "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
    greatest: "GREATEST",
    find: "INSTR",
    length: "LENGTH",
    concat: |parts| format!("CONCAT({})", parts.join(", ")),
    begin: &["START TRANSACTION"],
    // Only the whole server can be told not to wait for the disk.
    begin_lazily: &["START TRANSACTION"],
    before_reads: |_| None,
    is_server: true,
    keep_existing: "ON DUPLICATE KEY UPDATE version = version",
    raise_existing: |_| "ON DUPLICATE KEY UPDATE version = GREATEST(version, ?)".to_owned(),
    set_and_tell: |table, value, condition| {
        format!("UPDATE {table} SET version = LAST_INSERT_ID({value}) WHERE {condition}")
    },
    // A transaction would end with the table's creation, before it has its first row.
    create: |table| {
        let [create, _] = table.create();
        vec![Statement::plain(format!(
            "{create} SELECT '#0' AS name, 0 AS version, 0 AS written, '' AS value"
        ))]
    },
    probe: probe::PROBE,
};

/// The backend of `mysql://` and `mariadb://` URLs.
#[derive(Clone, Copy, Debug)]
pub struct MySqlBackend;

impl Backend for MySqlBackend {
    fn schemes(&self) -> &[&str] {
        &["mysql", "mariadb"]
    }

    fn has_alias(&self, scheme: &str) -> bool {
        matches!(keys::database_of(scheme), "mysql" | "mariadb" | "mysql2" | "trilogy")
    }

    fn settings(&self) -> &[&str] {
        static SETTINGS: LazyLock<Vec<&str>> = LazyLock::new(|| keys::spellings(keys::MYSQL));
        &SETTINGS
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
        let table =
            Table { name: crate::config::table(url, '`')?, dialect: &DIALECT, search_path: None };
        let config = Arc::new(Config::new(url)?);
        let connect = move || [(); 2].map(|()| MySql::new(&config, &config.hosts));
        Ok(Box::new(store::driver(url.settings(), table, connect)))
    }
}
