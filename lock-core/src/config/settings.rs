use std::time::Duration;

use crate::{
    api::{Error, Fairness, Result},
    config::Options,
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// The [`Options`] that every backend has, checked and with the defaults filled in.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The TTL to ask the server for.
    pub ttl: Duration,
    /// Where on the server the locks live.
    pub namespace: String,
    /// How long one request to the server may take.
    pub request_timeout: Duration,
    /// Whether two holders after a loss of data are better than a wait or a refusal.
    pub allow_data_loss: bool,
    /// Whether the client only looks at locks. Its driver should then need only the right to read, and
    /// make nothing on the server.
    pub read_only: bool,
    pub(crate) fairness: Fairness,
    pub(crate) max_waiters: usize,
    pub(crate) own_thread: bool,
    pub(crate) unverified_tls: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            ttl: Duration::from_secs(10),
            namespace: "locks".to_owned(),
            request_timeout: Duration::from_secs(5),
            allow_data_loss: false,
            read_only: false,
            fairness: Fairness::Fair,
            max_waiters: 100_000,
            own_thread: true,
            unverified_tls: false,
        }
    }
}

impl Settings {
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if a value is out of range.
    pub fn new(options: &Options) -> Result<Self> {
        let default = Self::default();
        let settings = Self {
            ttl: options.ttl.unwrap_or(default.ttl),
            namespace: options.namespace.clone().unwrap_or(default.namespace),
            request_timeout: options.request_timeout.unwrap_or(default.request_timeout),
            allow_data_loss: options.allow_data_loss.unwrap_or(default.allow_data_loss),
            read_only: default.read_only,
            fairness: options.fairness.unwrap_or(default.fairness),
            max_waiters: options.max_waiters.unwrap_or(default.max_waiters),
            own_thread: options.own_thread.unwrap_or(default.own_thread),
            unverified_tls: options.verify_server == Some(false),
        };
        let Self { ttl, namespace, request_timeout, .. } = &settings;
        let plain = |b: u8| b.is_ascii_alphanumeric() || b"._-".contains(&b);
        let problem = if !(Duration::from_millis(100)..=DAY).contains(ttl) {
            format!("a ttl of {ttl:?} is out of range; use 100ms to 24h")
        } else if !(Duration::from_millis(1)..=DAY).contains(request_timeout) {
            format!("a request_timeout of {request_timeout:?} is out of range; use 1ms to 24h")
        } else if matches!(&**namespace, "" | "." | "..") || !namespace.bytes().all(plain) {
            format!("{namespace:?} is no namespace; use ASCII letters, digits, `.`, `_` and `-`")
        } else if settings.max_waiters == 0 {
            "a max_waiters of 0 would refuse every request; use at least 1".to_owned()
        } else {
            return Ok(settings);
        };
        Err(Error::invalid(problem))
    }
}
