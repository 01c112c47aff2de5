//! lock-any's driver for Redis and Valkey. Programs use it through the `lock-any` crate, by URL.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod config;
mod connection;
mod error;
mod keys;
mod protocol;
mod queue;
mod read;
mod recovery;
mod rights;
mod script;
mod session;
mod socket;
mod topology;
mod wakeups;
mod warnings;

use std::sync::Arc;

use lock_core::{
    Result,
    driver::{Backend, Driver, LockUrl, UrlShape},
};

/// The backend of `redis://` URLs, and those for Valkey, TLS, Sentinel, Cluster and Unix sockets.
#[derive(Clone, Copy, Debug)]
pub struct RedisBackend;

impl Backend for RedisBackend {
    fn schemes(&self) -> &[&str] {
        &config::SCHEMES
    }

    fn settings(&self) -> &[&str] {
        &config::SETTINGS
    }

    fn url_shape(&self, scheme: &str) -> UrlShape {
        if scheme.ends_with("+unix") { UrlShape::File } else { UrlShape::Hosts }
    }

    fn default_port(&self, scheme: &str) -> Option<u16> {
        Some(if scheme == "redis+sentinel" { 26379 } else { 6379 })
    }

    fn implies_tls(&self, scheme: &str) -> bool {
        matches!(scheme, "rediss" | "valkeys")
    }

    fn supports_tls(&self) -> bool {
        cfg!(feature = "tls")
    }

    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>> {
        Ok(Box::new(session::RedisDriver(Arc::new(config::Config::new(url)?))))
    }
}
