//! A lock-any backend for a toy [`server`], with URLs such as `toy://host:4000?secret=sesame`.
//!
//! It is the example of `docs/maintainers/writing-a-driver.md`. The client is this file and `driver.rs`.
//! `protocol.rs` is what it shares with the server.

mod driver;
mod protocol;
pub mod server;

use lock_core::driver::{Backend, Driver, Engine, LockUrl};
use lock_core::{Error, Result};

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
        if url.hosts().len() > 1 || url.credentials().is_some() || !url.segments().is_empty() {
            return Err(Error::invalid("it takes one host, and no user or path; use ?secret="));
        }
        Ok(Box::new(driver::ToyDriver(url.clone())))
    }
}
