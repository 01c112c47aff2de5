use std::{path::PathBuf, sync::Arc, time::Duration};

use super::PasswordSource;
use crate::api::{Fairness, Result};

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
    pub(crate) own_thread: Option<bool>,
    pub(crate) allow_data_loss: Option<bool>,
    pub(crate) tls: Option<bool>,
    pub(crate) ca: Option<PathBuf>,
    pub(crate) cert: Option<PathBuf>,
    pub(crate) key: Option<PathBuf>,
    pub(crate) server_name: Option<String>,
    pub(crate) verify_server: Option<bool>,
    pub(crate) password_source: Option<PasswordSource>,
}

impl Options {
    /// Sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long a dead client keeps its locks: 100 ms to 24 hours, 10 s by default. The server
    /// may grant another.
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

    /// Whether the client runs on a thread of its own, as it does by default. On the caller's runtime
    /// a request is a little faster, but a task that blocks there can cost the client its locks.
    pub fn with_own_thread(mut self, own_thread: bool) -> Self {
        self.own_thread = Some(own_thread);
        self
    }

    /// Turns off the waits and refusals that keep a server from making two holders when it loses data,
    /// or its clock steps. That suits tests, and locks that only save work.
    pub fn with_allow_data_loss(mut self, allow: bool) -> Self {
        self.allow_data_loss = Some(allow);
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

    /// The name that TLS verifies in place of each host's, for servers that announce addresses.
    pub fn with_server_name(mut self, name: impl Into<String>) -> Self {
        self.server_name = Some(name.into());
        self
    }

    /// A file with the password, which is read again for each new connection. A line ending is not
    /// part of the password.
    pub fn with_password_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.password_source = Some(PasswordSource::File(file.into()));
        self
    }

    /// Asks `callback` for the password of each new connection, as short-lived cloud tokens need.
    ///
    /// A reconnect gets about an eighth of the TTL, so keep a token at hand and refresh it ahead of
    /// time. After an [`Unavailable`](crate::ErrorKind::Unavailable) error requests go on waiting;
    /// any other kind fails them.
    ///
    /// ```
    /// # async fn current_token() -> String { String::new() }
    /// let options = lock_core::Options::new().with_password_from(|| async { Ok(current_token().await) });
    /// ```
    pub fn with_password_from<F>(mut self, callback: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String>> + Send + 'static,
    {
        self.password_source =
            Some(PasswordSource::Callback(Arc::new(move || Box::pin(callback()))));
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
            own_thread: self.own_thread.or(fallback.own_thread),
            allow_data_loss: self.allow_data_loss.or(fallback.allow_data_loss),
            tls: self.tls.or(fallback.tls),
            ca: self.ca.or(fallback.ca),
            cert: self.cert.or(fallback.cert),
            key: self.key.or(fallback.key),
            server_name: self.server_name.or(fallback.server_name),
            verify_server: self.verify_server.or(fallback.verify_server),
            password_source: self.password_source.or(fallback.password_source),
        }
    }
}
