//! A lock-any backend for a toy [`server`], with URLs such as `toy://host:4000?secret=sesame`.
//!
//! It is the example of `docs/writing-a-driver.md`. Read it in this order:
//!
//! | File | Job |
//! |---|---|
//! | `lib.rs` | the backend, and its client type |
//! | `config.rs` | checks a URL |
//! | `protocol.rs` | what the driver and the server say to each other |
//! | `session.rs` | implements `Driver` and `Session` |
//! | `connection.rs` | carries calls over TCP |
//! | `error.rs` | sorts errors into kinds |

mod config;
mod connection;
mod error;
mod protocol;
pub mod server;
mod session;

use lock_core::{
    Result,
    driver::{Backend, Driver, Engine, LockUrl},
};

/// A client of the toy server. Clones are the same client.
#[derive(Clone, Debug)]
pub struct ToyLock(Engine);

lock_core::wrap_backend!(ToyLock, ToyBackend);

/// The backend of `toy://` URLs, to be given to `lock_any::register`.
#[derive(Clone, Copy, Debug)]
pub struct ToyBackend;

impl Backend for ToyBackend {
    fn schemes(&self) -> &[&str] {
        &["toy"]
    }

    fn settings(&self) -> &[&str] {
        &["secret"]
    }

    fn default_port(&self, _scheme: &str) -> Option<u16> {
        Some(4000)
    }

    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>> {
        Ok(Box::new(session::ToyDriver(config::Config::new(url)?)))
    }
}
