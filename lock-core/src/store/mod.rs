//! The whole lock on any key-value store that has compare-and-swap.
//!
//! Implement [`Store`], and return a [`StoreDriver`] from your [`Backend`](crate::driver::Backend).
//!
//! Each client has one item, its session, which it writes again to renew. Each name in use has one
//! item, its queue. A session is dead once the store's clock says that it was not written for a TTL,
//! and a second clock agrees. Whoever sees that deletes it by version, and only then removes its
//! entries, so a renewal that comes late fails and revives nothing.

mod edit;
mod liveness;
#[cfg(test)]
mod model;
mod namespace;
mod pace;
mod poll;
mod queue;
mod race;
mod session;
mod shared;
mod shortcuts;
mod stored_queue;
mod swap;
mod sweep;
#[cfg(test)]
mod tests;
mod traits;

pub use session::StoreDriver;
pub use shortcuts::{Edit, Edited, Editor, SignalWait, Signals};
pub use traits::{Item, Page, Store};
