//! The URLs of this backend, which are libpq's.

use std::{env, fs, path::PathBuf};

use lock_core::{
    Error, Result,
    driver::{Host, LockUrl, Tls},
};
use postgres_protocol::escape::escape_identifier;
use tokio_postgres::config::ChannelBinding;

use super::{commits::Commits, password_file, service_file};
use crate::{
    keys::{self, Values},
    ssl_mode::{self, SslMode},
};

const PORT: u16 = 5432;
/// Where Debian's build and the makers' have their sockets.
pub(super) const SOCKET_FOLDERS: &str = "/var/run/postgresql,/tmp";

pub(super) struct Config {
    pub(super) url: LockUrl,
    pub(super) hosts: Vec<Host>,
    pub(super) ssl_mode: SslMode,
    pub(super) tls: Tls,
    pub(super) values: Values,
    pub(super) commits: Commits,
    /// Without the user and the password.
    login: tokio_postgres::Config,
}

impl Config {
    pub(super) fn new(url: &LockUrl) -> Result<Self> {
        let mut values = Values::new(url, keys::POSTGRES)?;
        service_file::read(&mut values)?;
        values.check(url)?;
        add_files_in_home(&mut values);
        let (ssl_mode, mut tls) = ssl_mode::parse(url, &values)?;
        if ssl_mode >= SslMode::VerifyCa {
            refuse_revocation_lists(url, &values)?;
        }
        let mut hosts = hosts(url, &values)?;
        if let Some(address) = values.get("hostaddr").filter(|_| has_host(url, &values)) {
            let ([host], false) = (&hosts[..], address.contains(',')) else {
                return Err(Error::invalid("hostaddr needs a URL with at most one host"));
            };
            tls.server_name.get_or_insert(host.name.clone());
            hosts = vec![Host::new(address, host.port)];
        }
        let (login, commits) = (login(url, &values)?, Commits::default());
        Ok(Self { url: url.clone(), hosts, ssl_mode, tls, values, commits, login })
    }

    /// For a new connection to `host`.
    pub(super) async fn login(&self, host: &Host) -> Result<tokio_postgres::Config> {
        let mut login = self.login.clone();
        let (user, password) =
            self.url.current_credentials().await?.map(|c| (c.user, c.password)).unzip();
        let given = |text: Option<String>, key| {
            text.filter(|text| !text.is_empty()).or(self.values.default(key).map(str::to_owned))
        };
        let user = given(user, "user").or_else(|| whoami::username().ok());
        let user =
            user.ok_or_else(|| Error::invalid("name a user, since this process's has no name"))?;
        let password = given(password, "password").or_else(|| {
            let name = match self.values.get("hostaddr") {
                Some(_) => self.tls.name_of(host),
                None => &host.name,
            };
            let database = login.get_dbname().unwrap_or(&user);
            password_file::find(&self.password_file()?, (name, host.port), database, &user)
        });
        login.user(user).password(password.unwrap_or_default());
        Ok(login)
    }

    pub(super) fn application_name(&self) -> &str {
        self.login.get_application_name().unwrap_or_default()
    }

    pub(super) fn password_file(&self) -> Option<PathBuf> {
        let named = self.values.get("passfile").map(PathBuf::from);
        named.or_else(|| Some(env::home_dir()?.join(".pgpass")))
    }

    /// The schemas that the URL wants a new table in.
    pub(super) fn search_path(&self) -> Option<String> {
        let schema = self.values.get("schema").map(escape_identifier);
        schema.or(self.values.get("search_path").map(str::to_owned))
    }
}

fn login(url: &LockUrl, values: &Values) -> Result<tokio_postgres::Config> {
    let mut login = tokio_postgres::Config::new();
    login.application_name(values.get("application_name").unwrap_or("lock-any"));
    let database = match url.segments() {
        [] => None,
        [name] => Some(&**name),
        _ => return Err(Error::invalid(format!("{:?} is not the name of a database", url.path()))),
    };
    if let Some(name) = values.in_url("dbname").or(database).or(values.default("dbname")) {
        login.dbname(name);
    }
    if let Some(options) = values.get("options") {
        login.options(options);
    }
    login.channel_binding(match values.get("channel_binding") {
        Some("disable") => ChannelBinding::Disable,
        None | Some("prefer") => ChannelBinding::Prefer,
        Some("require") => ChannelBinding::Require,
        Some(_) => return Err(Error::invalid("channel_binding is disable, prefer or require")),
    });
    Ok(login)
}

fn has_host(url: &LockUrl, values: &Values) -> bool {
    !url.hosts().is_empty() || values.get("host").is_some()
}

fn hosts(url: &LockUrl, values: &Values) -> Result<Vec<Host>> {
    let named = |names: &str, port| names.split(',').map(|name| Host::new(name, port)).collect();
    let mut hosts: Vec<Host> = match (values.in_url("host"), url.hosts()) {
        (Some(names), hosts) => named(names, hosts.first().map_or(0, |host| host.port)),
        (None, []) => {
            named(values.default("host").or(values.get("hostaddr")).unwrap_or(SOCKET_FOLDERS), 0)
        }
        (None, hosts) => hosts.to_vec(),
    };
    // As for libpq, a default counts only if the URL has no port at all.
    let has_port = hosts.iter().any(|host| host.port != 0);
    let ports = values.in_url("port").or(values.default("port").filter(|_| !has_port));
    for (host, port) in
        hosts.iter_mut().zip(ports.iter().flat_map(|ports| ports.split(',')).cycle())
    {
        host.port = port.trim().parse().ok().filter(|port| *port != 0).ok_or_else(|| {
            Error::invalid(format!("the port {port:?} is not a number from 1 to 65535"))
        })?;
    }
    for host in hosts.iter_mut().filter(|host| host.port == 0) {
        host.port = PORT;
    }
    Ok(hosts)
}

/// Makes the files in `~/.postgresql` the defaults, where the environment names no others.
fn add_files_in_home(values: &mut Values) {
    let Some(folder) = env::home_dir().map(|home| home.join(".postgresql")) else { return };
    // A server that asks for no certificate must stay usable beside a key that cannot be read.
    let key = fs::read_to_string(folder.join("postgresql.key"));
    let has_key = key.is_ok_and(|key| !key.contains("ENCRYPTED"));
    let identity = [("sslcert", "postgresql.crt"), ("sslkey", "postgresql.key")];
    let files = [("sslrootcert", "root.crt"), ("sslcrl", "root.crl")];
    for (key, name) in files.into_iter().chain(identity.into_iter().filter(|_| has_key)) {
        if values.default(key).is_none() && folder.join(name).exists() {
            values.set_default(key, folder.join(name).display().to_string());
        }
    }
}

/// psql would refuse a certificate that one of them revokes. A URL with the common TLS settings is not
/// one that psql takes, so the defaults do not count for it.
fn refuse_revocation_lists(url: &LockUrl, values: &Values) -> Result<()> {
    let list = |key| if url.tls().is_some() { values.in_url(key) } else { values.get(key) };
    list("sslcrl").or(list("sslcrldir")).map_or(Ok(()), |list| {
        Err(Error::invalid(format!(
            "psql checks the server against the revocation list {list:?}, which lock-any cannot; to \
             connect without it, name the authority with ca=FILE"
        )))
    })
}
