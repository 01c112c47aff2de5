use std::{thread, time::Duration};

use futures_util::{FutureExt, future::join_all};
use lock_core::{DistributedLock, DistributedLockExt, ErrorKind, Fairness, Loss, Mode, Request};
use tokio::runtime::Builder;

use crate::{
    Kit,
    wait::{empties, granted, queued, shows, soon, started},
};

fn each_kind(name: &str) -> [Request; 4] {
    let plain = || Request::new(name);
    [
        plain(),
        plain().with_fairness(Fairness::Unfair),
        plain().with_mode(Mode::Shared),
        plain().with_metadata("m"),
    ]
}

pub async fn acquire_dropped_at_any_point_leaves_nothing(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    let blocker = other.lock("taken").await.unwrap();
    for micros in (0..20).map(|step| step * step * 9) {
        for request in each_kind("free").into_iter().chain(each_kind("taken")) {
            let acquire = started(&client, request);
            thread::sleep(Duration::from_micros(micros));
            drop(acquire);
        }
    }
    shows(&other, "taken", Some(1), 0).await;
    blocker.release().await.unwrap();
    empties(&other).await;
}

pub async fn waiter_dropped_as_it_is_granted_passes_the_lock_on(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    for request in each_kind("a") {
        let holder = other.lock("a").await.unwrap();
        let unread = started(&client, request);
        shows(&other, "a", Some(1), 1).await;
        let next = queued(&other, Request::new("a")).await;
        holder.release().await.unwrap();
        shows(&other, "a", Some(1), 1).await;
        drop(unread);
        granted(next).await.release().await.unwrap();
    }
}

pub async fn attempt_on_a_taken_name_is_busy_and_has_withdrawn(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    let _holder = other.lock("a").await.unwrap();
    for request in each_kind("a") {
        let error = client.acquire(request.with_timeout(Duration::ZERO)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Busy, "{error}");
        assert_eq!(other.inspect("a").await.unwrap().waiting(), 0);
    }
}

pub async fn try_lock_never_fails_on_its_own_entry(kit: &Kit) {
    let client = kit.client("").await;
    for request in each_kind("a").into_iter().cycle().take(12) {
        drop(client.acquire(request.clone()).await.unwrap());
        drop(client.try_lock("a").await.unwrap().expect("its own guard was in the way"));
        drop(started(&client, request));
        drop(client.try_lock("a").await.unwrap().expect("its own request was in the way"));
    }
}

pub async fn one_of_many_try_locks_wins(kit: &Kit) {
    let clients = [kit.client("").await, kit.client("fairness=unfair").await];
    let tries =
        join_all(clients.iter().cycle().take(1200).map(|client| client.try_lock("a"))).await;
    assert_eq!(tries.iter().filter(|result| result.as_ref().unwrap().is_some()).count(), 1);
}

pub async fn close_fails_waiters_and_ends_guards(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    let guard = client.lock("a").await.unwrap();
    let waiter = queued(&client, Request::new("a")).await;
    client.close().await.unwrap();
    assert_eq!(other.list("").await.unwrap(), [""; 0]);
    assert_eq!(guard.lost().now_or_never(), Some(Loss::Closed));
    assert_eq!(soon(waiter).await.unwrap().unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(guard.release().await.unwrap_err().kind(), ErrorKind::Lost);
    assert_eq!(client.lock("a").await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(client.inspect("a").await.unwrap_err().kind(), ErrorKind::Closed);
    client.close().await.unwrap();
}

pub async fn guard_outlives_its_runtime_without_a_panic(kit: &Kit) {
    let on_a_thread = || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let (client, guard) = runtime.block_on(async {
            let client = kit.client("thread=runtime").await;
            drop(client.lock("a").await.unwrap());
            let guard = client.lock("a").await.unwrap();
            drop(queued(&client, Request::new("a")).await);
            (client, guard)
        });
        drop(runtime);
        assert_eq!(guard.lost().now_or_never(), Some(Loss::Closed));
        drop(guard);
        client
    };
    let orphan = thread::scope(|scope| scope.spawn(on_a_thread).join().unwrap());
    assert_eq!(orphan.lock("a").await.unwrap_err().kind(), ErrorKind::Closed);
}

pub async fn requests_past_max_waiters_are_overloaded(kit: &Kit) {
    let client = kit.client("max_waiters=2").await;
    let holder = client.lock("a").await.unwrap();
    let waiters =
        [queued(&client, Request::new("a")).await, queued(&client, Request::new("a")).await];
    let refused = client.lock("a").now_or_never().expect("it waits").unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Overloaded);
    holder.release().await.unwrap();
    for waiter in waiters {
        granted(waiter).await.release().await.unwrap();
    }
    client.lock("a").await.unwrap().release().await.unwrap();
}
