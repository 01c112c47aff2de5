use std::time::{Duration, Instant};

use futures_util::FutureExt;
use lock_core::{DistributedLock, DistributedLockExt, ErrorKind, Fairness, Loss, Mode, Request};
use tokio::time::sleep;

use super::{SHORT, TTL};
use crate::{
    Kit, Proxy,
    wait::{empties, eventually, granted, is_renewed, queued, shows, soon},
};

const OUTAGES: [fn(&Proxy); 3] = [Proxy::cut, Proxy::freeze, Proxy::drop_replies];

pub async fn black_holed_holder_loses_before_the_next_grant(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client(SHORT).await, kit.client("").await);
    let holder = client.lock("a").await.unwrap();
    let told = tokio::spawn(holder.lost().map(|loss| (loss, Instant::now())));
    proxy.freeze();
    let next = soon(other.lock("a").map(|guard| (guard.unwrap(), Instant::now()))).await;
    assert!(!holder.is_held() && next.0.token() > holder.token());
    let (loss, at) = told.await.unwrap();
    assert!(loss == Loss::Expired && at < next.1);

    // On its new session the client adopts nothing of the old one, and harms no successor.
    proxy.heal();
    let again = queued(&client, Request::new("a")).await;
    assert_eq!(holder.release().await.unwrap_err().kind(), ErrorKind::Lost);
    assert_eq!(other.inspect("a").await.unwrap().holders()[0].token(), Some(next.0.token()));
    next.0.release().await.unwrap();
    granted(again).await.release().await.unwrap();
}

/// This holds whatever the server does about the session, and whether or not requests reach it.
pub async fn guard_does_not_outlive_a_ttl_without_an_answer(kit: &Kit) {
    let mut holders = Vec::new();
    for (name, outage) in ["cut", "frozen", "deaf"].into_iter().zip(OUTAGES) {
        let (far, proxy) = kit.proxied();
        let holder = far.client(SHORT).await.lock(name).await.unwrap();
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

pub async fn short_outage_costs_neither_lock_nor_place(kit: &Kit) {
    let (ttl, (far, proxy)) = (TTL * 2, kit.proxied());
    let (client, other) = (far.client("ttl=4s").await, kit.client("").await);
    let holder = client.lock("a").await.unwrap();
    let first = queued(&client, Request::new("a")).await;
    let second = queued(&other, Request::new("a")).await;
    for outage in OUTAGES {
        outage(&proxy);
        sleep(ttl / 3 - Duration::from_millis(50)).await;
        proxy.heal();
        is_renewed(&holder, ttl).await;
    }
    holder.release().await.unwrap();
    granted(first).await.release().await.unwrap();
    granted(second).await.release().await.unwrap();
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
    let (client, other) = (far.client("ttl=4s").await, kit.client("").await);
    let witness = client.lock_shared("a").await.unwrap();
    proxy.strand();
    let late = client.lock_timeout("a", Duration::from_millis(1)).await.unwrap_err();
    assert_eq!(late.kind(), ErrorKind::Unavailable);
    // This is sent only once the withdrawal has gone through, on a new connection.
    let reader = Request::new("a").with_mode(Mode::Shared).with_timeout(Duration::ZERO);
    client.acquire(reader).await.unwrap().release().await.unwrap();
    proxy.heal();
    is_renewed(&witness, TTL * 2).await;
    is_renewed(&witness, TTL * 2).await;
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

pub async fn unanswered_release_goes_on_in_the_background(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client("ttl=30s&request_timeout=2s").await, kit.client("").await);
    let (holder, witness) = (client.lock("a").await.unwrap(), client.lock("b").await.unwrap());
    proxy.cut();
    assert_eq!(holder.release().await.unwrap_err().kind(), ErrorKind::Unavailable);
    proxy.heal();
    drop(soon(other.lock("a")).await.unwrap());
    witness.release().await.unwrap();
}

pub async fn timeout_without_a_server_is_unavailable(kit: &Kit) {
    let other = kit.client("").await;
    let holder = other.lock("taken").await.unwrap();
    for (outage, fairness) in
        OUTAGES.into_iter().zip([Fairness::Fair, Fairness::Unfair, Fairness::Fair])
    {
        let (far, proxy) = kit.proxied();
        let client = far.client("request_timeout=2s").await;
        let timed =
            |name| Request::new(name).with_timeout(Duration::from_secs(2)).with_fairness(fairness);
        let start = Instant::now();
        // This one has seen a blocker, but a server that no longer answers is not "busy".
        let blocked = queued(&client, timed("taken")).await;
        outage(&proxy);
        let (free, attempt, status) = tokio::join!(
            client.acquire(timed("free")),
            client.try_lock("tried"),
            client.inspect("free")
        );
        let errors = [
            free.unwrap_err(),
            attempt.unwrap_err(),
            status.unwrap_err(),
            blocked.await.unwrap().unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.kind() == ErrorKind::Unavailable), "{errors:?}");
        assert!(start.elapsed() < Duration::from_secs(4), "the deadline was not kept");
        proxy.heal();
        eventually("only the holder is left", async || other.list("").await.unwrap() == ["taken"])
            .await;
        shows(&other, "taken", Some(1), 0).await;
    }
    drop(holder);
    empties(&other).await;
}

pub async fn absent_or_silent_server_fails_connect(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (url, address) = (far.url("request_timeout=500ms"), proxy.address());
    let refusal = async || {
        let error = soon(kit.connect(url.clone())).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains(&address) || !url.contains(&address), "{error}");
        error.to_string()
    };
    proxy.freeze();
    assert!(refusal().await.contains("no answer within"));
    drop(proxy);
    eventually("the connection is refused", async || refusal().await.contains("refused")).await;
}

pub async fn idle_waiters_cost_only_renewals(kit: &Kit) {
    let (far, proxy) = kit.proxied();
    let (client, other) = (far.client("").await, kit.client("").await);
    let _holder = other.lock("a").await.unwrap();
    for _ in 0..100 {
        drop(queued(&client, Request::new("a")).await);
    }
    let before = proxy.packets();
    sleep(Duration::from_secs(3)).await;
    let (polls, connections) = if kit.is_store() { (15, 8) } else { (0, 1) };
    assert!(proxy.packets() - before <= 20 + polls, "{} packets", proxy.packets() - before);
    assert!(proxy.connections() <= connections, "{} connections", proxy.connections());
}
