use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use lock_core::{DistributedLock, DistributedLockExt, ErrorKind, Mode, Request};
use tokio::{
    runtime::Handle,
    task::{JoinSet, block_in_place},
    time::{sleep, timeout},
};

use crate::{
    Client, Kit,
    kit::{SHORT, SHORT_TTL, TTL},
    wait::{empties, granted, is_renewed, queued, soon},
};

/// Each task adds to a counter with a yield between reading and writing, and checks the token.
async fn count(clients: &[Client], tasks: u64, rounds: u64) {
    let shared = Arc::new((AtomicU64::new(0), AtomicU64::new(0)));
    let mut counting = JoinSet::new();
    for client in clients.iter().cycle().take(tasks as usize) {
        let (client, shared) = (client.clone(), shared.clone());
        counting.spawn(async move {
            let (counter, last_token) = &*shared;
            for _ in 0..rounds {
                let add = |token: lock_core::Token| async move {
                    assert!(last_token.swap(token.into(), SeqCst) < token.into());
                    let count = counter.load(SeqCst);
                    tokio::task::yield_now().await;
                    counter.store(count + 1, SeqCst);
                };
                client.with_lock("counter", add).await.unwrap();
            }
        });
    }
    counting.join_all().await;
    assert_eq!(shared.0.load(SeqCst), tasks * rounds);
    empties(&clients[0]).await;
}

pub async fn tasks_on_one_client_exclude_each_other(kit: &Kit) {
    count(&[kit.client("").await], 101, 3).await;
}

pub async fn clients_of_both_fairnesses_exclude_each_other_with_rising_tokens(kit: &Kit) {
    let mut clients = Vec::new();
    for fairness in ["fair", "unfair", "fair", "unfair"] {
        clients.push(kit.client(&format!("fairness={fairness}")).await);
    }
    count(&clients, 16, 10).await;
}

pub async fn four_thousand_tasks_share_one_client(kit: &Kit) {
    count(&[kit.client("").await], 4000, 1).await;
    count(&[kit.client("fairness=unfair").await], 4000, 1).await;
}

pub async fn tokens_rise_from_one_client_to_the_next(kit: &Kit) {
    let mut last = None;
    for mode in
        [Mode::Exclusive, Mode::Shared, Mode::Exclusive, Mode::Permit { limit: 2 }, Mode::Exclusive]
    {
        let client = kit.client("").await;
        let guard = client.acquire(Request::new("a").with_mode(mode)).await.unwrap();
        assert!(last.replace(guard.token()) < Some(guard.token()));
        guard.release().await.unwrap();
        client.close().await.unwrap();
    }
}

/// Otherwise a renewal that removes abandoned entries could cover for a leave that does nothing.
pub async fn release_has_freed_the_name_when_it_returns(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    for mode in [Mode::Exclusive, Mode::Shared, Mode::Permit { limit: 2 }] {
        client.acquire(Request::new("a").with_mode(mode)).await.unwrap().release().await.unwrap();
        let next = other.try_lock("a").await.unwrap();
        next.expect("the name is still taken after its release").release().await.unwrap();
    }
}

/// A stalled machine may cost the holder its lock, but only in the right order.
pub async fn renewed_holder_keeps_others_out_past_its_first_ttl(kit: &Kit) {
    let (one, other) = (kit.client(SHORT).await, kit.client("").await);
    let keeps_out = async |mode: Mode| {
        let name = mode.to_string();
        let holder = soon(one.acquire(Request::new(&name).with_mode(mode))).await.unwrap();
        if let Ok(next) = timeout(SHORT_TTL * 3, other.lock(&name)).await {
            assert!(!holder.is_held(), "two hold at once: {holder:?} and {:?}", next.unwrap());
        }
    };
    tokio::join!(keeps_out(Mode::Exclusive), keeps_out(Mode::Shared));
}

pub async fn holder_and_waiter_outlive_two_ttls(kit: &Kit) {
    let (one, other) = (kit.client("").await, kit.client("").await);
    let (guard, reader) = (one.lock("a").await.unwrap(), one.lock_shared("b").await.unwrap());
    let first = queued(&other, Request::new("a")).await;
    let second = queued(&one, Request::new("a")).await;
    guard.while_held(sleep(TTL * 2)).await.unwrap();
    assert!(other.try_lock("b").await.unwrap().is_none());
    reader.release().await.unwrap();
    guard.release().await.unwrap();
    let first = granted(first).await;
    assert!(!second.is_finished());
    first.release().await.unwrap();
    granted(second).await.release().await.unwrap();
}

pub async fn holder_that_blocks_in_place_keeps_its_lock(kit: &Kit) {
    let client = kit.client("").await;
    let holder = tokio::spawn(async move {
        let (kept, dropped) = (client.lock("a").await.unwrap(), client.lock("b").await.unwrap());
        // This wakes the client's task on the thread that is about to block.
        drop(dropped);
        block_in_place(|| Handle::current().block_on(is_renewed(&kept)));
        kept.release().await
    });
    holder.await.unwrap().unwrap();
}

pub async fn distinct_names_never_interfere(kit: &Kit) {
    let (long, wide) = ("x".repeat(512), "é".repeat(256));
    let mut names = vec![
        "a",
        "a/b",
        "A",
        "a%2Fb",
        ".",
        "..",
        "/",
        "{a}",
        "}",
        "a}b",
        "a:queue",
        "🔒",
        " ",
        "a\n",
        "\0",
        "*",
        "a-lock-0000000001",
        "');os.exit()--",
        &long,
        &wide,
    ];
    let (one, other) = (kit.client("").await, kit.client("").await);
    let mut guards = Vec::new();
    for name in &names {
        guards
            .push(one.try_lock(name).await.unwrap().unwrap_or_else(|| panic!("{name:?} is taken")));
        assert!(other.try_lock(name).await.unwrap().is_none(), "{name:?}");
    }
    names.sort_unstable();
    assert_eq!(other.list("").await.unwrap(), names);
    assert_eq!(other.list(".").await.unwrap(), [".", ".."]);
    assert_eq!(other.list("*").await.unwrap(), ["*"]);
}

pub async fn bad_requests_are_refused_with_the_cause(kit: &Kit) {
    let client = kit.client("").await;
    for (request, cause) in [
        (Request::new(""), "empty"),
        (Request::new("é".repeat(257)), "514 bytes"),
        (Request::new("a").with_mode(Mode::Permit { limit: 0 }), "limit of 0"),
        (Request::new("a").with_metadata("x".repeat(4097)), "4097 bytes"),
        (Request::new("a").with_max_hold(Duration::ZERO), "max_hold"),
    ] {
        let error = client.acquire(request).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(client.inspect("").await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(client.lock_all(&["a", ""]).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    let extreme = Request::new("a").with_timeout(Duration::MAX).with_max_hold(Duration::MAX);
    let guard = client.acquire(extreme.with_mode(Mode::Permit { limit: u32::MAX })).await.unwrap();
    guard.release().await.unwrap();
}

pub async fn processes_lose_no_update(kit: &Kit) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "0").unwrap();
    let children =
        ["", "", "fairness=unfair", "fairness=unfair"].map(|settings| kit.child(settings, &[]));
    children.iter().for_each(|child| child.say(&format!("count {}", file.path().display())));
    children.iter().for_each(|child| drop(child.expect("counted")));
    assert_eq!(fs::read_to_string(&file).unwrap(), "100");
}
