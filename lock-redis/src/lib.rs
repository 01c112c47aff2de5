//! lock-any's driver for Redis and Valkey. Most programs use it through the `lock-any` crate, by URL.
//!
//! ```no_run
//! use lock_core::DistributedLockExt;
//!
//! # async fn example() -> lock_core::Result<()> {
//! let locks = lock_redis::RedisLock::connect("redis://localhost").await?;
//! let guard = locks.lock("billing").await?;
//! guard.release().await
//! # }
//! ```

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod cluster;
mod connection;
mod error;
mod node;
mod queue;
mod sentinel;
mod session;
mod wakeups;

use lock_core::driver::{Engine, support::Scheme};

/// A client of Redis and Valkey. Clones are the same client, and share its connection.
#[derive(Clone, Debug)]
pub struct RedisLock(Engine);

lock_core::connect_by_url!(
    RedisLock,
    session::RedisDriver,
    [Scheme::Redis, Scheme::RedisSentinel, Scheme::RedisCluster]
);
