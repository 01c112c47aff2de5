//! What is particular to ZooKeeper: its traps, its credentials and its other clients.

use std::{collections::HashSet, fs, process::Command, time::Duration};

use futures_util::future::join_all;
use lock_any::{DistributedLock, DistributedLockExt, ErrorKind, LockAdmin, Mode, Request};
use lock_testkit::{
    Backend, Kit, Servers, Setup, eventually, granted, is_renewed, queued, shows, soon, started,
    support::{Process, output_of},
};
use zookeeper_client::{Acls, Client, CreateMode, Error};

use crate::common::{connect, kit};

fn shared() -> Kit {
    crate::shared(Backend::ZooKeeper)
}

fn own() -> Kit {
    kit(Setup::new(Backend::ZooKeeper))
}

pub(crate) async fn raw(servers: &Servers) -> Client {
    let connector = Client::connector().with_session_timeout(Duration::from_secs(60));
    connector.connect(&servers.addresses()[0]).await.unwrap()
}

fn java(program: &str) -> Command {
    let mut java = Command::new("java");
    java.args(["-cp", "/usr/share/java/curator-recipes.jar:/usr/share/java/zookeeper.jar:/usr/share/java/slf4j-nop.jar"]);
    java.arg(format!("{}/tests/java/{program}.java", env!("CARGO_MANIFEST_DIR")));
    java
}

#[test]
fn reconnect_that_is_cut_short_leaves_the_session_open() {
    shared().run(async |kit| {
        let (far, proxy) = kit.proxied();
        let holder = far.client("").await.lock("a").await.unwrap();
        // Two round trips resume the session, and the third is past the client's patience.
        proxy.cut();
        proxy.heal();
        proxy.delay(Duration::from_millis(750));
        let before = proxy.connections();
        eventually("a reconnect is given up", async || proxy.connections() >= before + 2).await;
        proxy.heal();
        is_renewed(&holder).await;
        holder.release().await.unwrap();
    });
}

#[test]
fn tokens_rise_when_the_container_is_reaped() {
    own().run(async |kit| {
        let (client, empty) = (kit.client("").await, kit.servers().stored());
        let before = client.lock("a").await.unwrap().token();
        eventually("the containers are reaped", async || kit.servers().stored() == empty).await;
        assert!(client.lock("a").await.unwrap().token() > before);
    });
}

#[test]
fn queue_starts_afresh_before_its_numbers_overflow() {
    for first in [(1 << 31) - (1 << 20) - 3, i32::MAX as i64] {
        own().run(async |kit| {
            let (servers, home) = (kit.servers(), kit.servers().home(0));
            servers.kill(0);
            fs::remove_dir_all(home.join("version-2")).unwrap();
            output_of(java("WornSnapshot").arg(home).arg(first.to_string()));
            servers.launch(0);
            servers.wait_until_serving();
            let clients = join_all([(); 3].map(|()| kit.connect(servers.url()))).await;
            let tokens = parking_lot::Mutex::new(Vec::new());
            let take_turns = async |client: lock_testkit::Client| {
                for _ in 0..5 {
                    let guard = client.lock("worn").await.unwrap();
                    tokens.lock().push(guard.token());
                    assert_eq!(
                        client.inspect("worn").await.unwrap().holders()[0].token(),
                        Some(guard.token())
                    );
                }
            };
            let zk = raw(servers).await;
            assert!(
                zk.check_stat("/locks/worn").await.unwrap().is_some_and(|stat| stat.czxid == 2)
            );
            soon(join_all(clients.into_iter().map(|client| take_turns(client.unwrap())))).await;
            assert!(tokens.lock().is_sorted_by(|earlier, later| earlier < later));
            assert!(zk.check_stat("/locks/worn").await.unwrap().is_none_or(|stat| stat.czxid != 2));
        });
    }
}

#[test]
fn session_stays_small_enough_for_the_server_to_restart() {
    own().run(async |kit| {
        let client = kit.client("").await;
        let names: Vec<String> = (0..1000).map(|n| format!("{n}{}", "/".repeat(500))).collect();
        let (guards, refused): (Vec<_>, Vec<_>) =
            join_all(names.iter().map(|name| client.lock(name)))
                .await
                .into_iter()
                .partition(Result::is_ok);
        assert!((550..600).contains(&guards.len()), "{}", guards.len());
        assert!(
            refused
                .iter()
                .all(|result| result.as_ref().unwrap_err().kind() == ErrorKind::Overloaded)
        );
        let mut guards: Vec<_> = guards.into_iter().flatten().collect();
        guards.pop().unwrap().release().await.unwrap();
        guards.push(client.lock(&names[999]).await.unwrap());
        kit.servers().kill(0);
        kit.servers().launch(0);
        is_renewed(&guards[0]).await;
    });
}

#[test]
fn foreign_nodes_block_or_are_ignored() {
    shared().run(async |kit| {
        let (zk, client) = (raw(kit.servers()).await, kit.client("").await);
        let (container, mode) = (
            format!("/{}/a", kit.namespace()),
            CreateMode::Persistent.with_acls(Acls::anyone_all()),
        );
        zk.mkdir(&format!("{container}/readme"), &mode).await.unwrap();
        zk.mkdir(&format!("/{}/not%ours/x0000000000", kit.namespace()), &mode).await.unwrap();
        assert_eq!(client.list("").await.unwrap(), [""; 0]);
        let foreign = format!("{container}/00000000000000ab-p0-lock-0000000000");
        zk.create(&foreign, b"\xff lock-any/1", &mode).await.unwrap();
        let reader = queued(&client, Request::new("a").with_mode(Mode::Shared)).await;
        let status = client.inspect("a").await.unwrap();
        assert_eq!(
            (status.holders()[0].mode(), status.holders()[0].token()),
            (Mode::Exclusive, None)
        );
        zk.delete(&foreign, None).await.unwrap();
        drop(granted(reader).await);
    });
}

#[test]
fn user_who_may_not_list_a_queue_leaves_no_node_in_it() {
    use zookeeper_client::{Acl, AuthId, Permission};
    shared().run(async |kit| {
        let (zk, client) = (raw(kit.servers()).await, kit.client("").await);
        let container = format!("/{}/a", kit.namespace());
        zk.mkdir(&container, &CreateMode::Persistent.with_acls(Acls::anyone_all())).await.unwrap();
        let rights = Permission::CREATE | Permission::DELETE | Permission::ADMIN;
        zk.set_acl(&container, &[Acl::new(rights, AuthId::anyone())], None).await.unwrap();
        assert_eq!(client.lock("a").await.unwrap_err().kind(), ErrorKind::PermissionDenied);
        zk.set_acl(&container, &Acls::anyone_all(), None).await.unwrap();
        let other = kit.client("").await;
        drop(lock_testkit::soon(other.lock("a")).await.unwrap());
    });
}

#[test]
fn digest_closes_the_nodes_to_strangers_under_a_chroot() {
    shared().run(async |kit| {
        let url = |credentials: &str| {
            format!("zk://{credentials}{}/apps/shop", kit.servers().addresses()[0])
        };
        let client = connect(&url("app:s3%2Fcret@")).await.unwrap();
        let guard = client.lock("a").await.unwrap();
        assert!(
            connect(&url("app:s3%2Fcret@")).await.unwrap().try_lock("a").await.unwrap().is_none()
        );
        let stranger = raw(kit.servers()).await;
        assert_eq!(stranger.list_children("/apps/shop/locks/a").await.unwrap_err(), Error::NoAuth);
        guard.release().await.unwrap();
        assert!(!format!("{client:?}").contains("s3"));
        client.close().await.unwrap();
        for credentials in ["app:wr0ng@", ""] {
            let error = connect(&url(credentials)).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PermissionDenied);
            assert!(!format!("{error} {error:?}").contains("wr0ng"));
        }
    });
}

#[test]
fn far_short_jobs_remove_keeps_that_are_over() {
    shared().run(async |kit| {
        let (maker, zk) = (kit.client("").await, raw(kit.servers()).await);
        drop(
            maker
                .acquire(Request::new("kept").with_keep_for(Duration::from_secs(1)))
                .await
                .unwrap(),
        );
        maker.close().await.unwrap();
        let (far, proxy) = kit.proxied();
        proxy.delay(Duration::from_millis(50));
        eventually("the keep's node has gone", async || {
            let job = far.client("").await;
            job.lock("job").await.unwrap().release().await.unwrap();
            job.close().await.unwrap();
            let nodes = zk.list_children(&format!("/{}/kept", kit.namespace())).await;
            nodes.map_or_else(|error| error == Error::NoNode, |nodes| nodes.is_empty())
        })
        .await;
    });
}

#[test]
fn read_only_client_sees_a_keep_end_without_the_right_to_change_anything() {
    own().run(async |kit| {
        let (maker, zk) = (kit.client("").await, raw(kit.servers()).await);
        let _held = maker.lock("held").await.unwrap();
        let kept = Request::new("kept").with_keep_for(Duration::from_secs(1));
        maker.acquire(kept).await.unwrap().release().await.unwrap();
        for node in ["", "/held", "/kept"] {
            let path = format!("/{}{node}", kit.namespace());
            zk.set_acl(&path, &Acls::anyone_read(), None).await.unwrap();
        }
        let viewer =
            kit.url("").parse::<lock_any::Config>().unwrap().connect_read_only().await.unwrap();
        eventually("the keep is over", async || viewer.list("").await.unwrap() == ["held"]).await;
        assert_eq!(viewer.lock("other").await.unwrap_err().kind(), ErrorKind::Unsupported);
    });
}

#[test]
fn curator_and_we_exclude_each_other() {
    shared().run(async |kit| {
        let (client, path) = (kit.client("").await, format!("/{}/a", kit.namespace()));
        let curator =
            Process::converse(java("CuratorLock").args([&kit.servers().addresses()[0], &path]));
        let ours = client.lock_shared("a").await.unwrap();
        curator.say("acquire");
        shows(&client, "a", Some(1), 1).await;
        assert!(curator.stays_silent());
        ours.release().await.unwrap();
        curator.expect("granted");
        assert!(client.try_lock("a").await.unwrap().is_none());
        let waiter = queued(&client, Request::new("a")).await;
        curator.say("release");
        drop(granted(waiter).await);
    });
}

#[test]
fn hand_over_within_an_entry_wakes_no_other_client() {
    own().run(async |kit| {
        let (client, other) = (kit.client("ttl=60s").await, kit.client("ttl=60s").await);
        let first = client.lock("a").await.unwrap();
        let followers = [(); 50].map(|()| started(&client, Request::new("a")));
        shows(&client, "a", Some(1), 50).await;
        let waiter = queued(&other, Request::new("a")).await;
        let before = kit.servers().requests();
        first.release().await.unwrap();
        for follower in followers {
            soon(follower).await.unwrap().release().await.unwrap();
        }
        drop(granted(waiter).await);
        // Each hand-over is one update. A waiter that woke would add two requests to each.
        let requests = kit.servers().requests() - before;
        assert!(requests < 100, "{requests} requests");
    });
}

#[test]
fn names_that_are_taken_together_share_a_multi_and_keep_their_own_tokens_and_queues() {
    shared().run(async |kit| {
        let (far, proxy) = kit.proxied();
        let (zk, client, other) =
            (raw(kit.servers()).await, far.client("").await, kit.client("").await);
        let names: Vec<String> = (0..60).map(|number| format!("n{number}")).collect();
        let held = other.lock("n30").await.unwrap();
        let mut last_tokens = [0; 60];
        for _ in 0..3 {
            // All are made before the first is answered.
            proxy.freeze();
            let attempt = |name| started(&client, Request::new(name).with_timeout(Duration::ZERO));
            let attempts: Vec<_> = names.iter().map(attempt).collect();
            proxy.heal();
            let guards = join_all(attempts).await;
            let mut zxids = HashSet::new();
            for ((name, guard), last) in names.iter().zip(guards).zip(&mut last_tokens) {
                let expected = (name == held.name()).then_some(ErrorKind::Busy);
                assert_eq!(guard.as_ref().err().map(|error| error.kind()), expected);
                let Ok(guard) = guard else { continue };
                let container = format!("/{}/{name}", kit.namespace());
                let node = zk.list_children(&container).await.unwrap().remove(0);
                let stat = zk.check_stat(&format!("{container}/{node}")).await.unwrap().unwrap();
                assert_eq!(i64::from(guard.token()), stat.czxid << 8);
                assert!(std::mem::replace(last, stat.czxid) < stat.czxid);
                zxids.insert(stat.czxid);
                guard.release().await.unwrap();
            }
            assert!(zxids.len() < 40, "{} writes for 59 names", zxids.len());
        }
        let nodes = zk.list_children(&format!("/{}", kit.namespace())).await.unwrap();
        assert!(nodes.iter().all(|node| names.contains(node)), "{nodes:?}");
    });
}

#[test]
fn later_request_does_not_overtake_one_that_waits_for_its_batch() {
    shared().run(async |kit| {
        let (zk, client) = (raw(kit.servers()).await, kit.client("").await);
        let container = format!("/{}/a", kit.namespace());
        zk.mkdir(&container, &CreateMode::Persistent.with_acls(Acls::anyone_all())).await.unwrap();
        let reader = Request::new("a").with_mode(Mode::Shared).with_timeout(Duration::ZERO);
        let (_other, first, second) =
            tokio::join!(biased; client.lock("b"), client.try_lock("a"), client.acquire(reader));
        assert!(first.as_ref().unwrap().is_some());
        assert_eq!(second.unwrap_err().kind(), ErrorKind::Busy);
    });
}

#[test]
fn name_that_the_server_refuses_fails_no_other_of_its_batch() {
    shared().run(async |kit| {
        let (zk, client) = (raw(kit.servers()).await, kit.client("").await);
        let root = format!("/{}", kit.namespace());
        zk.mkdir(&root, &CreateMode::Persistent.with_acls(Acls::anyone_all())).await.unwrap();
        let read_only = CreateMode::Persistent.with_acls(Acls::anyone_read());
        zk.create(&format!("{root}/n10"), b"", &read_only).await.unwrap();
        let names: Vec<String> = (0..20).map(|number| format!("n{number}")).collect();
        let outcomes = join_all(names.iter().map(|name| client.lock(name))).await;
        for (name, outcome) in names.iter().zip(outcomes) {
            let expected = (name == "n10").then_some(ErrorKind::PermissionDenied);
            assert_eq!(outcome.err().map(|error| error.kind()), expected, "{name}");
        }
    });
}

/// From 3.8.4 on, the server refuses even to say whether such a node exists.
#[test]
fn waiter_follows_a_blocker_that_it_may_not_read() {
    shared().run(async |kit| {
        let (zk, client) = (raw(kit.servers()).await, kit.client("").await);
        let container = format!("/{}/a", kit.namespace());
        zk.mkdir(&container, &CreateMode::Persistent.with_acls(Acls::anyone_all())).await.unwrap();
        zk.auth("digest", b"theirs:s3cret").await.unwrap();
        let private = CreateMode::EphemeralSequential.with_acls(Acls::creator_all());
        let (_, number) = zk.create(&format!("{container}/lock-"), b"", &private).await.unwrap();

        assert!(client.try_lock("a").await.unwrap().is_none());
        let waiter = queued(&client, Request::new("a")).await;
        zk.delete(&format!("{container}/lock-{number}"), None).await.unwrap();
        drop(granted(waiter).await);
    });
}

mod long {
    use futures_util::{StreamExt, stream};
    use lock_testkit::Client;
    use tokio::time::sleep;

    use super::*;

    /// It looks for empty containers once a minute, and reaps 10,000 in that time.
    fn stock() -> Kit {
        kit(Setup::new(Backend::ZooKeeper).stock())
    }

    fn assert_few_nodes(kit: &Kit) {
        let nodes = kit.servers().stored();
        assert!(nodes < 2000, "the server has {nodes} nodes");
    }

    async fn use_once(client: &Client, name: String) {
        client.lock(&name).await.unwrap().release().await.unwrap();
    }

    #[test]
    fn new_name_each_time_leaves_few_nodes_on_a_stock_server() {
        stock().run(async |kit| {
            let client = kit.client("").await;
            let names = stream::iter(0..10_000)
                .for_each_concurrent(64, |number| use_once(&client, number.to_string()));
            let watch = async {
                loop {
                    sleep(Duration::from_millis(100)).await;
                    assert_few_nodes(kit);
                }
            };
            tokio::select! {
                () = names => assert_few_nodes(kit),
                never = watch => never,
            }
        });
    }

    #[test]
    fn short_lived_clients_leave_few_nodes_on_a_stock_server() {
        stock().run(async |kit| {
            for job in 0..60 {
                let client = kit.client("").await;
                stream::iter(0..50)
                    .for_each_concurrent(50, |number| use_once(&client, format!("{job}-{number}")))
                    .await;
                client.close().await.unwrap();
                assert_few_nodes(kit);
            }
        });
    }
}
