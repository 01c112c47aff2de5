//! A client at work: the tasks, channels and timers around the state machines of `proto`.
//!
//! A request ([`acquire`]) goes into the [`table`] of names. Each name there has a state machine, and a
//! [`name_task`] that sends its operations to the driver, whatever becomes of the callers. The
//! [`session_manager`] keeps a [`session`] open and renewed.

mod acquire;
mod admin;
mod client;
#[macro_use]
mod macros;
mod name_task;
mod session;
mod session_manager;
pub(crate) mod steps;
mod table;
mod telemetry;
#[cfg(test)]
mod tests;
mod window;

pub use client::Engine;
