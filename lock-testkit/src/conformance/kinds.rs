use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use lock_core::{
    DistributedLock, DistributedLockExt, ErrorKind, Loss, Mode, Owner, Request, Token,
};

use crate::{
    Client, Kit,
    wait::{empties, granted, queued, shows, soon},
};

pub async fn readers_hold_together_and_queue_behind_a_writer(kit: &Kit) {
    let (one, other) = (kit.client("").await, kit.client("").await);
    let readers = [one.lock_shared("a").await.unwrap(), other.lock_shared("a").await.unwrap()];
    let writer = queued(&one, Request::new("a")).await;
    let mut later = Vec::new();
    for client in [&one, &other, &other] {
        later.push(queued(client, Request::new("a").with_mode(Mode::Shared)).await);
    }
    for reader in readers {
        assert!(!writer.is_finished());
        reader.release().await.unwrap();
    }
    let writer = granted(writer).await;
    assert!(later.iter().all(|reader| !reader.is_finished()));
    let token = writer.token();
    writer.release().await.unwrap();
    let later = join_all(later.into_iter().map(granted)).await;
    assert!(later.iter().all(|reader| reader.is_held() && reader.token() > token));
}

pub async fn any_permit_holders_release_admits_the_next(kit: &Kit) {
    let (one, other) = (kit.client("").await, kit.client("").await);
    let mut holders = join_all((0..3).map(|_| async { one.permit("a", 3).await.unwrap() })).await;
    for leaving in [1, 0, 2] {
        let next = queued(&other, Request::new("a").with_mode(Mode::Permit { limit: 3 })).await;
        holders.remove(leaving).release().await.unwrap();
        holders.push(granted(next).await);
    }
    shows(&one, "a", Some(3), 0).await;
}

pub async fn owner_reenters_through_a_library(kit: &Kit) {
    async fn library(locks: &dyn DistributedLock) -> Token {
        locks.with_lock("a", |token| async move { token }).await.unwrap()
    }
    let client = kit.client("").await;
    let owner = Owner::new(client.clone());
    let outer = owner.lock("a").await.unwrap();
    assert_eq!(soon(library(&owner)).await, outer.token());
    assert!(Owner::new(client.clone()).try_lock("a").await.unwrap().is_none());

    let (inner, outer_lost) = (owner.lock_shared("a").await.unwrap(), outer.lost());
    outer.release().await.unwrap();
    assert_eq!(outer_lost.now_or_never(), Some(Loss::Released));
    assert!(inner.is_held() && client.try_lock("a").await.unwrap().is_none());
    inner.release().await.unwrap();
    assert_eq!(client.inspect("a").await.unwrap().holders(), []);
}

pub async fn owner_cannot_upgrade(kit: &Kit) {
    let owner = Owner::new(kit.client("").await);
    let (reader, permit) =
        (owner.lock_shared("a").await.unwrap(), owner.permit("b", 2).await.unwrap());
    for name in ["a", "b"] {
        assert_eq!(owner.lock(name).await.unwrap_err().kind(), ErrorKind::Deadlock);
        assert_eq!(owner.permit(name, 1).await.unwrap_err().kind(), ErrorKind::Deadlock);
    }
    assert_eq!(owner.lock_shared("a").await.unwrap().token(), reader.token());
    assert_eq!(owner.permit("b", 2).await.unwrap().token(), permit.token());
    drop(reader);
    assert!(owner.try_lock("a").await.unwrap().is_some());
}

pub async fn tasks_of_one_owner_enter_together(kit: &Kit) {
    let client = kit.client("").await;
    let owner = Owner::new(client.clone());
    for timeout in [Duration::MAX, Duration::ZERO].repeat(10) {
        let enter =
            |owner: Owner| tokio::spawn(async move { owner.lock_timeout("a", timeout).await });
        let tasks: Vec<_> = (0..8).map(|_| enter(owner.clone())).collect();
        let guards = join_all(tasks.into_iter().map(granted)).await;
        assert!(guards.iter().all(|guard| guard.token() == guards[0].token()));
        drop(guards);
        empties(&client).await;
    }
}

pub async fn lock_all_in_opposite_orders_finishes(kit: &Kit) {
    let transfer = async |client: Client, names: [&str; 3]| {
        for _ in 0..25 {
            let guards = client.lock_all(&names).await.unwrap();
            assert_eq!(guards.iter().map(|guard| guard.name()).collect::<Vec<_>>(), ["a", "b"]);
        }
    };
    let (one, other) = (kit.client("").await, kit.client("").await);
    soon(async { tokio::join!(transfer(one, ["a", "b", "a"]), transfer(other, ["b", "a", "b"])) })
        .await;
}

pub async fn lock_all_that_is_dropped_holds_nothing(kit: &Kit) {
    let (one, other) = (kit.client("").await, kit.client("").await);
    let blocker = other.lock("c").await.unwrap();
    tokio::select! {
        _ = one.lock_all(&["c", "a", "b"]) => panic!("it got a name that is taken"),
        () = shows(&other, "c", Some(1), 1) => {}
    }
    blocker.release().await.unwrap();
    empties(&other).await;
}
