//! Restarts and failovers that lose data, and what keeps them from making two holders.

use std::time::Duration;

use futures_util::future::join_all;
use lock_core::{DistributedLockExt, ErrorKind, Guard, Loss, driver::Engine};
use lock_redis::RedisLock;
use lock_testkit::{
    Backend, Client, Kit, Proxy, Servers, Setup, eventually, is_renewed, soon, support::Port,
};
use tokio::time::sleep;

const TTL: Duration = Duration::from_secs(6);
const CAREFUL: &str = "ttl=6s&recovery_wait=7s";

fn kit(setup: Setup) -> Kit {
    Kit::new(setup.start().into(), |url| async move { RedisLock::connect(&url).await })
}

/// A client with a proxy of its own in front of each member.
async fn far_client(kit: &Kit, settings: &str) -> (Client, Vec<Proxy>) {
    let (url, proxies) = kit.servers().proxied();
    let url = format!("{url}?namespace={}&{settings}", kit.namespace());
    (kit.connect(url).await.unwrap(), proxies)
}

/// The member that starts as the master of the name `a`.
fn master_of_a(kit: &Kit) -> usize {
    if kit.servers().backend() != Backend::RedisCluster {
        return 0;
    }
    let key = format!("{}:a", kit.namespace());
    (0..3).find(|member| !kit.servers().cli(*member, &["EXISTS", &key]).contains("MOVED")).unwrap()
}

/// From here on its replicas miss the master's writes.
fn stop_replication(servers: &Servers, master: usize) {
    servers.cli(master, &["ACL", "SETUSER", "default", "-psync", "-sync"]);
    servers.cli(master, &["CLIENT", "KILL", "TYPE", "replica"]);
}

/// Has Sentinel promote a replica, and waits until all three name it. The old master stays up.
async fn fail_over(servers: &Servers) {
    let members = servers.addresses().len();
    let named = |sentinel| servers.cli(sentinel, &["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"]);
    let old = named(members - 1);
    assert_eq!(servers.cli(members - 1, &["SENTINEL", "FAILOVER", "main"]), "OK");
    eventually("every Sentinel names a new master", async || {
        (members - 3..members).all(|sentinel| named(sentinel) != old)
    })
    .await;
}

async fn assert_recovering(client: &Client, name: &str) {
    let refused = client.lock_timeout(name, Duration::from_millis(500)).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Unavailable, "{refused}");
    assert!(refused.to_string().contains("recovery_wait"), "{refused}");
}

async fn assert_next_grant_follows_the_loss(kit: &Kit, holder: &Guard) {
    let next = soon(kit.client(CAREFUL).await.lock(holder.name())).await.unwrap();
    assert!(!holder.is_held(), "two hold at once: {holder:?} and {next:?}");
    assert!(next.token() > holder.token());
}

#[test]
fn recovery_wait_counts_from_the_servers_start() {
    kit(Setup::new(Backend::Redis)).run(async |kit| {
        let client = kit.client("recovery_wait=4s").await;
        assert_recovering(&client, "a").await;
        soon(client.lock("a")).await.unwrap().release().await.unwrap();
        // The server gives its uptime in whole seconds.
        sleep(Duration::from_secs(2)).await;
        let newcomer = kit.client("ttl=3s&recovery_wait=4s").await;
        assert!(newcomer.try_lock("b").await.unwrap().is_some());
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
    kit(Setup::new(Backend::RedisCluster)).run(empty_restart_makes_no_second_holder);
}

#[test]
fn waiter_on_a_new_master_gets_a_token_above_the_old_masters_last() {
    kit(Setup::new(Backend::Redis)).run(async |kit| {
        let (old_master, new_master) = (kit.client("").await, Servers::start(Backend::Redis));
        let url =
            format!("{}?namespace={}&ttl=3s&recovery_wait=4s", new_master.url(), kit.namespace());
        let client = kit.connect(url).await.unwrap();
        let asking = client.clone();
        let waiter = tokio::spawn(async move { asking.lock("a").await.unwrap() });
        lock_testkit::shows(&client, "a", Some(1), 0).await;
        let last = old_master.lock("a").await.unwrap().token();
        assert!(!waiter.is_finished());
        assert!(soon(waiter).await.unwrap().token() > last);
    });
}

#[test]
fn cluster_failover_that_loses_a_grant_makes_no_second_holder() {
    kit(Setup::new(Backend::RedisCluster).replicas(1)).run(async |kit| {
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
    kit(Setup::new(Backend::RedisSentinel)).run(async |kit| {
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
    kit(Setup::new(Backend::RedisSentinel)).run(async |kit| {
        let (servers, client) = (kit.servers(), kit.client(CAREFUL).await);
        let holder = soon(client.lock("a")).await.unwrap();
        fail_over(servers).await;
        let newcomer = kit.client(CAREFUL).await;
        assert_recovering(&newcomer, "b").await;
        drop(holder.while_held(soon(newcomer.lock("b"))).await.unwrap().unwrap());
        is_renewed(&holder, TTL).await;
        assert!(newcomer.try_lock("a").await.unwrap().is_none());
        holder.release().await.unwrap();
    });
}

#[test]
fn renewal_needs_a_majority_of_the_sentinels() {
    const TTL: Duration = Duration::from_secs(3);
    kit(Setup::new(Backend::RedisSentinel)).run(async |kit| {
        let (client, proxies) = far_client(kit, "ttl=3s").await;
        let holder = client.lock("a").await.unwrap();
        proxies[2].freeze();
        holder.while_held(sleep(TTL)).await.unwrap();
        proxies[3].freeze();
        sleep(TTL).await;
        assert!(!holder.is_held(), "one Sentinel's word was enough");
        assert_eq!(holder.lost().await, Loss::Expired);
        proxies[3].heal();
        drop(soon(client.lock("a")).await.unwrap());
    });
}

/// Once a replica has been promoted, the other still confirms what the old master grants.
#[test]
fn failover_with_two_replicas_makes_no_second_holder_if_one_must_confirm() {
    kit(Setup::new(Backend::RedisSentinel).replicas(2)).run(async |kit| {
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
    kit(Setup::new(Backend::RedisSentinel).replicas(2)).run(async |kit| {
        for (settings, warned) in [
            ("", true),
            ("replicas=1", true),
            ("replicas=2", false),
            ("ttl=10s&recovery_wait=9s", true),
            ("ttl=10s&recovery_wait=10s", false),
        ] {
            let client = RedisLock::connect(&kit.url(settings)).await.unwrap();
            let warnings = Engine::from(client).warnings().concat();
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
        assert_recovering(&kit.client(settings).await, "a").await;
    });
}
