use std::time::Duration;

use futures_util::{FutureExt, future::join_all};
use lock_core::{DistributedLock, DistributedLockExt, ErrorKind, Loss, Mode, Request, Token};
use tokio::time::sleep;

use crate::{
    Kit,
    wait::{granted, queued, soon, started},
};

pub async fn inspect_and_list_show_who_holds(kit: &Kit) {
    let (client, operator) = (kit.client("").await, kit.client("").await);
    let note = format!("{:x<4093}", "two\nlines \0 ]]\"é ");
    let mode = Mode::Permit { limit: 2 };
    let first =
        client.acquire(Request::new("jobs/a").with_mode(mode).with_metadata(&note)).await.unwrap();
    let second = client.lock_shared("jobs/a").await.unwrap();
    let _waiter = queued(&client, Request::new("jobs/a")).await;
    let _other = client.lock("other").await.unwrap();

    let status = operator.inspect("jobs/a").await.unwrap();
    let seen: Vec<_> =
        status.holders().iter().map(|h| (h.mode(), h.token(), h.metadata())).collect();
    assert_eq!(
        seen,
        [(mode, Some(first.token()), Some(&*note)), (Mode::Shared, Some(second.token()), None)]
    );
    assert!(status.holders()[0].client().unwrap().ends_with(&format!(":{}", std::process::id())));
    assert_eq!(status.waiting(), 1);
    assert_eq!(operator.list("").await.unwrap(), ["jobs/a", "other"]);
    assert_eq!(operator.list("jobs/").await.unwrap(), ["jobs/a"]);
    assert_eq!(operator.inspect("unused").await.unwrap().holders(), []);
}

pub async fn inspections_that_nobody_polls_hold_up_nothing(kit: &Kit) {
    let client = kit.client("").await;
    let mut parked: Vec<_> = (0..8).map(|_| client.inspect("a")).collect();
    parked.retain_mut(|inspection| inspection.now_or_never().is_none());
    soon(client.lock("b")).await.unwrap().release().await.unwrap();
}

pub async fn force_release_needs_the_holders_token(kit: &Kit) {
    let (client, operator) = (kit.client("").await, kit.client("").await);
    for mode in [Mode::Exclusive, Mode::Shared] {
        let holder = client.acquire(Request::new("a").with_mode(mode)).await.unwrap();
        let next = queued(&operator, Request::new("a")).await;
        for wrong in [-1, 1, 256] {
            let wrong: Token = (i64::from(holder.token()) + wrong).to_string().parse().unwrap();
            assert!(!operator.force_release("a", wrong).await.unwrap());
        }
        let token = holder.token();
        assert!(operator.force_release("a", token).await.unwrap());
        if mode == Mode::Exclusive {
            assert_eq!(soon(holder.lost()).await, Loss::Revoked);
        }
        assert_eq!(holder.release().await.unwrap_err().kind(), ErrorKind::Lost);
        let next = granted(next).await;
        assert!(!operator.force_release("a", token).await.unwrap());
        next.release().await.unwrap();
    }
}

pub async fn force_release_spares_the_next_fair_holder_of_the_same_client(kit: &Kit) {
    let (client, operator) = (kit.client("").await, kit.client("").await);
    let mut holder = client.lock("a").await.unwrap();
    for waiter in [(); 6].map(|()| started(&client, Request::new("a"))) {
        let old = holder.token();
        holder.release().await.unwrap();
        holder = soon(waiter).await.unwrap();
        assert!(!operator.force_release("a", old).await.unwrap());
        assert_eq!(operator.inspect("a").await.unwrap().holders()[0].token(), Some(holder.token()));
    }
    assert!(operator.force_release("a", holder.token()).await.unwrap());
}

pub async fn forced_release_frees_the_name_once_the_holder_lets_go(kit: &Kit) {
    let in_mode = async |mode: Mode| {
        let (name, client, operator) =
            (mode.to_string(), kit.client("").await, kit.client("").await);
        let holder =
            kit.client("").await.acquire(Request::new(&name).with_mode(mode)).await.unwrap();
        let (token, waiter) = (holder.token(), queued(&client, Request::new(&name)).await);
        for _ in 0..2 {
            assert!(operator.force_release(&name, token).await.unwrap());
        }
        assert!(!operator.extend(&name, token, Duration::from_secs(1)).await.unwrap_or(false));
        assert_eq!(soon(holder.lost()).await, Loss::Revoked);
        assert!(operator.try_lock(&name).await.unwrap().is_none());
        assert_eq!(operator.inspect(&name).await.unwrap().holders()[0].token(), Some(token));
        assert!(!waiter.is_finished());
        drop(holder);
        assert!(granted(waiter).await.token() > token);
    };
    join_all([Mode::Exclusive, Mode::Shared, Mode::Permit { limit: 2 }].map(in_mode)).await;
}

pub async fn evicted_holder_hands_nothing_on(kit: &Kit) {
    let (client, operator) = (kit.client("").await, kit.client("").await);
    for fairness in [lock_core::Fairness::Fair, lock_core::Fairness::Unfair] {
        let blocker = operator.lock("a").await.unwrap();
        let [first, hung, next] =
            [(); 3].map(|()| started(&client, Request::new("a").with_fairness(fairness)));
        drop(blocker);
        drop(soon(first).await.unwrap());
        let hung = soon(hung).await.unwrap();
        let entry = i64::from(hung.token()) >> 8;
        assert!(operator.force_release("a", hung.token()).await.unwrap());
        sleep(Duration::from_millis(20)).await;
        assert_eq!(hung.release().await.unwrap_err().kind(), ErrorKind::Lost);
        let next = soon(next).await.unwrap();
        assert!(i64::from(next.token()) >> 8 > entry);
        next.release().await.unwrap();
    }
}

pub async fn releases_made_together_each_get_their_own_answer(kit: &Kit) {
    let client = kit.client("").await;
    let guards = client.lock_all(&["a", "b", "c", "d", "e", "f"]).await.unwrap();
    assert!(client.force_release("d", guards[3].token()).await.unwrap());
    let answers = join_all(guards.into_iter().map(|guard| guard.release())).await;
    let failures: Vec<_> =
        answers.iter().map(|answer| answer.as_ref().err().map(|e| e.kind())).collect();
    assert_eq!(failures, [None, None, None, Some(ErrorKind::Lost), None, None]);
    // The placeholder of the forced release is removed after the answer.
    assert!(client.list("").await.unwrap().iter().all(|name| name == "d"));
    assert!(soon(client.lock("d")).await.is_ok());
}
