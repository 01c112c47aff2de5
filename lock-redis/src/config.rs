//! The URLs of this backend.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use lock_core::{
    Error, Result,
    driver::{Credentials, Host, LockUrl, Settings, util::Timeouts},
};
use parking_lot::Mutex;

use crate::{
    keys::{EXPIRIES, Keys, MARKER},
    recovery::Memory,
};

pub(crate) const SCHEMES: [&str; 8] = [
    "redis",
    "rediss",
    "valkey",
    "valkeys",
    "redis+sentinel",
    "redis+cluster",
    "redis+unix",
    "valkey+unix",
];
/// `protocol` has no effect here. It is taken, so that a URL for the `redis` crate needs no change.
pub(crate) const SETTINGS: [&str; 7] =
    ["replicas", "recovery_wait", "sentinel_user", "sentinel_password", "prefix", "db", "protocol"];
const MAX_RECOVERY_WAIT: Duration = Duration::from_secs(48 * 60 * 60);

#[derive(PartialEq, Eq)]
pub(crate) enum Deployment {
    Single,
    Sentinel { master: String, credentials: Option<Credentials> },
    Cluster,
}

pub(crate) struct Config {
    pub(crate) deployment: Deployment,
    /// The server, the Sentinels, or some nodes of the cluster.
    pub(crate) hosts: Vec<Host>,
    /// For the credentials and TLS.
    pub(crate) url: LockUrl,
    pub(crate) db: u32,
    pub(crate) replicas: u32,
    pub(crate) recovery_wait: Option<Duration>,
    pub(crate) keys: Keys,
    /// The marker and the expiries of a server that has all keys.
    pub(crate) first_gate: [String; 2],
    pub(crate) timeouts: Timeouts,
    /// Set once the one address turns out to have several servers behind it, or may have.
    sharded: AtomicBool,
    /// By the number of their marker.
    memories: Mutex<HashMap<u32, Option<Arc<Memory>>>>,
}

impl Config {
    pub(crate) fn new(url: &LockUrl) -> Result<Self> {
        let (deployment, db) = deployment(url)?;
        let recovery_wait = url.duration("recovery_wait")?;
        if let Some(wait) = recovery_wait.filter(|wait| *wait > MAX_RECOVERY_WAIT) {
            return Err(Error::invalid(format!("a recovery_wait of {wait:?} is over 48h")));
        }
        let settings @ Settings { namespace, ttl, .. } = url.settings();
        let keys = Keys::new(prefix(url)?, namespace);
        Ok(Self {
            deployment,
            hosts: hosts(url)?,
            url: url.clone(),
            db,
            replicas: replicas(url)?,
            recovery_wait: recovery_wait.filter(|_| !settings.read_only),
            first_gate: [MARKER, EXPIRIES].map(|helper| keys.of_gate(0, helper)),
            keys,
            sharded: AtomicBool::new(false),
            memories: Mutex::default(),
            timeouts: Timeouts::new(settings, *ttl),
        })
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.deployment == Deployment::Cluster
    }

    /// Whether a call of the script may have only the keys of one name.
    pub(crate) fn is_sharded(&self) -> bool {
        self.is_cluster() || self.sharded.load(Relaxed)
    }

    /// Whether the one address may have several servers behind it.
    pub(crate) fn is_proxy(&self) -> bool {
        self.is_sharded() && !self.is_cluster()
    }

    pub(crate) fn set_sharded(&self) {
        self.sharded.store(true, Relaxed);
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.url.settings().read_only
    }

    pub(crate) fn allows_data_loss(&self) -> bool {
        self.url.settings().allow_data_loss
    }

    pub(crate) fn has_recovery_wait(&self) -> bool {
        self.recovery_wait.is_some_and(|wait| !wait.is_zero())
    }

    /// Whether grants ever wait for a server that has lost data.
    pub(crate) fn has_gate(&self) -> bool {
        !self.allows_data_loss() || self.has_recovery_wait()
    }

    pub(crate) fn memory(&self, marker: u32) -> Option<Arc<Memory>> {
        let new = || Memory::new(self).map(Arc::new);
        self.memories.lock().entry(marker).or_insert_with(new).clone()
    }
}

fn is_socket(url: &LockUrl) -> bool {
    url.scheme().ends_with("+unix")
}

fn hosts(url: &LockUrl) -> Result<Vec<Host>> {
    match url.path() {
        _ if !is_socket(url) => Ok(url.hosts().to_vec()),
        _ if url.tls().is_some() => Err(Error::invalid("a Unix socket takes no TLS")),
        path if path.starts_with('/') => Ok(vec![Host::new(path, 0)]),
        _ => Err(Error::invalid(
            "give the socket's absolute path, as in redis+unix:///run/redis.sock",
        )),
    }
}

fn replicas(url: &LockUrl) -> Result<u32> {
    let count = url.setting("replicas").unwrap_or("0");
    count.parse().map_err(|_| {
        Error::invalid(format!(
            "\"replicas={}\": expected a whole number",
            shown(count).escape_debug()
        ))
    })
}

/// Braces would move the hash tag, and the script separates a channel from what follows by a space.
fn prefix(url: &LockUrl) -> Result<&str> {
    let prefix = url.setting("prefix").unwrap_or_default();
    if prefix.contains(|c: char| matches!(c, '{' | '}') || c.is_whitespace() || c.is_control()) {
        return Err(Error::invalid(format!(
            "the prefix {prefix:?} may have no braces, spaces or control characters"
        )));
    }
    Ok(prefix)
}

/// The kind of deployment, and the database.
fn deployment(url: &LockUrl) -> Result<(Deployment, u32)> {
    let credentials = sentinel_credentials(url)?;
    let sentinel = |master: &String| Deployment::Sentinel {
        master: master.clone(),
        credentials: credentials.clone(),
    };
    let db = |text: &String| {
        text.parse()
            .map_err(|_| Error::invalid(format!("the database {:?} is not a number", shown(text))))
    };
    let unexpected_path = || {
        Error::invalid(format!(
            "unexpected path {:?}; use ?namespace= to keep locks apart",
            shown(url.path())
        ))
    };
    // The setting `db` stands for the last part of the path.
    let mut segments = if is_socket(url) { Vec::new() } else { url.segments().to_vec() };
    if let Some(number) = url.setting("db") {
        if segments.len() != usize::from(url.scheme() == "redis+sentinel") {
            return Err(Error::invalid(
                "give the database once, in the path or as db, and after a Sentinel's master",
            ));
        }
        segments.push(number.to_owned());
    }
    match (url.scheme(), &segments[..]) {
        ("redis+sentinel", []) => {
            Err(Error::invalid("name the master after the hosts, as in /mymaster"))
        }
        ("redis+sentinel", [master]) => Ok((sentinel(master), 0)),
        ("redis+sentinel", [master, number]) => Ok((sentinel(master), db(number)?)),
        ("redis+sentinel", _) => Err(unexpected_path()),
        _ if credentials.is_some() => {
            Err(Error::invalid("sentinel_password is only for redis+sentinel://"))
        }
        ("redis+cluster", []) => Ok((Deployment::Cluster, 0)),
        ("redis+cluster", [number]) if number == "0" => Ok((Deployment::Cluster, 0)),
        ("redis+cluster", _) => Err(unexpected_path()),
        _ if url.hosts().len() > 1 => Err(Error::invalid(
            "it takes one host; for several, use redis+sentinel:// or redis+cluster://",
        )),
        (_, []) => Ok((Deployment::Single, 0)),
        (_, [number]) => Ok((Deployment::Single, db(number)?)),
        _ => Err(unexpected_path()),
    }
}

/// What follows a `=` is a misplaced setting's value, which may be a password.
fn shown(text: &str) -> &str {
    text.split_once('=').map_or(text, |(start, _)| start)
}

fn sentinel_credentials(url: &LockUrl) -> Result<Option<Credentials>> {
    match (url.setting("sentinel_user"), url.setting("sentinel_password")) {
        (user, Some(password)) => Ok(Some(Credentials::new(user.unwrap_or_default(), password))),
        (Some(_), None) => Err(Error::invalid("sentinel_user needs sentinel_password")),
        (None, None) => Ok(None),
    }
}
