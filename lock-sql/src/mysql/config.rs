//! The URLs of this backend.

use lock_core::{
    Error, Result,
    driver::{Host, LockUrl, Tls},
};

use crate::{
    keys::{self, Values},
    ssl_mode::{self, SslMode},
};

pub(super) const PORT: u16 = 3306;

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
        let values = Values::new(url, keys::MYSQL)?;
        values.check(url)?;
        let hosts = match (values.get("socket"), url.hosts()) {
            (Some(path), _) if path.starts_with('/') => vec![Host::new(path, 0)],
            (Some(path), _) => {
                return Err(Error::invalid(format!("the socket {path:?} is not an absolute path")));
            }
            (None, []) => vec![Host::new("localhost", PORT)],
            (None, hosts) => hosts.to_vec(),
        };
        let database = match url.segments() {
            [name] => Some(name.clone()),
            [] if url.setting("table").is_some_and(|table| table.contains('.')) => None,
            _ => return Err(Error::invalid("name one database after the host, as in /shop")),
        };
        let (ssl_mode, tls) = ssl_mode::parse(url, &values)?;
        Ok(Self { url: url.clone(), hosts, database, ssl_mode, tls })
    }
}
