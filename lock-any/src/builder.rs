//! A [`Config`] from parts.

use std::fmt::{self, Write};

use lock_core::{Options, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};

use crate::Config;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-');

/// The parts of a lock URL, from [`Config::builder`]. Each is taken as it is, whatever it contains.
#[derive(Clone, Default)]
#[must_use]
pub struct ConfigBuilder {
    /// All of these are escaped.
    scheme: String,
    userinfo: String,
    hosts: Vec<String>,
    path: String,
    query: String,
}

impl ConfigBuilder {
    pub(crate) fn new(scheme: &str) -> Self {
        Self { scheme: escape(scheme).to_string().replace("%2B", "+"), ..Self::default() }
    }

    /// Adds a server: a name, an address, or a database's Unix socket. Without a port, it has the
    /// backend's default.
    pub fn with_host(mut self, name: &str, port: impl Into<Option<u16>>) -> Self {
        let mut host = match name.parse::<std::net::Ipv6Addr>() {
            Ok(address) => format!("[{address}]"),
            Err(_) => escape(name).to_string(),
        };
        if let Some(port) = port.into() {
            let _ = write!(host, ":{port}");
        }
        self.hosts.push(host);
        self
    }

    /// Sets the user and the password. Either may be empty.
    pub fn with_credentials(mut self, user: &str, password: &str) -> Self {
        self.userinfo = format!("{}:{}@", escape(user), escape(password));
        self
    }

    /// Sets what follows the hosts: a database, a chroot, a Sentinel's master or a file.
    pub fn with_path(mut self, path: &str) -> Self {
        self.path = escape(path).to_string().replace("%2F", "/");
        self
    }

    /// Adds a setting, as in `?key=value`.
    pub fn with_setting(mut self, key: &str, value: &str) -> Self {
        let _ = write!(self.query, "&{}={}", escape(key), escape(value));
        self
    }

    /// Checks the parts, as parsing a URL does.
    pub fn build(self) -> Result<Config> {
        let Self { scheme, userinfo, hosts, path, query } = self;
        let is_bare = hosts.is_empty() && userinfo.is_empty();
        let slash = if is_bare || path.is_empty() || path.starts_with('/') { "" } else { "/" };
        let url = format!("{scheme}://{userinfo}{}{slash}{path}?{query}", hosts.join(","));
        Config::parse(url, Options::new())
    }
}

impl fmt::Debug for ConfigBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ConfigBuilder");
        fields.field("scheme", &self.scheme).field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

fn escape(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, ESCAPED)
}

#[cfg(all(test, feature = "postgres", feature = "sqlite", feature = "redis"))]
mod tests {
    use super::*;

    #[test]
    fn parts_arrive_as_they_were_given() {
        let odd = " a/b?c=d&e@f:%41,\"é ";
        let builder = Config::builder("postgres").with_host("::1", 1).with_host("/run/pg", None);
        let config = builder
            .with_credentials(odd, odd)
            .with_path("d b")
            .with_setting("options", odd)
            .build()
            .unwrap();
        let (url, credentials) = (&config.first.url, config.first.url.credentials().unwrap());
        assert_eq!(
            [&*credentials.user, &credentials.password, url.setting("options").unwrap()],
            [odd; 3]
        );
        assert_eq!(config.to_string(), "postgres://[::1]:1,/run/pg/d b");
        assert_eq!(Config::builder("sqlite").with_path(odd).build().unwrap().first.url.path(), odd);
        assert!(Config::builder("redis+cluster").with_host("a,b", None).build().is_err());
    }
}
