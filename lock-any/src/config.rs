use std::{env, fmt, str::FromStr};

use lock_core::{
    Error, Options, Result,
    driver::{Backend, Engine, LockUrl, trim_url},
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
/// With two URLs, and white space between them, every lock is taken on both; see [`Both`](crate::Both).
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
    pub(crate) first: Target,
    second: Option<Target>,
}

#[derive(Clone)]
pub(crate) struct Target {
    backend: &'static dyn Backend,
    pub(crate) url: LockUrl,
}

impl Target {
    fn parse(text: &str, options: Options) -> Result<Self> {
        backends::parse(text, options).map(|(backend, url)| Self { backend, url })
    }

    fn connect_lazy(&self) -> Result<Engine> {
        Engine::connect_lazy(self.backend, &self.url)
    }

    /// What says which locks it has.
    fn location(&self) -> impl PartialEq {
        let settings = ["prefix", "db", "table", "dbname"].map(|key| self.url.setting(key));
        (self.url.to_string(), &self.url.settings().namespace, settings)
    }
}

/// Splits `text` at the white space before a further URL. Other white space, as in a file name, is left.
fn split_urls(text: &str) -> (&str, Option<&str>) {
    let starts_url = |rest: &str| {
        let (scheme, rest) =
            rest.trim_start_matches(['"', '\'']).split_once(':').unwrap_or_default();
        let is_word = scheme.bytes().all(|b| b.is_ascii_alphanumeric() || b"+-.".contains(&b));
        match &*scheme.to_ascii_lowercase() {
            // One of etcd's hosts may start so.
            "" | "http" | "https" => false,
            "sqlite" | "jdbc" => true,
            _ => is_word && rest.starts_with("//"),
        }
    };
    let second = text.split_whitespace().skip(1).find(|word| starts_url(word));
    match second.map(|word| text.split_at(word.as_ptr().addr() - text.as_ptr().addr())) {
        Some((first, second)) => (first, Some(second)),
        None => (text, None),
    }
}

impl Config {
    pub(crate) fn parse(text: String, options: Options) -> Result<Self> {
        // Quotes may be around the two together, or around each.
        let whole =
            Some(trim_url(&text)).filter(|inner| !inner.contains(['"', '\''])).unwrap_or(&text);
        let (first, second) = split_urls(whole);
        if second.is_some_and(|second| split_urls(second).1.is_some()) {
            return Err(Error::invalid(
                "there are three lock URLs; give one, or the old and the new",
            ));
        }
        let first = Target::parse(first, options.clone())?;
        let second = second.map(|second| Target::parse(second, options)).transpose()?;
        if second.as_ref().is_some_and(|second| second.location() == first.location()) {
            let message = format!(
                "both lock URLs name {}, so every request would wait for itself",
                first.url
            );
            return Err(Error::invalid(message));
        }
        Ok(Self { text, first, second })
    }

    pub(crate) fn urls_mut(&mut self) -> impl Iterator<Item = &mut LockUrl> {
        [&mut self.first].into_iter().chain(&mut self.second).map(|target| &mut target.url)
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
        let client = self.connect_now().await?;
        client.until_granting().await;
        Ok(client)
    }

    /// As [`connect`](Self::connect), without the wait for a server that grants nothing yet.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, a session that it had opened is closed or expires.
    pub async fn connect_now(&self) -> Result<Client> {
        self.connect_lazy()?.connected().await
    }

    /// Connects a client that can only `inspect`, `watch` and `list`. It needs only the right to read,
    /// and makes no table, file or record.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn connect_read_only(&self) -> Result<Client> {
        let mut config = self.clone();
        config.urls_mut().for_each(LockUrl::make_read_only);
        config.connect_now().await
    }

    /// Makes a client without any I/O, for a service that must start before its server does. It
    /// needs a Tokio runtime, and connects in the background. Until then requests behave as in any
    /// outage, and [`Client::health`] tells.
    pub fn connect_lazy(&self) -> Result<Client> {
        let first = self.first.connect_lazy()?;
        Ok(Client::new(first, self.second.as_ref().map(Target::connect_lazy).transpose()?))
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
        self.first.url.fmt(f)?;
        self.second.iter().try_for_each(|second| write!(f, " {}", second.url))
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Config")
            .field(&format_args!("{self}"))
            .field(self.first.url.settings())
            .finish()
    }
}

/// **Needs the feature `serde`.**
#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Config {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
