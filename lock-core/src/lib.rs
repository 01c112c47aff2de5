//! The [`DistributedLock`] trait, and all of lock-any that needs no network.
//!
//! A library depends on this crate alone and takes a `&dyn DistributedLock`; the application picks
//! the backend, with the `lock-any` crate. [`MemoryLock`] is a full backend for tests.
//!
//! ```
//! use lock_core::{DistributedLock, DistributedLockExt, MemoryLock, Result};
//!
//! async fn bill(locks: &dyn DistributedLock) -> Result<()> {
//!     let guard = locks.lock("billing").await?;
//!     println!("billing with fencing token {}", guard.token());
//!     guard.release().await
//! }
//!
//! # #[tokio::main] async fn main() -> Result<()> {
//! bill(&MemoryLock::new()).await
//! # }
//! ```

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod acquire_all;
pub mod driver;
mod duration;
mod engine;
mod error;
mod guard;
mod health;
mod host;
mod lease;
mod lock;
mod loss;
mod memory;
mod name;
mod options;
mod request;
#[cfg(test)]
mod seeded;
#[cfg(test)]
mod simulation;
mod status;
pub mod store;
#[cfg_attr(test, path = "simulation/system.rs")]
mod system;
mod telemetry;
mod token;
mod url;
mod wrap;

/// The attribute that an `impl DistributedLock` needs.
pub use async_trait::async_trait;
pub use duration::parse_duration;
pub use error::{Error, ErrorKind, Result};
pub use guard::{Guard, Release, Revoker};
pub use health::Health;
pub use lock::{DistributedLock, DistributedLockExt, LockAdmin};
pub use loss::Loss;
pub use memory::{MemoryLock, MemoryServer};
pub use options::Options;
pub use request::{Fairness, Mode, Request};
pub use status::{Holder, Status};
pub use token::Token;
pub use wrap::{Election, Owner, Prefixed};
