//! Locks that are built on another lock, through the public trait alone.

mod election;
mod owner;
mod prefixed;

pub use election::Election;
pub use owner::Owner;
pub use prefixed::Prefixed;
