use futures_util::future::join_all;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::fake::{Data, Fake, TTL, ms};
use crate::{ErrorKind, Loss, Mode, Request};

#[tokio::test(start_paused = true)]
async fn free_name_takes_one_write_and_its_release_another() {
    let (client, network) = Fake::connect(&Data::start(true, ms(1)), 1).await;
    let before = network.lock().requests;
    for name in ["a", "a", "b"] {
        client.acquire(Request::new(name)).await.unwrap().release().await.unwrap();
    }
    assert_eq!(network.lock().requests - before, 6);
}

#[tokio::test(start_paused = true)]
async fn far_client_joins_and_leaves_a_queue_that_near_ones_never_let_rest() {
    fastrand::seed(1);
    for mode in [Mode::Exclusive, Mode::Shared] {
        let (server, mut near) = (Data::start(true, ms(1)), JoinSet::new());
        let request = Request::new("a").with_mode(mode);
        let keeper = Fake::connect(&server, 0).await.0;
        let _reader = keeper.acquire(request.clone()).await.ok().filter(|_| mode == Mode::Shared);
        for seed in 0..6 {
            let (client, request) = (Fake::connect(&server, seed).await.0, request.clone());
            near.spawn(async move {
                loop {
                    client.acquire(request.clone()).await.unwrap().release().await.unwrap();
                }
            });
        }
        let (far, network) = Fake::connect(&server, 9).await;
        network.lock().latency = 40..41;
        for _ in 0..5 {
            let guard = timeout(TTL / 2, far.acquire(request.clone())).await.expect("it starves");
            guard.unwrap().release().await.unwrap();
        }
        assert!(network.lock().seen.contains("call for help"));
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_poll_five_times_a_second_however_many_they_are() {
    let server = Data::start(true, ms(1));
    let (holder, (client, network)) =
        (Fake::connect(&server, 1).await.0, Fake::connect(&server, 2).await);
    let _guard = holder.acquire(Request::new("a")).await.unwrap();
    let mut waiters = JoinSet::new();
    for client in std::iter::repeat_n(client, 100) {
        waiters
            .spawn(async move { client.acquire(Request::new("a").with_mode(Mode::Shared)).await });
    }
    sleep(ms(2000)).await;
    let before = network.lock().requests;
    sleep(ms(3000)).await;
    let requests = network.lock().requests - before;
    assert!((15..=20).contains(&requests), "{requests}");
}

#[tokio::test(start_paused = true)]
async fn one_attempt_sees_that_a_holder_is_dead_and_never_sooner() {
    for tick in [ms(1), ms(1000)] {
        let server = Data::start(true, tick);
        let (dying, network) = Fake::connect(&server, 1).await;
        let guard = dying.acquire(Request::new("a")).await.unwrap();
        network.lock().down_until = Instant::now() + TTL * 100;
        for (pause, is_free) in [(TTL - ms(100), false), (ms(100) + tick * 2, true)] {
            sleep(pause).await;
            let newcomer = Fake::connect(&server, 2).await.0;
            let attempt = newcomer.acquire(Request::new("a").with_timeout(ms(0))).await;
            assert_eq!(attempt.is_ok(), is_free, "{attempt:?}");
        }
        assert!(!guard.is_held());
    }
}

#[tokio::test(start_paused = true)]
async fn forced_release_does_not_lengthen_a_dead_holders_other_locks() {
    let server = Data::start(true, ms(1));
    let ((dying, network), (operator, _)) =
        (Fake::connect(&server, 1).await, Fake::connect(&server, 2).await);
    let guards = join_all(["a", "b"].map(|name| dying.acquire(Request::new(name)))).await;
    let died = Instant::now();
    network.lock().down_until = died + TTL * 100;
    sleep(TTL * 3 / 4).await;
    assert!(operator.force_release("a", guards[0].as_ref().unwrap().token()).await.unwrap());
    operator.acquire(Request::new("b")).await.unwrap().release().await.unwrap();
    assert!(died.elapsed() < TTL + ms(100));
}

#[tokio::test(start_paused = true)]
async fn holder_learns_that_its_record_was_deleted_by_hand() {
    for folder in ["/locks/", "/sessions/"] {
        let server = Data::start(true, ms(1));
        let client = Fake::connect(&server, 1).await.0;
        let guard = client.acquire(Request::new("a")).await.unwrap();
        server.lock().items.retain(|key, _| !key.contains(folder));
        assert_ne!(timeout(TTL / 3, guard.lost()).await.unwrap(), Loss::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn queue_that_is_full_is_overloaded_and_harms_nobody() {
    let server = Data::start(true, ms(1));
    server.lock().max_value = 4096;
    let client = Fake::connect(&server, 1).await.0;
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
    let server = Data::start(true, ms(1));
    server.lock().max_value = 4096;
    let (dying, network) = Fake::connect(&server, 1).await;
    let _readers =
        join_all((0..100).map(|_| dying.acquire(Request::new("a").with_mode(Mode::Shared)))).await;
    network.lock().down_until = Instant::now() + TTL * 100;
    sleep(TTL).await;
    let newcomer = Fake::connect(&server, 2).await.0;
    drop(newcomer.acquire(Request::new("a").with_timeout(ms(0))).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn release_that_is_refused_is_made_up_for_at_the_next_renewal() {
    let server = Data::start(true, ms(1));
    let client = Fake::connect(&server, 1).await.0;
    let guard = client.acquire(Request::new("a")).await.unwrap();
    server.lock().refuses_deletes = true;
    assert_eq!(guard.release().await.unwrap_err().kind(), ErrorKind::PermissionDenied);
    server.lock().refuses_deletes = false;
    sleep(TTL / 6).await;
    assert_eq!(server.lock().keys().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn short_job_cleans_up_after_the_dead_as_it_closes() {
    let server = Data::start(true, ms(1));
    let (dying, network) = Fake::connect(&server, 1).await;
    let _held = dying.acquire(Request::new("held")).await.unwrap();
    let _kept = dying.acquire(Request::new("kept").with_keep_for(TTL * 2)).await.unwrap();
    network.lock().down_until = Instant::now() + TTL * 100;
    sleep(TTL * 6).await;
    let job = Fake::connect(&server, 2).await.0;
    job.acquire(Request::new("other")).await.unwrap().release().await.unwrap();
    job.close().await.unwrap();
    assert_eq!(server.lock().keys(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn record_that_cannot_be_read_blocks_its_name_and_says_so() {
    let server = Data::start(true, ms(1));
    let client = Fake::connect(&server, 1).await.0;
    let foreign = crate::store::Item::new("mine".into(), "1".into(), ms(1), ms(1));
    server.lock().items.insert("locks/locks/a".into(), foreign);
    let error = client.acquire(Request::new("a")).await.unwrap_err();
    assert!(error.to_string().contains("\"locks/locks/a\" is not a record"), "{error}");
    assert_eq!(client.list("").await.unwrap(), ["a"]);
}
