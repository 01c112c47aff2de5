//! Sentinel and Cluster, while the master or a slot moves.

use std::{collections::HashSet, time::Duration};

use futures_util::future::{join_all, try_join_all};
use lock_core::{DistributedLock, DistributedLockExt, ErrorKind, Loss, Request};
use lock_redis::RedisLock;
use lock_testkit::{
    Backend, Kit, Proxy, Servers, Setup, Site, eventually, granted, is_renewed, queued, soon,
    started,
};

const TTL: Duration = Duration::from_secs(10);

fn kit(setup: Setup) -> Kit {
    Kit::new(Site::from(setup.start()), |url| async move { RedisLock::connect(&url).await })
}

fn port(servers: &Servers, member: usize) -> String {
    servers.addresses()[member].replace("127.0.0.1:", "")
}

async fn failover_is_known(servers: &Servers) {
    let named = |sentinel| servers.cli(sentinel, &["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"]);
    eventually("every Sentinel names the replica", async || {
        (2..5).all(|s| named(s).ends_with(&port(servers, 1)))
    })
    .await;
}

/// From here on the replica misses the master's writes.
fn stop_replication(servers: &Servers) {
    servers.cli(0, &["ACL", "SETUSER", "default", "-psync", "-sync"]);
    servers.cli(0, &["CLIENT", "KILL", "TYPE", "replica"]);
}

#[test]
fn replicated_holder_and_waiter_survive_the_masters_death() {
    kit(Setup::new(Backend::RedisSentinel)).run(async |kit| {
        // Long enough for a second election, which follows ten seconds after a split vote.
        let (one, other) = (kit.client("ttl=24s").await, kit.client("ttl=24s").await);
        let holder = one.lock("a").await.unwrap();
        let waiter = queued(&other, Request::new("a")).await;
        // Its confirmation shows that all of the above has been replicated.
        drop(kit.client("replicas=1").await.lock("b").await.unwrap());
        kit.servers().kill(0);
        failover_is_known(kit.servers()).await;
        is_renewed(&holder, Duration::from_secs(24)).await;
        assert!(!waiter.is_finished());
        holder.release().await.unwrap();
        drop(granted(waiter).await);
    });
}

#[test]
fn failover_loses_an_unreplicated_grant_unless_replicas_must_confirm() {
    kit(Setup::new(Backend::RedisSentinel)).run(async |kit| {
        let (servers, trusting, careful) =
            (kit.servers(), kit.client("").await, kit.client("replicas=1").await);
        let (confirmed, released) =
            (careful.lock("confirmed").await.unwrap(), careful.lock("released").await.unwrap());
        stop_replication(servers);
        let unreplicated = trusting.lock("a").await.unwrap();
        let (refused, release) =
            tokio::join!(careful.lock_timeout("b", Duration::from_secs(1)), async {
                // While that grant waits for the replica, the client's other work goes on.
                released.release().await
            });
        release.unwrap();
        let refused = refused.unwrap_err();
        assert!(
            refused.kind() == ErrorKind::Unavailable && refused.to_string().contains("replicas"),
            "{refused}"
        );

        // The old master stays up and takes writes, so only Sentinel can tell of the change.
        assert_eq!(servers.cli(2, &["SENTINEL", "FAILOVER", "main"]), "OK");
        failover_is_known(servers).await;
        let newcomer = kit.client("").await;
        assert!(newcomer.lock("a").await.unwrap().token() > unreplicated.token());
        assert_eq!(soon(unreplicated.lost()).await, Loss::Revoked);
        assert!(newcomer.try_lock("confirmed").await.unwrap().is_none());
        assert_eq!(
            newcomer.inspect("confirmed").await.unwrap().holders()[0].token(),
            Some(confirmed.token())
        );
    });
}

#[test]
fn sentinels_take_their_own_credentials_and_one_may_hang() {
    kit(Setup::new(Backend::RedisSentinel)).run(async |kit| {
        let servers = kit.servers();
        for sentinel in 2..5 {
            servers.cli(sentinel, &["ACL", "SETUSER", "app", "on", ">s3cret", "+sentinel"]);
        }
        let refused =
            kit.connect(kit.url("sentinel_user=app&sentinel_password=wr0ng")).await.unwrap_err();
        assert!(
            refused.kind() == ErrorKind::PermissionDenied
                && !format!("{refused:?}").contains("wr0ng")
        );
        let unknown = kit.connect(servers.url() + "2").await.unwrap_err();
        assert!(unknown.to_string().contains("no master called \"main2\""), "{unknown}");
        for (member, cure) in [(1, "read-only replica"), (2, "redis+sentinel://")] {
            let mistaken =
                kit.connect(format!("redis://{}", servers.addresses()[member])).await.unwrap_err();
            assert!(mistaken.to_string().contains(cure), "{mistaken}");
        }
        servers.freeze(2);
        let client = kit.client("sentinel_user=app&sentinel_password=s3cret").await;
        client.lock("a").await.unwrap().release().await.unwrap();
    });
}

#[test]
fn holders_and_waiters_survive_a_slot_migration() {
    kit(Setup::new(Backend::RedisCluster)).run(async |kit| {
        let (servers, one, other) = (kit.servers(), kit.client("").await, kit.client("").await);
        let slot = servers.cli(0, &["CLUSTER", "KEYSLOT", &format!("{}:a", kit.namespace())]);
        let (holder, reader) =
            (one.lock("a").await.unwrap(), Request::new("a").with_mode(lock_core::Mode::Shared));
        let waiters = [queued(&other, reader).await, queued(&one, Request::new("a")).await];

        let from = (0..3).find(|member| servers.cli(*member, &["DBSIZE"]) != "0").unwrap();
        let to = (from + 1) % 3;
        let [from_id, to_id] = [from, to].map(|member| servers.cli(member, &["CLUSTER", "MYID"]));
        servers.cli(to, &["CLUSTER", "SETSLOT", &slot, "IMPORTING", &from_id]);
        servers.cli(from, &["CLUSTER", "SETSLOT", &slot, "MIGRATING", &to_id]);
        for key in servers.cli(from, &["CLUSTER", "GETKEYSINSLOT", &slot, "10"]).lines() {
            assert_eq!(
                servers.cli(from, &["MIGRATE", "127.0.0.1", &port(servers, to), key, "0", "5000"]),
                "OK"
            );
            // With the keys split between two nodes, nobody may be granted.
            let refused = other.lock_timeout("a", Duration::from_millis(1)).await.unwrap_err();
            assert!(
                matches!(refused.kind(), ErrorKind::Unavailable | ErrorKind::Busy),
                "{refused}"
            );
        }
        for member in [to, from, (to + 1) % 3] {
            servers.cli(member, &["CLUSTER", "SETSLOT", &slot, "NODE", &to_id]);
        }

        is_renewed(&holder, TTL).await;
        assert_eq!(servers.cli(from, &["DBSIZE"]), "0");
        let mut holder = holder;
        for waiter in waiters {
            assert!(!waiter.is_finished());
            holder.release().await.unwrap();
            holder = granted(waiter).await;
        }
    });
}

#[test]
fn lock_all_spans_slots_and_a_frozen_master_costs_only_its_own_locks() {
    kit(Setup::new(Backend::RedisCluster)).run(async |kit| {
        let (servers, names) = (kit.servers(), (0..60).map(|n| n.to_string()).collect::<Vec<_>>());
        let client = kit.client("ttl=3s").await;
        let guards =
            client.lock_all(&names.iter().map(String::as_str).collect::<Vec<_>>()).await.unwrap();
        assert!((0..3).all(|member| servers.cli(member, &["DBSIZE"]) != "0"));
        let frozen_keys = servers.cli(0, &["KEYS", &format!("{}:*", kit.namespace())]);
        let is_frozen =
            |name: &str| frozen_keys.lines().any(|key| key.ends_with(&format!(":{name}")));
        let (doomed, safe): (Vec<_>, Vec<_>) =
            guards.iter().partition(|guard| is_frozen(guard.name()));
        let mistaken =
            kit.connect(format!("redis://{}", servers.addresses()[0])).await.unwrap_err();
        assert!(mistaken.to_string().contains("redis+cluster://"), "{mistaken}");

        servers.freeze(0);
        // This one has never reached the frozen master.
        let seed = Proxy::to(&servers.addresses()[1]);
        let url =
            format!("redis+cluster://{}?ttl=3s&namespace={}", seed.address(), kit.namespace());
        let waiter = queued(&kit.connect(url).await.unwrap(), Request::new(safe[0].name())).await;
        soon(join_all(doomed.iter().map(|guard| guard.lost()))).await;
        join_all(safe.iter().map(|guard| is_renewed(guard, Duration::from_secs(3)))).await;
        drop(guards);
        is_renewed(&granted(waiter).await, Duration::from_secs(3)).await;
    });
}

#[test]
fn requests_for_a_frozen_master_hold_up_none_for_the_others() {
    kit(Setup::new(Backend::RedisCluster)).run(async |kit| {
        // With these, a request to the frozen master stays unanswered to the end of the test.
        let (servers, client) = (kit.servers(), kit.client("ttl=10m&request_timeout=1m").await);
        let names: Vec<String> = (0..3000).map(|n| n.to_string()).collect();
        let guards = try_join_all(names.iter().map(|name| client.lock(name))).await.unwrap();
        let keys = servers.cli(0, &["KEYS", &format!("{}:*", kit.namespace())]);
        let frozen: HashSet<_> = keys.lines().filter_map(|key| key.rsplit(':').next()).collect();
        let (stuck, mut free): (Vec<_>, Vec<_>) =
            guards.into_iter().partition(|guard| frozen.contains(guard.name()));

        servers.freeze(0);
        // Releases and new requests, far more of each than a client sends at once.
        let requests: Vec<_> = stuck.iter().map(|guard| Request::new(guard.name())).collect();
        drop(stuck);
        let _waiting: Vec<_> =
            requests.into_iter().map(|request| started(&client, request)).collect();
        for guard in free.drain(..20) {
            let name = guard.name().to_owned();
            soon(guard.release()).await.unwrap();
            drop(soon(client.lock(&name)).await.unwrap());
        }
    });
}

#[test]
fn holder_and_waiter_survive_the_death_of_a_clusters_master() {
    kit(Setup::new(Backend::RedisCluster).replicas(1)).run(async |kit| {
        let (servers, key) = (kit.servers(), format!("{}:a", kit.namespace()));
        let master = (0..3)
            .find(|member| !servers.cli(*member, &["EXISTS", &key]).contains("MOVED"))
            .unwrap();
        let (one, other) = (kit.client("ttl=20s").await, kit.client("ttl=20s").await);
        let (holder, waiter) =
            (one.lock("a").await.unwrap(), queued(&other, Request::new("a")).await);
        let has_all = async || servers.cli(master + 3, &["KEYS", "*:entries"]).contains(&key);
        eventually("the replica has the waiter", has_all).await;
        servers.kill(master);
        is_renewed(&holder, Duration::from_secs(20)).await;
        assert!(!waiter.is_finished());
        let token = holder.token();
        holder.release().await.unwrap();
        assert!(granted(waiter).await.token() > token);
    });
}
