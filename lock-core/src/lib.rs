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

// The layers, from the bottom up. Each imports only from those before it.
mod system;

mod api;

mod config;

mod proto;

mod backend;

mod net;

#[macro_use]
mod runtime;

pub mod store;

mod memory;

mod recipes;

#[cfg(test)]
mod simulation;

pub use api::{
    DistributedLock, DistributedLockExt, Error, ErrorKind, Fairness, Guard, Health, Holder,
    LockAdmin, Loss, Mode, Release, Request, Result, Revoker, Status, Token, Waiter,
    parse_duration,
};
/// The attribute that an `impl DistributedLock` needs.
pub use async_trait::async_trait;
pub use config::Options;
pub use memory::{MemoryLock, MemoryServer};
pub use recipes::{
    Assignments, Attempt, Begun, Both, Election, Once, Owner, Prefixed, Ran, Run, RunOutcome,
    Shards,
};
#[cfg(feature = "cron")]
pub use recipes::{Fire, Fires, Job, JobOutput, Schedule};

/// What a backend's author needs. Applications and libraries need nothing from here.
///
/// A [`Backend`](driver::Backend) turns a URL into a [`Driver`](driver::Driver), which opens
/// [`Session`](driver::Session)s, which have a [`Queue`](driver::Queue) for each name. Those only speak
/// the server's protocol. The [`Engine`](driver::Engine) owns all policy: ids, local queues, timeouts,
/// cancellation, retries, renewal and deadlines.
pub mod driver {
    #[cfg(feature = "tls")]
    pub use crate::config::Pems;
    pub use crate::{
        backend::{Backend, Driver, Queue, Session, parse_url, trim_url},
        config::{Credentials, Host, LockUrl, Settings, Tls, UrlShape},
        memory::MemoryBackend,
        proto::{
            Change, Entry, EntryId, EntryStatus, Op, Outcome, Pause, Position, Renewal, Stored,
            rule,
        },
        runtime::Engine,
        system::Process,
    };

    /// What drivers for networked servers have in common. A driver needs none of it.
    pub mod util {
        pub use crate::{
            net::{Batcher, Endpoint, Link, Notifier, Reconnector, Timeouts, spawn},
            proto::label,
            system::shrink,
        };
    }

    /// Exclusion on a server that can forget a grant, or end one early.
    ///
    /// A guard stays valid for up to a TTL after its server has last confirmed it. So each of these finds
    /// out how long to grant nothing, or to stop renewing:
    ///
    /// - [`Gate`](recovery::Gate): after the server may have lost data;
    /// - [`ServerClock`](recovery::ServerClock): when a holder is overdue by a clock that may have stepped;
    /// - [`Redial`](recovery::Redial): when the URL leads to another server than the connection does.
    pub mod recovery {
        pub use crate::{
            net::Redial,
            proto::{Cause, Gate, Observed, SeenOverdue, ServerClock},
        };
    }
}
