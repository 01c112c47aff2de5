//! Sentinel and Cluster, while the master or a slot moves.

use std::{collections::HashSet, time::Duration};

use futures_util::future::{join_all, try_join_all};
use lock_any::{DistributedLock, DistributedLockExt, ErrorKind, Loss, Request};
use lock_testkit::{Proxy, Servers, eventually, granted, is_renewed, queued, soon, started};

use crate::{
    common::{assert_refusal_is_explained, connect},
    redis::{cluster, fail_over, master_of_a, sentinel, stop_replication},
};

fn port(servers: &Servers, member: usize) -> String {
    servers.addresses()[member].replace("127.0.0.1:", "")
}

#[test]
fn replicated_holder_and_waiter_survive_the_masters_death() {
    sentinel(1).run(async |kit| {
        let (one, other) = (kit.client("").await, kit.client("").await);
        let holder = one.lock("a").await.unwrap();
        let waiter = queued(&other, Request::new("a")).await;
        // Its confirmation shows that all of the above has been replicated.
        drop(kit.client("replicas=1").await.lock("b").await.unwrap());
        kit.servers().kill(0);
        fail_over(kit.servers()).await;
        is_renewed(&holder).await;
        assert!(!waiter.is_finished());
        holder.release().await.unwrap();
        drop(granted(waiter).await);
    });
}

#[test]
fn failover_loses_an_unreplicated_grant_unless_replicas_must_confirm() {
    sentinel(1).run(async |kit| {
        let (servers, trusting) = (kit.servers(), kit.client("").await);
        let careful = connect(&kit.url("replicas=1&ttl=1m")).await.unwrap();
        let (confirmed, released) =
            (careful.lock("confirmed").await.unwrap(), careful.lock("released").await.unwrap());
        stop_replication(servers, 0);
        let unreplicated = trusting.lock("a").await.unwrap();
        let refusal = assert_refusal_is_explained(&careful, "b", "replicas");
        // While that grant waits for the replica, the client's other work goes on.
        tokio::join!(refusal, released.release()).1.unwrap();

        // The old master stays up and takes writes, so only Sentinel can tell of the change.
        fail_over(servers).await;
        let newcomer = kit.client("recovery_wait=0s").await;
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
    sentinel(1).run(async |kit| {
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
    cluster(0).run(async |kit| {
        let (servers, one, other) = (kit.servers(), kit.client("").await, kit.client("").await);
        let slot = servers.cli(0, &["CLUSTER", "KEYSLOT", &format!("{}:a", kit.namespace())]);
        let (holder, reader) =
            (one.lock("a").await.unwrap(), Request::new("a").with_mode(lock_any::Mode::Shared));
        let waiters = [queued(&other, reader).await, queued(&one, Request::new("a")).await];

        let from = master_of_a(kit);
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

        is_renewed(&holder).await;
        assert_eq!(servers.cli(from, &["KEYS", "*:a*"]), "");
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
    cluster(0).run(async |kit| {
        let (servers, names) = (kit.servers(), (0..60).map(|n| n.to_string()).collect::<Vec<_>>());
        let client = kit.client("").await;
        let guards =
            client.lock_all(&names.iter().map(String::as_str).collect::<Vec<_>>()).await.unwrap();
        assert!((0..3).all(|member| !servers.cli(member, &["KEYS", "*:counter"]).is_empty()));
        let frozen_keys = servers.cli(0, &["KEYS", &format!("{}:*", kit.namespace())]);
        let is_frozen =
            |name: &str| frozen_keys.lines().any(|key| key.ends_with(&format!(":{name}")));
        let (doomed, mut safe): (Vec<_>, Vec<_>) =
            guards.into_iter().partition(|guard| is_frozen(guard.name()));
        let mistaken =
            kit.connect(format!("redis://{}", servers.addresses()[0])).await.unwrap_err();
        assert!(mistaken.to_string().contains("redis+cluster://"), "{mistaken}");

        servers.freeze(0);
        // This one has never reached the frozen master.
        let seed = Proxy::to(&servers.addresses()[1]);
        let url = format!("redis+cluster://{}?namespace={}", seed.address(), kit.namespace());
        let waiter = queued(&kit.connect(url).await.unwrap(), Request::new(safe[0].name())).await;
        let doomed = join_all(doomed.iter().map(|guard| guard.lost()));
        safe.remove(0).release().await.unwrap();
        safe.push(granted(waiter).await);
        soon(doomed).await;
        assert!(safe.iter().all(|guard| guard.is_held()));
        is_renewed(&safe[0]).await;
    });
}

#[test]
fn requests_for_a_frozen_master_hold_up_none_for_the_others() {
    cluster(0).run(async |kit| {
        // With these, a request to the frozen master stays unanswered to the end of the test.
        let (servers, client) = (kit.servers(), kit.client("ttl=1h&request_timeout=1h").await);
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
    cluster(1).run(async |kit| {
        let (servers, key) = (kit.servers(), format!("{}:a", kit.namespace()));
        let master = master_of_a(kit);
        let (one, other) = (kit.client("").await, kit.client("").await);
        let (holder, waiter) =
            (one.lock("a").await.unwrap(), queued(&other, Request::new("a")).await);
        let has_all = async || servers.cli(master + 3, &["KEYS", "*:entries"]).contains(&key);
        eventually("the replica has the waiter", has_all).await;
        servers.kill(master);
        assert_eq!(servers.cli(master + 3, &["CLUSTER", "FAILOVER", "TAKEOVER"]), "OK");
        is_renewed(&holder).await;
        assert!(!waiter.is_finished());
        let token = holder.token();
        holder.release().await.unwrap();
        assert!(granted(waiter).await.token() > token);
    });
}

#[test]
fn full_server_ends_no_holder_that_wants_replicas() {
    sentinel(1).run(async |kit| {
        let (one, other) = (kit.client("replicas=1").await, kit.client("replicas=1").await);
        let (holder, waiter) =
            (one.lock("a").await.unwrap(), queued(&other, Request::new("a")).await);
        kit.servers().cli(0, &["CONFIG", "SET", "maxmemory", "1"]);
        is_renewed(&holder).await;
        holder.release().await.unwrap();
        granted(waiter).await.release().await.unwrap();
    });
}
