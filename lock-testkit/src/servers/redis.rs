use std::{env, fs, process::Command};

use super::{Backend, Member, Recipe, Servers, figure};

pub(super) struct Redis;

pub(super) fn cli(member: &Member) -> Command {
    let mut cli = Command::new("redis-cli");
    cli.args(["-h", "127.0.0.1", "-p", &member.client.to_string()]);
    cli
}

fn ask(member: &Member, command: &str) -> Option<String> {
    member.ask(&format!("{command}\r\n"), true)
}

fn says(member: &Member, command: &str, words: &str) -> usize {
    ask(member, command).map_or(0, |reply| reply.matches(words).count())
}

pub(super) fn calls(member: &Member, commands: &[&str]) -> Option<u64> {
    let stats = ask(member, "INFO commandstats")?;
    let calls = |command: &&str| {
        let line = stats
            .lines()
            .find_map(|line| line.strip_prefix(&format!("cmdstat_{command}:calls=")))?;
        line.split(',').next()?.parse::<u64>().ok()
    };
    Some(commands.iter().filter_map(calls).sum())
}

impl Recipe for Redis {
    fn command(&self, servers: &Servers, index: usize) -> Command {
        let (setup, member, master) =
            (&servers.setup, &servers.members[index], &servers.members[0].client);
        let sentinel = setup.backend == Backend::RedisSentinel && index >= 2;
        let mut config = vec![format!("bind 127.0.0.1\nport {}", member.client)];
        if sentinel {
            config.push(format!("sentinel monitor main 127.0.0.1 {master} 2"));
            config.push(
                "sentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 5000"
                    .to_owned(),
            );
        } else {
            config.push("save \"\"\nrepl-diskless-sync-delay 0".to_owned());
        }
        match (setup.backend, index) {
            (Backend::RedisSentinel, 1) => config.push(format!("replicaof 127.0.0.1 {master}")),
            (Backend::RedisCluster, _) => {
                config.push(format!("cluster-enabled yes\ncluster-port {}", member.peer))
            }
            _ => {}
        }
        if let Some((certificates, mutual)) = &setup.tls {
            config.extend([
                format!("tls-port {}", member.tls),
                format!("tls-cert-file {}", certificates.path("server.crt")),
                format!("tls-key-file {}", certificates.path("server.key")),
                format!("tls-ca-cert-file {}", certificates.path("ca.crt")),
                format!("tls-auth-clients {}", if *mutual { "yes" } else { "no" }),
            ]);
        }
        config.extend(
            setup.config.iter().filter(|line| sentinel || !line.starts_with("sentinel")).cloned(),
        );
        fs::write(member.home.join("redis.conf"), config.join("\n")).unwrap();
        let mut server =
            Command::new(env::var_os("LOCK_TEST_REDIS_SERVER").unwrap_or("redis-server".into()));
        server.arg(member.home.join("redis.conf")).args(sentinel.then_some("--sentinel"));
        server
    }

    fn form(&self, servers: &Servers) {
        let members = &servers.members;
        match servers.backend() {
            Backend::RedisCluster => {
                for (index, member) in members.iter().enumerate() {
                    let [first, end] =
                        [index, index + 1].map(|share| share * 16384 / members.len());
                    ask(member, &format!("CLUSTER ADDSLOTSRANGE {first} {}", end - 1));
                    ask(member, &format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
                }
                for (member, other) in members.iter().zip(members.iter().cycle().skip(1)) {
                    ask(member, &format!("CLUSTER MEET 127.0.0.1 {} {}", other.client, other.peer));
                }
                for member in members {
                    servers.wait_for(member, "join the cluster", || {
                        says(member, "CLUSTER INFO", "cluster_state:ok") == 1
                    });
                }
            }
            Backend::RedisSentinel => {
                // A master streams to a new replica only after that has acknowledged the snapshot.
                let replicating = || says(&members[0], "INFO replication", "state=online") == 1;
                servers.wait_for(&members[1], "replicate", replicating);
                servers.cli(0, &["PUBLISH", "lock-testkit", "hello"]);
                servers.wait_for(&members[1], "catch up", || {
                    servers.cli(0, &["WAIT", "1", "100"]) == "1"
                });
                for sentinel in &members[2..] {
                    // It would look for replicas only every ten seconds. Much less than one would be too
                    // little: it promotes no replica whose report is three periods old, and asks one that
                    // has lost its master once a second.
                    ask(sentinel, "SENTINEL DEBUG info-period 1000 publish-period 200");
                    servers.wait_for(sentinel, "find the others", || {
                        says(sentinel, "SENTINEL REPLICAS main", "\nok\r") == 1
                            && says(sentinel, "INFO sentinel", "sentinels=3") == 1
                    });
                }
            }
            _ => {}
        }
    }

    fn is_leader(&self, member: &Member) -> Option<bool> {
        let role =
            ask(member, "ROLE").filter(|reply| !reply.is_empty() && !reply.contains("LOADING"))?;
        Some(role.contains("master"))
    }

    /// The statistics count what scripts call too, so only the commands that locks send are added.
    fn requests(&self, member: &Member) -> Option<u64> {
        calls(member, &["eval", "evalsha", "ping"])
    }

    fn stored(&self, member: &Member) -> Option<u64> {
        figure(&ask(member, "DBSIZE")?, ":")
    }
}
