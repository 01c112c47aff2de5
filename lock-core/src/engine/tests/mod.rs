//! The engine alone, on paused time, against backends that fail.

mod drivers;
mod faulty;
pub(crate) mod players;
mod requests;
mod setup;
mod simulation;
