//! Ways for a test to wait: for a condition, and with a deadline.

use std::time::{Duration, Instant};

use futures_util::{FutureExt, future::BoxFuture};
use lock_core::{DistributedLock, Guard, Request, Result};
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};

use crate::Client;

/// Only a test that is failing waits this long.
pub(crate) const DEFAULT_DEADLINE: Duration = Duration::from_secs(120);

tokio::task_local! {
    pub(crate) static DEADLINE: Duration;
}

fn deadline() -> Duration {
    DEADLINE.try_get().unwrap_or(DEFAULT_DEADLINE)
}

/// Awaits what should happen without anyone's help.
pub async fn soon<F: IntoFuture>(future: F) -> F::Output {
    timeout(deadline(), future).await.expect("what the test waits for does not happen")
}

/// Waits until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < deadline(), "what the test waits for does not happen: {what}");
        sleep(Duration::from_millis(2).max(start.elapsed() / 50)).await;
    }
}

/// Makes `request` in a task, and waits until the server has it as one more waiter.
pub async fn queued(client: &Client, request: Request) -> JoinHandle<Result<Guard>> {
    let name = request.name().to_owned();
    let before = client.inspect(&name).await.unwrap().waiting();
    let asking = client.clone();
    let task = tokio::spawn(async move { asking.acquire(request).await });
    shows(client, &name, None, before + 1).await;
    task
}

/// Waits until the server shows this many holders, if given, and waiters.
pub async fn shows(client: &Client, name: &str, holders: Option<usize>, waiting: usize) {
    eventually(&format!("{name:?} has {holders:?} holders and {waiting} waiters"), async || {
        let status = client.inspect(name).await.unwrap();
        status.waiting() == waiting
            && holders.is_none_or(|holders| status.holders().len() == holders)
    })
    .await;
}

/// Waits until a crowd on one client has moved up to the server as far as it will. The window of 256
/// fills in large steps, so where it stops depends on how the crowd arrived.
pub async fn window_fills(client: &dyn DistributedLock, name: &str) {
    eventually("one holds, and the window is more than half full", async || {
        let status = client.inspect(name).await.unwrap();
        let waiting = status.waiting();
        assert!(waiting <= 256, "the server has {waiting} waiters");
        status.holders().len() == 1 && waiting > 128
    })
    .await;
}

/// Waits until the namespace has no entries.
pub(crate) async fn empties(client: &Client) {
    eventually("no entry is left", async || client.list("").await.unwrap().is_empty()).await;
}

/// The guard that a task from [`queued`] gets.
pub async fn granted(task: JoinHandle<Result<Guard>>) -> Guard {
    soon(task).await.unwrap().unwrap()
}

/// A request that is in its client's line, and that moves on only when the test polls it.
pub fn started(client: &Client, request: Request) -> BoxFuture<'static, Result<Guard>> {
    let client = client.clone();
    // Unconstrained, since Tokio would otherwise refuse a task that polls hundreds of futures.
    let acquire = tokio::task::unconstrained(async move { client.acquire(request).await });
    let mut acquire = acquire.boxed();
    match (&mut acquire).now_or_never() {
        Some(result) => async { result }.boxed(),
        None => acquire,
    }
}

/// Waits for a renewal that was sent after this call, which shows that the guard has come through.
/// The first to move the deadline may have been under way already, so it waits for two.
pub async fn is_renewed(guard: &Guard) {
    for _ in 0..2 {
        // The clock is read in such an order that a pause in between cannot look like a renewal.
        let left = guard.valid_for();
        let old_deadline = Instant::now() + left;
        eventually("the guard is renewed", async || {
            assert!(guard.is_held(), "the guard was lost");
            Instant::now() + guard.valid_for() > old_deadline
        })
        .await;
    }
}
