use std::{future::pending, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt};
use lock_core::{
    DistributedLock, DistributedLockExt, Election, ErrorKind, Mode, Request, Result, Status, Token,
};
use tokio::{sync::mpsc, time::sleep};

use crate::{
    Kit,
    wait::{empties, shows, soon, started},
};

/// The tokens of the next status, which the stream must already be waiting for when `change` runs.
async fn next_after<T>(
    changes: &mut (impl Stream<Item = Result<Status>> + Unpin),
    change: impl Future<Output = T>,
) -> (Vec<Token>, T) {
    tokio::select! {
        status = changes.next() => panic!("nothing has changed, but the watcher got {status:?}"),
        () = sleep(Duration::from_millis(100)) => {}
    }
    let output = change.await;
    (next_tokens(changes).await, output)
}

pub(super) async fn next_tokens(
    changes: &mut (impl Stream<Item = Result<Status>> + Unpin),
) -> Vec<Token> {
    let status = soon(changes.next()).await.unwrap().unwrap();
    status.holders().iter().map(|holder| holder.token().unwrap()).collect()
}

pub async fn watcher_sees_each_change_of_holder_and_joins_no_queue(kit: &Kit) {
    // With this TTL, nothing that a renewal or an expiry does comes in time to help.
    let (client, watcher) = (kit.client("").await, kit.client("ttl=1h").await);
    let mut changes = watcher.watch("a");
    assert_eq!(next_tokens(&mut changes).await, []);
    let (seen, first) = next_after(&mut changes, client.lock("a")).await;
    let mut holder = first.unwrap();
    assert_eq!(seen, [holder.token()]);

    // Waiters are no change of holder. The later ones share an entry, and take turns on it.
    let waiters = [(); 3].map(|()| started(&client, Request::new("a")));
    shows(&client, "a", Some(1), 3).await;
    for waiter in waiters {
        let (seen, released) = next_after(&mut changes, holder.release()).await;
        released.unwrap();
        holder = soon(waiter).await.unwrap();
        assert_eq!(seen, [holder.token()]);
    }
    assert_eq!(next_after(&mut changes, holder.release()).await.0, []);
    let (seen, reader) = next_after(&mut changes, client.lock_shared("a")).await;
    assert_eq!(seen, [reader.as_ref().unwrap().token()]);
    assert_eq!(next_after(&mut changes, client.lock_shared("a")).await.0.len(), 2);
}

pub async fn slow_watcher_ends_on_the_latest_and_then_on_closed(kit: &Kit) {
    let (client, watcher) = (kit.client("").await, kit.client("").await);
    let mut changes = watcher.watch("a");
    assert_eq!(next_tokens(&mut changes).await, []);
    assert!(changes.next().now_or_never().is_none());
    for _ in 0..20 {
        client.lock("a").await.unwrap().release().await.unwrap();
    }
    let last = client.lock("a").await.unwrap();
    while next_tokens(&mut changes).await != [last.token()] {}
    watcher.close().await.unwrap();
    assert_eq!(soon(changes.next()).await.unwrap().unwrap_err().kind(), ErrorKind::Closed);
    assert!(changes.next().await.is_none());
    assert_eq!(client.watch("").next().await.unwrap().unwrap_err().kind(), ErrorKind::InvalidInput);
}

pub async fn candidates_lead_in_order_and_observers_see_them(kit: &Kit) {
    let client = kit.client("").await;
    let election = Election::new(client.clone(), "leader");
    let mut leaders = election.observe();
    let mut next = async || soon(leaders.next()).await.unwrap().unwrap();
    assert_eq!((next().await, election.leader().await.unwrap()), (None, None));

    let (began, mut terms) = mpsc::unbounded_channel();
    let mut candidates = Vec::new();
    for (waiting, value) in ["one", "two", "three"].into_iter().enumerate() {
        let (election, began) = (Election::new(kit.client("").await, "leader"), began.clone());
        let lead = move |token| (began.send((value, token)), pending::<()>()).1;
        candidates.push(tokio::spawn(async move { election.run(value, lead).await }));
        shows(&client, "leader", Some(1), waiting).await;
    }
    for (candidate, value) in candidates.into_iter().zip(["one", "two", "three"]) {
        let (leader, (led, token)) = (next().await.unwrap(), soon(terms.recv()).await.unwrap());
        assert_eq!((leader.metadata(), leader.token(), led), (Some(value), Some(token), value));
        assert_eq!(election.leader().await.unwrap().unwrap().token(), Some(token));
        candidate.abort();
    }
    assert_eq!(next().await, None);
    assert_eq!(election.run("four", async |_| 4).await.unwrap(), 4);
    assert_eq!(election.leader().await.unwrap(), None);
}

pub async fn acquire_all_takes_every_mode_or_nothing(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    let shared = |name| Request::new(name).with_mode(Mode::Shared);
    let reader = other.lock_shared("c").await.unwrap();
    let requests = vec![shared("c"), shared("a"), Request::new("a"), shared("b")];
    let guards = client.acquire_all(requests, Some(Duration::ZERO)).await.unwrap();
    let taken: Vec<_> = guards.iter().map(|guard| (guard.name(), guard.mode())).collect();
    assert_eq!(taken, [("a", Mode::Exclusive), ("b", Mode::Shared), ("c", Mode::Shared)]);
    for guard in guards {
        guard.release().await.unwrap();
    }

    let kept = Request::new("a").with_keep_for(Duration::from_secs(600));
    let requests = vec![kept, Request::new("c")];
    let refused = client.acquire_all(requests.clone(), Some(Duration::ZERO)).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!(other.inspect("a").await.unwrap().holders(), []);
    tokio::select! {
        _ = client.acquire_all(requests.clone(), None) => panic!("it got a name that is taken"),
        () = shows(&other, "c", Some(1), 1) => {}
    }
    reader.release().await.unwrap();
    empties(&other).await;
    drop(client.acquire_all(requests, None).await.unwrap());
    client.close().await.unwrap();
    assert_eq!(other.list("").await.unwrap(), ["a"]);
}
