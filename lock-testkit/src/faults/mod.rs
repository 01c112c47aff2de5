//! The tests that [`faults!`](crate::faults!) lists.

pub mod cluster;
pub mod crash;
pub mod link;

use std::time::{Duration, Instant};

use lock_core::Guard;

use crate::eventually;

/// The shortest that a stock etcd grants.
const TTL: Duration = Duration::from_secs(2);
const SHORT: &str = "ttl=2s";

/// Waits for a renewal that was sent after this call, which shows that the guard has come through.
pub async fn is_renewed(guard: &Guard, ttl: Duration) {
    let now = Instant::now();
    eventually("the guard is renewed", async || {
        assert!(guard.is_held(), "the guard was lost");
        Instant::now() + guard.valid_for() > now + ttl * 9 / 10
    })
    .await;
}
