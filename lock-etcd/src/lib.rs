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

mod connection;
mod error;
mod keys;
mod queue;
mod session;
mod wakeups;

use lock_core::driver::{Engine, support::Scheme};

/// A client of etcd. Clones are the same client, and share its connection.
#[derive(Clone, Debug)]
pub struct EtcdLock(Engine);

lock_core::connect_by_url!(EtcdLock, session::EtcdDriver, [Scheme::Etcd]);
