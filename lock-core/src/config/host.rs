use std::{fmt, net::Ipv6Addr, path::Path};

use super::query::decode;
use crate::api::{Error, Result};

/// One server of a URL. It displays as `name:port`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Host {
    /// A name, an address or the absolute path of a Unix socket. An IPv6 address has no brackets.
    pub name: String,
    /// 0 if the URL gives none, and the backend has no default.
    pub port: u16,
}

impl Host {
    /// A host that a server has named, such as a member of its cluster.
    pub fn new(name: impl Into<String>, port: u16) -> Self {
        Self { name: name.into(), port }
    }

    /// The path, if this is a Unix socket.
    pub fn socket(&self) -> Option<&Path> {
        self.name.starts_with('/').then(|| Path::new(&self.name))
    }

    pub(super) fn parse_socket(text: &str, default_port: u16) -> Result<Self> {
        let (path, port) = text.split_at(text.find(':').unwrap_or(text.len()));
        Ok(Self { name: decode(path)?, ..Self::parse(&format!("socket{port}"), default_port)? })
    }

    pub(super) fn parse(text: &str, default_port: u16) -> Result<Self> {
        let plain = |b: u8| b.is_ascii_alphanumeric() || b"._-".contains(&b);
        let (name, port) = match text.strip_prefix('[').and_then(|text| text.split_once(']')) {
            Some((address, port)) if address.parse::<Ipv6Addr>().is_ok() => (address, port),
            _ if text.starts_with('[') || text.matches(':').count() > 1 => {
                return Err(Error::invalid("a host is malformed; write IPv6 as [::1]:port"));
            }
            _ => match text.split_at(text.find(':').unwrap_or(text.len())) {
                ("", _) => return Err(Error::invalid("a host is missing")),
                (name, port) if name.bytes().all(plain) => (name, port),
                (name, _) => return Err(Error::invalid(format!("{name:?} is not a host name"))),
            },
        };
        let port = match port.strip_prefix(':').map(str::parse) {
            None if port.is_empty() => default_port,
            Some(Ok(port @ 1..)) => port,
            // Not quoted: this is where a password ends up when `@host` is forgotten.
            _ => {
                return Err(Error::invalid(format!(
                    "the port of {name:?} is not a number from 1 to 65535"
                )));
            }
        };
        Ok(Self { name: name.to_owned(), port })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, port } = self;
        if name.contains(':') {
            write!(f, "[{name}]")?
        } else {
            f.write_str(name)?
        }
        if *port == 0 { Ok(()) } else { write!(f, ":{port}") }
    }
}
