//! One fair, fenced distributed lock on Redis, SQL, ZooKeeper, etcd or Kubernetes, chosen by URL.
//!
//! ```
//! use lock_any::DistributedLockExt;
//!
//! # #[tokio::main] async fn main() -> lock_any::Result<()> {
//! let locks = lock_any::connect("memory://").await?; // or redis://, postgres://, ...
//! let guard = locks.lock("billing").await?;
//! println!("billing with fencing token {}", guard.token());
//! guard.release().await
//! # }
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `zk`, `redis`, `etcd`; `full` for all three | those drivers; `etcd` needs `protoc` to build |
//! | `postgres`, `mysql`, `sqlite` | those drivers |
//! | `k8s-standalone` | Kubernetes; use `k8s` instead if the program picks a version of `k8s-openapi` |
//! | `tls` | TLS and mutual TLS, for the drivers that are enabled |
//! | `serde` | `Deserialize` for [`Config`] |
//! | `metrics` | wait time, hold time, losses and reconnects, through the `metrics` facade |

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod backends;
pub mod blocking;
mod builder;
mod client;
mod config;

pub use backends::register;
pub use builder::ConfigBuilder;
pub use client::Client;
pub use config::{Config, connect};
pub use lock_core::{
    DistributedLock, DistributedLockExt, Election, Error, ErrorKind, Fairness, Guard, Health,
    Holder, LockAdmin, Loss, MemoryLock, MemoryServer, Mode, Options, Owner, Prefixed, Release,
    Request, Result, Revoker, Status, Token, async_trait, parse_duration,
};
