//! lock-any's drivers for PostgreSQL, MySQL and SQLite, a feature each. Programs use them through
//! the `lock-any` crate, by URL.

#![cfg(any(feature = "postgres", feature = "mysql", feature = "sqlite"))]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

#[cfg(all(feature = "sqlite", not(target_os = "linux")))]
compile_error!("the feature `sqlite` needs Linux, for its clock and its file locks");

mod config;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod keys;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod link;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
mod protocol;
mod read_only;
mod recovery;
mod signals;
#[cfg(all(feature = "sqlite", target_os = "linux"))]
mod sqlite;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod ssl_mode;
mod statement;
mod store;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod waits;

#[cfg(feature = "mysql")]
pub use mysql::MySqlBackend;
#[cfg(feature = "postgres")]
pub use postgres::PostgresBackend;
#[cfg(all(feature = "sqlite", target_os = "linux"))]
pub use sqlite::SqliteBackend;
