//! On a store with edits and signals.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::future::join_all;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    api::{DistributedLock, Mode, Request},
    simulation::{Kind, TTL, World, ms},
};

#[tokio::test(start_paused = true)]
async fn hand_over_takes_three_requests_however_many_clients_wait() {
    for clients in [8, 100] {
        let world = World::new(Kind::Database);
        let connected = join_all((0..clients).map(|_| world.connect())).await;
        let requests = || connected.iter().map(|(_, link)| link.requests()).sum::<usize>();
        let (grants, mut tasks) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
        for (client, grants) in connected.iter().map(|(client, _)| (client.clone(), grants.clone()))
        {
            tasks.spawn(async move {
                loop {
                    client.acquire(Request::new("a")).await.unwrap().release().await.unwrap();
                    grants.fetch_add(1, Relaxed);
                }
            });
        }
        sleep(TTL / 10).await;
        let before = requests();
        grants.store(0, Relaxed);
        sleep(TTL / 7).await;
        let renewals = clients;
        let per_grant = (requests() - before - renewals) as f64 / grants.load(Relaxed) as f64;
        // A join, a read and a leave. The rest are looks at the inbox and at sessions.
        assert!((3.0..3.5).contains(&per_grant), "{per_grant} with {clients} clients");
    }
}

#[tokio::test(start_paused = true)]
async fn next_client_holds_soon_after_a_long_hold_and_polls_little_meanwhile() {
    let permit = Mode::Permit { limit: 2 };
    for (holders, mode) in [(1, Mode::Exclusive), (2, permit)] {
        let (world, request) = (World::new(Kind::Database), Request::new("a").with_mode(mode));
        let hold = async |_| world.client().await.acquire(request.clone()).await.unwrap();
        let mut guards = join_all((0..holders).map(hold)).await;
        let (client, link) = world.connect().await;
        let mut waiter = Box::pin(client.acquire(request.clone()));
        assert!(timeout(ms(3050), &mut waiter).await.is_err());
        assert!(link.requests() < 20, "{}", link.requests());
        drop(guards.remove(0));
        drop(timeout(ms(12), waiter).await.expect("it was not woken").unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn next_client_polls_for_a_holder_that_has_no_signal() {
    let world = World::new(Kind::Database);
    let guard = world.client().await.acquire(Request::new("a")).await.unwrap();
    world.store().raised.send_replace([].into());
    let client = world.client().await;
    let mut waiter = Box::pin(client.acquire(Request::new("a")));
    assert!(timeout(ms(3050), &mut waiter).await.is_err());
    guard.release().await.unwrap();
    timeout(ms(90), waiter).await.unwrap().unwrap().release().await.unwrap();
    assert!(world.store().raised.borrow().is_empty());
}

#[tokio::test(start_paused = true)]
async fn release_that_a_crash_undoes_is_made_again_after_the_next_renewal() {
    let world = World::new(Kind::Database);
    let client = world.client().await;
    let guard = client.acquire(Request::new("a")).await.unwrap();
    let on_disk = world.store().items.clone();
    guard.release().await.unwrap();
    world.store().items = on_disk;
    world.store().has_crashed = true;
    sleep(TTL / 6).await;
    assert_eq!(world.stored_names().await, [""; 0]);
}
