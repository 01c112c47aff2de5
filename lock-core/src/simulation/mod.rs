//! The engine and the `Store` protocol on paused time, behind a network that fails on command.
//!
//! `promises` and `services` test each promise about time in a scenario of its own. `runs` adds chance.
//! `recipes` tests what is built on top.

mod checker;
mod network;
mod players;
mod promises;
mod queue_server;
mod recipes;
mod runs;
mod services;
mod store;
mod world;

use std::time::Duration;

pub(crate) use self::{
    players::kinds,
    world::{Client, Kind, World},
};

/// Every simulated client has the default.
pub(crate) const TTL: Duration = Duration::from_secs(10);

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
