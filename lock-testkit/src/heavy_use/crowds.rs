//! Many names, readers, waiters or clients. What they cost is counted, and never timed.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use lock_core::{DistributedLockExt, Guard, Mode, Request};
use tokio::{sync::Mutex, task::JoinSet, time::sleep};

use crate::{
    Client, Kit, Proxy,
    kit::TTL,
    wait::{empties, granted, is_renewed, queued, shows, soon},
};

const READERS: u64 = 5000;

/// Each of these tests can keep two cores busy, so they take turns.
static TURN: Mutex<()> = Mutex::const_new(());

/// The most that the servers may do for a test's requests.
struct Budget<'a> {
    kit: &'a Kit,
    proxies: Vec<Proxy>,
    reply_bytes: u64,
    redis_commands: u64,
}

impl<'a> Budget<'a> {
    /// The budget covers the clients of the kit that is returned with it.
    fn new(kit: &'a Kit, requests: u64, bytes_each: u64) -> (Kit, Self) {
        let (counted, proxies) = kit.behind_proxies();
        // This leaves room for many renewals of every entry.
        let redis_commands = requests * 500;
        (counted, Self { kit, proxies, reply_bytes: requests * bytes_each, redis_commands })
    }

    /// Runs `work`, and fails as soon as it has cost too much.
    async fn covers<T>(&self, work: impl Future<Output = T>) -> T {
        let watch = async {
            loop {
                sleep(Duration::from_millis(500)).await;
                self.check();
            }
        };
        let output = tokio::select! {
            output = work => output,
            never = watch => never,
        };
        self.check();
        output
    }

    fn check(&self) {
        let bytes: u64 = self.proxies.iter().map(Proxy::reply_bytes).sum();
        assert!(bytes <= self.reply_bytes, "the server sent {bytes} of {} bytes", self.reply_bytes);
        let (commands, most) = (self.kit.redis_commands(), self.redis_commands);
        assert!(commands <= most, "Redis ran {commands} of {most} commands");
    }
}

/// Makes every request in a task of its own.
async fn acquire_together(client: &Client, requests: impl Iterator<Item = Request>) -> Vec<Guard> {
    let mut tasks = JoinSet::new();
    for request in requests {
        let client = client.clone();
        tasks.spawn(async move { client.acquire(request).await.unwrap() });
    }
    // The deadline is for the next grant, so that a slow machine may take its time for all.
    let mut guards = Vec::new();
    while let Some(guard) = soon(tasks.join_next()).await {
        guards.push(guard.unwrap());
    }
    guards
}

fn assert_all_held(guards: &[Guard]) {
    let lost = guards.iter().filter(|guard| !guard.is_held()).count();
    assert_eq!(lost, 0, "of {} guards, {lost} were lost", guards.len());
}

pub async fn crowded_semaphore_costs_a_bystander_nothing(kit: &Kit) {
    let _turn = TURN.lock().await;
    let bystander = kit.child("", &[]);
    bystander.say("lock unrelated");
    bystander.expect("granted");

    let first = kit.client("").await;
    let permits = [first.permit("a", 2).await.unwrap(), first.permit("a", 2).await.unwrap()];
    // A reader has no limit, so from here on a waiter far back in the queue might be granted.
    first.lock_shared("a").await.unwrap().release().await.unwrap();

    let (counted, budget) = Budget::new(kit, 10 * 256, 32 * 1024);
    let mut waiters = JoinSet::new();
    for client in join_all((0..10).map(|_| counted.client(""))).await {
        for _ in 0..256 {
            let client = client.clone();
            waiters.spawn(async move { client.permit("a", 2).await?.release().await });
        }
    }
    let wait_and_drain = async {
        is_renewed(&permits[0]).await;
        assert!(waiters.try_join_next().is_none(), "a third permit was granted");
        for permit in permits {
            permit.release().await.unwrap();
        }
        while let Some(waiter) = soon(waiters.join_next()).await {
            waiter.unwrap().unwrap();
        }
    };
    budget.covers(wait_and_drain).await;
    bystander.say("renew");
    bystander.expect("renewed");
}

pub async fn burst_of_readers_costs_little_for_each(kit: &Kit) {
    readers_cost_little(kit, async |client| {
        let readers = (0..READERS).map(|_| Request::new("a").with_mode(Mode::Shared));
        acquire_together(client, readers).await
    })
    .await;
}

pub async fn readers_that_come_one_by_one_cost_little_for_each(kit: &Kit) {
    readers_cost_little(kit, async |client| {
        let mut readers = Vec::new();
        for _ in 0..READERS {
            readers.push(soon(client.lock_shared("a")).await.unwrap());
        }
        readers
    })
    .await;
}

async fn readers_cost_little(kit: &Kit, arrive: impl AsyncFnOnce(&Client) -> Vec<Guard>) {
    let _turn = TURN.lock().await;
    // An entry for each reader, listed for each reader, would be 100 KB.
    let (counted, budget) = Budget::new(kit, READERS, 4 * 1024);
    let (client, writer) = (counted.client("").await, kit.client("").await);
    let witness = client.lock("witness").await.unwrap();
    let mut readers = budget.covers(arrive(&client)).await;
    assert_all_held(&readers);

    // However the readers are stored, any one of them keeps a writer out.
    let last = readers.swap_remove(readers.len() / 2);
    for released in budget.covers(soon(join_all(readers.into_iter().map(Guard::release)))).await {
        released.unwrap();
    }
    assert!(writer.try_lock("a").await.unwrap().is_none());
    let token = last.token();
    last.release().await.unwrap();
    assert!(soon(writer.lock("a")).await.unwrap().token() > token);
    witness.release().await.unwrap();
    empties(&writer).await;
}

pub async fn ten_thousand_names_are_renewed_in_few_round_trips(kit: &Kit) {
    let turn = TURN.lock().await;
    let (far, proxies) = kit.behind_proxies();
    let client = far.client("").await;
    for proxy in &proxies {
        proxy.delay(Duration::from_millis(20));
    }
    // Its renewals must not queue behind the requests that follow.
    let first = client.lock("first").await.unwrap();
    let names = (0..10_000).map(|number| Request::new(number.to_string()));
    let guards = first.while_held(acquire_together(&client, names)).await.unwrap();
    drop(turn);
    // Now a TTL has 75 round trips, as one of 3 s has at 40 ms.
    for proxy in &proxies {
        proxy.delay(TTL / 150);
    }
    first.while_held(sleep(TTL * 3 / 2)).await.unwrap();
    assert_all_held(&guards);
}

/// The far one joins while the others keep the queue busy, though it would lose every race for it.
pub async fn hundred_clients_and_a_far_one_take_turns(kit: &Kit) {
    let _turn = TURN.lock().await;
    let (far, proxies) = kit.behind_proxies();
    let (far, mut near) = (far.client("ttl=60s").await, Vec::new());
    for proxy in &proxies {
        proxy.delay(Duration::from_millis(20));
    }
    for _ in 0..100 {
        near.push(kit.client("ttl=60s").await);
    }
    let (last_token, is_done) = (parking_lot::Mutex::new(None), AtomicBool::new(false));
    let take_turn = async |client: &Client| {
        let guard = soon(client.lock("a")).await.unwrap();
        assert!(last_token.lock().replace(guard.token()) < Some(guard.token()));
        let _ = guard.release().await;
    };
    let keep_busy = async |client| {
        while !is_done.load(Relaxed) {
            take_turn(client).await;
        }
    };
    let come_from_afar = async {
        take_turn(&far).await;
        take_turn(&far).await;
        is_done.store(true, Relaxed);
    };
    tokio::join!(join_all(near.iter().map(keep_busy)), come_from_afar);
    empties(&far).await;
}

/// Far back, a waiter may watch only one entry ahead of it, and that one need not be granted first.
pub async fn long_queue_keeps_its_order_when_many_give_up(kit: &Kit) {
    const CLIENTS: usize = 60;
    let _turn = TURN.lock().await;
    let (mut clients, mut readers, mut writers) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..CLIENTS {
        let client = kit.client("ttl=60s").await;
        readers.push(soon(client.lock_shared("a")).await.unwrap());
        clients.push(client);
    }
    for client in &clients {
        writers.push(queued(client, Request::new("a")).await);
    }
    let mut staying = Vec::new();
    for (index, writer) in writers.into_iter().enumerate() {
        if index % 3 == 2 { staying.push(writer) } else { writer.abort() }
    }
    let mut last = readers.remove(0);
    drop(readers);
    shows(&clients[0], "a", Some(1), CLIENTS / 3).await;

    while !staying.is_empty() {
        assert!(!staying.iter().any(|writer| writer.is_finished()), "a writer got past {last:?}");
        let token = last.token();
        last.release().await.unwrap();
        last = granted(staying.remove(0)).await;
        assert!(last.token() > token);
    }
}

pub async fn release_reaches_few_of_the_clients_that_wait_for_a_lock(kit: &Kit) {
    release_reaches_few_clients(kit, Mode::Exclusive, 1).await;
}

pub async fn release_reaches_few_of_the_clients_that_wait_for_a_permit(kit: &Kit) {
    release_reaches_few_clients(kit, Mode::Permit { limit: 3 }, 3).await;
}

async fn release_reaches_few_clients(kit: &Kit, mode: Mode, holders: usize) {
    const CLIENTS: usize = 100;
    const RELEASES: usize = 20;
    let _turn = TURN.lock().await;
    let request = Request::new("a").with_mode(mode);
    let first = kit.client("ttl=60s").await;
    let mut holders = acquire_together(&first, (0..holders).map(|_| request.clone())).await;
    let (mut waiters, mut links) = (FuturesUnordered::new(), Vec::new());
    for _ in 0..CLIENTS {
        let (far, proxies) = kit.behind_proxies();
        waiters.push(queued(&far.client("ttl=60s").await, request.clone()).await);
        links.push(proxies);
    }
    let received = || -> Vec<u64> {
        links.iter().map(|proxies| proxies.iter().map(Proxy::reply_bytes).sum()).collect()
    };

    let (start, mut reached) = (Instant::now(), 0);
    for _ in 0..RELEASES {
        let before = received();
        holders.remove(0).release().await.unwrap();
        holders.push(soon(waiters.next()).await.unwrap().unwrap().unwrap());
        // Time enough, in round trips, for the news to reach the others.
        for _ in 0..3 {
            first.lock("b").await.unwrap().release().await.unwrap();
        }
        reached += before.into_iter().zip(received()).filter(|(then, now)| then != now).count();
    }
    // A renewal or a ping, which each client has every few seconds, also counts as reaching it.
    let renewals = CLIENTS * (1 + start.elapsed().as_secs() as usize / 4);
    assert!(
        reached <= 20 * RELEASES + renewals,
        "a release reached {} of {CLIENTS} clients",
        reached / RELEASES
    );
}
