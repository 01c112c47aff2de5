//! The tests that [`faults!`](crate::faults!) lists.

pub mod cluster;
pub mod crash;
pub mod link;
