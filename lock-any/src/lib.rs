//! A distributed lock that works the same on PostgreSQL, MySQL, SQLite, Redis, ZooKeeper, etcd and
//! Kubernetes. [`connect`] picks the server by its URL, and `memory://` needs none.
//!
//! # Lock a resource
//!
//! [`DistributedLockExt`] has the calls, and [`blocking`] the same without async.
//!
//! ```
//! use lock_any::DistributedLockExt;
//!
//! #[tokio::main]
//! async fn main() -> lock_any::Result<()> {
//!     let locks = lock_any::connect("memory://").await?;
//!     locks.with_lock("billing", |token| async move { println!("billing with token {token}") }).await
//! }
//! ```
//!
//! # Run something once
//!
//! With [`Once`], one caller runs the work for a key, and the others learn how it ended.
//!
//! ```
//! #[tokio::main]
//! async fn main() -> lock_any::Result<()> {
//!     let migrations = lock_any::Once::new(lock_any::connect("memory://").await?, "migrations");
//!     let ran = migrations.run("v42", |_| async { std::io::Result::Ok(()) }).await?;
//!     println!("migrated: {}", ran.is_success());
//!     Ok(())
//! }
//! ```
//!
//! # Run a cron job
//!
//! With `Job`, each scheduled time runs on one replica. **It needs the feature `cron`.**
//!
//! ```no_run
//! # #[cfg(not(feature = "cron"))] fn main() {}
//! # #[cfg(feature = "cron")]
//! #[tokio::main]
//! async fn main() -> lock_any::Result<()> {
//!     let locks = lock_any::connect("memory://").await?;
//!     let backup = lock_any::Job::new(locks, "backup", "@every 2s".parse()?); // or "0 2 * * *"
//!     backup.run(|_| async { println!("backing up") }).await
//! }
//! ```
//!
//! # Elect a leader, or spread shards
//!
//! [`Election`] runs the work on one replica. [`Shards`] spreads a number of workers over all of them.
//!
//! ```
//! #[tokio::main]
//! async fn main() -> lock_any::Result<()> {
//!     let election = lock_any::Election::new(lock_any::connect("memory://").await?, "scheduler");
//!     election.run("10.0.0.7:8080", |_| async { println!("leading") }).await
//! }
//! ```
//!
//! # Features
//!
//! Every URL but `memory://` needs one.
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
