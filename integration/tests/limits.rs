//! Many names and many waiters, with the memory that they take.

use std::{alloc::System, sync::Mutex, time::Duration};

use cap::Cap;
use futures_util::{StreamExt, future::join_all, stream};
use lock_any::{Client, DistributedLockExt, LockAdmin, connect};
use lock_testkit::{
    Backend, Servers, eventually, is_renewed,
    support::{window_fills, with_defaults},
};
use tokio::{runtime::Runtime, task::JoinSet};

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// The heap is shared, so the tests take turns.
static TURN: Mutex<()> = Mutex::new(());

const TTL: Duration = Duration::from_secs(30);
/// For 10,000 names. etcd needs the most: 79 reads of 128 keys, and a keep-alive for each of 40 leases.
const REQUESTS_PER_RENEWAL: u64 = 130;

async fn holds_ten_thousand_names(client: &Client, servers: Option<&Servers>) {
    let names: Vec<String> = (0..10_000).map(|n| format!("customer/{n}")).collect();
    let guards: Vec<_> = join_all(names.iter().map(|name| client.lock(name)))
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect();
    let requests = || servers.map_or(0, Servers::requests);
    let (start, before) = (std::time::Instant::now(), requests());
    if servers.is_some() {
        is_renewed(&guards[0]).await;
    }
    let made = requests() - before;
    // One round may have been under way at the start, and another at the end.
    let rounds = start.elapsed().div_duration_f64(TTL / 7) as u64 + 2;
    assert!(made <= rounds * REQUESTS_PER_RENEWAL, "{made} requests in {rounds} rounds");
    assert_eq!(client.list("customer/").await.unwrap().len(), 10_000);
    assert!(guards.iter().all(|guard| guard.is_held()));
    stream::iter(guards)
        .for_each_concurrent(1000, async |guard| guard.release().await.unwrap())
        .await;
}

async fn serves_fifty_thousand_waiters(client: &Client) {
    let (holder, before, mut waiters) =
        (client.lock("crowded").await.unwrap(), HEAP.allocated(), JoinSet::new());
    let (asking, mut asked) = tokio::sync::mpsc::channel::<()>(1);
    for _ in 0..50_000 {
        let (client, asking) = (client.clone(), asking.clone());
        waiters.spawn(async move {
            drop(asking);
            client.lock("crowded").await.map(drop).unwrap();
        });
    }
    drop(asking);
    asked.recv().await;
    window_fills(client, "crowded").await;
    let each = (HEAP.allocated() - before) / 50_000;
    println!("a waiter takes {each} bytes, its task included");
    assert!(each <= 2048);
    drop(holder);
    waiters.join_all().await;
}

async fn uses_names_once(client: &Client, names: std::ops::Range<u32>) {
    let once = async |n| client.lock(&format!("order/{n}")).await.unwrap().release().await.unwrap();
    stream::iter(names).for_each_concurrent(200, once).await;
}

fn within_limits(backend: Option<Backend>) {
    let _turn = TURN.lock();
    let servers = backend.map(Servers::start);
    let stored = || servers.as_ref().map_or(0, Servers::stored);
    Runtime::new().unwrap().block_on(async {
        let url = servers.as_ref().map_or("memory://".to_owned(), Servers::url);
        let client = connect(&with_defaults(&url)).await.unwrap();
        // On Redis, connecting has written the marker.
        let empty = stored();
        // Connections grow their buffers to the size of a burst, and keep them.
        uses_names_once(&client, 0..2000).await;
        let before = HEAP.allocated();
        uses_names_once(&client, 2000..102_000).await;
        eventually("the memory is given back", async || HEAP.allocated() < before + 200_000).await;
        holds_ten_thousand_names(&client, servers.as_ref()).await;
        serves_fifty_thousand_waiters(&client).await;
        eventually("the server is empty", async || stored() == empty).await;
    });
}

#[test]
fn memory() {
    within_limits(None);
}

mod long {
    use super::*;

    #[test]
    fn zookeeper() {
        within_limits(Some(Backend::ZooKeeper));
    }

    #[test]
    fn redis() {
        within_limits(Some(Backend::Redis));
    }

    #[test]
    fn etcd() {
        within_limits(Some(Backend::Etcd));
    }
}
