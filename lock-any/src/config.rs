use std::{env, fmt, str::FromStr};

use lock_core::{
    Error, ErrorKind, MemoryLock, Options, Result,
    driver::support::{Scheme, Target},
};

use crate::Client;

/// A lock URL that has been checked, and not yet connected to.
///
/// With the `serde` feature it deserializes from a string, so it can be a field of a program's own
/// configuration. It displays without credentials or settings.
///
/// ```
/// let config: lock_any::Config = "redis://app:secret@cache/2?ttl=30s".parse()?;
/// assert_eq!(config.to_string(), "redis://cache:6379/2");
/// # Ok::<(), lock_any::Error>(())
/// ```
#[derive(Clone)]
pub struct Config {
    url: String,
    options: Options,
    target: Target,
}

impl Config {
    /// Reads the URL in the environment variable `LOCK_URL`.
    pub fn from_env() -> Result<Self> {
        let problem = match env::var("LOCK_URL") {
            Ok(url) => return url.parse(),
            Err(env::VarError::NotPresent) => {
                "LOCK_URL is not set; set it to a URL such as redis://localhost"
            }
            Err(env::VarError::NotUnicode(_)) => "LOCK_URL is not UTF-8",
        };
        Err(Error::new(ErrorKind::InvalidInput, problem))
    }

    /// Overrides the URL's settings with those that `options` sets, in place of any earlier call's.
    pub fn with_options(self, options: Options) -> Result<Self> {
        Ok(Self { target: Target::parse(&self.url, options.clone())?, options, url: self.url })
    }

    /// Connects, as [`connect`](crate::connect) does. A driver that is not compiled in is
    /// [`Unsupported`](ErrorKind::Unsupported).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a session that it had opened expires.
    pub async fn connect(&self) -> Result<Client> {
        let (url, options) = (&self.url, self.options.clone());
        let engine = match self.target.scheme {
            Scheme::Memory => MemoryLock::connect_with(url, options).await?.into(),
            #[cfg(feature = "zk")]
            Scheme::ZooKeeper => lock_zk::ZkLock::connect_with(url, options).await?.into(),
            #[cfg(feature = "redis")]
            Scheme::Redis | Scheme::RedisSentinel | Scheme::RedisCluster => {
                lock_redis::RedisLock::connect_with(url, options).await?.into()
            }
            #[cfg(feature = "etcd")]
            Scheme::Etcd => lock_etcd::EtcdLock::connect_with(url, options).await?.into(),
            #[allow(unreachable_patterns, reason = "it depends on the features")]
            scheme => return Err(not_compiled_in(scheme)),
        };
        Ok(Client(engine))
    }
}

fn not_compiled_in(scheme: Scheme) -> Error {
    let feature = match scheme {
        Scheme::ZooKeeper => "zk",
        Scheme::Etcd => "etcd",
        _ => "redis",
    };
    let message = format!(
        "this build has no driver for {scheme}; enable the `{feature}` or `full` feature of lock-any"
    );
    Error::new(ErrorKind::Unsupported, message)
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        Ok(Self {
            target: Target::parse(url, Options::new())?,
            url: url.to_owned(),
            options: Options::new(),
        })
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.target.fmt(f)
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Config").field(&format_args!("{self}")).field(&self.target.settings).finish()
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Config {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
