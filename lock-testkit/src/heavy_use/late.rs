//! Requests that reach the server after their client has given up on its session.

use std::time::Duration;

use lock_core::{DistributedLockExt, ErrorKind};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{Kit, Proxy, kit::TTL, wait::soon};

pub async fn request_that_lands_after_the_ttl_holds_nothing(kit: &Kit) {
    nothing_is_held_after_a_freeze(kit, |frozen, _| frozen + TTL + TTL / 6).await;
}

/// The server may still have the session, and the renewals in the link extend it.
pub async fn request_that_lands_just_after_the_loss_holds_nothing(kit: &Kit) {
    nothing_is_held_after_a_freeze(kit, |_, lost| lost + TTL / 7).await;
}

/// `opens_at` is given when the link froze and when the client lost its lock.
async fn nothing_is_held_after_a_freeze(kit: &Kit, opens_at: fn(Instant, Instant) -> Instant) {
    let (far, proxies) = kit.behind_proxies();
    let (client, other) = (far.client("").await, kit.client("").await);
    // It keeps the connection, ZooKeeper's container and Redis's script in place, so that the
    // first request is the join.
    let reader = client.lock_shared("a").await.unwrap();
    let keeper = other.lock_shared("a").await.unwrap();
    proxies.iter().for_each(Proxy::freeze);
    let frozen = Instant::now();
    let late = client.lock_timeout("a", Duration::from_millis(100)).await.unwrap_err();
    assert_eq!(late.kind(), ErrorKind::Unavailable);
    soon(reader.lost()).await;
    sleep_until(opens_at(frozen, Instant::now())).await;
    proxies.iter().for_each(Proxy::heal);

    // Nothing shows when the request has landed. Left alone, it would stay for a whole TTL.
    sleep(TTL / 2).await;
    keeper.release().await.unwrap();
    // A new client, since `other` may remember the late session as alive from before it was closed.
    assert!(
        kit.client("").await.try_lock("a").await.unwrap().is_some(),
        "the name is taken, and nobody has a guard: {:?}",
        other.inspect("a").await
    );
}
