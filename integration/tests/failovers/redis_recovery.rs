//! Restarts and failovers that lose data, and what keeps them from making two holders.

use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use lock_any::{DistributedLockExt, Guard, Loss};
use lock_testkit::{
    Backend, Client, Kit, Proxy, Servers, Setup, eventually, is_renewed, soon, support::Port,
};
use tokio::time::sleep;

use crate::{
    common::{assert_refusal_is_explained, connect, kit},
    redis::{cluster, fail_over, master_of_a, sentinel, stop_replication},
};

/// For a holder that is to lose its lock, and for whoever takes it next.
const CAREFUL: &str = "ttl=6s&recovery_wait=7s";

/// A client with a proxy of its own in front of each member.
async fn far_client(kit: &Kit, settings: &str) -> (Client, Vec<Proxy>) {
    let (url, proxies) = kit.servers().proxied();
    let url = format!("{url}?namespace={}&{settings}", kit.namespace());
    (kit.connect(url).await.unwrap(), proxies)
}

async fn assert_recovering(kit: &Kit, name: &str) {
    let client = connect(&kit.url("recovery_wait=1h")).await.unwrap();
    assert_refusal_is_explained(&client, name, "recovery_wait").await;
}

async fn assert_next_grant_follows_the_loss(kit: &Kit, holder: &Guard) {
    let next = soon(kit.client(CAREFUL).await.lock(holder.name())).await.unwrap();
    assert!(!holder.is_held(), "two hold at once: {holder:?} and {next:?}");
    assert!(next.token() > holder.token());
}

#[test]
fn recovery_wait_counts_from_the_servers_start() {
    let before_start = Instant::now();
    kit(Setup::new(Backend::Redis)).run(async |kit| {
        assert_recovering(kit, "a").await;
        drop(soon(kit.client("recovery_wait=4s").await.lock("b")).await.unwrap());
        assert!(before_start.elapsed() >= Duration::from_secs(4));
        // The server gives its uptime in whole seconds.
        sleep(Duration::from_secs(2)).await;
        assert!(kit.client("recovery_wait=4s").await.try_lock("c").await.unwrap().is_some());
    });
}

async fn empty_restart_makes_no_second_holder(kit: &Kit) {
    let (servers, master) = (kit.servers(), master_of_a(kit));
    let (client, proxies) = far_client(kit, CAREFUL).await;
    let holder = soon(client.lock("a")).await.unwrap();
    // So that no renewal tells it.
    proxies.iter().for_each(Proxy::freeze);
    servers.kill(master);
    servers.launch(master);
    servers.wait_until_serving();
    assert_next_grant_follows_the_loss(kit, &holder).await;
}

#[test]
fn empty_restart_makes_no_second_holder_on_one_server() {
    kit(Setup::new(Backend::Redis)).run(empty_restart_makes_no_second_holder);
}

#[test]
fn empty_restart_makes_no_second_holder_in_a_cluster() {
    cluster(0).run(empty_restart_makes_no_second_holder);
}

/// Sequences are the server's time, and an old master may go on giving them out during the wait.
#[test]
fn request_made_during_the_wait_gets_a_sequence_from_after_it() {
    let wait_ends = SystemTime::UNIX_EPOCH.elapsed().unwrap() + Duration::from_secs(4);
    kit(Setup::new(Backend::Redis)).run(async |kit| {
        let guard = soon(kit.client("recovery_wait=4s").await.lock("a")).await.unwrap();
        assert!(Duration::from_micros(u64::from(guard.token()) >> 8) >= wait_ends);
    });
}

#[test]
fn cluster_failover_that_loses_a_grant_makes_no_second_holder() {
    cluster(1).run(async |kit| {
        let (servers, master) = (kit.servers(), master_of_a(kit));
        let (client, proxies) = far_client(kit, CAREFUL).await;
        soon(client.lock("a")).await.unwrap().release().await.unwrap();
        stop_replication(servers, master);
        let holder = client.lock("a").await.unwrap();
        proxies.iter().for_each(Proxy::freeze);
        assert_eq!(servers.cli(master + 3, &["CLUSTER", "FAILOVER", "TAKEOVER"]), "OK");
        eventually("the old master steps down", async || {
            servers.cli(master, &["ROLE"]).starts_with("slave")
        })
        .await;
        assert_next_grant_follows_the_loss(kit, &holder).await;
    });
}

#[test]
fn holder_that_is_cut_off_with_the_old_master_loses_before_the_next_grant() {
    sentinel(1).run(async |kit| {
        let (servers, (client, proxies)) = (kit.servers(), far_client(kit, CAREFUL).await);
        drop(soon(client.lock("b")).await.unwrap());
        stop_replication(servers, 0);
        let holder = client.lock("a").await.unwrap();
        // The client reaches only the old master, which the Sentinels cannot demote.
        servers.cli(0, &["ACL", "SETUSER", "default", "-slaveof", "-replicaof"]);
        proxies[1..].iter().for_each(Proxy::freeze);
        fail_over(servers).await;
        assert_next_grant_follows_the_loss(kit, &holder).await;
    });
}

#[test]
fn holder_that_survives_a_failover_is_renewed_while_nothing_new_is_granted() {
    sentinel(1).run(async |kit| {
        let (servers, client) = (kit.servers(), kit.client("recovery_wait=10s").await);
        let holder = soon(client.lock("a")).await.unwrap();
        // Its confirmation shows that the grant has been replicated.
        drop(kit.client("replicas=1").await.lock("replicated").await.unwrap());
        let before_promotion = Instant::now();
        fail_over(servers).await;
        let newcomer = kit.client("recovery_wait=10s").await;
        let next_grant = async {
            drop(soon(newcomer.lock("b")).await.unwrap());
            assert!(before_promotion.elapsed() >= Duration::from_secs(10));
        };
        tokio::join!(next_grant, is_renewed(&holder));
        assert!(kit.client("").await.try_lock("a").await.unwrap().is_none());
        holder.release().await.unwrap();
    });
}

#[test]
fn renewal_needs_a_majority_of_the_sentinels() {
    sentinel(1).run(async |kit| {
        let with_two = async {
            let (client, proxies) = far_client(kit, "").await;
            let holder = client.lock("a").await.unwrap();
            proxies[2].freeze();
            is_renewed(&holder).await;
        };
        let with_one = async {
            let (client, proxies) = far_client(kit, "ttl=2s").await;
            let holder = client.lock("b").await.unwrap();
            proxies[2..4].iter().for_each(Proxy::freeze);
            sleep(Duration::from_secs(2)).await;
            assert!(!holder.is_held(), "one Sentinel's word was enough");
            assert_eq!(holder.lost().await, Loss::Expired);
            proxies[3].heal();
            drop(soon(client.lock("b")).await.unwrap());
        };
        tokio::join!(with_two, with_one);
    });
}

/// Once a replica has been promoted, the other still confirms what the old master grants.
#[test]
fn failover_with_two_replicas_makes_no_second_holder_if_one_must_confirm() {
    sentinel(2).run(async |kit| {
        // Its renewals are far apart, so none ends a second hold before the test has seen it.
        let client = kit.client("replicas=1&ttl=60s").await;
        let first = client.lock("first").await.unwrap();
        let (stop, mut stopped) = tokio::sync::oneshot::channel::<()>();
        let taking = tokio::spawn(async move {
            let mut guards = vec![first];
            for number in 0..2000 {
                let name = number.to_string();
                tokio::select! {
                    guard = client.lock(&name) => guards.push(guard.unwrap()),
                    _ = &mut stopped => break,
                }
                sleep(Duration::from_millis(10)).await;
            }
            guards
        });
        fail_over(kit.servers()).await;
        drop(stop);
        let (guards, newcomer) = (taking.await.unwrap(), kit.client("replicas=1").await);

        let contend = async |holder: &Guard| {
            if let Ok(next) = newcomer.lock_timeout(holder.name(), Duration::from_secs(3)).await {
                assert!(!holder.is_held(), "two hold at once: {holder:?} and {next:?}");
            }
        };
        join_all(guards.iter().map(contend)).await;
        drop(soon(newcomer.lock("last")).await.unwrap());
    });
}

#[test]
fn warning_says_when_fewer_replicas_must_confirm_than_the_master_has() {
    sentinel(2).run(async |kit| {
        for (settings, warned) in [
            ("", true),
            ("replicas=1", true),
            ("replicas=2", false),
            ("recovery_wait=29s", true),
            ("recovery_wait=30s", false),
        ] {
            let warnings = connect(&kit.url(settings)).await.unwrap().warnings().concat();
            assert_eq!(warnings.contains("replicas=2"), warned, "with {settings:?}: {warnings:?}");
        }
    });
}

#[test]
fn promoted_replica_that_has_forgotten_its_past_still_waits() {
    kit(Setup::new(Backend::Redis)).run(async |kit| {
        let (servers, follower) = (kit.servers(), Servers::start(Backend::Redis));
        let settings = "recovery_wait=3s";
        soon(kit.client(settings).await.lock("a")).await.unwrap().release().await.unwrap();
        // It never gets any data, and the replica that it gains clears `master_replid2`.
        let follow = |server: &Servers, address: &str| {
            let (host, port) = address.split_once(':').unwrap();
            server.cli(0, &["REPLICAOF", host, port]);
        };
        let nowhere = Port::reserve();
        follow(servers, &nowhere.address());
        servers.cli(0, &["REPLICAOF", "NO", "ONE"]);
        follow(&follower, &servers.addresses()[0]);
        eventually("it looks like a master that was never a replica", async || {
            servers.cli(0, &["INFO"]).contains(&format!("master_replid2:{:040}", 0))
        })
        .await;
        let first_seen = Instant::now();
        drop(soon(kit.client(settings).await.lock("a")).await.unwrap());
        assert!(first_seen.elapsed() >= Duration::from_secs(3));
    });
}
