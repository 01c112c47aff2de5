//! The URLs of this backend, which are libpq's.

use std::env;

use lock_core::{
    Result,
    driver::{Host, LockUrl, Tls},
};
use tokio_postgres::config::ChannelBinding;

use crate::{
    config::invalid,
    ssl_mode::{self, Defaults, SslMode},
};

pub(super) const PORT: u16 = 5432;
/// Those from `connect_timeout` on have no effect here. They are taken, so that a URL which the
/// application already has needs no change.
pub(super) const SETTINGS: &[&str] = &[
    "table",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "options",
    "application_name",
    "channel_binding",
    "sslmode",
    "ssl-mode",
    "sslrootcert",
    "ssl-root-cert",
    "ssl-ca",
    "sslcert",
    "ssl-cert",
    "sslkey",
    "ssl-key",
    "connect_timeout",
    "target_session_attrs",
    "load_balance_hosts",
    "client_encoding",
    "fallback_application_name",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
    "sslsni",
    "sslnegotiation",
    "statement-cache-capacity",
    "pgbouncer",
];

pub(super) struct Config {
    pub(super) url: LockUrl,
    pub(super) hosts: Vec<Host>,
    pub(super) ssl_mode: SslMode,
    #[cfg_attr(not(feature = "tls"), expect(dead_code))]
    pub(super) tls: Tls,
    /// Without the user and the password.
    login: tokio_postgres::Config,
}

impl Config {
    pub(super) fn new(url: &LockUrl) -> Result<Self> {
        let (ssl_mode, mut tls) = ssl_mode::parse(url, &tls_defaults())?;
        // A URL with the common TLS settings is not one that psql takes.
        if url.tls().is_none() {
            refuse_unread_service(url)?;
            if ssl_mode >= SslMode::VerifyCa {
                refuse_revocation_lists()?;
            }
        }
        let mut hosts = hosts(url)?;
        if let Some(address) = url.setting("hostaddr") {
            let ([host], false) = (&hosts[..], address.contains(',')) else {
                return Err(invalid("hostaddr needs a URL with exactly one host"));
            };
            tls.server_name.get_or_insert(host.name.clone());
            hosts = vec![Host::new(address, host.port)];
        }

        let mut login = tokio_postgres::Config::new();
        login.application_name(url.setting("application_name").unwrap_or("lock-any"));
        let database = match url.segments() {
            [] => None,
            [name] => Some(&**name),
            _ => return Err(invalid(format!("{:?} is not the name of a database", url.path()))),
        };
        if let Some(name) =
            url.setting("dbname").or(database).map(str::to_owned).or(variable("PGDATABASE"))
        {
            login.dbname(name);
        }
        if let Some(options) = url.setting("options") {
            login.options(options);
        }
        login.channel_binding(
            match url.setting("channel_binding").or(variable("PGCHANNELBINDING").as_deref()) {
                Some("disable") => ChannelBinding::Disable,
                None | Some("prefer") => ChannelBinding::Prefer,
                Some("require") => ChannelBinding::Require,
                Some(_) => return Err(invalid("channel_binding is disable, prefer or require")),
            },
        );
        Ok(Self { url: url.clone(), hosts, ssl_mode, tls, login })
    }

    /// For a new connection. Without a user, the crate takes the process's.
    pub(super) async fn login(&self) -> Result<tokio_postgres::Config> {
        let mut login = self.login.clone();
        let (user, password) =
            self.url.current_credentials().await?.map(|c| (c.user, c.password)).unzip();
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        if let Some(user) = given(user).or(variable("PGUSER")) {
            login.user(user);
        }
        login.password(given(password).or(variable("PGPASSWORD")).unwrap_or_default());
        Ok(login)
    }
}

fn hosts(url: &LockUrl) -> Result<Vec<Host>> {
    let port = |text: &str| {
        text.parse()
            .map_err(|_| invalid(format!("the port {text:?} is not a number from 1 to 65535")))
    };
    let ports =
        url.setting("port").map(|ports| ports.split(',').map(port).collect()).transpose()?;
    let named = |names: &str, port| names.split(',').map(|name| Host::new(name, port)).collect();
    let mut hosts: Vec<Host> = match (url.setting("host"), url.hosts()) {
        (Some(names), hosts) => named(names, hosts.first().map_or(PORT, |host| host.port)),
        (None, []) => {
            let names = variable("PGHOST").unwrap_or("/var/run/postgresql,/tmp".to_owned());
            named(&names, variable("PGPORT").map_or(Ok(PORT), |text| port(&text))?)
        }
        (None, hosts) => hosts.to_vec(),
    };
    let ports: Vec<u16> = ports.unwrap_or_default();
    for (host, port) in hosts.iter_mut().zip(ports.iter().cycle()) {
        host.port = *port;
    }
    Ok(hosts)
}

fn tls_defaults() -> Defaults {
    let required = variable("PGREQUIRESSL").filter(|flag| flag.starts_with('1'));
    Defaults {
        mode: variable("PGSSLMODE").or(required.map(|_| "require".to_owned())),
        authority: variable("PGSSLROOTCERT").or_else(|| file_in_home("root.crt")),
    }
}

/// A service may ask for more TLS than the default.
fn refuse_unread_service(url: &LockUrl) -> Result<()> {
    let has_mode = url.setting("sslmode").or(url.setting("ssl-mode")).is_some();
    match variable("PGSERVICE") {
        Some(service) if !has_mode => Err(invalid(format!(
            "psql takes its TLS settings from the service {service:?}, which lock-any does not read; \
             add sslmode to the URL"
        ))),
        _ => Ok(()),
    }
}

/// psql would refuse a certificate that one of them revokes.
fn refuse_revocation_lists() -> Result<()> {
    let list =
        variable("PGSSLCRL").or(variable("PGSSLCRLDIR")).or_else(|| file_in_home("root.crl"));
    list.map_or(Ok(()), |list| {
        Err(invalid(format!(
            "psql checks the server against the revocation list {list:?}, which lock-any cannot; to \
             connect without it, name the authority with ca=FILE"
        )))
    })
}

/// The path of a file in `~/.postgresql`, if it exists.
fn file_in_home(name: &str) -> Option<String> {
    let file = env::home_dir()?.join(".postgresql").join(name);
    file.exists().then(|| file.display().to_string())
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
