//! The script's short path for exclusive entries, and all that it must leave to the whole protocol.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt, future::join_all};
use lock_any::{DistributedLock, DistributedLockExt, ErrorKind, Mode, Request};
use lock_testkit::{Backend, Client, Kit, Setup, granted, queued, shows, soon};
use tokio::time::sleep;

use super::cli;
use crate::common::kit;

fn run(test: impl AsyncFnOnce(&Kit)) {
    kit(Setup::new(Backend::Redis)).run(test);
}

/// A client whose renewals are too rare to help a test along.
async fn quiet(kit: &Kit) -> Client {
    kit.client("ttl=600s").await
}

#[test]
fn holder_is_stored_as_in_layout_version_1() {
    run(async |kit| {
        let client = quiet(kit).await;
        cli(kit, "SCRIPT FLUSH");
        let guard = client.acquire(Request::new("a").with_metadata("100%s")).await.unwrap();
        let (value, sequence) = (cli(kit, "GET NS:a"), i64::from(guard.token()) >> 8);
        assert!(value.starts_with("lock-any/1 ") && value.ends_with("\n100%s"), "{value}");
        assert!(value[27..].starts_with(&format!(" {sequence} lock-any/1 0 0 ")), "{value}");
        assert_eq!(cli(kit, "GET {NS:a}:counter"), sequence.to_string());
        for key in ["NS:a", "{NS:a}:counter"] {
            assert!((500..=600).contains(&cli(kit, &format!("TTL {key}")).parse().unwrap()));
        }
        guard.release().await.unwrap();
        assert_eq!(cli(kit, "EXISTS NS:a"), "0");
    });
}

#[test]
fn request_passes_no_holder_and_no_waiter() {
    run(async |kit| {
        let (client, other) = (quiet(kit).await, quiet(kit).await);
        let _holder = other.lock("a").await.unwrap();
        assert!(client.try_lock("a").await.unwrap().is_none());

        // As if the holder had expired, and the waiter had yet to notice.
        let waiter = queued(&other, Request::new("a")).await;
        cli(kit, "DEL NS:a");
        assert!(client.try_lock("a").await.unwrap().is_none());
        assert!(granted(waiter).await.is_held());

        cli(kit, "RPUSH NS:foreign x");
        assert!(client.try_lock("foreign").await.unwrap().is_none());
    });
}

#[test]
fn release_hands_over_and_watchers_are_told() {
    run(async |kit| {
        let (client, other) = (quiet(kit).await, quiet(kit).await);
        let guard = client.lock("a").await.unwrap();
        let waiter = queued(&other, Request::new("a")).await;
        guard.release().await.unwrap();
        assert!(granted(waiter).await.is_held());

        let mut changes = other.watch("b");
        let mut holders = async || soon(changes.next()).await.unwrap().unwrap().holders().len();
        assert_eq!(holders().await, 0);
        // Each change comes while the watcher waits, so that only a message can tell it.
        let pause = || sleep(Duration::from_millis(100));
        let (seen, guard) = tokio::join!(holders(), pause().then(|()| client.lock("b")));
        assert_eq!(seen, 1);
        let (seen, released) = tokio::join!(holders(), pause().then(|()| guard.unwrap().release()));
        assert_eq!((seen, released.is_ok()), (0, true));
    });
}

#[test]
fn release_leaves_the_next_holder_alone() {
    run(async |kit| {
        let (client, other) = (quiet(kit).await, kit.client("").await);
        let revoked = client.lock("a").await.unwrap();
        cli(kit, "DEL NS:a");
        let _next = other.lock("a").await.unwrap();
        assert_eq!(revoked.release().await.unwrap_err().kind(), ErrorKind::Lost);
        shows(&other, "a", Some(1), 0).await;

        let replaced = client.lock("b").await.unwrap();
        cli(kit, "DEL NS:b");
        cli(kit, "RPUSH NS:b x");
        assert_eq!(replaced.release().await.unwrap_err().kind(), ErrorKind::Lost);
        assert_eq!(cli(kit, "LLEN NS:b"), "1");
    });
}

#[test]
fn tokens_rise_while_the_servers_clock_is_behind_the_last_one() {
    run(async |kit| {
        let client = quiet(kit).await;
        let ahead = (i64::from(client.lock("b").await.unwrap().token()) >> 8) + 3_600_000_000;
        cli(kit, &format!("SET {{NS:a}}:counter {ahead}"));
        assert_eq!(i64::from(client.lock("a").await.unwrap().token()), (ahead + 1) << 8);
    });
}

#[test]
fn each_request_of_a_batch_gets_its_own_answer() {
    run(async |kit| {
        let (client, other) = (quiet(kit).await, kit.client("").await);
        let _holder = other.lock("taken").await.unwrap();
        // A request with metadata has an entry of its own, so a name can come twice in one batch.
        let ask = async |name| {
            let request = Request::new(name).with_metadata("").with_timeout(Duration::ZERO);
            client.acquire(request).await.map_err(|error| error.kind())
        };
        for (names, busy) in [(["a", "b", "taken", "c"], 2), (["d", "twice", "e", "twice"], 3)] {
            let earlier = join_all(["x", "y", "z"].map(ask)).await;
            drop(earlier);
            let answers = join_all(names.map(ask)).await;
            for (index, answer) in answers.iter().enumerate() {
                assert_eq!(answer.as_ref().err(), (index == busy).then_some(&ErrorKind::Busy));
            }
            for name in ["x", "y", "z"] {
                shows(&other, name, Some(0), 0).await;
            }
        }
    });
}

#[test]
fn request_that_lands_after_the_ttl_holds_nothing() {
    run(async |kit| {
        let (far, proxy) = kit.proxied();
        let (client, ttl) = (far.client("ttl=3s").await, Duration::from_secs(3));
        proxy.freeze();
        client.lock_timeout("a", Duration::from_millis(100)).await.unwrap_err();
        sleep(ttl).await;
        proxy.heal();
        // Nothing shows when the request has landed. A grant would leave its counter for a whole TTL.
        sleep(ttl / 3).await;
        assert_eq!(cli(kit, "EXISTS NS:a {NS:a}:counter"), "0");
    });
}

#[test]
fn exclusive_join_does_not_overtake_a_shared_one_in_the_same_call() {
    run(async |kit| {
        let client = kit.client("").await;
        for round in 0..20 {
            // The first goes alone, and the others share the next call.
            let [other, name] = ["b", "a"].map(|start| format!("{start}{round}"));
            let reader = Request::new(&name).with_mode(Mode::Shared);
            let requests = [Request::new(other), reader, Request::new(&name)];
            let token = async |request| client.acquire(request).await.unwrap().token();
            let tokens = soon(join_all(requests.map(token))).await;
            assert!(tokens[1] < tokens[2], "round {round}");
        }
    });
}
