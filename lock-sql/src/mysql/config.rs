//! The URLs of this backend.

use lock_core::{
    Result,
    driver::{Host, LockUrl, Tls},
};

use crate::{
    config::invalid,
    ssl_mode::{self, Defaults, SslMode},
};

pub(super) const PORT: u16 = 3306;
/// Those from `charset` on have no effect here. They are taken, so that a URL which the application
/// already has needs no change.
pub(super) const SETTINGS: &[&str] = &[
    "table",
    "socket",
    "sslmode",
    "ssl-mode",
    "ssl-ca",
    "sslca",
    "ssl-cert",
    "sslcert",
    "ssl-key",
    "sslkey",
    "charset",
    "collation",
    "timezone",
    "time-zone",
    "connect-timeout",
    "statement-cache-capacity",
];

pub(super) struct Config {
    pub(super) url: LockUrl,
    pub(super) hosts: Vec<Host>,
    pub(super) database: Option<String>,
    pub(super) ssl_mode: SslMode,
    #[cfg_attr(not(feature = "tls"), expect(dead_code))]
    pub(super) tls: Tls,
}

impl Config {
    pub(super) fn new(url: &LockUrl) -> Result<Self> {
        let hosts = match (url.setting("socket"), url.hosts()) {
            (Some(path), _) if path.starts_with('/') => vec![Host::new(path, 0)],
            (Some(path), _) => {
                return Err(invalid(format!("the socket {path:?} is not an absolute path")));
            }
            (None, []) => vec![Host::new("localhost", PORT)],
            (None, hosts) => hosts.to_vec(),
        };
        let database = match url.segments() {
            [name] => Some(name.clone()),
            [] if url.setting("table").is_some_and(|table| table.contains('.')) => None,
            _ => return Err(invalid("name one database after the host, as in /shop")),
        };
        let (ssl_mode, tls) = ssl_mode::parse(url, &Defaults::default())?;
        Ok(Self { url: url.clone(), hosts, database, ssl_mode, tls })
    }
}
