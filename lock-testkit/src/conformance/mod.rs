//! The tests that [`conformance!`](crate::conformance!) lists, and those of the engine alone.

pub mod admin;
pub mod cancellation;
pub mod exclusion;
pub mod kinds;
mod model;
pub mod order;
