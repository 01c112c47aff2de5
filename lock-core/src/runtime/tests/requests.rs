//! Single requests and crowds, each in a scenario of its own.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::super::window::SMALLEST;
use crate::{
    api::{DistributedLock, ErrorKind, LockAdmin, Mode, Request},
    memory::MemoryLock,
    simulation::{Kind, TTL, World, kinds, ms},
};

/// Every message takes 2 ms, so dropping at each millisecond drops at each await point: before and
/// after the join, while blocked, while the grant travels, and during the release.
#[tokio::test(start_paused = true)]
async fn future_dropped_at_every_await_point_leaves_nothing() {
    let world = World::new(Kind::QUEUES);
    let (client, other) = (world.client().await, world.client().await);
    for (request, at) in
        kinds("a").into_iter().flat_map(|request| (0..30).map(move |at| (request.clone(), at)))
    {
        let plain = Request::new("a");
        let holder = other.acquire(plain.clone()).await.unwrap();
        let cycle =
            async |request: &Request| client.acquire(request.clone()).await?.release().await;
        let (_, _, next, released) = tokio::join!(
            timeout(ms(at), cycle(&request)),
            timeout(ms(at + 1), cycle(&request)),
            timeout(TTL / 10, cycle(&plain)),
            async { (sleep(ms(10)).await, holder.release().await).1 },
        );
        next.expect("the next waiter is stuck").and(released).unwrap();
        sleep(ms(20)).await;
        world.assert_nothing_is_left(&client).await;
    }
}

#[tokio::test(start_paused = true)]
async fn crowd_that_cannot_wait_is_refused_in_a_few_round_trips() {
    let world = World::new(Kind::QUEUES);
    let (client, other) = (world.client().await, world.client().await);
    let _holder = other.acquire(Request::new("a")).await.unwrap();
    for request in kinds("a") {
        let (start, request) = (Instant::now(), request.with_timeout(Duration::ZERO));
        let refusals = join_all((0..5000).map(|_| client.acquire(request.clone()))).await;
        assert!(refusals.into_iter().all(|refusal| refusal.unwrap_err().kind() == ErrorKind::Busy));
        assert!(start.elapsed() < ms(50), "{request:?} took {:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn fair_crowd_shares_few_entries() {
    let client = World::new(Kind::QUEUES).client().await;
    let take = async || {
        let guard = client.acquire(Request::new("a")).await.unwrap();
        sleep(ms(1)).await;
        u64::from(guard.token()) >> 8
    };
    let mut sequences = join_all((0..2000).map(|_| take())).await;
    sequences.dedup();
    assert!(sequences.len() < 20, "{} entries", sequences.len());
}

#[tokio::test(start_paused = true)]
async fn crowd_moves_up_to_the_server_only_while_half_the_window_is_free() {
    for (early, on_the_server) in [(1, 256), (128, 256), (129, 129), (200, 200)] {
        let world = World::new(Kind::QUEUES);
        let (client, other) = (world.client().await, world.client().await);
        let holder = other.acquire(Request::new("a")).await.unwrap();
        let mut waiters = JoinSet::new();
        // The second wave arrives while the first is on its way to the server.
        for wave in [early, 1000] {
            let client = client.clone();
            waiters.spawn(async move {
                let take = async || drop(client.acquire(Request::new("a")).await.unwrap());
                tokio::task::unconstrained(join_all((0..wave).map(|_| take()))).await;
            });
            sleep(ms(1)).await;
        }
        sleep(ms(100)).await;
        assert_eq!(other.inspect("a").await.unwrap().waiting(), on_the_server);
        drop(holder);
        waiters.join_all().await;
    }
}

#[tokio::test(start_paused = true)]
async fn burst_on_many_names_has_few_entries_at_a_time() {
    let (client, link) = World::new(Kind::QUEUES).connect().await;
    // A server that is this slow is sent no more than the smallest window.
    link.conditions().latency = 60..61;
    let mut burst = JoinSet::new();
    for (client, name) in (0..5000).map(|n| (client.clone(), n.to_string())) {
        burst.spawn(async move { client.acquire(Request::new(&name)).await?.release().await });
    }
    while let Some(done) = burst.join_next().await {
        done.unwrap().unwrap();
        let entries = client.0.0.table.live_entries().len();
        assert!(entries <= 3 * SMALLEST, "{entries} entries");
    }
}

#[tokio::test(start_paused = true)]
async fn unfair_entry_serves_at_most_256_grants() {
    let world = World::new(Kind::QUEUES);
    let client = world.client().await;
    let take = async || u64::from(client.acquire(kinds("a")[1].clone()).await.unwrap().token());
    let mut tokens = join_all((0..300).map(|_| take())).await;
    tokens.sort_unstable();
    assert_eq!((tokens[255] - tokens[0], tokens[256] & 0xff), (255, 0));
    sleep(ms(10)).await;
    world.assert_nothing_is_left(&client).await;
}

#[tokio::test(start_paused = true)]
async fn attempt_on_a_name_that_this_client_holds_sends_nothing() {
    let (client, link) = World::new(Kind::QUEUES).connect().await;
    for (held, asked) in [(Mode::Exclusive, Mode::Shared), (Mode::Shared, Mode::Exclusive)] {
        let guard = client.acquire(Request::new("a").with_mode(held)).await.unwrap();
        let before = link.requests();
        let refused =
            client.acquire(Request::new("a").with_mode(asked).with_timeout(Duration::ZERO)).await;
        sleep(ms(50)).await;
        assert_eq!((refused.unwrap_err().kind(), link.requests()), (ErrorKind::Busy, before));
        guard.release().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn max_hold_that_is_over_before_its_guard_is_returned_is_an_error() {
    let client = MemoryLock::new();
    let mut unread = Box::pin(client.acquire(Request::new("a").with_max_hold(ms(1))));
    assert!(futures_util::FutureExt::now_or_never(&mut unread).is_none());
    client.acquire(Request::new("a").with_metadata("next")).await.unwrap().release().await.unwrap();
    let error = unread.await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Lost && error.to_string().contains("max_hold of 1ms"),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn durations_that_reach_the_end_of_the_clock_cause_no_panic() {
    let client = MemoryLock::new();
    let (mut longest, mut step) = (Duration::ZERO, Duration::MAX / 2);
    while !step.is_zero() {
        if longest.checked_add(step).and_then(|longer| Instant::now().checked_add(longer)).is_some()
        {
            longest += step;
        } else {
            step /= 2;
        }
    }
    let request = Request::new("a").with_max_hold(longest).with_timeout(longest);
    let guard = client.acquire(request).await.unwrap();
    guard.while_held(sleep(TTL)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn keep_that_no_caller_got_is_withdrawn_by_the_next_session() {
    let server = crate::MemoryServer::new();
    let (client, other) = (server.connect().await.unwrap(), server.connect().await.unwrap());
    let mut unread = client.acquire(Request::new("a").with_keep_for(TTL * 1000));
    assert!(futures_util::FutureExt::now_or_never(&mut unread).is_none());
    sleep(ms(1)).await;
    server.cut_off(&client);
    sleep(TTL * 2).await;
    drop(unread);
    assert_eq!(other.list("").await.unwrap(), ["a"]);
    server.restore(&client);
    sleep(TTL).await;
    assert_eq!(other.list("").await.unwrap(), [""; 0]);
}

/// A second write for each grant would add to the load of a server just when it is slow.
#[tokio::test(start_paused = true)]
async fn free_name_takes_one_request_however_slow_the_answer() {
    let (client, link) = World::new(Kind::QUEUES).connect().await;
    link.conditions().latency = 100..101;
    let before = link.requests();
    let _guard = client.acquire(Request::new("a")).await.unwrap();
    sleep(ms(500)).await;
    assert_eq!(link.requests() - before, 1);
}

#[tokio::test(start_paused = true)]
async fn close_does_not_wait_for_a_request_that_was_waiting_for_company() {
    let world = World::new(Kind::QUEUES);
    let ((client, link), other) = (world.connect().await, world.client().await);
    let _holder = other.acquire(Request::new("a")).await.unwrap();
    let mut first = client.acquire(Request::new("a"));
    assert!(timeout(ms(50), &mut first).await.is_err());
    // The second is in its batch delay when the client closes.
    let mut second = client.acquire(Request::new("a"));
    assert!(futures_util::FutureExt::now_or_never(&mut second).is_none());
    let (start, before) = (Instant::now(), link.requests());
    client.close().await.unwrap();
    assert!(start.elapsed() < ms(20), "{:?}", start.elapsed());
    assert_eq!(link.requests() - before, 2, "one leave, and the end of the session");
}
