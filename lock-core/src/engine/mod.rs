//! All policy, written once for every backend.
//!
//! A request ([`acquire`]) waits in its name's local [`queue`], a state machine without I/O.
//! [`queue_table`] holds one for each name in use, and carries out their actions. A queue groups its
//! requests into entries, and for each an [`entry_task`] talks to the server from join to leave,
//! whatever becomes of the callers. [`session_manager`] keeps a [`session`] open and renewed.

mod acquire;
mod admin;
mod cleanup;
mod client;
mod entry_task;
mod macros;
mod queue;
mod queue_table;
mod record;
mod session;
mod session_manager;
#[cfg(test)]
mod tests;
mod window;

pub use client::Engine;
pub(crate) use record::{client_of_record, this_client};
