use std::{env, fmt, str::FromStr};

use lock_core::{
    Error, Options, Result,
    driver::{Backend, Engine, LockUrl},
};

use crate::{backends, builder::ConfigBuilder, client::Client};

/// Connects to the backend that `url` names, and proves that it answers.
///
/// ```text
/// memory://
/// zk://[user:pass@]h1:2181,h2:2181[/chroot]
/// redis://[user:pass@]host:6379[/db]
/// redis+sentinel://[user:pass@]h1:26379,h2:26379/master[/db]
/// redis+cluster://[user:pass@]h1:6379,h2:6379
/// redis+unix:///run/redis.sock
/// etcd://[user:pass@]h1:2379,h2:2379
/// postgres://[user[:pass]@]h1:5432,h2:5432/database
/// mysql://[user[:pass]@]host:3306/database
/// sqlite:///var/lib/locks.db
/// k8s://[namespace]
/// ```
///
/// Settings follow as in `?ttl=10s&namespace=locks`; [`Options`](crate::Options) lists them. A
/// server that does not answer within the request timeout is
/// [`Unavailable`](crate::ErrorKind::Unavailable). If it has just started or lost data, this waits
/// for up to a TTL until it grants, and logs why.
///
/// # Cancel safety
///
/// If the future is dropped, a session that it had opened is closed or expires.
pub async fn connect(url: &str) -> Result<Client> {
    url.parse::<Config>()?.connect().await
}

/// A lock URL that has been checked, and not yet connected to. One whose backend is not compiled in
/// is [`Unsupported`](crate::ErrorKind::Unsupported), and the error names the feature.
///
/// With the `serde` feature it deserializes from a string, so it can be a field of a program's own
/// configuration. It displays without credentials or settings.
///
/// ```
/// # if cfg!(not(feature = "redis")) { return Ok(()) }
/// let config: lock_any::Config = "redis://app:secret@cache/2?ttl=30s".parse()?;
/// assert_eq!(config.to_string(), "redis://cache:6379/2");
/// # Ok::<(), lock_any::Error>(())
/// ```
#[derive(Clone)]
pub struct Config {
    text: String,
    backend: &'static dyn Backend,
    pub(crate) url: LockUrl,
}

impl Config {
    pub(crate) fn parse(text: String, options: Options) -> Result<Self> {
        let (backend, url) = backends::parse(&text, options)?;
        Ok(Self { text, backend, url })
    }

    /// Builds a configuration from its parts, which need no escaping.
    ///
    /// ```
    /// # if cfg!(not(feature = "redis")) { return Ok(()) }
    /// let config = lock_any::Config::builder("redis")
    ///     .with_host("cache", 6380)
    ///     .with_credentials("app", "p@ss/word?")
    ///     .with_setting("prefix", "shop:")
    ///     .build()?;
    /// assert_eq!(config.to_string(), "redis://cache:6380");
    /// # Ok::<(), lock_any::Error>(())
    /// ```
    pub fn builder(scheme: &str) -> ConfigBuilder {
        ConfigBuilder::new(scheme)
    }

    /// Reads the URL in the environment variable `LOCK_URL`.
    pub fn from_env() -> Result<Self> {
        let problem = match env::var("LOCK_URL") {
            Ok(url) => return url.parse(),
            Err(env::VarError::NotPresent) => {
                "LOCK_URL is not set; set it to a URL such as redis://localhost"
            }
            Err(env::VarError::NotUnicode(_)) => "LOCK_URL is not UTF-8",
        };
        Err(Error::invalid(problem))
    }

    /// Overrides the URL's settings with those that `options` sets, in place of any earlier call's.
    pub fn with_options(self, options: Options) -> Result<Self> {
        Self::parse(self.text, options)
    }

    /// Connects, as [`connect`](crate::connect) does.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a session that it had opened is closed or expires.
    pub async fn connect(&self) -> Result<Client> {
        Engine::connect_to(self.backend, &self.url).await.map(Client)
    }

    /// As [`connect`](Self::connect), without the wait for a server that grants nothing yet.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a session that it had opened is closed or expires.
    pub async fn connect_now(&self) -> Result<Client> {
        Engine::connect_lazy(self.backend, &self.url)?.connected().await.map(Client)
    }

    /// Connects a client that can only `inspect`, `watch` and `list`. It needs only the right to read,
    /// and makes no table, file or record.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn connect_read_only(&self) -> Result<Client> {
        let mut config = self.clone();
        config.url.make_read_only();
        config.connect_now().await
    }

    /// Makes a client without any I/O, for a service that must start before its server does. It
    /// needs a Tokio runtime, and connects in the background. Until then requests behave as in any
    /// outage, and [`Client::health`] tells.
    pub fn connect_lazy(&self) -> Result<Client> {
        Engine::connect_lazy(self.backend, &self.url).map(Client)
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        Self::parse(url.to_owned(), Options::new())
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(f)
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Config").field(&format_args!("{self}")).field(self.url.settings()).finish()
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Config {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
