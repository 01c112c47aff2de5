//! What hosting providers, proxies and administrators do to a Redis.

use std::{fs, time::Duration};

use lock_any::{Config, DistributedLock, DistributedLockExt, ErrorKind, Options, Request};
use lock_testkit::{Backend, Kit, Proxy, Setup, eventually, granted, is_renewed, queued, soon};

use super::cli;
use crate::common::{self, assert_refusal_is_explained, connect};

fn kit(config: &str) -> Kit {
    common::kit(Setup::new(Backend::Redis).config(config))
}

/// Holds several names through renewals, and hands one to another client.
async fn works(kit: &Kit, url: &str) {
    let (one, other) =
        (kit.connect(url.into()).await.unwrap(), kit.connect(url.into()).await.unwrap());
    let mut guards = futures_util::future::try_join_all(["a", "b", "c"].map(|name| one.lock(name)))
        .await
        .unwrap();
    let waiter = queued(&other, Request::new("c")).await;
    futures_util::future::join_all(guards.iter().map(is_renewed)).await;
    assert_eq!(other.list("").await.unwrap(), ["a", "b", "c"]);
    guards.pop().unwrap().release().await.unwrap();
    granted(waiter).await.release().await.unwrap();
    for guard in guards {
        guard.release().await.unwrap();
    }
}

#[test]
fn sharded_server_that_says_it_stands_alone_keeps_every_lock() {
    kit("cluster-enabled yes").run(async |kit| {
        let slots: Vec<String> = (0..16384).map(|slot| slot.to_string()).collect();
        cli(kit, &format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
        eventually("it serves", async || cli(kit, "CLUSTER INFO").contains("cluster_state:ok"))
            .await;
        let proxy =
            Proxy::replacing(&kit.servers().addresses()[0], "$7\r\ncluster", "$7\r\nproxied");
        let url = format!("redis://{}?prefix=app:", proxy.address());
        works(kit, &url).await;

        // The server also refuses a batch of releases, whose keys are in many slots.
        let client = kit.connect(url + "&ttl=1h").await.unwrap();
        let mut guards = Vec::new();
        for name in 0..100 {
            guards.push(client.lock(&name.to_string()).await.unwrap());
        }
        let releases = guards.into_iter().map(|guard| guard.release());
        futures_util::future::try_join_all(releases).await.unwrap();
        assert_eq!(client.list("").await.unwrap(), [""; 0]);
    });
}

#[test]
fn server_without_hello_or_subscribe_is_polled_and_that_is_told() {
    for command in ["HELLO", "SUBSCRIBE"] {
        kit(&format!("rename-command {command} \"\"\nuser app on >pw ~* &* +@all")).run(
            async |kit| {
                let url = kit.url("user=app&password=pw&db=2");
                works(kit, &url).await;
                let warning = connect(&url).await.unwrap().warnings().concat();
                assert!(warning.contains(command) && warning.contains("up to 200ms"), "{warning}");
            },
        );
    }
}

#[test]
fn user_who_has_only_a_prefix_locks_and_is_woken() {
    kit("").run(async |kit| {
        cli(kit, r"ACL SETUSER app on >pw resetchannels ~my\[app\]:* &my\[app\]:* +@all");
        let url = kit.url("user=app&password=pw&prefix=my[app]:");
        works(kit, &url).await;
        let client = connect(&url).await.unwrap();
        assert_eq!((client.warnings(), client.missing_rights().await.unwrap()), (vec![], vec![]));
        let _guard = client.acquire(Request::new("x")).await.unwrap();
        let lock = format!("my[app]:{}:x", kit.namespace());
        assert_eq!(cli(kit, &format!("EXISTS {lock} my[app]:{{{lock}}}:counter")), "2");
    });
}

#[test]
fn missing_rights_are_named() {
    kit("").run(async |kit| {
        cli(kit, "ACL SETUSER app on >pw resetchannels ~locks:* +@all -zscore -hdel");
        let url = format!("{}?user=app&password=pw", kit.servers().url());
        let missing = connect(&url).await.unwrap().missing_rights().await.unwrap();
        assert_eq!(missing, ["&locks:*", "+zscore", "+hdel", "~{locks:*"]);
        assert_eq!(cli(kit, "DBSIZE"), "0");
    });
}

#[test]
fn lock_outlives_a_new_password_from_a_file_or_a_callback() {
    kit("").run(async |kit| {
        let file = kit.servers().home(0).join("password");
        fs::write(&file, "old\n").unwrap();
        cli(kit, "ACL SETUSER app on >old ~* &* +@all");
        let (url, path) = (kit.url("user=app"), file.clone());
        let read =
            move || std::future::ready(Ok(fs::read_to_string(&path).unwrap().trim().to_owned()));
        let config = format!("{url}&password=")
            .parse::<Config>()
            .unwrap()
            .with_options(Options::new().with_password_from(read));
        let by_callback = config.unwrap().connect().await.unwrap();
        let by_file = connect(&format!("{url}&password_file={}", file.display())).await.unwrap();
        let guards = [by_file.lock("a").await.unwrap(), by_callback.lock("b").await.unwrap()];
        let waiter = by_file.clone();
        let waiter = tokio::spawn(async move { waiter.lock("b").await.map(drop) });
        eventually("it waits", async || by_file.inspect("b").await.unwrap().waiting() == 1).await;

        cli(kit, "ACL SETUSER app resetpass >new");
        cli(kit, "CLIENT KILL USER app");
        tokio::time::sleep(Duration::from_millis(200)).await;
        fs::write(&file, "new\r\n").unwrap();
        futures_util::future::join_all(guards.iter().map(is_renewed)).await;
        for guard in guards {
            guard.release().await.unwrap();
        }
        waiter.await.unwrap().unwrap();
        let error = connect(&format!("{url}&password_file=/nowhere")).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains("/nowhere"),
            "{error}"
        );
    });
}

#[test]
fn server_that_cannot_save_is_named_in_the_loss_and_the_timeout() {
    kit("save 1000000 1").run(async |kit| {
        let (client, other) = (kit.client("").await, connect(&kit.url("")).await.unwrap());
        let holder = client.lock("a").await.unwrap();
        fs::create_dir(kit.servers().home(0).join("dump.rdb")).unwrap();
        cli(kit, "BGSAVE");
        let has_failed = async || cli(kit, "INFO persistence").contains("bgsave_status:err");
        eventually("the save fails", has_failed).await;
        assert_refusal_is_explained(&other, "b", "MISCONF").await;
        let lost = soon(holder.while_held(std::future::pending::<()>())).await.unwrap_err();
        for error in [lost, holder.release().await.unwrap_err()] {
            assert!(error.to_string().contains("MISCONF"), "{error}");
        }
    });
}

#[test]
fn unix_socket_reaches_the_same_lock() {
    kit("unixsocket redis.sock\nuser app on >pw ~* &* +@all").run(async |kit| {
        let socket = kit.servers().home(0).join("redis.sock");
        let url = format!("redis+unix://{}?user=app&password=pw&db=2", socket.display());
        works(kit, &url).await;
        let _guard = connect(&url).await.unwrap().acquire(Request::new("x")).await.unwrap();
        assert_eq!(cli(kit, "-n 2 EXISTS locks:x"), "1");
    });
}
