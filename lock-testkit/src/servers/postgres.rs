//! PostgreSQL, alone or as the last member behind PgBouncer. The user `admin` owns everything, and
//! needs no password. Any other user does.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use nix::{
    sys::signal::Signal,
    unistd::{Uid, User},
};

use super::{Backend, Member, Recipe, Servers};
use crate::output_of;

pub(super) struct Postgres;

fn program(name: &str) -> PathBuf {
    let newest = || {
        let versions = fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
        let number = |path: &PathBuf| path.file_name()?.to_str()?.parse::<u32>().ok();
        Some(versions.map(|version| version.path()).max_by_key(number)?.join("bin"))
    };
    env::var_os("LOCK_TEST_POSTGRES_BIN")
        .map(PathBuf::from)
        .or_else(newest)
        .unwrap_or_default()
        .join(name)
}

/// Neither program runs as root.
fn other_user() -> Option<User> {
    Uid::effective().is_root().then(|| User::from_name("nobody").unwrap().unwrap())
}

fn unprivileged(program: PathBuf, home: &Path) -> Command {
    let mut command = Command::new(program);
    if let Some(user) = other_user() {
        command.uid(user.uid.into()).gid(user.gid.into());
    }
    command.current_dir(home);
    command
}

fn hand_over(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    chown(path, other_user().map(|user| user.uid.into()), None).unwrap();
}

fn is_pooler(servers: &Servers, member: usize) -> bool {
    servers.backend() == Backend::PgBouncer && member == 0
}

impl Recipe for Postgres {
    fn prepare(&self, servers: &Servers) {
        hand_over(servers.folder.path(), 0o755);
        for member in &servers.members {
            hand_over(&member.home, 0o755);
        }
        let Member { home, client: port, .. } = servers.members.last().unwrap();
        let options = ["-D", "data", "-U", "admin", "-E", "UTF8", "--no-locale", "--no-sync"];
        output_of(unprivileged(program("initdb"), home).args(options));

        let mut config = vec![
            format!("listen_addresses = '127.0.0.1'\nport = {port}\nmax_connections = 1100"),
            format!(
                "unix_socket_directories = '{}'\ndynamic_shared_memory_type = mmap",
                home.display()
            ),
        ];
        let mut from_tcp = "host all admin 127.0.0.1/32 trust".to_owned();
        if let Some((certificates, mutual)) = &servers.setup.tls {
            for file in ["server.crt", "server.key", "ca.crt"] {
                fs::copy(certificates.file(file), home.join("data").join(file)).unwrap();
                hand_over(&home.join("data").join(file), 0o600);
            }
            config.push("ssl = on\nssl_ca_file = 'ca.crt'".to_owned());
            let check = if *mutual { "clientcert=verify-ca" } else { "" };
            from_tcp = format!("hostssl all admin 127.0.0.1/32 trust {check}");
        }
        config.extend(servers.setup.config.iter().cloned());
        fs::write(home.join("data/postgresql.conf"), config.join("\n")).unwrap();
        let rules = format!(
            "local all all trust\nhost replication admin 127.0.0.1/32 trust\n{from_tcp}\nhost all all 127.0.0.1/32 scram-sha-256\n"
        );
        fs::write(home.join("data/pg_hba.conf"), rules).unwrap();

        if let [pooler, _] = &servers.members[..] {
            let config = format!(
                "[databases]\npostgres = host=127.0.0.1 port={port} user=admin\n[pgbouncer]\n\
                 listen_addr = 127.0.0.1\nlisten_port = {}\nunix_socket_dir = {}\nauth_type = any\n\
                 pool_mode = transaction\ndefault_pool_size = 4\nmax_client_conn = 900\nserver_round_robin = 1\n\
                 server_login_retry = 0.2\nlog_connections = 0\nlog_disconnections = 0\n",
                pooler.client,
                pooler.home.display()
            );
            fs::write(pooler.home.join("pgbouncer.ini"), config).unwrap();
        }
    }

    fn command(&self, servers: &Servers, index: usize) -> Command {
        let (program, arguments) = match is_pooler(servers, index) {
            true => ("/usr/sbin/pgbouncer".into(), &["pgbouncer.ini"][..]),
            false => (program("postgres"), &["-D", "data"][..]),
        };
        let mut command = unprivileged(program, &servers.members[index].home);
        command.args(arguments);
        command
    }

    fn url(&self, _: &Servers, addresses: &[String]) -> String {
        format!("postgres://admin@{}/postgres", addresses[0])
    }

    fn cli(&self, member: &Member) -> Command {
        let mut psql = Command::new(program("psql"));
        psql.args([
            "-XqAt",
            "-U",
            "admin",
            "-d",
            "postgres",
            "-p",
            &member.client.to_string(),
            "-h",
        ]);
        psql.arg(&member.home).arg("-c");
        psql
    }

    /// After SIGQUIT the next start recovers from the log, as after a crash. SIGKILL would leave the
    /// processes of its connections, and its shared memory, behind. PgBouncer sets no handler for
    /// SIGQUIT, so it ignores that if the tests run in a shell's background.
    fn kill_signal(&self, servers: &Servers, member: usize) -> Signal {
        if is_pooler(servers, member) { Signal::SIGKILL } else { Signal::SIGQUIT }
    }

    /// The end of a recovery from the archive starts a new timeline, as a promotion does.
    fn make_another(&self, member: &Member) {
        fs::write(
            member.home.join("data/postgresql.auto.conf"),
            "restore_command = 'false'\nhot_standby = off",
        )
        .unwrap();
        fs::write(member.home.join("data/recovery.signal"), "").unwrap();
    }

    fn is_leader(&self, member: &Member) -> Option<bool> {
        let output = self.cli(member).arg("SELECT pg_is_in_recovery()").output().ok()?;
        output.status.success().then(|| output.stdout.starts_with(b"f"))
    }

    fn stored(&self, member: &Member) -> Option<u64> {
        output_of(self.cli(member).arg("SELECT count(*) FROM lock_any")).parse().ok()
    }
}
