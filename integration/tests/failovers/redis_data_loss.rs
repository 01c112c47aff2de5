//! One Redis that forgets: by a restart, an old snapshot, a flush, an eviction or a step of its clock.

use std::time::{Duration, Instant};

use lock_any::{DistributedLock, DistributedLockExt, ErrorKind, LockAdmin, Request};
use lock_testkit::{Backend, Kit, Proxy, Servers, Setup, eventually, is_renewed, soon};

use crate::{
    common::{connect, kit},
    data_loss::*,
    redis::cluster,
};

const HOUR: Duration = Duration::from_hours(1);

fn plain() -> Kit {
    kit(Setup::new(Backend::Redis))
}

fn cli(kit: &Kit, command: &str) -> String {
    kit.servers().cli(0, &command.split(' ').collect::<Vec<_>>())
}

/// Has the server evict what `policy` lets it. No other client finds it full.
fn evict(kit: &Kit, policy: &str) {
    let address = &kit.servers().addresses()[0];
    let mut redis =
        redis::Client::open(format!("redis://{address}")).unwrap().get_connection().unwrap();
    let mut commands = redis::pipe();
    for setting in [["maxmemory-policy", policy], ["maxmemory", "1"], ["maxmemory", "1gb"]] {
        commands.cmd("CONFIG").arg("SET").arg(&setting);
    }
    commands.exec(&mut redis).unwrap();
}

#[test]
fn connect_waits_for_a_server_that_has_just_started_and_says_why() {
    let before_start = Instant::now();
    kit(Setup::new(Backend::Redis).uptime(Duration::ZERO)).run(async |kit| {
        assert_grants_at_once(kit, "allow_data_loss=true").await;
        let client = connect(&kit.url(CAREFUL)).await.unwrap();
        assert!(before_start.elapsed() >= CAREFUL_TTL);
        assert!(client.try_lock("a").await.unwrap().is_some());

        let config: lock_any::Config = kit.url("ttl=1h").parse().unwrap();
        let early = config.connect_now().await.unwrap();
        let explain = eventually("it says why", async || {
            early.last_failure().is_some_and(|why| why.to_string().contains("has just started"))
        });
        tokio::select! {
            outcome = early.lock("b") => panic!("the request has ended: {outcome:?}"),
            () = explain => {}
        }
    });
}

#[test]
fn server_that_has_lost_nothing_grants_at_once() {
    let may_evict =
        Setup::new(Backend::Redis).config("maxmemory 1gb\nmaxmemory-policy allkeys-lru");
    for setup in [
        may_evict,
        Setup::new(Backend::RedisSentinel),
        Setup::new(Backend::RedisCluster).replicas(1),
    ] {
        kit(setup).run(async |kit| assert_grants_at_once(kit, "").await);
    }
}

#[test]
fn flush_of_another_database_costs_no_wait() {
    plain().run(async |kit| {
        assert_grants_at_once(kit, "").await;
        cli(kit, "-n 3 FLUSHDB");
        assert_grants_at_once(kit, "").await;
    });
}

#[test]
fn free_lock_and_hand_over_take_no_further_round_trip() {
    for kit in [plain(), cluster(0)] {
        kit.run(async |kit| {
            let (one, other) = (kit.client("ttl=1h").await, kit.client("ttl=1h").await);
            let calls = || kit.servers().redis_calls(&["evalsha"]);
            // At first the server learns the scripts, and a client renews because the marker is new.
            lock_testkit::eventually("a lock and its release are one call each", async || {
                let before = calls();
                for _ in 0..100 {
                    one.lock("a").await.unwrap().release().await.unwrap();
                }
                calls() - before == 200
            })
            .await;

            lock_testkit::eventually("only the release looks at the server", async || {
                let holder = one.lock("a").await.unwrap();
                let waiter = lock_testkit::queued(&other, Request::new("a")).await;
                let infos = || kit.servers().redis_calls(&["info"]);
                let before = infos();
                holder.release().await.unwrap();
                let next = lock_testkit::granted(waiter).await;
                let (looks, by_test) = (infos() - before, kit.servers().addresses().len() as u64);
                next.release().await.unwrap();
                looks == 2 + by_test
            })
            .await;
        });
    }
}

#[test]
fn empty_restart_makes_no_second_holder() {
    for kit in [plain(), cluster(0)] {
        kit.run(async |kit| {
            let (servers, members) = (kit.servers(), 0..kit.servers().addresses().len());
            assert_no_second_holder(kit, async || {
                members.clone().for_each(|member| servers.kill(member));
                members.for_each(|member| servers.launch(member));
                servers.wait_until_serving();
            })
            .await;
        });
    }
}

#[test]
fn old_snapshot_makes_no_second_holder() {
    plain().run(async |kit| {
        kit.client(CAREFUL).await.lock("a").await.unwrap().release().await.unwrap();
        kit.servers().back_up();
        assert_newcomer_waits(kit, async || {
            kit.servers().restore(false);
            kit.servers().launch(0);
            kit.servers().wait_until_serving();
            assert!(cli(kit, "KEYS *").contains("marker"));
        })
        .await;
    });
}

#[test]
fn flush_makes_no_second_holder() {
    let flush = |kit: &Kit| {
        (0..kit.servers().addresses().len())
            .for_each(|member| drop(kit.servers().cli(member, &["FLUSHALL"])));
    };
    plain().run(async |kit| assert_newcomer_waits(kit, async || flush(kit)).await);
    for kit in [plain(), cluster(0)] {
        kit.run(async |kit| assert_no_second_holder(kit, async || flush(kit)).await);
    }
}

#[test]
fn flush_is_noticed_without_info_and_behind_a_proxy_for_shards() {
    for command in ["INFO", "HELLO"] {
        kit(Setup::new(Backend::Redis).config(&format!("rename-command {command} \"\""))).run(
            async |kit| {
                assert_no_second_holder(kit, async || drop(cli(kit, "FLUSHALL"))).await;
            },
        );
    }
}

#[test]
fn holder_with_a_longer_ttl_makes_the_wait_as_long() {
    plain().run(async |kit| {
        let holder = connect(&kit.url("ttl=1h")).await.unwrap();
        let _guard = holder.lock("a").await.unwrap();
        cli(kit, "FLUSHALL");
        let _newcomer = kit.client("ttl=2s").await;
        let marker = format!("GET {{{}:%gate0}}:marker", kit.namespace());
        let wait = || cli(kit, &marker).split(' ').nth(3).map(str::to_owned);
        eventually("the wait is an hour", async || wait().as_deref() == Some("3600000")).await;
    });
}

#[test]
fn eviction_makes_no_second_holder_under_any_policy() {
    let kinds = ["lru", "lfu", "random"]
        .map(|kind| [format!("allkeys-{kind}"), format!("volatile-{kind}")]);
    std::thread::scope(|scope| {
        for policy in kinds.as_flattened().iter().map(String::as_str).chain(["volatile-ttl"]) {
            scope.spawn(move || {
                plain().run(async |kit| {
                    assert_no_second_holder(kit, async || {
                        evict(kit, policy);
                        assert!(!cli(kit, "INFO stats").contains("evicted_keys:0"));
                    })
                    .await;
                });
            });
        }
    });
}

#[test]
fn waiters_keep_their_positions_through_an_eviction_of_other_keys() {
    plain().run(async |kit| {
        let client = kit.client("ttl=20s").await;
        let holder = client.lock("a").await.unwrap();
        let first = lock_testkit::queued(&client, Request::new("a")).await;
        // It looks the same as if the server had evicted one key.
        let marker = format!("{{{}:%gate0}}:marker", kit.namespace());
        let changed = cli(kit, &format!("GET {marker}")).replace(":0 ", ":1 ") + "1";
        kit.servers().cli(0, &["SET", &marker, &changed]);
        let asked = Instant::now();
        drop(soon(client.lock("b")).await.unwrap());
        assert!(asked.elapsed() > Duration::from_secs(10));
        let second = lock_testkit::queued(&client, Request::new("a")).await;
        holder.release().await.unwrap();
        let _first = lock_testkit::granted(first).await;
        assert!(!second.is_finished());
    });
}

#[test]
fn dead_client_with_many_names_delays_no_other_name() {
    plain().run(async |kit| {
        let leases =
            (0..700).map(|number| format!("1 3600000_{number:016x}_{}:{number}", kit.namespace()));
        let add = format!(
            "ZADD {{{}:%gate0}}:expiries {}",
            kit.namespace(),
            leases.collect::<Vec<_>>().join(" ")
        );
        let words: Vec<_> = add.split(' ').map(|word| word.replace('_', " ")).collect();
        kit.servers().cli(0, &words.iter().map(String::as_str).collect::<Vec<_>>());
        assert_grants_at_once(kit, "").await;
        let client = connect(&kit.url("")).await.unwrap();
        crate::common::assert_refusal_is_explained(&client, "699", "has stopped renewing").await;
    });
}

#[test]
fn names_are_granted_after_the_slot_of_the_marker_has_moved() {
    cluster(0).run(async |kit| {
        let (servers, client) = (kit.servers(), kit.client("ttl=20s").await);
        let marker = format!("{{{}:%gate0}}:marker", kit.namespace());
        let slot = servers.cli(0, &["CLUSTER", "KEYSLOT", &marker]);
        let from = (0..3).find(|member| servers.cli(*member, &["DEL", &marker]) == "1").unwrap();
        let (to, id) = ((from + 1) % 3, servers.cli((from + 1) % 3, &["CLUSTER", "MYID"]));
        eventually("the slot has moved", async || {
            servers.cli(from, &["DEL", &marker]);
            servers.cli(from, &["CLUSTER", "SETSLOT", &slot, "NODE", &id]) == "OK"
        })
        .await;
        for member in [to, (to + 1) % 3] {
            servers.cli(member, &["CLUSTER", "SETSLOT", &slot, "NODE", &id]);
        }
        servers.cli(to, &["CLUSTER", "BUMPEPOCH"]);
        for name in 0..20 {
            drop(soon(client.lock(&name.to_string())).await.unwrap());
        }
    });
}

#[test]
fn holder_without_a_proxy_needs_no_new_connection() {
    kit(Setup::new(Backend::RedisSentinel)).run(async |kit| {
        let client = connect(&format!("redis://{}", kit.servers().addresses()[0])).await.unwrap();
        let holder = client.lock("a").await.unwrap();
        cli(kit, "CONFIG SET maxclients 1");
        is_renewed(&holder).await;
        is_renewed(&holder).await;
    });
}

#[test]
fn server_that_keeps_evicting_is_refused_with_the_cure() {
    plain().run(async |kit| {
        let evict_one = || {
            cli(kit, "SET cached 1 EX 100");
            evict(kit, "volatile-ttl");
        };
        evict_one();
        let config: lock_any::Config = kit.url(CAREFUL).parse().unwrap();
        let client = config.connect_now().await.unwrap();
        let request = tokio::spawn(async move { client.lock("a").await });
        eventually("the request is refused", async || {
            evict_one();
            request.is_finished()
        })
        .await;
        let error = request.await.unwrap().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains("noeviction"),
            "{error}"
        );
        assert_grants_at_once(kit, "allow_data_loss=true").await;
    });
}

#[test]
fn long_keep_is_refused_where_the_server_may_forget_it() {
    for (config, cure) in [
        ("appendonly no", "appendonly yes"),
        ("maxmemory 1gb\nmaxmemory-policy volatile-lru", "noeviction"),
    ] {
        kit(Setup::new(Backend::Redis).config(config)).run(async |kit| {
            let (client, kept) =
                (kit.client("").await, |name, time| Request::new(name).with_keep_for(time));
            let brief = client.acquire(kept("a", Duration::from_secs(30))).await.unwrap();
            let extended = client.extend("a", brief.token(), HOUR).await.unwrap_err();
            for error in [client.acquire(kept("b", HOUR)).await.unwrap_err(), extended] {
                assert!(
                    error.kind() == ErrorKind::Unsupported && error.to_string().contains(cure),
                    "{error}"
                );
            }
            assert_eq!(client.list("").await.unwrap(), ["a"]);
            drop(kit.client("allow_data_loss=true").await.acquire(kept("b", HOUR)).await.unwrap());
        });
    }
}

#[test]
fn step_of_the_servers_clock_makes_no_second_holder() {
    for (kit, step) in
        [(plain(), CAREFUL_TTL / 2), (plain(), HOUR * 24 * 400), (cluster(0), HOUR / 60)]
    {
        kit.run(async |kit| {
            assert_no_second_holder(kit, async || kit.servers().clock().step(step)).await
        });
    }
}

#[test]
fn single_attempt_gets_the_lock_of_a_holder_that_died_before_it_connected() {
    plain().run(async |kit| {
        let (far, proxy) = kit.proxied();
        let _dead = far.client(CAREFUL).await.lock("a").await.unwrap();
        proxy.cut();
        eventually("its key expires", async || {
            cli(kit, &format!("EXISTS {}:a", kit.namespace())) == "0"
        })
        .await;
        assert_grants_at_once(kit, "").await;
        assert!(kit.client(CAREFUL).await.try_lock("a").await.unwrap().is_some());
    });
}

#[test]
fn holder_on_an_old_master_is_told_when_the_name_has_moved() {
    kit(Setup::new(Backend::Redis).config("repl-diskless-sync-delay 0")).run(async |kit| {
        let (old, new) = (kit.servers(), Servers::start(Backend::Redis));
        let port = old.addresses()[0].replace("127.0.0.1:", "");
        new.cli(0, &["REPLICAOF", "127.0.0.1", &port]);
        eventually("it follows", async || new.cli(0, &["INFO"]).contains("master_link_status:up"))
            .await;
        let name = Proxy::to(&old.addresses()[0]);
        let url = format!("redis://{}?{CAREFUL}", name.address());
        let client = connect(&url).await.unwrap();
        is_renewed(&client.lock("b").await.unwrap()).await;

        new.cli(0, &["REPLICAOF", "NO", "ONE"]);
        let holder = soon(client.lock("a")).await.unwrap();
        name.redirect(&new.addresses()[0]);
        assert_is_granted_after(&connect(&url).await.unwrap(), &holder).await;
    });
}
