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
//! | `cron` | `Job` and `Schedule` |
//! | `serde` | `Deserialize` for [`Config`] |
//! | `metrics` | holders, waiters, times, losses and runs, through the `metrics` facade |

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
    Assignments, Attempt, Begun, Both, DistributedLock, DistributedLockExt, Election, Error,
    ErrorKind, Fairness, Guard, Health, Holder, LockAdmin, Loss, MemoryLock, MemoryServer, Mode,
    Once, Options, Owner, Prefixed, Ran, Release, Request, Result, Revoker, Run, RunOutcome,
    Shards, Status, Token, Waiter, async_trait, parse_duration,
};
#[cfg(feature = "cron")]
pub use lock_core::{Fire, Fires, Job, JobOutput, Schedule};
