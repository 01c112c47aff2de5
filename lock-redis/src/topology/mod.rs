//! Which master has a name: the only one, the one that the Sentinels name, or one of a cluster's.

mod cluster;
mod masters;
mod node;
mod sentinel;

pub(crate) use masters::Masters;
pub(crate) use node::{Master, Node};
