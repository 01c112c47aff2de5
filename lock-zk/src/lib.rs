//! lock-any's driver for ZooKeeper. Programs use it through the `lock-any` crate, by URL.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod admin;
mod config;
mod connection;
mod containers;
mod error;
mod joins;
mod keep;
mod known;
mod listing;
mod protocol;
mod queue;
mod session;
mod sweep;
mod tree;

use std::sync::Arc;

use lock_core::{
    Result,
    driver::{Backend, Driver, LockUrl},
};

/// The backend of `zk://` and `zookeeper://` URLs.
#[derive(Clone, Copy, Debug)]
pub struct ZkBackend;

impl Backend for ZkBackend {
    fn schemes(&self) -> &[&str] {
        &["zk", "zookeeper"]
    }

    fn default_port(&self, _scheme: &str) -> Option<u16> {
        Some(2181)
    }

    fn supports_tls(&self) -> bool {
        cfg!(feature = "tls")
    }

    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>> {
        Ok(Box::new(session::ZkDriver(Arc::new(config::Config::new(url)?))))
    }
}
