//! lock-any's driver for etcd. Most programs use it through the `lock-any` crate, by URL.
//!
//! ```no_run
//! use lock_core::DistributedLockExt;
//!
//! # async fn example() -> lock_core::Result<()> {
//! let locks = lock_etcd::EtcdLock::connect("etcd://etcd1,etcd2,etcd3").await?;
//! let guard = locks.lock("billing").await?;
//! guard.release().await
//! # }
//! ```

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod config;
mod connection;
mod error;
mod keep;
mod keys;
mod leases;
mod protocol;
mod session;
#[cfg(feature = "tls")]
mod tls;
mod view;
mod wakeups;
mod watches;

use std::sync::Arc;

use lock_core::{
    Result,
    driver::{Backend, Driver, Engine, LockUrl, UrlShape},
};

/// A client of etcd. Clones are the same client, and share its connection.
#[derive(Clone, Debug)]
pub struct EtcdLock(Engine);

lock_core::wrap_backend!(EtcdLock, EtcdBackend);

/// The backend of `etcd://` URLs.
#[derive(Clone, Copy, Debug)]
pub struct EtcdBackend;

impl Backend for EtcdBackend {
    fn schemes(&self) -> &[&str] {
        &["etcd"]
    }

    fn settings(&self) -> &[&str] {
        &["prefix"]
    }

    fn url_shape(&self, _scheme: &str) -> UrlShape {
        UrlShape::Endpoints
    }

    fn default_port(&self, _scheme: &str) -> Option<u16> {
        Some(2379)
    }

    fn supports_tls(&self) -> bool {
        cfg!(feature = "tls")
    }

    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>> {
        Ok(Box::new(session::EtcdDriver(Arc::new(config::Config::new(url)?))))
    }
}
