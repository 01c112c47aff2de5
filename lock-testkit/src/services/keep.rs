use std::{
    thread,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::join_all};
use lock_core::{DistributedLock, DistributedLockExt, ErrorKind, Loss, Mode, Request, Token};
use tokio::time::sleep;

use super::watch::{next_after, next_tokens};
use crate::{
    Client, Kit,
    wait::{empties, eventually, granted, queued, shows, soon, started},
};

const KEEP: Duration = Duration::from_secs(3);
const LONG: Duration = Duration::from_secs(600);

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

pub async fn kept_hold_outlives_its_client_and_then_frees_itself_in_every_mode(kit: &Kit) {
    let in_mode = async |mode: Mode| {
        let (name, client, other) =
            (mode.to_string(), kit.client("ttl=2s").await, kit.client("ttl=600s").await);
        let asked = Instant::now();
        let guard =
            client.acquire(kept(&name, KEEP).with_mode(mode).with_metadata("night")).await.unwrap();
        let (token, waiter) = (guard.token(), queued(&other, Request::new(&name)).await);
        guard.release().await.unwrap();
        client.close().await.unwrap();

        let status = other.inspect(&name).await.unwrap();
        let holders: Vec<_> =
            status.holders().iter().map(|h| (h.mode(), h.token(), h.metadata())).collect();
        assert_eq!((holders, status.waiting()), (vec![(mode, Some(token), Some("night"))], 1));
        let next = granted(waiter).await;
        assert!(asked.elapsed() >= KEEP, "it ended after {:?}", asked.elapsed());
        assert!(next.token() > token);
        next.release().await.unwrap();
    };
    join_all([Mode::Exclusive, Mode::Shared, Mode::Permit { limit: 2 }].map(in_mode)).await;
    empties(&kit.client("").await).await;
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
    let (client, other) = (kit.client("ttl=2s").await, kit.client("").await);
    let guard = client.acquire(kept("a", Duration::from_millis(10))).await.unwrap();
    guard.while_held(sleep(Duration::from_secs(4))).await.unwrap();
    assert!(!other.extend("a", guard.token(), LONG).await.unwrap());
    assert!(other.try_lock("a").await.unwrap().is_none());
    guard.release().await.unwrap();
    assert!(other.try_lock("a").await.unwrap().is_some());
}

pub async fn extend_lengthens_a_kept_hold_and_nothing_else(kit: &Kit) {
    let (client, other) = (kit.client("ttl=2s").await, kit.client("").await);
    let plain = client.lock("plain").await.unwrap();
    assert!(!other.extend("plain", plain.token(), LONG).await.unwrap());
    let (held, left) = (
        client.acquire(kept("held", KEEP)).await.unwrap(),
        client.acquire(kept("left", KEEP)).await.unwrap(),
    );
    let tokens = [("held", held.token()), ("left", left.token())];
    left.release().await.unwrap();
    let asked = Instant::now();
    for (name, token) in tokens {
        let wrong = Token::try_from(i64::from(token) + 1).unwrap();
        assert!(!other.extend(name, wrong, LONG).await.unwrap());
        assert!(other.extend(name, token, KEEP * 2).await.unwrap());
        assert!(other.extend(name, token, Duration::from_millis(1)).await.unwrap());
    }
    held.release().await.unwrap();
    let ends = async |(name, token)| {
        let _next = soon(other.lock(name)).await.unwrap();
        assert!(asked.elapsed() >= KEEP * 2, "{name} ended after {:?}", asked.elapsed());
        assert!(!other.extend(name, token, LONG).await.unwrap());
    };
    join_all(tokens.map(ends)).await;
}

pub async fn force_release_ends_a_kept_hold_with_or_without_its_holder(kit: &Kit) {
    let (client, operator) = (kit.client("ttl=4s").await, kit.client("").await);
    for is_released in [true, false] {
        let guard = client.acquire(kept("a", LONG)).await.unwrap();
        let (token, lost) = (guard.token(), guard.lost());
        let _guard =
            if is_released { guard.release().await.map(|()| None).unwrap() } else { Some(guard) };
        let waiter = queued(&operator, Request::new("a")).await;
        assert!(operator.force_release("a", token).await.unwrap());
        granted(waiter).await.release().await.unwrap();
        assert_eq!(soon(lost).await, if is_released { Loss::Released } else { Loss::Revoked });
        assert!(!operator.extend("a", token, LONG).await.unwrap());
    }
    empties(&operator).await;
}

pub async fn request_that_returns_no_guard_keeps_nothing(kit: &Kit) {
    let (client, other) = (kit.client("").await, kit.client("").await);
    for micros in (0..40).map(|step| step * step * 5) {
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
    let refused = client.acquire(kept("unread", LONG).with_timeout(Duration::from_secs(1))).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Busy);
    holder.release().await.unwrap();
    is_kept(&other, "unread").await;
    drop(unread);
    empties(&other).await;
}

pub async fn max_hold_ends_the_guard_and_not_the_keep(kit: &Kit) {
    let (client, watcher) = (kit.client("").await, kit.client("ttl=600s").await);
    let mut changes = watcher.watch("a");
    assert_eq!(next_tokens(&mut changes).await, []);
    let asked = Instant::now();
    let (seen, guard) =
        next_after(&mut changes, client.acquire(kept("a", KEEP).with_max_hold(KEEP / 4))).await;
    let guard = guard.unwrap();
    assert_eq!((seen, soon(guard.lost()).await), (vec![guard.token()], Loss::Expired));
    assert_eq!(next_tokens(&mut changes).await, []);
    assert!(asked.elapsed() >= KEEP, "it ended after {:?}", asked.elapsed());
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
