//! What the crate takes from the operating system, and its hash maps.

mod host;
mod shrink;
#[cfg_attr(test, path = "simulated.rs")]
mod varying;

pub use host::Process;
pub(crate) use host::SleepMeter;
pub use shrink::shrink;
pub(crate) use varying::*;
