//! A deposed leader may revoke a lease that is alive, so no guard rests on one from an earlier term.

use std::{collections::HashSet, process::Command, time::Duration};

use futures_util::future::{join_all, try_join_all};
use lock_any::{DistributedLock, DistributedLockExt, Mode, Request};
use lock_testkit::{
    Backend, Servers, Setup, eventually, granted, is_renewed, queued, soon, started,
};
use tokio::time::sleep;

use crate::common::kit;

crate::quorum!(Setup::new(Backend::Etcd));

/// Every value of the field called `name`, in what `etcdctl --write-out=fields` printed.
fn fields(output: &str, name: &str) -> Vec<String> {
    let label = format!("\"{name}\" : ");
    output.lines().filter_map(|line| line.strip_prefix(&label)).map(str::to_owned).collect()
}

fn all_keys(servers: &Servers) -> String {
    servers.cli(0, &["get", "", "--prefix", "--write-out=fields"])
}

/// As `etcdctl` takes them.
fn hex(number: &str) -> String {
    format!("{:016x}", number.parse::<u64>().unwrap())
}

fn leases(keys: &str) -> HashSet<String> {
    fields(keys, "Lease").iter().map(|lease| hex(lease)).collect()
}

async fn leader(servers: &Servers) -> usize {
    let mut leader = None;
    eventually("there is a leader", async || {
        leader = servers.leader();
        leader.is_some()
    })
    .await;
    leader.unwrap()
}

async fn elect_another_leader(servers: &Servers) {
    let leader = leader(servers).await;
    let status = servers.cli((leader + 1) % 3, &["endpoint", "status", "--write-out=fields"]);
    servers.cli(leader, &["move-leader", &hex(&fields(&status, "MemberID")[0])]);
}

/// Its client may have revoked it already.
fn revoke(servers: &Servers, lease: &str) {
    let endpoint = format!("--endpoints={}", servers.addresses()[0]);
    let output = Command::new("etcdctl")
        .args([&endpoint, "--command-timeout=2m", "lease", "revoke", lease])
        .output();
    let output = output.unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() || complaint.contains("lease not found"), "{complaint}");
}

#[test]
fn keys_move_to_a_new_lease_after_an_election_and_the_old_one_may_be_revoked() {
    // The members hold no election of their own accord.
    kit(Setup::new(Backend::Etcd).members(3).config("--election-timeout=5000")).run(async |kit| {
        let (servers, one, other) = (kit.servers(), kit.client("").await, kit.client("").await);
        let mut holder = one.acquire(Request::new("a").with_metadata("note")).await.unwrap();
        let waiters = [
            queued(&other, Request::new("a").with_mode(Mode::Shared)).await,
            queued(&one, Request::new("a")).await,
            queued(&other, Request::new("a")).await,
        ];
        // More than one transaction can move.
        let names: Vec<String> = (0..300).map(|number| number.to_string()).collect();
        let guards = try_join_all(names.iter().map(|name| other.lock(name))).await.unwrap();

        for _ in 0..2 {
            let before = all_keys(servers);
            elect_another_leader(servers).await;
            eventually("every key has a new lease", async || {
                leases(&all_keys(servers)).is_disjoint(&leases(&before))
            })
            .await;
            for lease in leases(&before) {
                revoke(servers, &lease);
            }
            let after = all_keys(servers);
            for kept in ["Key", "CreateRevision", "Value"] {
                assert_eq!(fields(&after, kept), fields(&before, kept), "{kept}");
            }
            assert!(!leases(&after).contains(&hex("0")), "a key has no lease");
            tokio::join!(is_renewed(&holder), is_renewed(&guards[0]));
            assert!(guards.iter().all(|guard| guard.is_held()));
        }

        for waiter in waiters {
            assert!(!waiter.is_finished());
            holder.release().await.unwrap();
            holder = granted(waiter).await;
        }
    });
}

mod long {
    use super::*;

    /// Whether the leader revokes anything when it goes on is a race inside the server.
    #[test]
    fn leader_that_was_frozen_for_a_ttl_makes_no_second_holder() {
        // Elections are short, so that the holders live through them.
        let setup = Setup::new(Backend::Etcd)
            .config("--heartbeat-interval=50")
            .config("--election-timeout=500");
        kit(setup.members(3)).run(async |kit| {
            let servers = kit.servers();
            for round in 0..3 {
                let leader = leader(servers).await;
                let follower = &servers.addresses()[(leader + 1) % 3];
                let url = format!("etcd://{follower}?ttl=3s&namespace={}", kit.namespace());
                let contender = kit.connect(url.replace("ttl=3s", "ttl=60s")).await.unwrap();
                let mut pairs = Vec::new();
                for number in 0..8 {
                    let (client, name) =
                        (kit.connect(url.clone()).await, format!("{round}-{number}"));
                    let holder = soon(client.unwrap().lock(&name)).await.unwrap();
                    pairs.push((holder, tokio::spawn(started(&contender, Request::new(name)))));
                }
                // For the contender's requests to reach the server.
                contender.list("").await.unwrap();
                servers.freeze(leader);
                sleep(Duration::from_millis(3300)).await;
                servers.thaw(leader);

                let checks = pairs.into_iter().map(async |(holder, waiter)| {
                    tokio::select! {
                        next = granted(waiter) => {
                            assert!(!holder.is_held(), "two hold at once: {holder:?} and {next:?}");
                        }
                        () = sleep(Duration::from_millis(1500)) => {}
                    }
                });
                join_all(checks).await;
            }
        });
    }
}
