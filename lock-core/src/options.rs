use std::{path::PathBuf, time::Duration};

use crate::Fairness;

/// The URL's settings, as a builder. What is set here overrides the URL; the rest is left to it.
///
/// ```
/// # use std::time::Duration;
/// let options = lock_core::Options::new().with_ttl(Duration::from_secs(30)).with_namespace("shop");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) ttl: Option<Duration>,
    pub(crate) namespace: Option<String>,
    pub(crate) fairness: Option<Fairness>,
    pub(crate) request_timeout: Option<Duration>,
    pub(crate) max_waiters: Option<usize>,
    pub(crate) tls: Option<bool>,
    pub(crate) ca: Option<PathBuf>,
    pub(crate) cert: Option<PathBuf>,
    pub(crate) key: Option<PathBuf>,
    pub(crate) replicas: Option<u32>,
}

impl Options {
    /// Sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long a dead client keeps its locks: 100 ms to 24 hours, 10 s by default. ZooKeeper and
    /// etcd may grant another.
    pub fn with_ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// Where on the server the locks live: ASCII letters, digits and `._-`; `locks` by default.
    pub fn with_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// The fairness of requests that do not choose their own; fair by default.
    pub fn with_fairness(mut self, fairness: Fairness) -> Self {
        self.fairness = Some(fairness);
        self
    }

    /// How long everything but waiting for a lock may take; 5 s by default.
    pub fn with_request_timeout(mut self, timeout: Duration) -> Self {
        self.request_timeout = Some(timeout);
        self
    }

    /// How many requests may wait on the client, over all names; 100,000 by default.
    pub fn with_max_waiters(mut self, max_waiters: usize) -> Self {
        self.max_waiters = Some(max_waiters);
        self
    }

    /// Whether to use TLS. Giving a CA or a client certificate implies it.
    pub fn with_tls(mut self, tls: bool) -> Self {
        self.tls = Some(tls);
        self
    }

    /// A PEM file with the authorities to trust in place of the system's.
    pub fn with_ca(mut self, file: impl Into<PathBuf>) -> Self {
        self.ca = Some(file.into());
        self
    }

    /// A PEM file with the client's certificate, for mutual TLS.
    pub fn with_cert(mut self, file: impl Into<PathBuf>) -> Self {
        self.cert = Some(file.into());
        self
    }

    /// A PEM file with the private key of the client's certificate.
    pub fn with_key(mut self, file: impl Into<PathBuf>) -> Self {
        self.key = Some(file.into());
        self
    }

    /// On Redis, how many replicas must confirm each grant and renewal; none by default.
    pub fn with_replicas(mut self, replicas: u32) -> Self {
        self.replicas = Some(replicas);
        self
    }

    /// These options, with the gaps filled from `fallback`.
    pub(crate) fn or(self, fallback: Self) -> Self {
        Self {
            ttl: self.ttl.or(fallback.ttl),
            namespace: self.namespace.or(fallback.namespace),
            fairness: self.fairness.or(fallback.fairness),
            request_timeout: self.request_timeout.or(fallback.request_timeout),
            max_waiters: self.max_waiters.or(fallback.max_waiters),
            tls: self.tls.or(fallback.tls),
            ca: self.ca.or(fallback.ca),
            cert: self.cert.or(fallback.cert),
            key: self.key.or(fallback.key),
            replicas: self.replicas.or(fallback.replicas),
        }
    }
}
