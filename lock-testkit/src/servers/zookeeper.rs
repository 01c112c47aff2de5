use std::{env, fs, path::Path, process::Command};

use super::{Member, Recipe, Servers, figure};
use crate::process::INSTALL;

const JAR: &str = "/usr/share/java/zookeeper.jar";

pub(super) struct ZooKeeper;

impl Recipe for ZooKeeper {
    fn command(&self, servers: &Servers, index: usize) -> Command {
        let (setup, member) = (&servers.setup, &servers.members[index]);
        let mut config = vec![
            format!("dataDir={}", member.home.display()),
            format!("clientPort={}", member.client),
            "clientPortAddress=127.0.0.1\nadmin.enableServer=false\n4lw.commands.whitelist=srvr"
                .to_owned(),
        ];
        // All of a test's clients come from one address.
        config.push("maxClientCnxns=0".to_owned());
        config.push(match setup.stock {
            true => "tickTime=2000\ninitLimit=10\nsyncLimit=5".to_owned(),
            false => "tickTime=200\ninitLimit=25\nsyncLimit=5\nmaxSessionTimeout=60000".to_owned(),
        });
        for (id, peer) in servers.members.iter().enumerate().filter(|_| servers.members.len() > 1) {
            let proxy = servers.peer_proxies.get(id).filter(|_| index == 0 && id != 0);
            let address = proxy.map_or(peer.peer.address(), |proxy| proxy.address());
            config.push(format!("server.{}={address}:{}", id + 1, peer.election));
        }
        if let Some((certificates, mutual)) = &setup.tls {
            config.extend([
                format!("secureClientPort={}\nsecureClientPortAddress=127.0.0.1", member.tls),
                "serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory".to_owned(),
                format!("ssl.keyStore.location={}", certificates.path("server.pem")),
                format!("ssl.trustStore.location={}", certificates.path("ca.crt")),
                "ssl.keyStore.type=PEM\nssl.trustStore.type=PEM".to_owned(),
                format!("ssl.clientAuth={}", if *mutual { "need" } else { "none" }),
            ]);
        }
        config.extend(setup.config.iter().cloned());
        fs::write(member.home.join("zoo.cfg"), config.join("\n")).unwrap();
        fs::write(member.home.join("myid"), format!("{}", index + 1)).unwrap();

        let class_path = env::var("LOCK_TEST_ZK_CLASSPATH").unwrap_or_else(|_| {
            assert!(Path::new(JAR).exists(), "ZooKeeper is not installed; {INSTALL}");
            // Debian's jar names all that it needs, except a logger and the codec for TLS.
            format!("{JAR}:/usr/share/java/slf4j-simple.jar:/usr/share/java/netty-codec.jar")
        });
        let mut java = Command::new("java");
        java.args([
            "-Xmx1g",
            "-XX:+UseSerialGC",
            "-XX:-UsePerfData",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
        ]);
        if !setup.stock {
            java.args(["-XX:TieredStopAtLevel=1", "-Dznode.container.checkIntervalMs=500"]);
            java.arg("-Dzookeeper.preAllocSize=1024");
            java.arg("-Dzookeeper.fastleader.maxNotificationInterval=400");
        }
        java.args([
            "-cp",
            &class_path,
            "org.apache.zookeeper.server.quorum.QuorumPeerMain",
            "zoo.cfg",
        ]);
        java
    }

    fn is_leader(&self, member: &Member) -> Option<bool> {
        let status = member.ask_briefly("srvr", false)?;
        status.contains("Mode:").then(|| !status.contains("Mode: follower"))
    }

    fn requests(&self, member: &Member) -> Option<u64> {
        figure(&member.ask("srvr", false)?, "Received:")
    }

    fn stored(&self, member: &Member) -> Option<u64> {
        figure(&member.ask("srvr", false)?, "Node count:")
    }
}
