//! Lock URLs. An error quotes what is wrong, unless that could be part of a password.

mod query;
#[cfg(test)]
mod tests;

use std::{fmt, net::Ipv6Addr, path::PathBuf};

use percent_encoding::percent_decode_str;

use self::query::Query;
use super::Settings;
use crate::{Error, ErrorKind, Options, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Memory,
    ZooKeeper,
    Redis,
    RedisSentinel,
    RedisCluster,
    Etcd,
}

/// Each spelling, and whether it implies TLS. A scheme's first spelling is the usual one.
const SCHEMES: [(&str, Scheme, bool); 10] = [
    ("memory", Scheme::Memory, false),
    ("zk", Scheme::ZooKeeper, false),
    ("zookeeper", Scheme::ZooKeeper, false),
    ("redis", Scheme::Redis, false),
    ("rediss", Scheme::Redis, true),
    ("valkey", Scheme::Redis, false),
    ("valkeys", Scheme::Redis, true),
    ("redis+sentinel", Scheme::RedisSentinel, false),
    ("redis+cluster", Scheme::RedisCluster, false),
    ("etcd", Scheme::Etcd, false),
];
const USAGE: &str =
    "use zk://, redis://, redis+sentinel://, redis+cluster://, etcd:// or memory://";

impl Scheme {
    fn default_port(self) -> u16 {
        match self {
            Self::Memory => 0,
            Self::ZooKeeper => 2181,
            Self::Redis | Self::RedisCluster => 6379,
            Self::RedisSentinel => 26379,
            Self::Etcd => 2379,
        }
    }

    fn is_redis(self) -> bool {
        matches!(self, Self::Redis | Self::RedisSentinel | Self::RedisCluster)
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let usual = SCHEMES.iter().find(|(_, scheme, _)| scheme == self);
        write!(f, "{}://", usual.map_or("", |(spelling, ..)| spelling))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    /// An IPv6 address is without its brackets.
    pub name: String,
    pub port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, port } = self;
        if name.contains(':') { write!(f, "[{name}]:{port}") } else { write!(f, "{name}:{port}") }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    /// Empty for Redis's default user.
    pub user: String,
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("user", &self.user).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    pub ca: Option<PathBuf>,
    /// The client's certificate and key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

/// A URL, taken apart and checked. It displays as its scheme, hosts and path.
#[derive(Clone, Debug)]
pub struct Target {
    pub scheme: Scheme,
    pub hosts: Vec<Host>,
    pub credentials: Option<Credentials>,
    pub sentinel_credentials: Option<Credentials>,
    /// ZooKeeper's chroot or Sentinel's master, in segments.
    pub path: Vec<String>,
    pub db: u32,
    pub tls: Option<Tls>,
    pub replicas: u32,
    pub settings: Settings,
}

impl Target {
    pub fn parse(url: &str, overrides: Options) -> Result<Self> {
        let (scheme, secure, rest) = split_scheme(url.trim())?;
        let (authority, tail) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
        // An `@` after the hosts suggests a password with a bare `/` or `?`, cut in two here.
        let cut_password = || {
            Error::invalid(
                "the lock URL is malformed, and has an `@` after its hosts; in a password, write \
                 `/` as %2F, `?` as %3F and `@` as %40",
            )
        };
        if path.contains('@') {
            return Err(cut_password());
        }
        let parsed = Query::parse(query)
            .and_then(|query| Self::assemble(scheme, secure, authority, path, query, overrides));
        parsed.map_err(|error| match query.contains('@') {
            true => cut_password(),
            false => error.context(format_args!("bad {scheme} URL")),
        })
    }

    /// Refuses a URL that is meant for another driver.
    pub fn require(self, schemes: &[Scheme]) -> Result<Self> {
        if schemes.contains(&self.scheme) {
            return Ok(self);
        }
        Err(Error::invalid(format!(
            "this driver does not take {} URLs; lock_any::connect picks the driver by URL",
            self.scheme
        )))
    }

    /// For a driver that was built without TLS.
    pub fn refuse_tls(&self) -> Result<()> {
        let message = || format!("{self}: this build has no TLS; enable the `tls` feature");
        self.tls.as_ref().map_or(Ok(()), |_| Err(Error::new(ErrorKind::Unsupported, message())))
    }

    fn assemble(
        scheme: Scheme,
        secure: bool,
        authority: &str,
        path: &str,
        query: Query,
        overrides: Options,
    ) -> Result<Self> {
        let options = overrides.or(query.options);
        let (userinfo, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (path, db) = parse_path(scheme, path)?;
        let target = Self {
            scheme,
            hosts: parse_hosts(scheme, hosts)?,
            credentials: parse_credentials(scheme, userinfo)?,
            sentinel_credentials: match (query.sentinel_user, query.sentinel_password) {
                (user, Some(password)) => {
                    Some(Credentials { user: user.unwrap_or_default(), password })
                }
                (Some(_), None) => {
                    return Err(Error::invalid("sentinel_user needs sentinel_password"));
                }
                (None, None) => None,
            },
            path,
            db,
            tls: tls(secure, &options)?,
            replicas: options.replicas.unwrap_or(0),
            settings: Settings::new(&options)?,
        };
        if target.sentinel_credentials.is_some() && scheme != Scheme::RedisSentinel {
            Err(Error::invalid("sentinel_password is only for redis+sentinel://"))
        } else if target.replicas > 0 && !scheme.is_redis() {
            Err(Error::invalid("replicas is only for Redis; remove it"))
        } else if scheme == Scheme::Memory && (target.tls.is_some() || !userinfo.is_empty()) {
            Err(Error::invalid("it has no server, so it takes neither TLS nor credentials"))
        } else {
            Ok(target)
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<String> = self.hosts.iter().map(Host::to_string).collect();
        write!(f, "{}{}", self.scheme, hosts.join(","))?;
        self.path.iter().try_for_each(|segment| write!(f, "/{segment}"))?;
        if self.db > 0 { write!(f, "/{}", self.db) } else { Ok(()) }
    }
}

fn split_scheme(url: &str) -> Result<(Scheme, bool, &str)> {
    let is_scheme =
        |text: &str| text.bytes().all(|b| b.is_ascii_alphanumeric() || b"+-.".contains(&b));
    let Some((spelling, rest)) = url.split_once("://").filter(|(start, _)| is_scheme(start)) else {
        let problem = if url.is_empty() { "is empty" } else { "does not start with a scheme" };
        return Err(Error::invalid(format!("the lock URL {problem}; {USAGE}")));
    };
    match SCHEMES.iter().find(|(known, ..)| known.eq_ignore_ascii_case(spelling)) {
        Some(&(_, scheme, secure)) => Ok((scheme, secure, rest)),
        None => {
            Err(Error::invalid(format!("unknown scheme {spelling:?} in the lock URL; {USAGE}")))
        }
    }
}

fn parse_credentials(scheme: Scheme, userinfo: &str) -> Result<Option<Credentials>> {
    match userinfo.split_once(':') {
        None if userinfo.is_empty() => Ok(None),
        Some((user, password)) if scheme.is_redis() || !user.is_empty() => {
            Ok(Some(Credentials { user: decode(user)?, password: decode(password)? }))
        }
        _ => Err(Error::invalid("write credentials as user:password@ (on Redis also :password@)")),
    }
}

fn parse_hosts(scheme: Scheme, list: &str) -> Result<Vec<Host>> {
    let problem = match scheme {
        Scheme::Memory if list.is_empty() => return Ok(Vec::new()),
        Scheme::Memory => "it takes no host; use ?namespace= to keep locks apart",
        Scheme::Redis if list.contains(',') => {
            "it takes one host; for several, use redis+sentinel:// or redis+cluster://"
        }
        _ => return list.split(',').map(|host| parse_host(host.trim(), scheme)).collect(),
    };
    Err(Error::invalid(problem))
}

fn parse_host(text: &str, scheme: Scheme) -> Result<Host> {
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
        None if port.is_empty() => scheme.default_port(),
        Some(Ok(port @ 1..)) => port,
        // Not quoted: this is where a password ends up when `@host` is forgotten.
        _ => {
            return Err(Error::invalid(format!(
                "the port of {name:?} is not a number from 1 to 65535"
            )));
        }
    };
    Ok(Host { name: name.to_owned(), port })
}

/// Returns the segments that are not a database number, and that number.
fn parse_path(scheme: Scheme, path: &str) -> Result<(Vec<String>, u32)> {
    let segments = path.split('/').filter(|segment| !segment.is_empty());
    let segments = segments.map(decode).collect::<Result<Vec<_>>>()?;
    let db = |text: &String| {
        text.parse().map_err(|_| Error::invalid(format!("the database {text:?} is not a number")))
    };
    let bad_node = |segment: &String| {
        let refused = |c: char| {
            c == '/' || c.is_control() || matches!(c, '\u{e000}'..='\u{f8ff}' | '\u{fff0}'..)
        };
        matches!(&**segment, "." | "..") || segment.contains(refused)
    };
    match (scheme, &segments[..]) {
        (Scheme::RedisSentinel, []) => {
            Err(Error::invalid("name the master after the hosts, as in /mymaster"))
        }
        (_, []) | (Scheme::RedisSentinel, [_]) => Ok((segments, 0)),
        (Scheme::RedisSentinel, [master, number]) => Ok((vec![master.clone()], db(number)?)),
        (Scheme::Redis, [number]) => Ok((Vec::new(), db(number)?)),
        (Scheme::RedisCluster, [number]) if number == "0" => Ok((Vec::new(), 0)),
        (Scheme::ZooKeeper, chroot) if chroot.iter().any(bad_node) => {
            Err(Error::invalid(format!("the chroot {path:?} is not a ZooKeeper path")))
        }
        (Scheme::ZooKeeper, _) => Ok((segments, 0)),
        _ => Err(Error::invalid(format!(
            "unexpected path {path:?}; use ?namespace= to keep locks apart"
        ))),
    }
}

fn tls(secure_scheme: bool, options: &Options) -> Result<Option<Tls>> {
    let identity = match (options.cert.clone(), options.key.clone()) {
        (Some(cert), Some(key)) => Some((cert, key)),
        (None, None) => None,
        _ => return Err(Error::invalid("a client certificate needs both cert and key")),
    };
    let implied = secure_scheme || options.ca.is_some() || identity.is_some();
    match options.tls.unwrap_or(implied) {
        true => Ok(Some(Tls { ca: options.ca.clone(), identity })),
        false if implied => Err(Error::invalid("tls=false contradicts the scheme, ca or cert")),
        false => Ok(None),
    }
}

fn decode(text: &str) -> Result<String> {
    match percent_decode_str(text).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(Error::invalid("a %XX escape is not UTF-8; write a plain `%` as %25")),
    }
}
