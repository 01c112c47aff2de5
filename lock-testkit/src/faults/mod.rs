//! The tests that [`faults!`](crate::faults!) lists.

pub mod cluster;
pub mod crash;
pub mod link;

use std::time::Duration;

/// The shortest that a stock etcd grants.
const TTL: Duration = Duration::from_secs(2);
const SHORT: &str = "ttl=2s";
