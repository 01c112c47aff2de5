//! What is built on another lock, through the public trait alone.

mod background;
mod both;
mod election;
#[cfg(feature = "cron")]
mod job;
mod once;
mod owner;
mod prefixed;
mod shards;

pub use both::Both;
pub use election::Election;
#[cfg(feature = "cron")]
pub use job::{Fire, Fires, Job, JobOutput, Schedule};
pub use once::{Attempt, Begun, Once, Ran, Run, RunOutcome};
pub use owner::Owner;
pub use prefixed::Prefixed;
pub use shards::{Assignments, Shards};
