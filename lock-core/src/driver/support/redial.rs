//! Connections that are replaced when they fail. No client crate does this well enough for a lock:
//! they miss silent links, stay with dead hosts, or back off for too long.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    Error, ErrorKind, Result,
    driver::{
        Settings, telemetry,
        timing::{Backoff, patience},
        url::Host,
    },
};

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub ttl: Duration,
    /// For renewals and reconnects, which must notice a dead link well within the TTL.
    pub patience: Duration,
    /// For everything else.
    pub request: Duration,
}

impl Timeouts {
    pub fn new(settings: &Settings, ttl: Duration) -> Self {
        let request = settings.request_timeout;
        Self { ttl, patience: patience(ttl, request), request }
    }
}

/// One connection. Once it is severed, calls on it fail and the next one gets a new connection.
pub struct Link<T> {
    connection: T,
    severed: CancellationToken,
}

impl<T> Link<T> {
    /// Awaits a request, and severs the link if that takes longer than `limit`.
    pub async fn call<O>(&self, limit: Duration, request: impl Future<Output = O>) -> Result<O> {
        tokio::select! {
            biased;
            output = timeout(limit, request) => output.map_err(|_| {
                self.sever();
                Error::unavailable(format!("no answer within {limit:?}"))
            }),
            () = self.severed.cancelled() => Err(Error::unavailable("the connection was lost")),
        }
    }

    /// As [`Self::call`], and severs the link too if the request's outcome is unknown.
    pub async fn request<O>(
        &self,
        limit: Duration,
        request: impl Future<Output = Result<O>>,
    ) -> Result<O> {
        self.sever_if_unavailable(self.call(limit, request).await?)
    }

    pub fn sever_if_unavailable<O>(&self, result: Result<O>) -> Result<O> {
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            self.sever();
        }
        result
    }

    pub fn sever(&self) {
        self.severed.cancel();
    }

    pub fn severed(&self) -> impl Future<Output = ()> + Send + use<T> {
        self.severed.clone().cancelled_owned()
    }
}

impl<T> Deref for Link<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.connection
    }
}

impl<T> Drop for Link<T> {
    fn drop(&mut self) {
        self.sever();
    }
}

/// Keeps one [`Link`].
pub struct Redial<T> {
    timeouts: Mutex<Timeouts>,
    current: Mutex<Option<Arc<Link<T>>>>,
    failures: AtomicU64,
    dialling: tokio::sync::Mutex<Option<Failure>>,
}

struct Failure {
    error: Error,
    backoff: Backoff,
    retry_at: Instant,
}

impl<T> Redial<T> {
    pub fn new(timeouts: Timeouts) -> Self {
        let (current, failures, dialling) = Default::default();
        Self { timeouts: Mutex::new(timeouts), current, failures, dialling }
    }

    pub fn timeouts(&self) -> Timeouts {
        *self.timeouts.lock()
    }

    /// For when the server has granted another TTL than the one asked for.
    pub fn set_timeouts(&self, timeouts: Timeouts) {
        *self.timeouts.lock() = timeouts;
    }

    pub fn current(&self) -> Option<Arc<Link<T>>> {
        self.current.lock().clone().filter(|link| !link.severed.is_cancelled())
    }

    /// The link, or a new one to the first of `hosts` that answers. Callers that come together
    /// share one attempt. `dial` gets the token that is cancelled when its link is severed.
    pub async fn get<F>(
        &self,
        hosts: &Hosts,
        dial: impl Fn(Host, CancellationToken) -> F,
    ) -> Result<Arc<Link<T>>>
    where
        F: Future<Output = Result<T>>,
    {
        match self.current() {
            Some(link) => Ok(link),
            // Boxed, since the state of a dial would bloat every request.
            None => Box::pin(self.replace(hosts, dial)).await,
        }
    }

    async fn replace<F>(
        &self,
        hosts: &Hosts,
        dial: impl Fn(Host, CancellationToken) -> F,
    ) -> Result<Arc<Link<T>>>
    where
        F: Future<Output = Result<T>>,
    {
        let failures = self.failures.load(Relaxed);
        let mut failure = self.dialling.lock().await;
        match (self.current(), &*failure) {
            (Some(link), _) => return Ok(link),
            (None, Some(failure)) if self.failures.load(Relaxed) > failures => {
                return Err(failure.error.clone());
            }
            (None, Some(failure)) => sleep_until(failure.retry_at).await,
            (None, None) => {}
        }
        let again = self.current.lock().is_some();
        let Timeouts { ttl, patience, request } = self.timeouts();
        let limit = match u32::try_from(hosts.list.len()).unwrap_or(u32::MAX) {
            _ if again => patience,
            0 | 1 => request,
            // A session's TTL runs from before the dial, so silent hosts must not use it all up.
            count => (request / count).min(patience.max(ttl / 2 / count)),
        };
        match hosts.dial(limit, dial).await {
            Ok(link) => {
                *failure = None;
                if again {
                    telemetry::reconnected("connection");
                }
                Ok(self.current.lock().insert(Arc::new(link)).clone())
            }
            Err(error) => {
                let mut backoff = failure.take().map_or_else(|| Backoff::new(ttl), |f| f.backoff);
                let retry_at = Instant::now() + backoff.next();
                *failure = Some(Failure { error: error.clone(), backoff, retry_at });
                self.failures.fetch_add(1, Relaxed);
                Err(error)
            }
        }
    }
}

/// Hosts that are tried in turn, so that the one that has just failed comes last.
pub struct Hosts {
    list: Vec<Host>,
    next: AtomicUsize,
}

impl Hosts {
    pub fn new(list: Vec<Host>) -> Self {
        Self { next: AtomicUsize::new(fastrand::usize(..list.len().max(1))), list }
    }

    async fn dial<T, F>(
        &self,
        limit: Duration,
        dial: impl Fn(Host, CancellationToken) -> F,
    ) -> Result<Link<T>>
    where
        F: Future<Output = Result<T>>,
    {
        let mut failures = Vec::new();
        for _ in &self.list {
            let host = &self.list[self.next.fetch_add(1, Relaxed) % self.list.len()];
            let severed = CancellationToken::new();
            let unless_connected = severed.clone().drop_guard();
            let error = match timeout(limit, dial(host.clone(), severed)).await {
                Ok(Ok(connection)) => {
                    return Ok(Link { connection, severed: unless_connected.disarm() });
                }
                Ok(Err(error)) if error.kind() != ErrorKind::Unavailable => return Err(error),
                Ok(Err(error)) => error,
                Err(_) => Error::unavailable(format!("no answer within {limit:?}")),
            };
            if self.list.len() == 1 {
                return Err(error);
            }
            failures.push(format!("{host}: {error}"));
        }
        Err(Error::unavailable(failures.join("; ")))
    }
}
