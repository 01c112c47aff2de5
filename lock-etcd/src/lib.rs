//! lock-any's driver for etcd. Programs use it through the `lock-any` crate, by URL.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod config;
mod connection;
mod error;
mod follower;
mod history;
mod keep;
mod keys;
mod leases;
mod protocol;
mod queue;
mod quota;
mod revoke;
mod session;
mod view;
mod watches;

use std::sync::Arc;

use lock_core::{
    Result,
    driver::{Backend, Driver, LockUrl, UrlShape},
};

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
