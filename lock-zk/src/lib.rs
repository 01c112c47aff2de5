//! lock-any's driver for ZooKeeper. Most programs use it through the `lock-any` crate, by URL.
//!
//! ```no_run
//! use lock_core::DistributedLockExt;
//!
//! # async fn example() -> lock_core::Result<()> {
//! let locks = lock_zk::ZkLock::connect("zk://zk1,zk2,zk3").await?;
//! let guard = locks.lock("billing").await?;
//! guard.release().await
//! # }
//! ```

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod connection;
mod error;
mod queue;
mod session;

use lock_core::driver::{Engine, support::Scheme};

/// A client of ZooKeeper. Clones are the same client, and share its connection.
#[derive(Clone, Debug)]
pub struct ZkLock(Engine);

lock_core::connect_by_url!(ZkLock, session::ZkDriver, [Scheme::ZooKeeper]);
