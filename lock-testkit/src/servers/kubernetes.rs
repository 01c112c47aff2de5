//! An API server, and its etcd as the second member. Its kubeconfig has the contexts `app`, which is
//! the current one, `guest`, who has no rights, and `admin`.

use std::{env, fs, process::Command};

use super::{Member, Recipe, Servers, etcd::Etcd};
use crate::{Certificates, output_of};

pub(super) struct Kubernetes;

const USERS: [&str; 3] = ["app", "guest", "admin"];
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/shop";
const ROLE: &str = r#"{"metadata": {"name": "locks"}, "rules": [{"apiGroups": ["coordination.k8s.io"],
    "resources": ["leases"], "verbs": ["get", "list", "watch", "create", "patch", "delete"]}]}"#;
const BINDING: &str = r#"{"metadata": {"name": "locks"}, "subjects": [{"kind": "User", "name": "app"}],
    "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "locks"}}"#;
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/shop/leases";

fn curl(member: &Member, user: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-q", "-sS", "--fail-with-body", "--noproxy", "*", "--max-time", "60", "--cacert"]);
    curl.arg(member.home.join("ca.crt")).args(["-H", &format!("Authorization: Bearer {user}")]);
    curl.arg(format!("https://{}", member.client.address())).arg("--request-target");
    curl
}

fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

impl Recipe for Kubernetes {
    fn prepare(&self, servers: &Servers) {
        let (home, certificates) = (&servers.members[0].home, Certificates::generate());
        for file in ["ca.crt", "server.crt", "server.key"] {
            fs::copy(certificates.file(file), home.join(file)).unwrap();
        }
        fs::write(home.join("tokens"), "app,app,1\nguest,guest,2\nadmin,admin,3,system:masters\n")
            .unwrap();
    }

    fn command(&self, servers: &Servers, index: usize) -> Command {
        let etcd = format!("http://{}", servers.members[1].client.address());
        if index == 1 {
            let peer = format!("http://{}", servers.members[1].peer.address());
            let mut command =
                Command::new(env::var_os("LOCK_TEST_ETCD_SERVER").unwrap_or("etcd".into()));
            command.args([
                "--data-dir",
                "data",
                "--listen-client-urls",
                &etcd,
                "--advertise-client-urls",
                &etcd,
            ]);
            command.args(["--listen-peer-urls", &peer, "--logger", "zap", "--log-level", "warn"]);
            return command;
        }
        let program = env::var_os("LOCK_TEST_KUBE_APISERVER").unwrap_or("kube-apiserver".into());
        assert!(
            succeeds(Command::new(&program).arg("--version")),
            "cannot run {program:?}; install it with: micromamba install -c conda-forge kubernetes-server"
        );
        let mut command = Command::new(program);
        command
            .arg(format!("--etcd-servers={etcd}"))
            .arg(format!("--secure-port={}", servers.members[0].client));
        command.args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--service-account-issuer=lock-testkit",
            "--service-account-key-file=server.crt",
            "--service-account-signing-key-file=server.key",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
        ]);
        command.args(&servers.setup.config);
        command
    }

    fn form(&self, servers: &Servers) {
        let server = &servers.members[0];
        for (path, object) in [
            ("/api/v1/namespaces".to_owned(), r#"{"metadata": {"name": "shop"}}"#),
            (format!("{RBAC}/roles"), ROLE),
            (format!("{RBAC}/rolebindings"), BINDING),
        ] {
            output_of(self.cli(server).args([&path, "--json", object]));
        }
        servers.wait_for(server, "apply the Role", || succeeds(curl(server, "app").arg(LEASES)));
    }

    /// The address is in the kubeconfig, so each gets its own.
    fn url(&self, servers: &Servers, addresses: &[String]) -> String {
        let (home, address) = (&servers.members[0].home, &addresses[0]);
        let each_user = |line: fn(&str) -> String| USERS.map(line).join(", ");
        let config = format!(
            "current-context: app\ncontexts: [{}]\nusers: [{}]\n\
             clusters: [{{name: test, cluster: {{server: 'https://{address}', certificate-authority: ca.crt}}}}]\n",
            each_user(|user| format!(
                "{{name: {user}, context: {{cluster: test, user: {user}, namespace: shop}}}}"
            )),
            each_user(|user| format!("{{name: {user}, user: {{token: {user}}}}}")),
        );
        let file = home.join(format!("kubeconfig-{}", address.replace(':', "-")));
        if !file.exists() {
            fs::write(&file, config).unwrap();
        }
        format!("k8s://shop?kubeconfig={}", file.display())
    }

    /// The first argument is the path.
    fn cli(&self, member: &Member) -> Command {
        curl(member, "admin")
    }

    fn is_leader(&self, member: &Member) -> Option<bool> {
        if !member.home.join("tokens").exists() {
            return Etcd.is_leader(member);
        }
        succeeds(self.cli(member).arg("/readyz")).then_some(true)
    }

    fn stored(&self, member: &Member) -> Option<u64> {
        Some(output_of(self.cli(member).arg(LEASES)).matches("\"uid\"").count() as u64)
    }
}
