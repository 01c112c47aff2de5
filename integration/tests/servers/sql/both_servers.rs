//! Tests that differ between the two servers only in the administrator's statements.

use std::{fs, sync::Arc, time::Duration};

use futures_util::future::join_all;
use lock_any::{DistributedLockExt, ErrorKind, Request};
use lock_testkit::{Kit, eventually, granted, is_renewed, queued, soon};

pub(super) fn sql(kit: &Kit, statement: &str) -> String {
    kit.servers().cli(0, &[statement])
}

pub(super) async fn refusal(kit: &Kit, url: String, kind: ErrorKind, cause: &str) -> String {
    let error = kit.connect(url).await.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
    assert!(!error.to_string().contains("secret"), "{error}");
    error.to_string()
}

/// `user` is how a grant names `app`, who exists with the password `secret`.
pub(super) async fn error_leads_to_the_statements_and_row_rights_are_enough(kit: &Kit, user: &str) {
    let url = kit.url("").replace("admin@", "app:secret@");
    let error = refusal(kit, url.clone(), ErrorKind::PermissionDenied, "CREATE TABLE").await;
    sql(kit, &error.split_once("can run: ").unwrap().1.replace("<user>", user));
    let (one, other) =
        (kit.connect(url.clone()).await.unwrap(), kit.connect(url.clone()).await.unwrap());
    let (holder, waiter) = (one.lock("a").await.unwrap(), queued(&other, Request::new("a")).await);
    holder.release().await.unwrap();
    granted(waiter).await.release().await.unwrap();
    assert_eq!(one.list("").await.unwrap(), [""; 0]);
    refusal(kit, url.replace("secret", "wrong-secret"), ErrorKind::PermissionDenied, "app").await;
}

/// `change` gives `app` the password `new`, and `kill` ends that user's connections.
pub(super) async fn lock_outlives_a_new_password_and_killed_connections(
    kit: &Kit,
    change: &str,
    kill: impl Fn(),
) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "secret\n").unwrap();
    let url =
        kit.url(&format!("password_file={}", file.path().display())).replace("admin@", "app@");
    let client = kit.connect(url).await.unwrap();
    let (holder, waiter) =
        (client.lock("kept").await.unwrap(), queued(&client, Request::new("kept")).await);
    sql(kit, change);
    fs::write(&file, "new\r\n").unwrap();
    kill();
    is_renewed(&holder).await;
    holder.release().await.unwrap();
    granted(waiter).await.release().await.unwrap();
}

pub(super) async fn similar_names_stay_apart_and_tokens_rise(kit: &Kit) {
    let clients = join_all((0..4).map(|_| kit.client(""))).await;
    let names = ["e", "E", "é", "e ", "e'\\\0", "ß", "ss"];
    let mut guards = Vec::new();
    for name in names {
        let request = Request::new(name).with_metadata(name).with_timeout(Duration::ZERO);
        guards.push(clients[0].acquire(request).await.unwrap());
    }
    is_renewed(&guards[0]).await;
    for name in names {
        assert_eq!(clients[1].inspect(name).await.unwrap().holders()[0].metadata(), Some(name));
    }
    let last = Arc::new(parking_lot::Mutex::new(None));
    let take_turns = async |client: &lock_testkit::Client| {
        for _ in 0..25 {
            let guard = soon(client.lock("hot")).await.unwrap();
            assert!(last.lock().replace(guard.token()) < Some(guard.token()));
            guard.release().await.unwrap();
        }
    };
    join_all(clients.iter().map(take_turns)).await;
}

/// `stall` installs a trigger that holds up the insert of a row whose value has the word `slow`,
/// until `go_on` is run. `is_stalled` counts the statements that sleep.
pub(super) async fn insert_that_stalls_gets_a_token_above_those_that_overtook_it(
    kit: &Kit,
    stall: &str,
    is_stalled: &str,
    go_on: &str,
) {
    let (slow, quick) = (kit.client("ttl=1h").await, kit.client("").await);
    sql(kit, stall);
    let stalled =
        tokio::spawn(async move { slow.acquire(Request::new("a").with_metadata("slow")).await });
    eventually("the insert stalls", async || sql(kit, is_stalled) == "1").await;
    // As if this holder had had many writes, so that the clock does not cover for the floor rows.
    let overtaker = quick.acquire(Request::new("a").with_metadata("quick")).await.unwrap();
    sql(kit, "UPDATE lock_any SET version = version + 1000000000 WHERE name LIKE '%/locks/a'");
    let highest = quick.inspect("a").await.unwrap().holders()[0].token().unwrap();
    let _ = overtaker.release().await;
    assert!(!stalled.is_finished() && quick.list("").await.unwrap().is_empty());
    sql(kit, go_on);
    assert!(granted(stalled).await.token() > highest);
}

/// `sabotage` installs a trigger that fails some writes as a deadlock would.
pub(super) async fn deadlocks_are_retried(kit: &Kit, sabotage: &str) {
    let (one, other) = (kit.client("").await, kit.client("").await);
    sql(kit, sabotage);
    for _ in 0..5 {
        let (holder, waiter) =
            (one.lock("a").await.unwrap(), queued(&other, Request::new("a")).await);
        holder.release().await.unwrap();
        granted(waiter).await.release().await.unwrap();
    }
    is_renewed(&one.lock("a").await.unwrap()).await;
}

pub(super) async fn lock_outlives_a_crash_of_the_server(kit: &Kit) {
    let client = kit.client("ttl=1h").await;
    let holder = client.lock("a").await.unwrap();
    kit.servers().kill(0);
    kit.servers().launch(0);
    kit.servers().wait_until_serving();
    assert!(kit.client("").await.try_lock("a").await.unwrap().is_none());
    holder.release().await.unwrap();
}

/// The site's server takes only TLS. `modes` are its words for the five modes, weakest first.
pub(super) async fn each_ssl_mode_checks_what_it_says(
    kit: &Kit,
    ours: &lock_testkit::support::Certificates,
    (key, modes): (&str, [&str; 5]),
    ca_key: &str,
) {
    let [disable, prefer, require, verify_ca, verify_full] =
        modes.map(|mode| format!("{key}={mode}"));
    let theirs = lock_testkit::support::Certificates::generate();
    let [ours, theirs] =
        [ours, &theirs].map(|from| format!("{ca_key}={}", from.file("ca.crt").display()));
    for (settings, host, connects) in [
        (String::new(), "localhost", true),
        (disable, "127.0.0.1", false),
        (prefer, "localhost", true),
        (require.clone(), "localhost", true),
        (format!("{require}&{theirs}"), "127.0.0.1", false),
        (format!("{verify_ca}&{ours}"), "127.0.0.1", true),
        // mysql_async checks the name whenever it checks the authority.
        (format!("{verify_ca}&{ours}"), "localhost", key == "sslmode"),
        (format!("{verify_ca}&{theirs}"), "127.0.0.1", false),
        (format!("{verify_full}&{ours}"), "127.0.0.1", true),
        (format!("{verify_full}&{ours}"), "localhost", false),
        (format!("{verify_full}&{ours}&server_name=127.0.0.1"), "localhost", true),
        (verify_ca.clone(), "127.0.0.1", false),
        (verify_full, "127.0.0.1", false),
        ("tls=true".to_owned(), "127.0.0.1", false),
        ("ssl_cert_reqs=none".to_owned(), "localhost", true),
    ] {
        let client = kit.connect(kit.url(&settings).replacen("127.0.0.1", host, 1)).await;
        assert_eq!(client.is_ok(), connects, "{settings} on {host}: {client:?}");
    }
}

/// `blocked` counts the connections that wait for one signal, and `looking` those that wait for several.
pub(super) async fn waiters_block_on_signals_and_leave_none(
    kit: &Kit,
    is_any_raised: impl Fn() -> bool,
    blocked: &str,
    looking: &str,
) {
    let (one, other, mut pairs) = (kit.client("").await, kit.client("").await, Vec::new());
    for (name, waiting) in [("a", blocked), ("b", looking)] {
        pairs.push((one.lock(name).await.unwrap(), queued(&other, Request::new(name)).await));
        eventually(waiting, async || sql(kit, waiting) == "1").await;
    }
    assert!(is_any_raised());
    is_renewed(&other.lock("c").await.unwrap()).await;
    for (holder, waiter) in pairs {
        holder.release().await.unwrap();
        granted(waiter).await.release().await.unwrap();
    }
    eventually("no signal is left", async || !is_any_raised()).await;
    let is_over = async || [blocked, looking].iter().all(|count| sql(kit, count) == "0");
    eventually("no connection waits", is_over).await;
}
