//! What is particular to the `Store` protocol, on paused time.

mod shortcuts;

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use crate::{
    api::{DistributedLock, ErrorKind, Guard, LockAdmin, Loss, Mode, Request, Result},
    simulation::{Client, Kind, TTL, World, ms},
};

#[tokio::test(start_paused = true)]
async fn free_name_takes_one_write_and_its_release_another() {
    let (client, link) = World::new(Kind::STORE).connect().await;
    sleep(ms(10)).await;
    let before = link.requests();
    for name in ["a", "a", "b"] {
        client.acquire(Request::new(name)).await.unwrap().release().await.unwrap();
    }
    assert_eq!(link.requests() - before, 6);
}

#[tokio::test(start_paused = true)]
async fn only_a_write_that_grants_another_client_is_announced() {
    let world = World::new(Kind::STORE);
    let (first, second) = (world.client().await, world.client().await);
    let guard = first.acquire(Request::new("a")).await.unwrap();
    let mut waiter = Box::pin(second.acquire(Request::new("a")));
    assert!(timeout(ms(100), &mut waiter).await.is_err());
    guard.release().await.unwrap();
    waiter.await.unwrap().release().await.unwrap();
    sleep(ms(10)).await;
    assert_eq!(world.store().announced, ["locks/locks/a"]);
}

#[tokio::test(start_paused = true)]
async fn far_client_joins_and_leaves_a_queue_that_near_ones_never_let_rest() {
    for (kind, mode) in [
        (Kind::STORE, Mode::Exclusive),
        (Kind::STORE, Mode::Shared),
        (Kind::Database, Mode::Shared),
    ] {
        let (world, mut near) = (World::new(kind), JoinSet::new());
        let request = Request::new("a").with_mode(mode);
        let keeper = world.client().await;
        let _reader = keeper.acquire(request.clone()).await.ok().filter(|_| mode == Mode::Shared);
        for _ in 0..6 {
            let (client, request) = (world.client().await, request.clone());
            near.spawn(async move {
                loop {
                    client.acquire(request.clone()).await.unwrap().release().await.unwrap();
                }
            });
        }
        let (far, link) = world.connect().await;
        link.conditions().latency = 40..41;
        for _ in 0..5 {
            let guard = timeout(TTL / 2, far.acquire(request.clone())).await.expect("it starves");
            guard.unwrap().release().await.unwrap();
        }
        assert!(world.log.take().reached.contains("call for help"));
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_poll_five_times_a_second_however_many_they_are() {
    let world = World::new(Kind::STORE);
    let (holder, (client, link)) = (world.client().await, world.connect().await);
    let _guard = holder.acquire(Request::new("a")).await.unwrap();
    let mut waiters = JoinSet::new();
    for client in std::iter::repeat_n(client, 100) {
        waiters
            .spawn(async move { client.acquire(Request::new("a").with_mode(Mode::Shared)).await });
    }
    sleep(ms(2000)).await;
    let before = link.requests();
    sleep(ms(3000)).await;
    let requests = link.requests() - before;
    assert!((15..=20).contains(&requests), "{requests}");
}

#[tokio::test(start_paused = true)]
async fn one_attempt_sees_that_a_holder_is_dead_and_never_sooner() {
    for tick in [ms(1), ms(1000)] {
        let world = World::new(Kind::Store { versions_rise: true, tick });
        let (dying, link) = world.connect().await;
        let guard = dying.acquire(Request::new("a")).await.unwrap();
        link.cut();
        for (pause, is_free) in [(TTL - ms(100), false), (ms(100) + tick * 2, true)] {
            sleep(pause).await;
            let newcomer = world.client().await;
            let attempt = newcomer.acquire(Request::new("a").with_timeout(ms(0))).await;
            assert_eq!(attempt.is_ok(), is_free, "{attempt:?}");
        }
        assert!(!guard.is_held());
    }
}

#[tokio::test(start_paused = true)]
async fn forced_release_does_not_lengthen_a_dead_holders_other_locks() {
    let world = World::new(Kind::STORE);
    let ((dying, link), (operator, _)) = (world.connect().await, world.connect().await);
    let guards = join_all(["a", "b"].map(|name| dying.acquire(Request::new(name)))).await;
    let died = Instant::now();
    link.cut();
    sleep(TTL * 3 / 4).await;
    assert!(operator.force_release("a", guards[0].as_ref().unwrap().token()).await.unwrap());
    operator.acquire(Request::new("b")).await.unwrap().release().await.unwrap();
    assert!(died.elapsed() < TTL + ms(100));
}

#[tokio::test(start_paused = true)]
async fn holder_learns_that_its_record_was_deleted_by_hand() {
    for folder in ["/locks/", "/sessions/"] {
        let world = World::new(Kind::STORE);
        let client = world.client().await;
        let guard = client.acquire(Request::new("a")).await.unwrap();
        world.store().items.retain(|key, _| !key.contains(folder));
        assert_ne!(timeout(TTL / 3, guard.lost()).await.unwrap(), Loss::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn queue_that_is_full_is_overloaded_and_harms_nobody() {
    let world = World::new(Kind::STORE);
    world.store().max_value = 4096;
    let client = world.client().await;
    let readers = (0..100).map(|_| client.acquire(Request::new("a").with_mode(Mode::Shared)));
    let (held, refused): (Vec<_>, Vec<_>) =
        join_all(readers).await.into_iter().partition(Result::is_ok);
    assert!(held.len() > 10 && !refused.is_empty());
    assert!(
        refused.iter().all(|reader| reader.as_ref().unwrap_err().kind() == ErrorKind::Overloaded)
    );
    for reader in held {
        reader.unwrap().release().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn queue_that_is_full_of_the_dead_takes_a_newcomer() {
    let world = World::new(Kind::STORE);
    world.store().max_value = 4096;
    let (dying, link) = world.connect().await;
    let _readers =
        join_all((0..100).map(|_| dying.acquire(Request::new("a").with_mode(Mode::Shared)))).await;
    link.cut();
    sleep(TTL).await;
    let newcomer = world.client().await;
    drop(newcomer.acquire(Request::new("a").with_timeout(TTL + ms(500))).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn release_that_is_refused_is_made_up_for_at_the_next_renewal() {
    let world = World::new(Kind::STORE);
    let client = world.client().await;
    let guard = client.acquire(Request::new("a")).await.unwrap();
    world.store().refuses_deletes = true;
    guard.release().await.unwrap();
    assert_eq!(client.0.last_failure().unwrap().kind(), ErrorKind::PermissionDenied);
    world.store().refuses_deletes = false;
    sleep(TTL / 6).await;
    assert_eq!(world.store().keys().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn short_jobs_clean_up_after_the_dead_as_they_close() {
    let world = World::new(Kind::STORE);
    let (dying, link) = world.connect().await;
    let _held = dying.acquire(Request::new("held")).await.unwrap();
    let _kept = dying.acquire(Request::new("kept").with_keep_for(TTL * 2)).await.unwrap();
    link.cut();
    // The first only notes that the session is overdue.
    for _ in 0..2 {
        sleep(TTL * 6).await;
        let job = world.client().await;
        job.acquire(Request::new("other")).await.unwrap().release().await.unwrap();
        job.close().await.unwrap();
    }
    assert_eq!(world.store().keys(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn record_that_cannot_be_read_blocks_its_name_and_says_so() {
    let world = World::new(Kind::STORE);
    let client = world.client().await;
    let foreign = super::Item::new("mine".into(), "1".into(), ms(1), ms(1));
    world.store().items.insert("locks/locks/a".into(), foreign);
    let error = client.acquire(Request::new("a")).await.unwrap_err();
    assert!(error.to_string().contains("\"locks/locks/a\" is not a record"), "{error}");
    assert_eq!(client.list("").await.unwrap(), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn panic_in_a_store_closes_the_client_and_frees_its_locks_before_the_ttl() {
    // In a name's task, in a renewal, and in the work that follows a renewal.
    for request in ["swap locks/locks/b", "swap locks/sessions/", "read locks/locks/a"] {
        let world = World::new(Kind::STORE);
        let client = world.client().await;
        let guard = client.acquire(Request::new("a")).await.unwrap();
        world.store().panics_in = Some(request);
        let _ = timeout(TTL / 5, client.acquire(Request::new("b"))).await;
        assert_eq!(timeout(TTL / 5, guard.lost()).await, Ok(Loss::Closed), "{request}");
        let error = client.acquire(Request::new("c")).await.unwrap_err();
        assert!(error.to_string().ends_with("panicked: trouble in the store"), "{error}");
        sleep(TTL / 3).await;
        let other = world.client().await;
        drop(other.acquire(Request::new("a").with_timeout(ms(0))).await.expect(request));
    }
}

#[tokio::test(start_paused = true)]
async fn close_tells_of_a_release_that_was_refused() {
    let world = World::new(Kind::STORE);
    let client = world.client().await;
    let guard = client.acquire(Request::new("a")).await.unwrap();
    world.store().refuses_deletes = true;
    guard.release().await.unwrap();
    assert_eq!(client.close().await.unwrap_err().kind(), ErrorKind::PermissionDenied);
}

#[tokio::test(start_paused = true)]
async fn step_of_the_stores_clock_ends_no_hold() {
    for step in [TTL / 2, TTL * 2, TTL * 10_000] {
        let world = World::new(Kind::STORE);
        let ((holder, link), old) = (world.connect().await, world.client().await);
        let guards = join_all(["a", "b"].map(|name| holder.acquire(Request::new(name)))).await;
        sleep(TTL * 3).await;
        link.cut();
        let cut = Instant::now();
        world.store().clock_ahead = step;
        let take = async |(client, guard): (Client, &Result<Guard>)| {
            let guard = guard.as_ref().unwrap();
            let _next = client.acquire(Request::new(guard.name())).await.unwrap();
            assert!(
                !guard.is_held() && cut.elapsed() < TTL + ms(300),
                "{step:?} {:?}",
                cut.elapsed()
            );
        };
        join_all([old, world.client().await].into_iter().zip(&guards).map(take)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn holder_renews_through_a_step_of_the_stores_clock() {
    let world = World::new(Kind::STORE);
    let guard = world.client().await.acquire(Request::new("a")).await.unwrap();
    world.store().clock_ahead = TTL * 6;
    let attempt = world.client().await.acquire(Request::new("a").with_timeout(ms(0))).await;
    assert_eq!(attempt.unwrap_err().kind(), ErrorKind::Busy);
    sleep(TTL * 2).await;
    assert!(guard.is_held());
}

#[tokio::test(start_paused = true)]
async fn short_lived_clients_get_the_lock_of_a_holder_that_died_long_ago() {
    for timeout in [ms(0), TTL / 4] {
        let world = World::new(Kind::STORE);
        let (holder, link) = world.connect().await;
        let _guard = holder.acquire(Request::new("a")).await.unwrap();
        link.cut();
        sleep(TTL * 10).await;
        let (start, request) = (Instant::now(), Request::new("a").with_timeout(timeout));
        loop {
            let client = world.client().await;
            assert_eq!(client.inspect("a").await.unwrap().holders(), []);
            let Err(error) = client.acquire(request.clone()).await else { break };
            assert!(
                !timeout.is_zero() && error.to_string().contains("has stopped renewing"),
                "{error}"
            );
        }
        assert!((TTL..TTL + ms(100)).contains(&start.elapsed()), "{:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn holder_that_sees_the_store_go_back_checks_all_its_holds_at_once() {
    let world = World::new(Kind::STORE);
    let client = world.client().await;
    let backup = world.store().items.clone();
    let guards =
        join_all((0..100).map(|name| client.acquire(Request::new(name.to_string())))).await;
    sleep(TTL).await;
    world.store().items = backup;
    sleep(TTL / 7 + ms(20)).await;
    assert!(guards.iter().all(|guard| !guard.as_ref().unwrap().is_held()));
}

/// Nine clients at a time, each of which connects, makes `request`, and closes.
fn short_jobs(world: &Arc<World>, request: &Request) -> JoinSet<()> {
    let repeat = |(world, request): (Arc<World>, Request)| async move {
        loop {
            let job = world.client().await;
            if let Ok(guard) = job.acquire(request.clone()).await {
                guard.release().await.unwrap();
            }
            job.close().await.unwrap();
        }
    };
    std::iter::repeat_n((world.clone(), request.clone()), 9).map(repeat).collect()
}

#[tokio::test(start_paused = true)]
async fn far_client_looks_and_locks_among_short_lived_ones() {
    for version in [0, 1 << 60] {
        let world = Arc::new(World::new(Kind::STORE));
        world.store().writes = version;
        let _jobs = ["a", "b"].map(|name| short_jobs(&world, &Request::new(name)));
        let (far, link) = world.connect().await;
        link.conditions().latency = 40..41;
        for _ in 0..3 {
            timeout(TTL / 4, far.inspect("a")).await.expect("it starves").unwrap();
            let guard = timeout(TTL / 2, far.acquire(Request::new("a"))).await.expect("it starves");
            guard.unwrap().release().await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn far_holder_changes_its_entry_among_clients_that_only_try() {
    for kind in [Kind::STORE, Kind::Database] {
        let world = Arc::new(World::new(kind));
        let (far, link) = world.connect().await;
        link.conditions().latency = 40..41;
        let guard = far.acquire(Request::new("a").with_keep_for(TTL * 100)).await.unwrap();
        let _jobs = short_jobs(&world, &Request::new("a").with_timeout(ms(0)));
        sleep(ms(100)).await;
        assert!(far.extend("a", guard.token(), TTL * 200).await.unwrap());
        assert!(far.force_release("a", guard.token()).await.unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn tokens_rise_while_versions_grow_to_any_size() {
    let world = World::new(Kind::STORE);
    let (one, other, mut last) = (world.client().await, world.client().await, None);
    for version in [100, 1 << 46, 1_771_433_134_872_271_011, 1 << 127] {
        let holder = one.acquire(Request::new("a")).await.unwrap();
        world.store().writes = version;
        let mut waiter = Box::pin(other.acquire(Request::new("a")));
        assert!(timeout(TTL, &mut waiter).await.is_err() && holder.is_held());
        assert!(last.replace(holder.token()) < Some(holder.token()));
        holder.release().await.unwrap();
        let next = waiter.await.unwrap();
        assert!(last.replace(next.token()) < Some(next.token()));
        next.release().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn edit_that_leaves_the_records_alone_costs_neither_lock_nor_position() {
    let world = World::new(Kind::STORE);
    let clients = join_all([(); 3].map(|()| world.client())).await;
    let holder = clients[0].acquire(Request::new("a")).await.unwrap();
    let mut waiters = Vec::new();
    for client in &clients[1..] {
        world.store().edit_all();
        waiters.push(Box::pin(client.acquire(Request::new("a"))));
        assert!(timeout(ms(100), waiters.last_mut().unwrap()).await.is_err());
    }
    world.store().edit_all();
    sleep(TTL * 2).await;
    assert!(holder.is_held());
    assert_eq!(clients[1].inspect("a").await.unwrap().holders()[0].token(), Some(holder.token()));
    let mut last = holder;
    for waiter in waiters {
        let token = last.token();
        last.release().await.unwrap();
        last = timeout(ms(500), waiter).await.unwrap().unwrap();
        assert!(last.token() > token);
    }
}

#[tokio::test(start_paused = true)]
async fn far_short_jobs_remove_every_keep_that_is_over_and_each_reads_few() {
    let world = World::new(Kind::STORE);
    let maker = world.client().await;
    for number in 0..1000 {
        let keep_for = if number % 10 == 0 { TTL } else { TTL * 1000 };
        drop(
            maker.acquire(Request::new(number.to_string()).with_keep_for(keep_for)).await.unwrap(),
        );
    }
    maker.close().await.unwrap();
    for (pause, left) in [(TTL * 2, 900), (TTL * 1000, 0)] {
        sleep(pause).await;
        for _ in 0..17 {
            let (job, link) = world.connect().await;
            link.conditions().latency = 50..51;
            world.store().listed = 0;
            job.acquire(Request::new("job")).await.unwrap().release().await.unwrap();
            job.close().await.unwrap();
            assert!(left == 0 || world.store().listed < 70, "{}", world.store().listed);
        }
        assert_eq!(world.store().keys().len(), left);
    }
    assert!(world.store().items.is_empty(), "the bookmark has stayed");
}

#[tokio::test(start_paused = true)]
async fn garbled_session_is_named_and_harms_only_its_own_names() {
    let world = World::new(Kind::STORE);
    let (dying, link) = world.connect().await;
    let _guard = dying.acquire(Request::new("a")).await.unwrap();
    link.cut();
    let key = world.store().keys().into_iter().find(|key| key.contains("/sessions/")).unwrap();
    world.store().items.get_mut(&key).unwrap().value = "garbled".to_owned();
    let client = world.client().await;
    drop(client.acquire(Request::new("over").with_keep_for(ms(100))).await.unwrap());
    let _held = client.acquire(Request::new("b")).await.unwrap();
    sleep(TTL * 3).await;
    assert_eq!(world.store().keys().iter().filter(|key| key.ends_with("/over")).count(), 0);
    assert_eq!(client.list("").await.unwrap(), ["a", "b"]);
    let error = client.inspect("a").await.unwrap_err();
    assert!(error.to_string().contains(&format!("{key:?}")), "{error}");
}
