use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt};
use lock_core::{DistributedLock, DistributedLockExt, Request};
use tokio::time::sleep;

use super::{keep::is_kept, watch::next_tokens};
use crate::{
    Kit,
    faults::crash::{OFFSETS, take},
    kit::SHORT,
    wait::{empties, eventually, granted, is_renewed, queued, soon, started},
};

pub async fn kept_hold_outlives_a_killed_process_whatever_its_clock(kit: &Kit) {
    let (client, asked) = (kit.client("").await, Instant::now());
    let children = OFFSETS
        .map(|name| (name, take(&kit.child_with_clock(SHORT, name), &format!("keep {name}"))));
    let ends = async |(name, token)| {
        assert!(soon(client.lock(name)).await.unwrap().token() > token);
        assert!(asked.elapsed() >= crate::child::KEEP, "it ended after {:?}", asked.elapsed());
    };
    futures_util::future::join_all(children.map(ends)).await;
}

pub async fn keep_whose_reply_is_lost_is_withdrawn_with_its_request(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client("").await, kit.client("").await);
    proxy.freeze();
    let acquire = started(&client, Request::new("a").with_keep_for(Duration::from_secs(3600)));
    proxy.heal();
    // Each message takes so long that the link can be broken between the keep and its reply.
    proxy.delay(Duration::from_millis(100));
    is_kept(&other, "a").await;
    proxy.cut();
    drop(acquire);
    proxy.heal();
    empties(&other).await;
}

pub async fn keep_that_is_sent_again_counts_from_the_grant(kit: &Kit) {
    let ((far, proxy), other) = (kit.proxied(), kit.client("").await);
    let (client, keep_for) = (far.client("").await, Duration::from_secs(4));
    proxy.delay(Duration::from_millis(100));
    let mut asking = started(&client, Request::new("a").with_keep_for(keep_for));
    // On a stalled machine the reply may get through first. Then no keep is sent again.
    tokio::select! {
        () = is_kept(&other, "a") => proxy.cut(),
        guard = &mut asking => return drop(guard.unwrap()),
    }
    for _ in 0..20 {
        sleep(keep_for / 40).await;
        if let Some(guard) = (&mut asking).now_or_never() {
            return drop(guard.unwrap());
        }
    }
    let healed = Instant::now();
    proxy.heal();
    soon(asking).await.unwrap().release().await.unwrap();
    let _next = soon(other.lock("a")).await.unwrap();
    assert!(healed.elapsed() >= keep_for, "it ended after {:?}", healed.elapsed());
}

pub async fn watcher_sees_a_silent_death_and_what_an_outage_hid(kit: &Kit) {
    let ((far, proxy), child) = (kit.proxied(), kit.child(SHORT, &[]));
    let (watcher, client) = (far.client("").await, kit.client("").await);
    take(&child, "lock a");
    let mut changes = watcher.watch("a");
    let mut holders = next_tokens(&mut changes).await;
    drop(child);
    while !holders.is_empty() {
        holders = next_tokens(&mut changes).await;
    }

    assert!(changes.next().now_or_never().is_none());
    proxy.cut();
    client.lock("a").await.unwrap().release().await.unwrap();
    let holder = client.lock("a").await.unwrap();
    proxy.heal();
    assert_eq!(next_tokens(&mut changes).await, [holder.token()]);
}

pub async fn watcher_that_is_dropped_costs_nothing_more(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (watcher, client) = (far.client("ttl=1h").await, kit.client("").await);
    let mut changes = watcher.watch("a");
    assert_eq!(next_tokens(&mut changes).await, []);
    assert!(tokio::time::timeout(Duration::from_millis(200), changes.next()).await.is_err());
    drop(changes);
    let traffic = || (proxy.packets(), proxy.reply_bytes());
    // The watch ends in the background.
    eventually("the link is quiet", async || {
        let before = traffic();
        sleep(Duration::from_secs(1)).await;
        traffic() == before
    })
    .await;
    let (start, before) = (Instant::now(), traffic());
    for _ in 0..40 {
        client.lock("a").await.unwrap().release().await.unwrap();
    }
    let cost = (proxy.packets() - before.0, proxy.reply_bytes() - before.1);
    // A server that grants a shorter TTL than was asked for adds some renewals.
    let seconds = start.elapsed().as_secs();
    assert!(cost.0 <= 10 + seconds && cost.1 <= 1000 + 100 * seconds, "{cost:?} packets and bytes");
}

/// Load balancers limit a connection's age, and drop idle ones without a word to either side.
pub async fn balancer_that_ends_or_forgets_connections_costs_neither_lock_nor_position(kit: &Kit) {
    let ((far, proxy), other) = (kit.proxied(), kit.client("").await);
    let client = far.client("").await;
    let (holder, blocker) = (client.lock("held").await.unwrap(), other.lock("a").await.unwrap());
    let first = queued(&client, Request::new("a")).await;
    let second = queued(&other, Request::new("a")).await;
    for _ in 0..3 {
        proxy.cut();
        proxy.heal();
        client.inspect("a").await.unwrap();
    }
    proxy.strand();
    blocker.release().await.unwrap();
    is_renewed(&holder).await;
    let first = granted(first).await;
    assert!(!second.is_finished());
    first.release().await.unwrap();
    holder.release().await.unwrap();
}
