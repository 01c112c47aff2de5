use std::{
    thread,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::join_all};
use lock_core::{DistributedLock, DistributedLockExt, ErrorKind, Loss, Mode, Request, Token};
use tokio::time::sleep;

use super::watch::next_tokens;
use crate::{
    Client, Kit,
    wait::{empties, eventually, granted, queued, shows, soon, started},
};

const KEEP: Duration = Duration::from_secs(3);
const LONG: Duration = Duration::from_secs(3600);
const MODES: [Mode; 3] = [Mode::Exclusive, Mode::Shared, Mode::Permit { limit: 2 }];

fn kept(name: &str, keep_for: Duration) -> Request {
    Request::new(name).with_keep_for(keep_for)
}

/// Waits until the server has a keep for the holder of `name`.
pub(super) async fn is_kept(client: &Client, name: &str) {
    eventually("the hold is kept", async || {
        let status = client.inspect(name).await.unwrap();
        let Some(token) = status.holders().first().and_then(|holder| holder.token()) else {
            return false;
        };
        client.extend(name, token, Duration::from_nanos(1)).await.unwrap()
    })
    .await;
}

pub async fn kept_hold_outlives_its_client_in_every_mode(kit: &Kit) {
    let in_mode = async |mode: Mode| {
        let (name, client, other) = (mode.to_string(), kit.client("").await, kit.client("").await);
        let guard =
            client.acquire(kept(&name, LONG).with_mode(mode).with_metadata("night")).await.unwrap();
        let (token, waiter) = (guard.token(), queued(&other, Request::new(&name)).await);
        guard.release().await.unwrap();
        client.close().await.unwrap();

        let status = other.inspect(&name).await.unwrap();
        let holders: Vec<_> =
            status.holders().iter().map(|h| (h.mode(), h.token(), h.metadata())).collect();
        assert_eq!((holders, status.waiting()), (vec![(mode, Some(token), Some("night"))], 1));
        assert!(other.force_release(&name, token).await.unwrap());
        assert!(granted(waiter).await.token() > token);
    };
    join_all(MODES.map(in_mode)).await;
}

/// The waiters and the watcher renew so seldom that only the end of the keep can wake them.
pub async fn kept_hold_frees_itself_in_every_mode_and_never_early(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("ttl=1h").await);
    let leave_kept = async |name: &str, mode| {
        let guard = client.acquire(kept(name, KEEP).with_mode(mode)).await.unwrap();
        let token = guard.token();
        guard.release().await.unwrap();
        token
    };
    let asked = Instant::now();
    let waiter_is_granted = async |mode: Mode| {
        let token = leave_kept(&mode.to_string(), mode).await;
        assert!(soon(other.lock(&mode.to_string())).await.unwrap().token() > token);
        assert!(asked.elapsed() >= KEEP, "it ended after {:?}", asked.elapsed());
    };
    let watcher_is_told = async {
        leave_kept("watched", Mode::Exclusive).await;
        let mut changes = other.watch("watched");
        while !next_tokens(&mut changes).await.is_empty() {}
        assert!(asked.elapsed() >= KEEP, "it ended after {:?}", asked.elapsed());
    };
    tokio::join!(join_all(MODES.map(waiter_is_granted)), watcher_is_told);
    empties(&other).await;
}

pub async fn kept_permit_counts_once_and_a_kept_reader_admits_readers(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    let attempt = async |name, mode| {
        other.acquire(Request::new(name).with_mode(mode).with_timeout(Duration::ZERO)).await
    };
    let permit = Mode::Permit { limit: 2 };
    let mut guards = vec![
        client.acquire(kept("p", LONG).with_mode(permit)).await.unwrap(),
        client.acquire(kept("r", LONG).with_mode(Mode::Shared)).await.unwrap(),
    ];
    // First beside the holders, and then beside what they have left.
    for _ in 0..2 {
        let second = attempt("p", permit).await.unwrap();
        assert_eq!(
            client
                .acquire(Request::new("p").with_mode(permit).with_timeout(Duration::ZERO))
                .await
                .unwrap_err()
                .kind(),
            ErrorKind::Busy
        );
        second.release().await.unwrap();
        attempt("r", Mode::Shared).await.unwrap().release().await.unwrap();
        assert_eq!(attempt("r", Mode::Exclusive).await.unwrap_err().kind(), ErrorKind::Busy);
        for guard in guards.drain(..) {
            guard.release().await.unwrap();
        }
    }
}

pub async fn holder_that_works_past_its_keep_holds_on_and_releases_as_usual(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    let guard = client.acquire(kept("a", Duration::from_millis(10))).await.unwrap();
    // A server may round a keep up, and then asking renews it for that long.
    eventually("the keep is over", async || {
        sleep(KEEP).await;
        !other.extend("a", guard.token(), Duration::from_nanos(1)).await.unwrap()
    })
    .await;
    assert!(other.try_lock("a").await.unwrap().is_none());
    guard.release().await.unwrap();
    assert!(other.try_lock("a").await.unwrap().is_some());
}

pub async fn extend_takes_a_kept_hold_and_nothing_else(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    let plain = client.lock("plain").await.unwrap();
    assert!(!other.extend("plain", plain.token(), LONG).await.unwrap());
    let guard = client.acquire(kept("a", LONG)).await.unwrap();
    let token = guard.token();
    let wrong = Token::try_from(i64::from(token) + 1).unwrap();
    // First beside the holder, and then once it has left.
    for guard in [Some(guard), None] {
        assert!(!other.extend("a", wrong, LONG).await.unwrap());
        assert!(other.extend("a", token, LONG * 2).await.unwrap());
        if let Some(guard) = guard {
            guard.release().await.unwrap();
        }
    }
}

pub async fn extend_lengthens_a_keep_and_never_shortens_it(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    let lengthen = async |name: &str, has_left: bool| {
        let guard = client.acquire(kept(name, KEEP)).await.unwrap();
        let (token, mut guard) = (guard.token(), Some(guard));
        if let Some(guard) = guard.take_if(|_| has_left) {
            guard.release().await.unwrap();
        }
        let asked = Instant::now();
        // On a stalled machine the keep may be over already, and then `extend` must say so.
        let is_extended = other.extend(name, token, KEEP * 2).await.unwrap();
        other.extend(name, token, Duration::from_millis(1)).await.unwrap();
        drop(guard);
        let _next = soon(other.lock(name)).await.unwrap();
        let lasted = asked.elapsed();
        assert!(!is_extended || lasted >= KEEP * 2, "{name} ended after {lasted:?}");
        assert!(!other.extend(name, token, LONG).await.unwrap());
    };
    tokio::join!(lengthen("held", false), lengthen("left", true));
}

pub async fn force_release_ends_a_kept_hold_with_or_without_its_holder(kit: &Kit) {
    let (client, operator) = (kit.client("").await, kit.client("").await);
    for is_released in [true, false] {
        let guard = client.acquire(kept("a", LONG)).await.unwrap();
        let (token, lost) = (guard.token(), guard.lost());
        let guard =
            if is_released { guard.release().await.map(|()| None).unwrap() } else { Some(guard) };
        let waiter = queued(&operator, Request::new("a")).await;
        assert!(operator.force_release("a", token).await.unwrap());
        assert_eq!(soon(lost).await, if is_released { Loss::Released } else { Loss::Revoked });
        // Only a holder that is still there is waited for.
        let holders = operator.inspect("a").await.unwrap().holders().to_vec();
        assert_eq!(holders.iter().any(|holder| holder.token() == Some(token)), !is_released);
        drop(guard);
        granted(waiter).await.release().await.unwrap();
        assert!(!operator.extend("a", token, LONG).await.unwrap());
    }
    empties(&operator).await;
}

pub async fn request_that_returns_no_guard_keeps_nothing(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    for micros in (0..14).map(|step| step * step * 45) {
        let mut acquire = client.acquire(kept(&format!("dropped-{micros}"), LONG));
        // Another thread may grant it within this one poll. It has then returned a guard, and is kept.
        if let Some(guard) = (&mut acquire).now_or_never() {
            let guard = guard.unwrap();
            assert!(other.force_release(guard.name(), guard.token()).await.unwrap());
        }
        thread::sleep(Duration::from_micros(micros));
        drop(acquire);
    }
    // This one is granted and kept on the server, but its caller never looks.
    let holder = other.lock("unread").await.unwrap();
    let unread = started(&client, kept("unread", LONG));
    shows(&other, "unread", Some(1), 1).await;
    let refused = client.acquire(kept("unread", LONG).with_timeout(Duration::ZERO)).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Busy);
    holder.release().await.unwrap();
    is_kept(&other, "unread").await;
    drop(unread);
    empties(&other).await;
}

pub async fn absurd_keep_is_refused(kit: &Kit) {
    let client = kit.client("").await;
    let year = client.acquire(kept("a", Duration::from_secs(366 * 86_400))).await.unwrap();
    for keep_for in [Duration::ZERO, Duration::from_secs(367 * 86_400), Duration::MAX] {
        let extended = client.extend("a", year.token(), keep_for).await.unwrap_err();
        for error in [client.acquire(kept("b", keep_for)).await.unwrap_err(), extended] {
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains("366 days"),
                "{error}"
            );
        }
    }
    assert!(client.force_release("a", year.token()).await.unwrap());
}
