//! The same locks, without `async`.
//!
//! A client has a thread of its own, so its locks are renewed while the caller computes. A call
//! from inside an async runtime does not panic, but it blocks that runtime's thread.
//!
//! ```
//! let locks = lock_any::blocking::connect("memory://")?;
//! let guard = locks.lock("nightly-report")?;
//! assert!(guard.is_held());
//! guard.release()?;
//! # Ok::<(), lock_any::Error>(())
//! ```

mod background;
mod client;
mod election;
mod guard;
#[cfg(feature = "cron")]
mod job;
mod once;
mod shards;

pub use client::{Client, connect};
pub use election::Election;
pub use guard::Guard;
#[cfg(feature = "cron")]
pub use job::Job;
pub use once::Once;
pub use shards::Shards;
