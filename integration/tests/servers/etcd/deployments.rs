//! etcd's traps, and its other clients.

use std::{process::Command, time::Duration};

use futures_util::future::{join_all, try_join_all};
use lock_any::{DistributedLock, DistributedLockExt, ErrorKind, Loss, Mode, Request};
use lock_testkit::{
    Backend, Kit, Proxy, Setup, eventually, granted, is_renewed, queued, shows, soon,
    support::{Process, Signal},
};
use tokio::time::sleep;

use super::field;
use crate::common::kit;

fn plain() -> Kit {
    kit(Setup::new(Backend::Etcd))
}

#[test]
fn key_is_used_again_unless_a_write_to_it_went_unanswered() {
    plain().run(async |kit| {
        let (servers, proxy) = (kit.servers(), Proxy::to(&kit.servers().addresses()[0]));
        let url = format!("etcd://{}", proxy.address());
        let client = kit.connect(url).await.unwrap();
        let take = async || {
            let guard = soon(client.lock("a")).await.unwrap();
            (guard, servers.cli(0, &["get", "locks/a/", "--prefix", "--keys-only"]))
        };
        let (guard, first) = take().await;
        guard.release().await.unwrap();
        let (guard, second) = take().await;
        assert_eq!(first, second);

        proxy.drop_replies();
        drop(guard);
        eventually("the delete has landed", async || servers.stored() == 0).await;
        proxy.cut();
        proxy.heal();
        assert_ne!(take().await.1, first);
    });
}

#[test]
fn foreign_key_blocks_and_compaction_does_no_harm() {
    plain().run(async |kit| {
        let (servers, client) = (kit.servers(), kit.client("").await);
        let foreign = format!("{}/a/00000000000000ab-s/deeper", kit.namespace());
        servers.cli(0, &["put", &foreign, "lock-any/1 garbage"]);
        servers.cli(0, &["put", &format!("{}/b", kit.namespace()), "no entry"]);
        let reader = queued(&client, Request::new("a").with_mode(Mode::Shared)).await;
        assert_eq!(client.inspect("a").await.unwrap().holders()[0].token(), None);
        assert_eq!(client.list("").await.unwrap(), ["a"]);
        servers.cli(0, &["compact", "4"]);
        servers.cli(0, &["del", &foreign]);
        drop(granted(reader).await);
    });
}

#[test]
fn revoked_lease_ends_its_guards_and_its_waiters_queue_again() {
    plain().run(async |kit| {
        let client = kit.client("").await;
        let holder = client.lock("a").await.unwrap();
        let waiter = queued(&client, Request::new("a")).await;
        let leases = kit.servers().cli(0, &["lease", "list"]);
        kit.servers().cli(0, &["lease", "revoke", leases.lines().last().unwrap()]);
        assert!(matches!(soon(holder.lost()).await, Loss::Expired | Loss::Revoked));
        assert!(granted(waiter).await.token() > holder.token());
    });
}

#[test]
fn silent_first_host_does_not_use_up_the_session() {
    plain().run(async |kit| {
        let address = &kit.servers().addresses()[0];
        let silent = Proxy::to(address);
        silent.freeze();
        let url = format!("etcd://{},{address}", silent.address());
        // Each client starts at a random host.
        let hold = async |_| {
            let client = kit.connect(url.clone()).await.unwrap();
            is_renewed(&soon(client.lock_shared("a")).await.unwrap()).await;
        };
        join_all((0..6).map(hold)).await;
    });
}

#[test]
fn full_server_refuses_new_requests_and_serves_those_that_wait() {
    kit(Setup::new(Backend::Etcd).config("--quota-backend-bytes=300000")).run(async |kit| {
        let client = kit.client("").await;
        let mut holder = client.lock("a").await.unwrap();
        let waiters = [(); 4].map(|()| lock_testkit::started(&client, Request::new("a")));
        shows(&client, "a", Some(1), 4).await;
        let filler = Request::new("filler").with_metadata("x".repeat(4096));
        eventually("the server is full", async || {
            client
                .acquire(filler.clone())
                .await
                .is_err_and(|error| error.kind() == ErrorKind::Overloaded)
        })
        .await;
        for waiter in waiters {
            sleep(Duration::from_millis(10)).await;
            holder.release().await.unwrap();
            holder = soon(waiter).await.unwrap();
        }
    });
}

#[test]
fn etcdctl_and_we_exclude_each_other() {
    plain().run(async |kit| {
        let (client, name) = (kit.client("").await, format!("{}/a", kit.namespace()));
        let ours = client.lock_shared("a").await.unwrap();
        let endpoint = format!("--endpoints={}", kit.servers().addresses()[0]);
        let etcdctl = Process::converse(Command::new("etcdctl").args([&endpoint, "lock", &name]));
        shows(&client, "a", Some(1), 1).await;
        assert!(etcdctl.stays_silent());
        ours.release().await.unwrap();
        etcdctl.expect(&name);
        assert!(client.try_lock("a").await.unwrap().is_none());
        let waiter = queued(&client, Request::new("a")).await;
        etcdctl.signal(Signal::SIGINT);
        drop(granted(waiter).await);
    });
}

mod long {
    use super::*;

    #[test]
    fn late_put_is_swept_from_a_session_whose_keys_exceed_4_mib() {
        plain().run(async |kit| {
            let (servers, (far, proxy)) = (kit.servers(), kit.proxied());
            let client = far.client("").await;
            // Escaped, each is 1,500 bytes.
            let names: Vec<String> = (0..3000).map(|n| format!("{n}{}", "/".repeat(500))).collect();
            let guards = try_join_all(names.iter().map(|name| client.lock(name))).await.unwrap();
            let queue = format!("{}/a/", kit.namespace());
            let entry = || servers.cli(0, &["get", &queue, "--prefix", "--write-out=fields"]);
            let is_there = || field(&entry(), "Count") == "1";

            proxy.drop_replies();
            let unanswered = lock_testkit::started(&client, Request::new("a"));
            eventually("the put has landed", async || is_there()).await;
            let put = entry();
            drop(unanswered);
            proxy.heal();
            eventually("the entry is withdrawn", async || !is_there()).await;

            // The same put lands once more, as one that was held up on its way would.
            let lease = format!("--lease={:x}", field(&put, "Lease").parse::<i64>().unwrap());
            servers.cli(0, &["put", &lease, &field(&put, "Key"), &field(&put, "Value")]);
            eventually("the late put is swept", async || !is_there()).await;
            assert!(guards.iter().all(|guard| guard.is_held()));
        });
    }
}
