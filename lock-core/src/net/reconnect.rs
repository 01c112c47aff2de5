//! Replaces a connection when it fails. No client crate does this well enough for a lock: they miss
//! silent links, stay with dead hosts, or back off for too long.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep_until},
};

use super::link::{CloseOnDrop, Endpoint, Link, within};
use crate::{
    api::{Error, ErrorKind, Result},
    config::{Host, Settings},
    proto::{Backoff, renewal_timeout},
};

/// How long a driver waits for its server.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timeouts {
    /// The session's TTL.
    pub ttl: Duration,
    /// For renewals and reconnects, which must notice a dead link well within the TTL.
    pub renewal: Duration,
    /// For everything else.
    pub request: Duration,
}

impl Timeouts {
    /// The timeouts of a session with this `ttl`.
    pub fn new(settings: &Settings, ttl: Duration) -> Self {
        let request = settings.request_timeout;
        Self { ttl, renewal: renewal_timeout(ttl, request), request }
    }

    /// How long a call to a [`Store`](crate::store::Store) may take. It is long enough to reconnect
    /// first, and short enough that a session survives a connection that has fallen silent, also if
    /// its renewal has to wait behind that call.
    pub fn store_call(&self) -> Duration {
        (self.renewal * 3).min(self.request)
    }

    /// How long a session's first connection waits for each of `count` candidates. The TTL runs
    /// from before that, so silent ones must not use it all up.
    fn first_connection(&self, count: usize) -> Duration {
        match u32::try_from(count).unwrap_or(u32::MAX) {
            0 | 1 => self.request,
            count => (self.request / count).min(self.renewal.max(self.ttl / 2 / count)),
        }
    }
}

/// Keeps one [`Link`] to whichever of some hosts answers.
pub struct Reconnector<T> {
    timeouts: Mutex<Timeouts>,
    current: Mutex<Option<Arc<Link<T>>>>,
    /// Counts failed attempts, so that a caller can tell whether one was made while it waited.
    failures: AtomicU64,
    /// Locked while a connection is being made.
    connector: tokio::sync::Mutex<Connector>,
}

struct Connector {
    /// The next to try is first. Each has a count of attempts, which picks its next address.
    hosts: Vec<(Host, usize)>,
    resolve: fn(&Host) -> io::Result<Vec<SocketAddr>>,
    failure: Option<Failure>,
}

struct Failure {
    error: Error,
    backoff: Backoff,
    retry_at: Instant,
}

impl<T> Reconnector<T> {
    /// Starts at a random host, so that clients spread over the servers. Hosts and their addresses
    /// are then tried in turn, and the one that has just failed comes last.
    pub fn new(hosts: &[Host], timeouts: Timeouts) -> Self {
        let mut hosts: Vec<_> = hosts.iter().map(|host| (host.clone(), 0)).collect();
        let first = fastrand::usize(..hosts.len().max(1));
        hosts.rotate_left(first);
        Self {
            timeouts: Mutex::new(timeouts),
            current: Mutex::new(None),
            failures: AtomicU64::new(0),
            connector: tokio::sync::Mutex::new(Connector { hosts, resolve, failure: None }),
        }
    }

    /// The timeouts in use.
    pub fn timeouts(&self) -> Timeouts {
        *self.timeouts.lock()
    }

    /// For when the server has granted another TTL than the one asked for.
    pub fn set_timeouts(&self, timeouts: Timeouts) {
        *self.timeouts.lock() = timeouts;
    }

    /// The link, if it is open.
    pub fn current(&self) -> Option<Arc<Link<T>>> {
        self.current.lock().clone().filter(|link| !link.endpoint().is_closed())
    }

    /// The link, or a new one from `connect`. Callers that come together share one attempt. If
    /// `connect` fails with [`Unavailable`](ErrorKind::Unavailable), the next address is tried.
    pub async fn get<F>(&self, connect: impl Fn(Endpoint) -> F) -> Result<Arc<Link<T>>>
    where
        F: Future<Output = Result<T>>,
    {
        match self.current() {
            Some(link) => Ok(link),
            // Boxed, since the state of connecting would bloat every request.
            None => Box::pin(self.reconnect(connect)).await,
        }
    }

    async fn reconnect<F>(&self, connect: impl Fn(Endpoint) -> F) -> Result<Arc<Link<T>>>
    where
        F: Future<Output = Result<T>>,
    {
        let failures = self.failures.load(Relaxed);
        let mut connector = self.connector.lock().await;
        if let Some(link) = self.current() {
            return Ok(link);
        }
        if let Some(failure) = &connector.failure {
            if self.failures.load(Relaxed) > failures {
                return Err(failure.error.clone());
            }
            sleep_until(failure.retry_at).await;
        }
        let (timeouts, is_first) = (self.timeouts(), self.current.lock().is_none());
        let limit =
            |count| if is_first { timeouts.first_connection(count) } else { timeouts.renewal };
        match connector.try_hosts(limit, connect).await {
            Ok(link) => {
                connector.failure = None;
                if !is_first {
                    report_reconnect("connection");
                }
                Ok(self.current.lock().insert(Arc::new(link)).clone())
            }
            Err(error) => {
                let error = if is_first { error } else { while_password_changes(error) };
                let earlier = connector.failure.take().map(|failure| failure.backoff);
                let mut backoff = earlier.unwrap_or_else(|| Backoff::new(timeouts.ttl));
                let retry_at = Instant::now() + backoff.next();
                connector.failure = Some(Failure { error: error.clone(), backoff, retry_at });
                self.failures.fetch_add(1, Relaxed);
                Err(error)
            }
        }
    }
}

/// `what` is `"connection"` or `"session"`.
pub(crate) fn report_reconnect(what: &'static str) {
    tracing::info!("reconnected with a new {what}");
    #[cfg(feature = "metrics")]
    metrics::counter!("lock_reconnects_total", "new" => what).increment(1);
}

/// A login that has worked may fail for a moment, since a new password does not reach the server and
/// its file together. If it lasts, the session ends, and the next one's first connection reports it.
fn while_password_changes(error: Error) -> Error {
    match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::InvalidInput => {
            Error::unavailable(error.to_string())
        }
        _ => error,
    }
}

impl Connector {
    /// `limit` gives the time for one of so many candidates.
    async fn try_hosts<T, F>(
        &mut self,
        limit: impl Fn(usize) -> Duration,
        connect: impl Fn(Endpoint) -> F,
    ) -> Result<Link<T>>
    where
        F: Future<Output = Result<T>>,
    {
        let (count, mut failures) = (self.hosts.len(), Vec::new());
        for _ in 0..count {
            self.hosts.rotate_left(1);
            let Some((host, attempts)) = self.hosts.last_mut() else { break };
            let addresses = within(limit(count), addresses_of(host.clone(), self.resolve)).await;
            let addresses = addresses.unwrap_or_else(|error| {
                failures.push((host.to_string(), error));
                Vec::new()
            });
            for _ in &addresses {
                let address = addresses[*attempts % addresses.len()];
                *attempts += 1;
                let endpoint = CloseOnDrop(Endpoint::new(host.clone(), address));
                match within(limit(count * addresses.len()), connect(endpoint.0.clone())).await {
                    Ok(connection) => return Ok(Link { endpoint, connection }),
                    Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error),
                    Err(error) if addresses.len() > 1 => {
                        failures.push((address.to_string(), error))
                    }
                    Err(error) => failures.push((host.to_string(), error)),
                }
            }
        }
        if let [(_, error)] = &failures[..] {
            return Err(error.clone());
        }
        let each: Vec<_> = failures.iter().map(|(at, error)| format!("{at}: {error}")).collect();
        let best =
            failures.into_iter().map(|(_, error)| error).max_by_key(|error| error.persistence);
        Err(best.unwrap_or_else(|| Error::unavailable("")).with_message(each.join("; ")))
    }
}

pub(super) fn resolve(host: &Host) -> io::Result<Vec<SocketAddr>> {
    Ok((&*host.name, host.port).to_socket_addrs()?.collect())
}

pub(super) async fn addresses_of(
    host: Host,
    resolve: fn(&Host) -> io::Result<Vec<SocketAddr>>,
) -> Result<Vec<SocketAddr>> {
    if host.socket().is_some() {
        return Ok(vec![SocketAddr::from(([0; 4], 0))]);
    }
    if let Ok(ip) = host.name.parse() {
        return Ok(vec![SocketAddr::new(ip, host.port)]);
    }
    let resolved = spawn_blocking(move || resolve(&host)).await.map_err(io::Error::other).flatten();
    resolved.map_err(|error| Error::from_cause(ErrorKind::Unavailable, error))
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn every_address_of_a_name_is_tried_and_the_failed_one_last() {
        let settings = Settings::default();
        let host = Host { name: "members".to_owned(), port: 1 };
        let mut reconnector = Reconnector::new(&[host], Timeouts::new(&settings, settings.ttl));
        reconnector.connector.get_mut().resolve =
            |_| Ok((1..=4).map(|port| SocketAddr::from(([127, 0, 0, 1], port))).collect());
        let connect = async |endpoint: Endpoint| match endpoint.address().port() {
            1 => pending().await,
            2 => Err(Error::unavailable("refused")),
            port => Ok(port),
        };
        let start = Instant::now();
        for expected in [3, 4, 3] {
            let link = reconnector.get(connect).await.unwrap();
            assert_eq!(**link, expected);
            link.endpoint().close();
        }
        assert!(start.elapsed() < settings.request_timeout);
    }
}
