//! Failovers that lose data, and the settings `recovery_wait` and `replicas`.

use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use lock_any::{DistributedLockExt, Guard, Loss};
use lock_testkit::{
    Backend, Kit, Proxy, Servers, Setup, eventually, is_renewed, soon, support::Port,
};
use tokio::time::sleep;

use crate::{
    common::{assert_refusal_is_explained, connect, kit},
    data_loss::{CAREFUL, assert_next_grant_follows_the_loss, far_client},
    redis::{cluster, fail_over, master_of_a, sentinel, stop_replication},
};

async fn assert_recovering(kit: &Kit, name: &str) {
    let client = connect(&kit.url("recovery_wait=1h")).await.unwrap();
    assert_refusal_is_explained(&client, name, "recovery_wait").await;
}

#[test]
fn recovery_wait_counts_from_the_servers_start() {
    let before_start = Instant::now();
    kit(Setup::new(Backend::Redis).uptime(Duration::ZERO)).run(async |kit| {
        assert_recovering(kit, "a").await;
        drop(soon(kit.client("recovery_wait=4s").await.lock("b")).await.unwrap());
        assert!(before_start.elapsed() >= Duration::from_secs(4));
        // The server gives its uptime in whole seconds.
        sleep(Duration::from_secs(2)).await;
        assert!(kit.client("recovery_wait=4s").await.try_lock("c").await.unwrap().is_some());
    });
}

/// Sequences are the server's time, and an old master may go on giving them out during the wait.
#[test]
fn request_made_during_the_wait_gets_a_sequence_from_after_it() {
    let wait_ends = SystemTime::UNIX_EPOCH.elapsed().unwrap() + Duration::from_secs(4);
    kit(Setup::new(Backend::Redis).uptime(Duration::ZERO)).run(async |kit| {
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
fn renewal_needs_a_majority_of_a_clusters_masters() {
    cluster(1).run(async |kit| {
        let (master, (client, proxies)) = (master_of_a(kit), far_client(kit, CAREFUL).await);
        let holder = soon(client.lock("a")).await.unwrap();
        // Its master goes on answering, as one does that has not heard of a takeover.
        let others = proxies.iter().enumerate().filter(|(member, _)| *member != master);
        others.for_each(|(_, proxy)| proxy.freeze());
        assert_eq!(soon(holder.lost()).await, Loss::Expired);
    });
}

#[test]
fn url_with_one_sentinel_still_needs_a_majority() {
    sentinel(1).run(async |kit| {
        let (_, proxies) = kit.servers().proxied();
        let url = format!("redis+sentinel://{}/main?{CAREFUL}", proxies[2].address());
        let holder = connect(&url).await.unwrap().lock("a").await.unwrap();
        is_renewed(&holder).await;
        proxies[3..].iter().for_each(Proxy::freeze);
        assert_eq!(soon(holder.lost()).await, Loss::Expired);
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
