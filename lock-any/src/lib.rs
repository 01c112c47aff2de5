//! One fair, fenced distributed lock on ZooKeeper, Redis or etcd, chosen by URL.
//!
//! ```
//! use lock_any::DistributedLockExt;
//!
//! # #[tokio::main] async fn main() -> lock_any::Result<()> {
//! let locks = lock_any::connect("memory://").await?; // or zk://, redis://, etcd://
//! let guard = locks.lock("billing").await?;
//! println!("billing with fencing token {}", guard.token());
//! guard.release().await
//! # }
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `zk`, `redis`, `etcd`; `full` for all three | the drivers; `etcd` needs `protoc` to build |
//! | `tls` | TLS and mutual TLS, for the drivers that are enabled |
//! | `serde` | `Deserialize` for [`Config`] |
//! | `metrics` | wait time, hold time, losses and reconnects, through the `metrics` facade |

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod blocking;
mod client;
mod config;

pub use client::{Client, connect};
pub use config::Config;
pub use lock_core::{
    DistributedLock, DistributedLockExt, Error, ErrorKind, Fairness, Guard, Holder, LockAdmin,
    Loss, MemoryLock, Mode, Options, Owner, Request, Result, Status, Token, async_trait,
};
#[cfg(feature = "etcd")]
pub use lock_etcd::EtcdLock;
#[cfg(feature = "redis")]
pub use lock_redis::RedisLock;
#[cfg(feature = "zk")]
pub use lock_zk::ZkLock;

/// Compiles and runs the manual's snippets.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/configuration.md")]
#[doc = include_str!("../../docs/lock-kinds.md")]
#[doc = include_str!("../../docs/writing-a-driver.md")]
struct Manual;
