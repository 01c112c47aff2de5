//! One connection to one server.
//!
//! Left alone, zookeeper-client reconnects with a backoff that can outlast the session, and spins
//! without yielding if it finds the session overdue. So its task is run here, and stopped at the
//! first sign of trouble; the session then moves to a new connection.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::Poll,
    time::Duration,
};

use futures_util::FutureExt;
use lock_core::{
    Error, ErrorKind, Result,
    driver::support::{Host, Route, Target, wrap},
};
use parking_lot::Mutex;
use tokio::{net::TcpStream, time::Instant};
use tokio_util::sync::CancellationToken;
use zookeeper_client::{
    Client, Connector, Error as ZkError, MultiWriteError, SessionInfo, SessionState, StateWatcher,
};

use crate::error::classify;

pub(crate) struct Connection {
    /// Dropping the last client closes the session, so the running task shares this one: only
    /// [`Self::close`] may do that, never a dial that fails or is cancelled.
    client: Arc<Mutex<Option<Client>>>,
    heartbeats: Mutex<Heartbeats>,
    /// Kept until the last watcher has gone: the crate's watchers panic if they outlive the task.
    _task: Arc<CapturedTask>,
}

impl Connection {
    /// Opens a session, or resumes `session`.
    pub(crate) async fn dial(
        Route { target, crew, .. }: &Route,
        session: Option<SessionInfo>,
        host: Host,
        severed: CancellationToken,
    ) -> Result<Self> {
        let dialled = Instant::now();
        let mut connector = connector(target)?;
        if let Some(session) = session {
            connector = connector.with_session(session);
        }
        let scheme = if target.tls.is_some() { "tcp+tls" } else { "tcp" };
        let address = format!("{scheme}://{host}");
        let task = Arc::new(CapturedTask::default());
        let mut connecting = pin!(connector.connect(&address));
        let connected = poll_fn(|cx| {
            let _scope = spawns_core::enter(&*task);
            connecting.as_mut().poll(cx)
        });
        let client = match connected.await {
            Ok(client) => client,
            Err(ZkError::NoHosts | ZkError::Timeout) => return Err(diagnose(target, &host).await),
            Err(error) => return Err(classify(error)),
        };
        let shared = Arc::new(Mutex::new(Some(client.clone())));
        let running = run(task.clone(), client.state_watcher(), client.session_timeout());
        let kept = (severed.clone().drop_guard(), shared.clone());
        crew.serve(&severed, running.map(|()| drop(kept)));
        // After a write this server is known to be in a quorum, and to show all earlier writes.
        write_barrier(&client).await.map_err(classify)?;
        let heartbeats = Mutex::new(Heartbeats { proven: dialled, unproven: VecDeque::new() });
        Ok(Self { client: shared, heartbeats, _task: task })
    }

    pub(crate) fn client(&self) -> Result<Client> {
        self.client.lock().clone().ok_or_else(|| classify(ZkError::SessionExpired))
    }

    /// Has the session closed on the server, as soon as the requests under way have finished.
    pub(crate) fn close(&self) {
        self.client.lock().take();
    }

    /// Returns an instant at or after which the leader heard from the session.
    pub(crate) async fn heartbeat(&self, client: &Client) -> Result<Instant, ZkError> {
        let sent = Instant::now();
        write_barrier(client).await?;
        Ok(self.heartbeats.lock().record(sent, Instant::now(), client.session_timeout()))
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
async fn write_barrier(client: &Client) -> Result<(), ZkError> {
    let mut write = client.new_multi_writer();
    write.add_check_version("/", -1)?;
    match write.commit().await {
        // A refusal is committed like any other write.
        Ok(_) | Err(MultiWriteError::OperationFailed { source: ZkError::NoAuth, .. }) => Ok(()),
        Err(error) => Err(error.into()),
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

fn connector(target: &Target) -> Result<Connector> {
    let mut connector =
        Client::connector().with_session_timeout(target.settings.ttl).with_fail_eagerly();
    if let Some(credentials) = &target.credentials {
        let digest = format!("{}:{}", credentials.user, credentials.password);
        connector = connector.with_auth("digest", digest.as_bytes());
    }
    #[cfg(feature = "tls")]
    if let Some(tls) = &target.tls {
        let invalid = |error| wrap(ErrorKind::InvalidInput, error);
        let pems = tls.load()?;
        let ca = pems.ca.ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, "TLS on ZooKeeper needs ca=FILE in the URL")
        })?;
        let mut options = zookeeper_client::TlsOptions::new().with_pem_ca(&ca).map_err(invalid)?;
        if let Some((cert, key)) = pems.identity {
            options = options.with_pem_identity(&cert, &key).map_err(invalid)?;
        }
        connector = connector.with_tls(options);
    }
    Ok(connector)
}

/// Finds out why connecting failed, which the crate does not tell.
async fn diagnose(target: &Target, host: &Host) -> Error {
    let tls = if target.tls.is_some() {
        "the certificates or the host name do not match"
    } else {
        "it wants TLS"
    };
    match TcpStream::connect((&*host.name, host.port)).await {
        Err(error) => wrap(ErrorKind::Unavailable, error),
        Ok(_) => Error::new(
            ErrorKind::Unavailable,
            format!(
                "the port is open but gives no session: it has no quorum, is at maxClientCnxns, or {tls}"
            ),
        ),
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
