//! One connection to one member. etcd-client would spread requests over dead members too.

use std::{collections::HashMap, sync::Arc, time::Duration};

use etcd_client::{
    Channel, Client, ConnectOptions, KvClient, LeaseClient, LeaseKeepAliveStream, LeaseKeeper,
    MaintenanceClient, WatchClient, WatchOptions,
};
use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Credentials,
        util::{Endpoint, Link, Reconnector, Timeouts},
    },
};
use parking_lot::Mutex;
use tonic::transport;

use crate::{
    config::Config,
    error::{classify, classify_at_login, lease_gone, malformed},
    watches::Watches,
};

/// Whichever member answers.
pub(crate) struct Server {
    config: Arc<Config>,
    reconnector: Reconnector<Connection>,
}

impl Server {
    pub(crate) fn new(config: Arc<Config>) -> Self {
        let timeouts = Timeouts::new(&config.settings, config.settings.ttl);
        Self { reconnector: Reconnector::new(&config.hosts, timeouts), config }
    }

    pub(crate) fn timeouts(&self) -> Timeouts {
        self.reconnector.timeouts()
    }

    pub(crate) fn set_ttl(&self, ttl: Duration) {
        self.reconnector.set_timeouts(Timeouts::new(&self.config.settings, ttl));
    }

    pub(crate) async fn link(&self) -> Result<Arc<Link<Connection>>> {
        self.reconnector.get(|endpoint| Connection::open(&self.config, endpoint)).await
    }

    pub(crate) async fn request<T, F>(
        &self,
        request: impl FnOnce(Arc<Link<Connection>>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let link = self.link().await?;
        link.request(self.timeouts().request, request(link.clone())).await
    }
}

type KeepAliveStream = (LeaseKeeper, LeaseKeepAliveStream);

pub(crate) struct Connection {
    kv: KvClient,
    client: Client,
    keep_alives: Mutex<HashMap<i64, KeepAliveStream>>,
    /// The Raft term at the time of connecting.
    pub(crate) term: u64,
    pub(crate) watches: Watches,
}

impl Connection {
    async fn open(config: &Config, endpoint: Endpoint) -> Result<Self> {
        let (client, is_early) = log_in(config, connect(config, &endpoint).await?).await?;
        let mut kv = client.kv_client().max_decoding_message_size(usize::MAX);
        // A linearizable read shows that the member is in a quorum, and that we may read here.
        let (probe, is_proxy) = tokio::join!(
            kv.get(&*config.root, None),
            is_grpc_proxy(client.watch_client(), &config.root)
        );
        // If authentication has been switched on just now, the next attempt logs in.
        let probe = probe.map_err(if is_early { classify } else { classify_at_login })?;
        if is_proxy? {
            let message = "this is an `etcd grpc-proxy`, whose answers do not prove that a lease was \
                           renewed; connect to the members, or through `etcd gateway`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let watches =
            Watches::spawn(client.watch_client().max_decoding_message_size(usize::MAX), endpoint);
        Ok(Self {
            watches,
            kv,
            client,
            keep_alives: Mutex::default(),
            term: probe.header().ok_or_else(malformed)?.raft_term(),
        })
    }

    pub(crate) fn kv(&self) -> KvClient {
        self.kv.clone()
    }

    pub(crate) fn leases(&self) -> LeaseClient {
        self.client.lease_client()
    }

    pub(crate) fn maintenance(&self) -> MaintenanceClient {
        self.client.maintenance_client()
    }

    /// For a stream of its own.
    pub(crate) fn watch_client(&self) -> WatchClient {
        self.client.watch_client().max_decoding_message_size(usize::MAX)
    }

    async fn keep_one_alive(
        &self,
        lease: i64,
        stream: Option<KeepAliveStream>,
    ) -> Result<KeepAliveStream> {
        let Some((mut requests, mut replies)) = stream else {
            // Opening a stream renews the lease, and fails if that is gone.
            return self.leases().keep_alive(lease).await.map_err(classify);
        };
        requests.keep_alive().await.map_err(classify)?;
        let reply = replies.message().await.map_err(classify)?.ok_or_else(malformed)?;
        if reply.ttl() <= 0 { Err(lease_gone()) } else { Ok((requests, replies)) }
    }
}

/// Also returns whether the server takes no credentials yet, though there are some.
async fn log_in(config: &Config, channel: transport::Channel) -> Result<(Client, bool)> {
    // Without `require_leader`, a member that is cut off keeps its watches open and silent.
    let anonymous =
        ConnectOptions::default().with_require_leader(true).with_auto_token_refresh(true);
    let connect = |options| Client::from_channel(Channel::Tonic(channel.clone()), Some(options));
    let credentials = config.url.current_credentials().await?;
    if let Some(Credentials { user, password, .. }) = &credentials {
        match connect(anonymous.clone().with_user(user, password)).await {
            Err(error) if error.to_string().contains("authentication is not enabled") => {}
            connected => return Ok((connected.map_err(classify_at_login)?, false)),
        }
    }
    Ok((connect(anonymous).await.map_err(classify)?, credentials.is_some()))
}

/// The proxy keeps leases alive by itself, and answers on a timer of its own. It also refuses a watch
/// on an empty range by itself, without the header that every member's answer has.
async fn is_grpc_proxy(mut watches: WatchClient, key: &str) -> Result<bool> {
    let mut stream =
        watches.watch(key, Some(WatchOptions::new().with_range(key))).await.map_err(classify)?;
    let answer = stream.message().await.map_err(classify)?.ok_or_else(malformed)?;
    Ok(answer.header().is_none_or(|header| header.cluster_id() == 0))
}

pub(crate) async fn keep_alive(
    link: &Link<Connection>,
    limit: Duration,
    leases: &[i64],
) -> Result<()> {
    // Taken out, so that a reply that comes too late is never counted for a later request.
    let mut streams = std::mem::take(&mut *link.keep_alives.lock());
    let requests: Vec<_> =
        leases.iter().map(|id| link.keep_one_alive(*id, streams.remove(id))).collect();
    for (id, stream) in leases.iter().zip(link.call_all(limit, requests).await?) {
        link.keep_alives.lock().insert(*id, link.close_if_unavailable(stream)?);
    }
    Ok(())
}

/// Runs the jobs of a gRPC channel for as long as its connection is open.
struct OnEndpoint(Endpoint);

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for OnEndpoint {
    fn execute(&self, job: F) {
        self.0.spawn(job);
    }
}

async fn connect(config: &Config, endpoint: &Endpoint) -> Result<transport::Channel> {
    let uri = |text| {
        let parsed = transport::Endpoint::from_shared(text);
        parsed.map_err(|error| Error::from_cause(ErrorKind::InvalidInput, error))
    };
    // The connection goes to one address, and its requests name the host.
    let scheme = if config.url.tls().is_some() { "https" } else { "http" };
    let origin = uri(format!("{scheme}://{}", endpoint.host()))?.uri().clone();
    let plain = uri(format!("http://{}", endpoint.address()))?;
    let plain = plain.origin(origin).executor(OnEndpoint(endpoint.clone()));
    let connected = match config.url.tls() {
        #[cfg(feature = "tls")]
        Some(tls) => {
            let socket = tokio::net::TcpStream::connect(endpoint.address()).await;
            let socket = socket.and_then(|socket| socket.set_nodelay(true).map(|()| socket));
            let socket =
                socket.map_err(|error| Error::from_cause(ErrorKind::Unavailable, error))?;
            let mut stream = Some(tls.connect(endpoint.host(), socket, &["h2"]).await?);
            // The channel cannot reconnect by itself. The next request gets a new one.
            let once = move |_| {
                let stream = stream.take().map(hyper_util::rt::TokioIo::new);
                std::future::ready(stream.ok_or("the connection was lost"))
            };
            plain.connect_with_connector(tower::service_fn(once)).await
        }
        _ => plain.connect().await,
    };
    connected.map_err(|error| Error::from_cause(ErrorKind::Unavailable, error))
}
