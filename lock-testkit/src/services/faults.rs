use std::{
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt};
use lock_core::{DistributedLock, DistributedLockExt, Election, Request, Token};
use tokio::{sync::mpsc, time::sleep};

use super::{keep::is_kept, watch::next_tokens};
use crate::{
    Kit,
    wait::{empties, eventually, granted, is_renewed, queued, shows, soon},
};

const SHORT: &str = "ttl=2s";

pub async fn kept_hold_outlives_a_killed_process_whatever_its_clock(kit: &Kit) {
    let (client, asked) = (kit.client("").await, Instant::now());
    let children = [("ahead", "+1h"), ("behind", "-1h")].map(|(name, offset)| {
        let child = kit.child_with_clock(SHORT, offset);
        child.say(&format!("keep {name}"));
        (name, child.expect("granted").parse::<Token>().unwrap())
    });
    let ends = async |(name, token)| {
        assert!(soon(client.lock(name)).await.unwrap().token() > token);
        assert!(asked.elapsed() >= crate::child::KEEP, "it ended after {:?}", asked.elapsed());
    };
    futures_util::future::join_all(children.map(ends)).await;
}

pub async fn keep_whose_reply_is_lost_is_withdrawn_with_its_request(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client("").await, kit.client("").await);
    // Each message takes so long that the link can be broken between the keep and its reply.
    proxy.delay(Duration::from_millis(100));
    let asking = client.clone();
    let request = Request::new("a").with_keep_for(Duration::from_secs(600));
    let mut acquire = Box::pin(async move { asking.acquire(request).await });
    assert!((&mut acquire).now_or_never().is_none());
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
    let asking =
        tokio::spawn(
            async move { client.acquire(Request::new("a").with_keep_for(keep_for)).await },
        );
    is_kept(&other, "a").await;
    proxy.cut();
    sleep(keep_for / 2).await;
    let (healed, granted_late) = (Instant::now(), !asking.is_finished());
    proxy.heal();
    soon(asking).await.unwrap().unwrap().release().await.unwrap();
    let _next = soon(other.lock("a")).await.unwrap();
    assert!(!granted_late || healed.elapsed() >= keep_for, "it ended after {:?}", healed.elapsed());
}

pub async fn watcher_sees_a_silent_death_and_what_an_outage_hid(kit: &Kit) {
    let ((far, proxy), child) = (kit.proxied(), kit.child(SHORT, &[]));
    let (watcher, client) = (far.client(SHORT).await, kit.client("").await);
    child.say("lock a");
    let token: Token = child.expect("granted").parse().unwrap();
    let mut changes = watcher.watch("a");
    assert_eq!(next_tokens(&mut changes).await, [token]);
    drop(child);
    assert_eq!(next_tokens(&mut changes).await, []);

    assert!(changes.next().now_or_never().is_none());
    proxy.freeze();
    client.lock("a").await.unwrap().release().await.unwrap();
    let holder = client.lock("a").await.unwrap();
    // For longer than its session lasts.
    sleep(Duration::from_secs(3)).await;
    proxy.heal();
    while next_tokens(&mut changes).await != [holder.token()] {}
}

pub async fn watcher_that_is_dropped_costs_nothing_more(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (watcher, client) = (far.client("ttl=600s").await, kit.client("").await);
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
    let before = traffic();
    for _ in 0..100 {
        client.lock("a").await.unwrap().release().await.unwrap();
    }
    let cost = (proxy.packets() - before.0, proxy.reply_bytes() - before.1);
    assert!(cost.0 <= 10 && cost.1 <= 1000, "{cost:?} packets and bytes");
}

pub async fn leader_that_is_cut_off_stops_before_the_next_starts_and_campaigns_again(kit: &Kit) {
    let ((far, proxy), other) = (kit.proxied(), kit.client("").await);
    let (began, mut terms) = mpsc::unbounded_channel();
    let election = Election::new(far.client(SHORT).await, "leader");
    let lead = move |token| {
        let work = Arc::new(());
        began.send((token, Arc::downgrade(&work))).unwrap();
        pending::<()>().map(|()| drop(work))
    };
    let _candidate = tokio::spawn(async move { election.run("far", lead).await });
    let (first, work) = soon(terms.recv()).await.unwrap();
    proxy.freeze();
    let successor = soon(Election::new(other.clone(), "leader").campaign("near")).await.unwrap();
    assert!(work.upgrade().is_none() && successor.token() > first);

    proxy.heal();
    shows(&other, "leader", Some(1), 1).await;
    let second = successor.token();
    successor.release().await.unwrap();
    assert!(soon(terms.recv()).await.unwrap().0 > second);
}

/// Load balancers limit a connection's age, and drop idle ones without a word to either side.
pub async fn balancer_that_ends_or_forgets_connections_costs_neither_lock_nor_place(kit: &Kit) {
    let ((far, proxy), other, ttl) = (kit.proxied(), kit.client("").await, Duration::from_secs(6));
    let client = far.client("ttl=6s").await;
    let (holder, blocker) = (client.lock("held").await.unwrap(), other.lock("a").await.unwrap());
    let first = queued(&client, Request::new("a")).await;
    let second = queued(&other, Request::new("a")).await;
    for _ in 0..3 {
        proxy.cut();
        proxy.heal();
        is_renewed(&holder, ttl).await;
    }
    proxy.strand();
    blocker.release().await.unwrap();
    is_renewed(&holder, ttl).await;
    let first = granted(first).await;
    assert!(!second.is_finished());
    first.release().await.unwrap();
    holder.release().await.unwrap();
}
