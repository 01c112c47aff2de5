//! lock-any's driver for Kubernetes, on `coordination.k8s.io` Leases. Programs use it through the
//! `lock-any` crate, by URL.
//!
//! A program that does not pick a version of `k8s-openapi` itself needs the feature `standalone`.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod config;
mod connection;
mod error;
mod lease;
mod proxy;
mod store;
mod watch;

use std::sync::Arc;

use lock_core::{
    Result,
    driver::{Backend, Driver, LockUrl},
    store::StoreDriver,
};

/// The backend of `k8s://` and `kubernetes://` URLs.
#[derive(Clone, Copy, Debug)]
pub struct K8sBackend;

impl Backend for K8sBackend {
    fn schemes(&self) -> &[&str] {
        &["k8s", "kubernetes"]
    }

    fn settings(&self) -> &[&str] {
        &["context", "kubeconfig"]
    }

    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>> {
        let config = Arc::new(config::Config::new(url)?);
        Ok(Box::new(StoreDriver::new(url.settings(), move || store::Leases::new(&config))))
    }
}
