//! What is particular to one Redis: its traps, its ACLs and its other clients.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use lock_any::{DistributedLock, DistributedLockExt, ErrorKind, Loss, Mode, Request};
use lock_testkit::{
    Backend, Kit, Setup, eventually, granted, is_renewed, queued, shows, soon, support::Process,
};
use tokio::time::sleep;

use super::cli;
use crate::common::{connect, kit};

/// The rights that docs/redis.md lists, but for `+info`.
const RIGHTS: &str = "~locks:* ~{locks:* +evalsha +eval +subscribe +publish +scan +time +exists +get +set +del \
                      +pexpire +pttl +hget +hset +hdel +zadd +zrem +zcount +zrange +zrangebyscore +zscore";

fn plain() -> Kit {
    kit(Setup::new(Backend::Redis))
}

async fn warnings(url: &str) -> String {
    connect(url).await.unwrap().warnings().concat()
}

#[test]
fn holder_is_told_of_lost_data_and_tokens_still_rise() {
    plain().run(async |kit| {
        let client = kit.client("allow_data_loss=true").await;
        for mode in [Mode::Exclusive, Mode::Shared] {
            for loss in ["DEL NS:a", "FLUSHALL", "SCRIPT FLUSH"] {
                let holder = client.acquire(Request::new("a").with_mode(mode)).await.unwrap();
                cli(kit, loss);
                if loss == "SCRIPT FLUSH" {
                    holder.release().await.unwrap();
                    continue;
                }
                // A new group on the same key must not adopt the old member.
                let next = client.lock_shared("a").await.unwrap();
                assert_eq!(soon(holder.lost()).await, Loss::Revoked);
                assert!(next.is_held() && next.token() > holder.token());
            }
        }
    });
}

#[test]
fn tokens_rise_while_the_servers_clock_is_behind_the_last_one() {
    plain().run(async |kit| {
        let client = kit.client("").await;
        let cycle =
            async || i64::from(client.with_lock("a", |token| async move { token }).await.unwrap());
        let ahead = (cycle().await >> 8) + 3_600_000_000;
        cli(kit, &format!("SET {{NS:a}}:counter {ahead}"));
        for step in 1..4 {
            assert_eq!(cycle().await, (ahead + step) << 8);
        }
    });
}

#[test]
fn garbage_blocks_or_fails_its_own_name_only() {
    plain().run(async |kit| {
        let client = kit.client("").await;
        for garbage in ["RPUSH NS:a x", "SET NS:a lock-any/1"] {
            cli(kit, garbage);
            let waiter = queued(&client, Request::new("a")).await;
            assert_eq!(client.inspect("a").await.unwrap().holders()[0].token(), None);
            cli(kit, "DEL NS:a");
            granted(waiter).await.release().await.unwrap();
        }
        for garbage in [
            "SET {NS:b}:counter nan",
            "ZADD {NS:b}:queue 1 nobody",
            "HSET {NS:b}:entries nobody 1 widest x",
        ] {
            cli(kit, garbage);
            let guard = client.lock("b").await.unwrap();
            assert!(client.try_lock("b").await.unwrap().is_none());
            guard.release().await.unwrap();
        }
        cli(kit, "ZADD {NS:abandoned}:queue 1 nobody");
        assert_eq!(client.list("aband").await.unwrap(), [""; 0]);
        for helper in ["queue", "entries", "members", "counter"] {
            cli(kit, &format!("RPUSH {{NS:{helper}}}:{helper} x"));
            let (broken, sound) = tokio::join!(client.lock_shared(helper), client.lock("sound"));
            assert!(broken.unwrap_err().to_string().contains("wrong type") && sound.is_ok());
        }
    });
}

#[test]
fn full_server_refuses_new_requests_and_serves_those_that_wait() {
    plain().run(async |kit| {
        let client = kit.client("").await;
        let (mut holder, reader) =
            (client.lock("a").await.unwrap(), client.lock_shared("r").await.unwrap());
        let waiters = [(); 4].map(|()| lock_testkit::started(&client, Request::new("a")));
        shows(&client, "a", Some(1), 4).await;
        cli(kit, "CONFIG SET maxmemory 1");
        assert_eq!(client.lock("b").await.unwrap_err().kind(), ErrorKind::Overloaded);
        is_renewed(&reader).await;
        for waiter in waiters {
            sleep(Duration::from_millis(10)).await;
            holder.release().await.unwrap();
            holder = soon(waiter).await.unwrap();
        }
    });
}

#[test]
fn evicting_server_is_warned_of() {
    plain().run(async |kit| {
        assert_eq!(warnings(&kit.url("")).await, "");
        cli(kit, "CONFIG SET maxmemory-policy volatile-lru");
        cli(kit, "CONFIG SET maxmemory 1gb");
        assert!(warnings(&kit.url("")).await.contains("noeviction"));
    });
}

#[test]
fn least_rights_suffice_and_waiters_poll_without_channels() {
    plain().run(async |kit| {
        cli(kit, &format!("ACL SETUSER app on >s3cret resetchannels &locks:* {RIGHTS}"));
        cli(kit, &format!("ACL SETUSER no-channels on >s3cret resetchannels {RIGHTS}"));
        let url = |user: &str| format!("redis://{user}:s3cret@{}", kit.servers().addresses()[0]);
        assert!(warnings(&url("no-channels")).await.contains("&locks:*"));
        // In the last pair the message is lost, as the holder may not publish it.
        let hand_over = async |(holding, waiting)| {
            let (one, other) = (
                kit.connect(url(holding)).await.unwrap(),
                kit.connect(url(waiting)).await.unwrap(),
            );
            let name = format!("{holding}-{waiting}");
            let holder = one.permit(&name, 1).await.unwrap();
            let waiter = queued(&other, Request::new(&name)).await;
            is_renewed(&holder).await;
            holder.release().await.unwrap();
            let next = granted(waiter).await;
            assert_eq!(one.list(&name).await.unwrap(), [&*name]);
            assert!(one.force_release(&name, next.token()).await.unwrap());
        };
        join_all([("app", "app"), ("app", "no-channels"), ("no-channels", "app")].map(hand_over))
            .await;
        let outside = kit.connect(url("app") + "?namespace=theirs").await.unwrap();
        assert_eq!(outside.lock("a").await.unwrap_err().kind(), ErrorKind::PermissionDenied);
    });
}

#[test]
fn wrong_password_is_denied_at_once_and_never_shown() {
    plain().run(async |kit| {
        cli(kit, "ACL SETUSER app on >s3cret allkeys allchannels allcommands");
        let url =
            |credentials: &str| format!("redis://{credentials}{}/3", kit.servers().addresses()[0]);
        // The refusal reaches requests once the session has run out.
        let client = kit.connect(url("app:s3cret@") + "?ttl=2s").await.unwrap();
        cli(kit, "ACL SETUSER app resetpass >changed");
        cli(kit, "CLIENT KILL USER app");
        let mut errors = vec![soon(client.lock("a")).await.unwrap_err()];
        cli(kit, "CONFIG SET requirepass changed");
        for credentials in ["app:s3cret@", ":s3cret@", ""] {
            errors.push(kit.connect(url(credentials)).await.unwrap_err());
        }
        for error in errors {
            assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
            assert!(!format!("{error} {error:?} {client:?}").contains("s3cret"));
        }
        kit.connect(url(":changed@"))
            .await
            .unwrap()
            .lock("b")
            .await
            .unwrap()
            .release()
            .await
            .unwrap();
    });
}

#[test]
fn server_that_quotes_an_unknown_command_does_not_leak_the_password() {
    kit(Setup::new(Backend::Redis).config("rename-command HELLO \"\"\nrename-command AUTH \"\""))
        .run(async |kit| {
            let error = kit
                .connect(format!("redis://:s3cret@{}", kit.servers().addresses()[0]))
                .await
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            assert!(!format!("{error} {error:?}").contains("s3cret"));
        });
}

#[test]
fn redis_py_and_we_exclude_each_other() {
    const PROGRAM: &str = "import sys, redis
lock = redis.Redis.from_url(sys.argv[1]).lock(sys.argv[2], timeout=60)
for line in sys.stdin:
    print('got', lock.acquire(blocking=False) if line == 'try\\n' else lock.release(), flush=True)";
    plain().run(async |kit| {
        let (client, key) = (kit.client("").await, format!("{}:a", kit.namespace()));
        let python = Process::converse(Command::new("/usr/bin/python3").args([
            "-c",
            PROGRAM,
            &kit.servers().url(),
            &key,
        ]));
        let ask = |line| (python.say(line), python.expect("got")).1;
        for mode in [Mode::Exclusive, Mode::Shared] {
            let ours = client.acquire(Request::new("a").with_mode(mode)).await.unwrap();
            assert_eq!(ask("try"), "False");
            ours.release().await.unwrap();
            assert_eq!(ask("try"), "True");
            assert!(client.try_lock("a").await.unwrap().is_none());
            let mut waiters = Vec::new();
            for _ in 0..20 {
                waiters.push(queued(&client, Request::new("a").with_mode(mode)).await);
            }
            // The name is polled five times a second, however many wait for it.
            let (start, before) = (Instant::now(), kit.servers().requests());
            sleep(Duration::from_secs(1)).await;
            let requests = u128::from(kit.servers().requests() - before);
            assert!(requests <= 3 + start.elapsed().as_millis() / 200, "{requests} requests");
            ask("release");
            for waiter in waiters {
                granted(waiter).await.release().await.unwrap();
            }
        }
        eventually("the lock is free", async || ask("try") == "True").await;
    });
}

#[test]
fn join_makes_each_helper_key_outlive_the_new_waiter() {
    plain().run(async |kit| {
        let (servers, client) = (kit.servers(), kit.client("ttl=600s").await);
        let _holder = client.lock("a").await.unwrap();
        let mut waiters = vec![queued(&client, Request::new("a")).await];
        for helper in ["queue", "entries"] {
            let key = format!("{{{}:a}}:{helper}", kit.namespace());
            assert_eq!(servers.cli(0, &["EXPIRE", &key, "100"]), "1");
            waiters.push(queued(&client, Request::new("a")).await);
            let seconds: u64 = servers.cli(0, &["TTL", &key]).parse().unwrap();
            assert!(seconds > 600, "{helper} has {seconds} s left");
        }
    });
}

#[test]
fn long_script_is_an_outage_on_any_database() {
    kit(Setup::new(Backend::Redis).config("lua-time-limit 10")).run(async |kit| {
        let (one, other) = (kit.client("db=1").await, connect(&kit.url("db=1")).await.unwrap());
        let holder = one.lock("a").await.unwrap();
        let port = kit.servers().addresses()[0].replace("127.0.0.1:", "");
        let endless = ["-p", &port, "EVAL", "while true do end", "0"];
        let _script = Process::converse(Command::new("redis-cli").args(endless));
        eventually("the server is busy", async || cli(kit, "PING").contains("BUSY")).await;
        let error = connect(&kit.url("db=1")).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains("BUSY"),
            "{error:?}"
        );
        let end_script = async {
            eventually("the waiter meets it", async || other.last_failure().is_some()).await;
            cli(kit, "SCRIPT KILL");
            holder.release().await.unwrap();
        };
        drop(soon(async { tokio::join!(other.lock("a"), end_script) }).await.0.unwrap());
    });
}
