use std::{env, process::Command};

use super::{Member, Recipe, Servers, figure};
use crate::output_of;

pub(super) struct Etcd;

const GET_METRICS: &str = "GET /metrics HTTP/1.0\r\n\r\n";

impl Recipe for Etcd {
    fn command(&self, servers: &Servers, index: usize) -> Command {
        let member = &servers.members[index];
        let peer = |member: &Member| format!("http://{}", member.peer.address());
        let peers: Vec<_> = servers
            .members
            .iter()
            .enumerate()
            .map(|(id, m)| format!("m{id}={}", peer(m)))
            .collect();
        let mut clients = format!("http://{}", member.client.address());
        let mut etcd = Command::new(env::var_os("LOCK_TEST_ETCD_SERVER").unwrap_or("etcd".into()));
        if let Some((certificates, mutual)) = &servers.setup.tls {
            clients += &format!(",https://{}", member.tls.address());
            etcd.args([
                "--cert-file",
                &certificates.path("server.crt"),
                "--key-file",
                &certificates.path("server.key"),
            ]);
            if *mutual {
                etcd.args([
                    "--client-cert-auth",
                    "--trusted-ca-file",
                    &certificates.path("ca.crt"),
                ]);
            }
        }
        etcd.args([
            "--name",
            &format!("m{index}"),
            "--data-dir",
            "data",
            "--logger",
            "zap",
            "--log-level",
            "warn",
        ]);
        etcd.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
        etcd.args([
            "--listen-peer-urls",
            &peer(member),
            "--initial-advertise-peer-urls",
            &peer(member),
        ]);
        etcd.args(["--initial-cluster", &peers.join(",")]).args(&servers.setup.config);
        etcd
    }

    fn cli(&self, member: &Member) -> Command {
        let mut etcdctl = Command::new("etcdctl");
        etcdctl.env("ETCDCTL_API", "3").arg(format!("--endpoints={}", member.client.address()));
        etcdctl.args(["--dial-timeout=2m", "--command-timeout=2m"]);
        etcdctl
    }

    fn is_leader(&self, member: &Member) -> Option<bool> {
        let metrics = member.ask_briefly(GET_METRICS, false)?;
        let has_leader = figure(&metrics, "etcd_server_has_leader")? == 1;
        has_leader.then(|| figure(&metrics, "etcd_server_is_leader") == Some(1))
    }

    fn requests(&self, member: &Member) -> Option<u64> {
        let metrics = member.ask(GET_METRICS, false)?;
        let received =
            metrics.lines().filter(|line| line.starts_with("grpc_server_msg_received_total{"));
        received.map(|line| Some(line.rsplit(' ').next()?.parse::<f64>().ok()? as u64)).sum()
    }

    fn stored(&self, member: &Member) -> Option<u64> {
        let fields = output_of(self.cli(member).args([
            "get",
            "",
            "--prefix",
            "--limit=1",
            "--write-out=fields",
        ]));
        figure(&fields, "\"Count\" :")
    }
}
