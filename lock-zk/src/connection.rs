//! One connection to one server.
//!
//! Left alone, zookeeper-client reconnects with a backoff that can outlast the session, and spins
//! without yielding if it finds the session overdue. So its task is run here, and stopped at the
//! first sign of trouble; the session then moves to a new connection.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, OnceLock},
    task::Poll,
    time::Duration,
};

use futures_util::FutureExt;
use lock_core::{
    Error, ErrorKind, Result,
    driver::util::{Endpoint, Link, Reconnector, Timeouts},
};
use parking_lot::Mutex;
use tokio::{net::TcpStream, time::Instant};
use zookeeper_client::{
    Client, Connector, Error as ZkError, MultiWriteError, SessionInfo, SessionState, StateWatcher,
};

use crate::{config::Config, error::classify};

/// Whichever member answers, for one session.
pub(crate) struct Server {
    config: Arc<Config>,
    reconnector: Reconnector<Connection>,
    /// The session's identity, from its first connection.
    session: OnceLock<SessionInfo>,
}

impl Server {
    pub(crate) fn new(config: Arc<Config>) -> Self {
        let timeouts = Timeouts::new(&config.settings, config.settings.ttl);
        Self {
            reconnector: Reconnector::new(&config.hosts, timeouts),
            config,
            session: OnceLock::new(),
        }
    }

    /// After the first connection, they go by the TTL that the server granted.
    pub(crate) fn timeouts(&self) -> Timeouts {
        self.reconnector.timeouts()
    }

    pub(crate) fn current(&self) -> Option<Arc<Link<Connection>>> {
        self.reconnector.current()
    }

    pub(crate) async fn link(&self) -> Result<Arc<Link<Connection>>> {
        let open = |endpoint| async move {
            let connection =
                Connection::open(&self.config, self.session.get().cloned(), endpoint).await?;
            let zk = connection.client()?;
            if self.session.set(zk.session().clone()).is_ok() {
                self.reconnector
                    .set_timeouts(Timeouts::new(&self.config.settings, zk.session_timeout()));
            } else if zk.session_timeout() < self.timeouts().ttl {
                return Err(Error::new(
                    ErrorKind::Lost,
                    "this server has shortened the session's timeout",
                ));
            }
            Ok(connection)
        };
        self.reconnector.get(open).await
    }

    /// An unknown outcome always ends the connection, so that no retry can overtake the request.
    pub(crate) async fn request<T, F>(
        &self,
        request: impl FnOnce(Client, Arc<Link<Connection>>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, ZkError>>,
    {
        let link = self.link().await?;
        let answer =
            link.call(self.timeouts().request, request(link.client()?, link.clone())).await?;
        link.close_if_unavailable(answer.map_err(classify))
    }

    pub(crate) async fn close(&self) -> Result<()> {
        let had_outage = self.current().is_none();
        let link = self.link().await?;
        // The crate closes the session when its last client is dropped.
        link.client.lock().take();
        link.call(self.timeouts().request, link.endpoint().closed()).await?;
        if !had_outage {
            return Ok(());
        }
        // An attempt to reconnect that was stuck on the way may have taken the session from us.
        match self.link().await {
            Err(error) if error.kind() == ErrorKind::Lost => Ok(()),
            Err(error) => Err(error),
            Ok(link) => {
                link.endpoint().close();
                Err(Error::unavailable("the session is still open"))
            }
        }
    }
}

pub(crate) struct Connection {
    /// Dropping the last client closes the session, so the running task shares this one: only
    /// [`Server::close`] may do that, never an attempt to connect that fails or is cancelled.
    client: Arc<Mutex<Option<Client>>>,
    heartbeats: Mutex<Heartbeats>,
    /// Kept until the last watcher has gone: the crate's watchers panic if they outlive the task.
    _task: Arc<CapturedTask>,
}

impl Connection {
    /// Opens a session, or resumes `session`.
    async fn open(
        config: &Config,
        session: Option<SessionInfo>,
        endpoint: Endpoint,
    ) -> Result<Self> {
        let began = Instant::now();
        let mut connector = connector(config).await?;
        if let Some(session) = session {
            connector = connector.with_session(session);
        }
        // With TLS the crate verifies the name that it connects to, so it must resolve that itself.
        let address = match config.tls {
            Some(_) => format!("tcp+tls://{}", endpoint.host()),
            None => format!("tcp://{}", endpoint.address()),
        };
        let task = Arc::new(CapturedTask::default());
        let mut connecting = pin!(connector.connect(&address));
        let connected = poll_fn(|cx| {
            let _scope = spawns_core::enter(&*task);
            connecting.as_mut().poll(cx)
        });
        let client = match connected.await {
            Ok(client) => client,
            Err(ZkError::NoHosts | ZkError::Timeout) => {
                return Err(diagnose(config, &endpoint).await);
            }
            Err(error) => return Err(classify(error)),
        };
        let shared = Arc::new(Mutex::new(Some(client.clone())));
        let running = run(task.clone(), client.state_watcher(), client.session_timeout());
        let (closing, kept) = (endpoint.clone(), shared.clone());
        endpoint.spawn(running.map(move |()| (closing.close(), drop(kept))));
        // After a write this server is known to be in a quorum, and to show all earlier writes.
        write_barrier(&client).await.map_err(classify)?;
        let heartbeats = Mutex::new(Heartbeats { proven: began, unproven: VecDeque::new() });
        Ok(Self { client: shared, heartbeats, _task: task })
    }

    pub(crate) fn client(&self) -> Result<Client> {
        self.client.lock().clone().ok_or_else(|| classify(ZkError::SessionExpired))
    }

    /// Sends a heartbeat at once. The future gives an instant at or after which the leader heard from
    /// the session.
    pub(crate) fn heartbeat(
        &self,
        client: &Client,
    ) -> impl Future<Output = Result<Instant, ZkError>> {
        let (sent, written) = (Instant::now(), write_barrier(client));
        written.map(move |written| {
            written.map(|()| {
                self.heartbeats.lock().record(sent, Instant::now(), client.session_timeout())
            })
        })
    }
}

/// What the leader is known to have heard.
///
/// Connecting reaches the leader at once. Later, a follower reports its live sessions every half
/// tick, which is at most a quarter of the timeout. So a heartbeat counts only once a write that was
/// sent that much later has got through.
struct Heartbeats {
    proven: Instant,
    /// When each was sent and answered.
    unproven: VecDeque<(Instant, Instant)>,
}

impl Heartbeats {
    fn record(&mut self, sent: Instant, answered: Instant, timeout: Duration) -> Instant {
        while let Some((earlier, _)) =
            self.unproven.pop_front_if(|(_, at)| *at + timeout / 4 <= sent)
        {
            self.proven = earlier;
        }
        self.unproven.push_back((sent, answered));
        self.proven
    }
}

/// A write that changes nothing. Reads, pings and even `sync` are answered without a quorum.
fn write_barrier(client: &Client) -> impl Future<Output = Result<(), ZkError>> {
    let mut write = client.new_multi_writer();
    let committed = write.add_check_version("/", -1).map(|()| write.commit());
    async move {
        match committed?.await {
            // A refusal is committed like any other write.
            Ok(_) | Err(MultiWriteError::OperationFailed { source: ZkError::NoAuth, .. }) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

#[derive(Default)]
struct CapturedTask(Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>);

impl spawns_core::Spawn for CapturedTask {
    fn spawn(&self, task: spawns_core::Task) {
        *self.0.lock() = Some(Box::into_pin(task.future));
    }
}

/// Ends at the first sign of trouble.
fn run(
    task: Arc<CapturedTask>,
    state: StateWatcher,
    timeout: Duration,
) -> impl Future<Output = ()> {
    let mut polled = Instant::now();
    poll_fn(move |cx| {
        // The task ticks often, so a long gap means that this process was paused.
        let paused = polled.elapsed() > timeout * 3 / 4;
        polled = Instant::now();
        let running = !paused
            && task.0.lock().as_mut().is_some_and(|task| task.as_mut().poll(cx).is_pending());
        match state.peek_state() {
            SessionState::SyncConnected if running => Poll::Pending,
            _ => Poll::Ready(()),
        }
    })
}

async fn connector(config: &Config) -> Result<Connector> {
    let mut connector =
        Client::connector().with_session_timeout(config.settings.ttl).with_fail_eagerly();
    if let Some(credentials) = config.url.current_credentials().await? {
        let digest = format!("{}:{}", credentials.user, credentials.password);
        connector = connector.with_auth("digest", digest.as_bytes());
    }
    #[cfg(feature = "tls")]
    if let Some(tls) = &config.tls {
        let invalid = |error| Error::from_cause(ErrorKind::InvalidInput, error);
        let pems = tls.load()?;
        let ca =
            pems.ca.ok_or_else(|| Error::invalid("TLS on ZooKeeper needs ca=FILE in the URL"))?;
        let mut options = zookeeper_client::TlsOptions::new().with_pem_ca(&ca).map_err(invalid)?;
        if let Some((cert, key)) = pems.identity {
            options = options.with_pem_identity(&cert, &key).map_err(invalid)?;
        }
        connector = connector.with_tls(options);
    }
    Ok(connector)
}

/// Finds out why connecting failed, which the crate does not tell.
async fn diagnose(config: &Config, endpoint: &Endpoint) -> Error {
    let tls = if config.tls.is_some() {
        "the certificates or the host name do not match"
    } else {
        "it wants TLS"
    };
    match TcpStream::connect(endpoint.address()).await {
        Err(error) => Error::from_cause(ErrorKind::Unavailable, error),
        Ok(_) => Error::unavailable(format!(
            "the port is open but gives no session: it has no quorum, is at maxClientCnxns, or {tls}"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heartbeat_counts_only_once_a_follower_must_have_reported_it() {
        let start = Instant::now();
        let at = |seconds: u64| start + Duration::from_secs(seconds);
        let mut heartbeats = Heartbeats { proven: start, unproven: VecDeque::new() };
        let mut beat =
            |sent, answered| heartbeats.record(at(sent), at(answered), Duration::from_secs(40));
        assert_eq!(
            [beat(6, 7), beat(12, 13), beat(18, 19), beat(22, 40)],
            [at(0), at(0), at(6), at(6)]
        );
        assert_eq!(beat(41, 42), at(18));
    }
}
