use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::join_all};
use lock_core::{DistributedLock, DistributedLockExt, ErrorKind, Loss, Mode, Request};
use tokio::time::sleep;

use crate::{
    Kit, Proxy,
    kit::{SHORT, TTL},
    wait::{empties, eventually, granted, is_renewed, queued, shows, soon, started},
};

const OUTAGES: [fn(&Proxy); 3] = [Proxy::cut, Proxy::freeze, Proxy::drop_replies];

pub async fn black_holed_holder_loses_before_the_next_grant(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client(SHORT).await, kit.client("").await);
    let holder = client.lock("a").await.unwrap();
    proxy.freeze();
    let next = soon(other.lock("a")).await.unwrap();
    assert_eq!(holder.lost().now_or_never(), Some(Loss::Expired), "two hold at once");
    assert!(next.token() > holder.token());

    // On its new session the client adopts nothing of the old one, and harms no successor.
    proxy.heal();
    let again = queued(&client, Request::new("a")).await;
    assert_eq!(holder.release().await.unwrap_err().kind(), ErrorKind::Lost);
    assert_eq!(other.inspect("a").await.unwrap().holders()[0].token(), Some(next.token()));
    next.release().await.unwrap();
    drop(granted(again).await);
}

pub async fn holder_that_hears_nothing_lets_go(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client(SHORT).await, kit.client("").await);
    let holder = client.lock("a").await.unwrap();
    proxy.drop_replies();
    let _next = soon(other.lock("a")).await.unwrap();
    assert!(!holder.is_held(), "two hold at once");
}

/// The near ones come and go within the far one's round trip, and stop only once it has had its turns.
pub async fn far_client_is_not_starved_by_short_lived_near_ones(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    proxy.delay(Duration::from_millis(40));
    let (far, is_done) = (far.client("").await, AtomicBool::new(false));
    let near = async |_| {
        while !is_done.load(Relaxed) {
            let job = kit.client("").await;
            job.lock("a").await.unwrap().release().await.unwrap();
            job.close().await.unwrap();
        }
    };
    let turns = async {
        for _ in 0..2 {
            soon(far.inspect("a")).await.unwrap();
            soon(far.lock("a")).await.unwrap().release().await.unwrap();
        }
        is_done.store(true, Relaxed);
    };
    tokio::join!(join_all((0..4).map(near)), turns);
}

/// This holds whatever the server does about the session, and whether or not requests reach it.
/// With the short TTL, a stall could end the guards of a broken driver too.
pub async fn guard_does_not_outlive_a_ttl_without_an_answer(kit: &Kit) {
    let mut holders = Vec::new();
    for (name, outage) in ["cut", "frozen", "no replies"].into_iter().zip(OUTAGES) {
        let (far, proxy) = kit.proxied();
        let holder = far.client("").await.lock(name).await.unwrap();
        outage(&proxy);
        holders.push((holder, proxy));
    }
    sleep(TTL).await;
    for (holder, _proxy) in holders {
        assert!(!holder.is_held(), "{holder:?} was renewed without an answer from the server");
    }
}

pub async fn waiter_whose_session_expired_is_never_granted(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client(SHORT).await, kit.client("").await);
    let holder = other.lock("a").await.unwrap();
    let waiter = queued(&client, Request::new("a")).await;
    proxy.freeze();
    // The news of its grant waits in the frozen link while the entry expires.
    holder.release().await.unwrap();
    let holder = soon(other.lock("a")).await.unwrap();
    proxy.heal();
    shows(&other, "a", Some(1), 1).await;
    assert!(!waiter.is_finished());
    let token = holder.token();
    holder.release().await.unwrap();
    assert!(granted(waiter).await.token() > token);
}

/// Each outage lasts until the client has run into it.
pub async fn outage_costs_neither_lock_nor_position(kit: &Kit) {
    let survive = async |outage: fn(&Proxy)| {
        let kit = kit.in_new_namespace();
        let (far, proxy) = kit.proxied();
        let (client, other) = (far.client("").await, kit.client("").await);
        let holder = client.lock("a").await.unwrap();
        let first = queued(&client, Request::new("a")).await;
        let second = queued(&other, Request::new("a")).await;
        outage(&proxy);
        let attempts = || proxy.packets() + proxy.connections();
        let before = attempts();
        eventually("the client tries its link", async || attempts() > before).await;
        proxy.heal();
        is_renewed(&holder).await;
        holder.release().await.unwrap();
        let first = granted(first).await;
        assert!(!second.is_finished());
        first.release().await.unwrap();
    };
    join_all(OUTAGES.map(survive)).await;
}

pub async fn join_whose_reply_is_lost_makes_one_entry(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client("").await, kit.client("").await);
    // It keeps ZooKeeper's container and Redis's script in place, so the first request is the join.
    // On a store, that is so only for a name that is free.
    let reader = if kit.is_store() { None } else { Some(other.lock_shared("a").await.unwrap()) };
    proxy.drop_replies();
    let asking = client.clone();
    let waiter = tokio::spawn(async move { asking.lock("a").await });
    shows(&other, "a", Some(1), usize::from(reader.is_some())).await;
    if let Some(reader) = reader {
        reader.release().await.unwrap();
    }
    let token = other.inspect("a").await.unwrap().holders()[0].token();
    proxy.heal();
    let guard = granted(waiter).await;
    assert_eq!((Some(guard.token()), other.inspect("a").await.unwrap().waiting()), (token, 0));
    guard.release().await.unwrap();
    assert_eq!(other.list("").await.unwrap(), [""; 0]);
}

pub async fn join_that_lands_after_its_withdrawal_is_removed(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client("").await, kit.client("").await);
    let witness = client.lock_shared("a").await.unwrap();
    proxy.strand();
    let (before, late) = (proxy.packets(), started(&client, Request::new("a")));
    eventually("the join is sent", async || proxy.packets() > before).await;
    drop(late);
    // This is sent only once the withdrawal has gone through, on a new connection.
    let reader = Request::new("a").with_mode(Mode::Shared).with_timeout(Duration::ZERO);
    client.acquire(reader).await.unwrap().release().await.unwrap();
    proxy.heal();
    // The first renewal after the join starts its removal, which may go on in the background.
    is_renewed(&witness).await;
    is_renewed(&witness).await;
    assert_eq!(other.inspect("a").await.unwrap().waiting(), 0);
    witness.release().await.unwrap();
}

pub async fn release_whose_reply_is_lost_succeeds(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client("").await, kit.client("").await);
    let holder = client.lock("a").await.unwrap();
    proxy.delay(Duration::from_millis(100));
    proxy.drop_replies();
    let release = tokio::spawn(holder.release());
    // On a store, a join that came first would fail the release's swap, and the next one needs a reply.
    shows(&other, "a", Some(0), 0).await;
    let next = soon(other.lock("a")).await.unwrap();
    proxy.heal();
    soon(release).await.unwrap().unwrap();
    next.release().await.unwrap();
}

pub async fn timeout_without_a_server_is_unavailable_and_leaves_nothing(kit: &Kit) {
    let time_out = async |outage: fn(&Proxy)| {
        let kit = kit.in_new_namespace();
        let (far, proxy) = kit.proxied();
        let (client, other) = (far.client("").await, kit.client("").await);
        let holder = client.lock("held").await.unwrap();
        outage(&proxy);
        let release = tokio::spawn(holder.release());
        let error = client.lock_timeout("free", Duration::from_millis(100)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        proxy.heal();
        soon(release).await.unwrap().unwrap();
        empties(&other).await;
    };
    join_all(OUTAGES.map(time_out)).await;
}

pub async fn absent_or_silent_server_fails_connect(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let address = proxy.address();
    let refusal = async |settings| {
        let url = far.url(settings);
        let error = soon(kit.connect(url.clone())).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains(&address) || !url.contains(&address), "{error}");
        error.to_string()
    };
    proxy.freeze();
    assert!(refusal("request_timeout=500ms").await.contains("no answer within"));
    drop(proxy);
    // The proxy's thread closes its port a moment later.
    eventually("the connection is refused", async || refusal("").await.contains("refused")).await;
}

pub async fn idle_waiters_cost_only_renewals(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client("ttl=1h").await, kit.client("").await);
    let _holder = other.lock("a").await.unwrap();
    for _ in 0..20 {
        drop(queued(&client, Request::new("a")).await);
    }
    if kit.is_store() {
        // Where no signal can wake it, the next in line polls more often at first.
        sleep(Duration::from_secs(10)).await;
    }
    // The limit grows with the time that the measurement really took.
    let (start, before) = (Instant::now(), proxy.packets());
    sleep(Duration::from_secs(3)).await;
    let packets = proxy.packets() - before;
    let (each_second, connections) = if kit.is_store() { (7, 8) } else { (1, 1) };
    assert!(packets <= 10 + each_second * start.elapsed().as_secs(), "{packets} packets");
    assert!(proxy.connections() <= connections, "{} connections", proxy.connections());
}
