//! A client at work: the tasks, channels and timers around the state machines of `proto`.
//!
//! A request ([`acquire`]) goes into the table of [`names`]. Each name there has a state machine, and a
//! task that sends its operations to the driver, whatever becomes of the callers. One more task keeps a
//! [`session`] open and renewed, and the others get that from the [`session_manager`].

mod acquire;
mod admin;
mod client;
#[macro_use]
mod macros;
mod names;
mod session;
mod session_manager;
pub(crate) mod steps;
mod telemetry;
#[cfg(test)]
mod tests;
mod window;

pub use client::Engine;
