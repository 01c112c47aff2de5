use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use futures_util::FutureExt;
use lock_core::{DistributedLockExt, Request};
use tokio::task::JoinSet;

use super::model;
use crate::{
    Kit,
    wait::{granted, queued, shows, soon, started, window_fills},
};

pub async fn fair_waiters_are_granted_in_order_and_woken_once(kit: &Kit) {
    let clients = [kit.client("").await, kit.client("").await, kit.client("").await];
    let mut holder = clients[0].lock("a").await.unwrap();
    let mut waiters = Vec::new();
    for (index, client) in [1, 1, 0, 2, 1, 0, 0, 2, 2, 1].into_iter().enumerate() {
        let (mut acquire, polls) =
            (started(&clients[client], Request::new("a")), Arc::new(AtomicUsize::new(0)));
        let counter = polls.clone();
        let counted = poll_fn(move |cx| (counter.fetch_add(1, SeqCst), acquire.poll_unpin(cx)).1);
        waiters.push((tokio::spawn(counted), polls));
        shows(&clients[0], "a", Some(1), index + 1).await;
    }
    for (waiter, polls) in waiters {
        assert!(!waiter.is_finished());
        holder.release().await.unwrap();
        holder = granted(waiter).await;
        assert!(polls.load(SeqCst) <= 2, "it was woken for someone else's grant");
    }
}

pub async fn crowd_on_one_client_keeps_its_order(kit: &Kit) {
    let client = kit.client("").await;
    let holder = client.lock("a").await.unwrap();
    let crowd: Vec<_> = (0..1000).map(|_| started(&client, Request::new("a"))).collect();
    window_fills(&client, "a").await;
    drop(holder);
    for waiter in crowd {
        drop(soon(waiter).await.unwrap());
    }
}

pub async fn later_request_never_rides_on_an_earlier_entry(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    let holder = other.lock("a").await.unwrap();
    let mut waiters: Vec<_> = (0..5).map(|_| started(&client, Request::new("a"))).collect();
    shows(&other, "a", Some(1), 5).await;
    waiters.push(started(&other, Request::new("a")));
    shows(&other, "a", Some(1), 6).await;
    waiters.extend((0..5).map(|_| started(&client, Request::new("a"))));
    drop(holder);
    for waiter in waiters {
        drop(soon(waiter).await.unwrap());
    }
}

/// The client sends the join in one batch with its leave.
pub async fn request_that_follows_a_dropped_guard_waits_only_for_others(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    let mut guard = client.lock("a").await.unwrap();
    for _ in 0..5 {
        let next = started(&client, Request::new("a"));
        drop(guard);
        guard = soon(next).await.unwrap();
    }
    let between = queued(&other, Request::new("a")).await;
    let mut next = started(&client, Request::new("a"));
    drop(guard);
    let between = granted(between).await;
    shows(&other, "a", Some(1), 1).await;
    assert!((&mut next).now_or_never().is_none());
    between.release().await.unwrap();
    soon(next).await.unwrap().release().await.unwrap();
}

pub async fn third_keeps_waiting_when_the_second_gives_up(kit: &Kit) {
    let clients = [kit.client("").await, kit.client("").await, kit.client("").await];
    let first = clients[0].lock("a").await.unwrap();
    let second = queued(&clients[1], Request::new("a")).await;
    let third = queued(&clients[2], Request::new("a")).await;
    second.abort();
    shows(&clients[2], "a", Some(1), 1).await;
    // Time enough, in round trips, for a wrong grant to arrive.
    for _ in 0..10 {
        clients[2].lock("b").await.unwrap().release().await.unwrap();
    }
    assert!(!third.is_finished());
    first.release().await.unwrap();
    granted(third).await.release().await.unwrap();
}

pub async fn unfair_requests_starve_nobody(kit: &Kit) {
    let (greedy, stop) = (kit.client("fairness=unfair").await, Arc::new(AtomicBool::new(false)));
    let mut hogs = JoinSet::new();
    for (client, stop) in (0..8).map(|_| (greedy.clone(), stop.clone())) {
        hogs.spawn(async move {
            while !stop.load(SeqCst) {
                client.with_lock("a", |_| tokio::task::yield_now()).await.unwrap();
            }
        });
    }
    for victim in [kit.client("").await, kit.client("fairness=unfair").await, greedy.clone()] {
        for _ in 0..5 {
            drop(soon(victim.lock("a")).await.unwrap());
            drop(soon(victim.lock_shared("a")).await.unwrap());
        }
    }
    stop.store(true, SeqCst);
    soon(hogs.join_all()).await;
}

pub async fn random_programs_follow_the_model(kit: &Kit) {
    let clients = [kit.client("").await, kit.client("").await, kit.client("").await];
    model::run(&clients, 0, 80).await;
}

pub async fn more_random_programs_follow_the_model(kit: &Kit) {
    let clients = [kit.client("").await, kit.client("").await, kit.client("").await];
    for seed in 1..6 {
        model::run(&clients, seed, 80).await;
    }
}
