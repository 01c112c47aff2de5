use std::{env, fs, process::Command};

use super::{Backend, Member, Recipe, Servers, figure};
use crate::{Port, proxy::Rewrite};

pub(super) struct Redis;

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

pub(super) fn commands(member: &Member) -> Option<u64> {
    figure(&ask(member, "INFO stats")?, "total_commands_processed:")
}

/// Puts `proxy` for `server` wherever Redis names a node. All our ports have five digits.
pub(super) fn rewrites(server: &Port, proxy: &Port) -> [Rewrite; 5] {
    let separators = [
        "\r\n$5\r\n",               // SENTINEL GET-MASTER-ADDR-BY-NAME
        "\r\n$4\r\nport\r\n$5\r\n", // SENTINEL MASTER
        " ",                        // +switch-master
        "\r\n:",                    // CLUSTER SLOTS
        ":",                        // MOVED, ASK and CLUSTER NODES
    ];
    separators.map(|separator| Rewrite {
        from: format!("127.0.0.1{separator}{server}"),
        to: format!("127.0.0.1{separator}{proxy}"),
    })
}

/// With TLS, the members also use it among themselves, and announce that port.
fn peer_port<'a>(servers: &Servers, member: &'a Member) -> &'a Port {
    if servers.setup.tls.is_some() { &member.tls } else { &member.client }
}

impl Recipe for Redis {
    fn command(&self, servers: &Servers, index: usize) -> Command {
        let (setup, member, master) =
            (&servers.setup, &servers.members[index], peer_port(servers, &servers.members[0]));
        let sentinel = setup.backend == Backend::RedisSentinel && index >= setup.first_sentinel();
        let mut config = vec![format!("bind 127.0.0.1\nport {}", member.client)];
        if sentinel {
            config.push(format!("sentinel monitor main 127.0.0.1 {master} 2"));
        } else {
            config.push("save \"\"\nrepl-diskless-sync-delay 0\nrdb-del-sync-files yes".to_owned());
        }
        // Without a replica, a long keep needs it.
        if setup.replicas == 0 && !setup.stock {
            config.push("appendonly yes\nappendfsync no".to_owned());
        }
        match setup.backend {
            Backend::RedisSentinel if index > 0 && !sentinel => {
                config.push(format!("replicaof 127.0.0.1 {master}"));
            }
            Backend::RedisCluster => config.push("cluster-enabled yes".to_owned()),
            _ => {}
        }
        if let Some((certificates, mutual)) = &setup.tls {
            config.extend([
                format!("tls-port {}", member.tls),
                format!("tls-cert-file {}", certificates.path("server.crt")),
                format!("tls-key-file {}", certificates.path("server.key")),
                format!("tls-ca-cert-file {}", certificates.path("ca.crt")),
                format!(
                    "tls-replication yes\ntls-cluster {}",
                    if setup.backend == Backend::RedisCluster { "yes" } else { "no" }
                ),
                format!("tls-auth-clients {}", if *mutual { "yes" } else { "no" }),
            ]);
        }
        config.extend(
            setup.config.iter().filter(|line| sentinel || !line.starts_with("sentinel")).cloned(),
        );
        // Sentinel records the outcome of a failover in these files, so a restart keeps them.
        let file = member.home.join("redis.conf");
        if setup.backend != Backend::RedisSentinel || !file.exists() {
            fs::write(&file, config.join("\n")).unwrap();
        }
        let mut server =
            Command::new(env::var_os("LOCK_TEST_REDIS_SERVER").unwrap_or("redis-server".into()));
        server.arg(file).args(sentinel.then_some("--sentinel"));
        server
    }

    fn url(&self, servers: &Servers, addresses: &[String]) -> String {
        match servers.backend() {
            Backend::RedisSentinel => {
                format!(
                    "redis+sentinel://{}/main",
                    addresses[servers.setup.first_sentinel()..].join(",")
                )
            }
            backend => format!("{}://{}", backend.scheme(), addresses.join(",")),
        }
    }

    fn cli(&self, member: &Member) -> Command {
        let mut cli = Command::new("redis-cli");
        cli.args(["-h", "127.0.0.1", "-p", &member.client.to_string()]);
        cli
    }

    fn after_kill(&self, servers: &Servers, member: usize) {
        let _ = fs::remove_dir_all(servers.home(member).join("appendonlydir"));
        let _ = fs::remove_file(servers.home(member).join("appendonly.aof"));
    }

    fn form(&self, servers: &Servers) {
        match servers.backend() {
            Backend::RedisCluster => form_cluster(servers),
            Backend::RedisSentinel => form_sentinels(servers),
            _ => {}
        }
    }

    fn is_leader(&self, member: &Member) -> Option<bool> {
        let role = member
            .ask_briefly("ROLE\r\n", true)
            .filter(|reply| !reply.is_empty() && !reply.contains("LOADING"))?;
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

fn form_cluster(servers: &Servers) {
    let members = &servers.members;
    let (masters, replicas) = members.split_at(servers.setup.members);
    for (index, master) in masters.iter().enumerate() {
        let [first, end] = [index, index + 1].map(|share| share * 16384 / masters.len());
        // Redis 6.2 has no ADDSLOTSRANGE, and an inline command has at most 64 KiB.
        let slots: Vec<String> = (first..end).map(|slot| slot.to_string()).collect();
        for slots in slots.chunks(8192) {
            ask(master, &format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
        }
    }
    for (index, member) in members.iter().enumerate() {
        ask(member, &format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
    }
    for (index, member) in members.iter().enumerate() {
        for other in &members[..index] {
            ask(member, &format!("CLUSTER MEET 127.0.0.1 {}", peer_port(servers, other)));
        }
    }
    for member in members {
        servers.wait_for(member, "join the cluster", || {
            says(member, "CLUSTER INFO", "cluster_state:ok") == 1
        });
    }
    for (index, replica) in replicas.iter().enumerate() {
        let master = servers.cli(index % masters.len(), &["CLUSTER", "MYID"]);
        servers.wait_for(replica, "take its master", || {
            says(replica, &format!("CLUSTER REPLICATE {master}"), "+OK") == 1
        });
    }
    for master in 0..masters.len() {
        wait_for_replicas(servers, master);
    }
    for member in members {
        servers.wait_for(member, "learn of the replicas", || {
            says(member, "CLUSTER NODES", "slave") == replicas.len()
        });
    }
}

fn form_sentinels(servers: &Servers) {
    wait_for_replicas(servers, 0);
    let sentinels = &servers.members[servers.setup.first_sentinel()..];
    for sentinel in sentinels {
        // It would look for replicas only every ten seconds, as Redis 6.2 does, which refuses this.
        // Much less than one would be too little: it promotes no replica whose report is three
        // periods old, and asks one that has lost its master once a second.
        // `publish-period` stays: a Sentinel that has not heard of a promotion within four of those
        // undoes it.
        ask(sentinel, "SENTINEL DEBUG info-period 1000");
    }
    for sentinel in sentinels {
        servers.wait_for(sentinel, "find the others", || {
            says(sentinel, "SENTINEL REPLICAS main", "\nok\r") == servers.setup.replicas
                && says(sentinel, "INFO sentinel", &format!("sentinels={}", sentinels.len())) == 1
        });
    }
}

/// A master streams to a new replica only after that has acknowledged the snapshot, so being online
/// is not enough. Nor is `WAIT`, which waits only for the writes of its own connection.
fn wait_for_replicas(servers: &Servers, index: usize) {
    let (master, replicas) = (&servers.members[index], servers.setup.replicas);
    let info = || ask(master, "INFO replication").unwrap_or_default();
    servers.wait_for(master, "replicate", || info().matches("state=online").count() == replicas);
    // These need no slot, and one of them is replicated on every version.
    ask(master, "SCRIPT FLUSH\r\nFUNCTION FLUSH");
    let written = figure(&info(), "master_repl_offset:");
    servers.wait_for(master, "hear from its replicas", || {
        let info = info();
        let offsets = info.split(',').filter_map(|field| figure(field, "offset="));
        offsets.filter(|offset| Some(*offset) >= written).count() == replicas
    });
}
