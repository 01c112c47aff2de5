//! MariaDB or MySQL, with the database `shop` and the user `admin`, who needs no password.

use std::{env, fs, process::Command};

use nix::unistd::Uid;

use super::{Member, Recipe, Servers};
use crate::output_of;

pub(super) struct MySql;

const SET_UP: &str = "CREATE DATABASE IF NOT EXISTS shop;\n\
                      CREATE USER IF NOT EXISTS admin@'127.0.0.1';\n\
                      GRANT ALL ON *.* TO admin@'127.0.0.1' WITH GRANT OPTION;\n";

fn server(servers: &Servers, of_mariadb: &str) -> Command {
    let mysql = env::var_os("LOCK_TEST_MYSQL_SERVER");
    let mut command = Command::new(mysql.unwrap_or(of_mariadb.into()));
    let home = servers.members[0].home.display();
    command.args(["--no-defaults", &format!("--datadir={home}/data"), &format!("--tmpdir={home}")]);
    command.args(Uid::effective().is_root().then_some("--user=root"));
    command
}

fn is_mysql() -> bool {
    env::var_os("LOCK_TEST_MYSQL_SERVER").is_some()
}

impl Recipe for MySql {
    fn prepare(&self, servers: &Servers) {
        let options: &[&str] = match is_mysql() {
            true => &["--initialize-insecure"],
            false => &["--skip-test-db", "--skip-name-resolve", "--innodb-log-file-size=16M"],
        };
        output_of(server(servers, "mariadb-install-db").args(options));
        fs::write(servers.members[0].home.join("set-up.sql"), SET_UP).unwrap();
    }

    fn command(&self, servers: &Servers, index: usize) -> Command {
        let (member, mut command) =
            (&servers.members[index], server(servers, "/usr/sbin/mariadbd"));
        let home = member.home.display();
        command.args(["--bind-address=127.0.0.1", "--skip-name-resolve", "--max-connections=1100"]);
        command.arg(format!("--port={}", member.client)).arg(format!("--socket={home}/socket"));
        command.arg(format!("--init-file={home}/set-up.sql"));
        command.arg(if is_mysql() { "--mysqlx=OFF" } else { "--innodb-log-file-size=16M" });
        if let Some((certificates, _)) = &servers.setup.tls {
            for (option, file) in [("ca", "ca.crt"), ("cert", "server.crt"), ("key", "server.key")]
            {
                command.arg(format!("--ssl-{option}={}", certificates.path(file)));
            }
        }
        if let Ok(id) = fs::read_to_string(member.home.join("server-id")) {
            command.arg(format!("--server-id={id}"));
        }
        command.args(&servers.setup.config);
        command
    }

    fn url(&self, _: &Servers, addresses: &[String]) -> String {
        format!("mysql://admin@{}/shop", addresses[0])
    }

    fn cli(&self, member: &Member) -> Command {
        let mut client = Command::new("mariadb");
        client.args(["--no-defaults", "-NB", "-uadmin", "-h127.0.0.1", "-Dshop", "-P"]);
        client.arg(member.client.to_string()).arg("-e");
        client
    }

    fn make_another(&self, member: &Member) {
        fs::write(member.home.join("server-id"), fastrand::u32(2..).to_string()).unwrap();
    }

    fn is_leader(&self, member: &Member) -> Option<bool> {
        self.cli(member).arg("SELECT 1").output().ok()?.status.success().then_some(true)
    }

    fn stored(&self, member: &Member) -> Option<u64> {
        output_of(self.cli(member).arg("SELECT count(*) FROM lock_any")).parse().ok()
    }
}
