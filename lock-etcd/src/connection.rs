//! One connection to one member. etcd-client would spread requests over dead members too.

use etcd_client::{
    Channel, Client, ConnectOptions, KvClient, LeaseClient, LeaseKeepAliveStream, LeaseKeeper,
    ResponseHeader,
};
use lock_core::{
    Error, ErrorKind, Result,
    driver::support::{Crew, Host, Route, Target, wrap},
};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::transport::Endpoint;

use crate::{
    error::{classify, lease_gone, malformed},
    wakeups::Wakeups,
};

pub(crate) struct Connection {
    kv: KvClient,
    leases: LeaseClient,
    keeper: Mutex<Option<(LeaseKeeper, LeaseKeepAliveStream)>>,
    /// The Raft term at the time of connecting.
    term: u64,
    pub(crate) wakeups: Wakeups,
}

impl Connection {
    pub(crate) async fn dial(
        Route { target, crew, .. }: &Route,
        host: Host,
        severed: CancellationToken,
    ) -> Result<Self> {
        let executor = OnCrew { crew: crew.clone(), severed: severed.clone() };
        let channel = endpoint(target, &host)?.executor(executor).connect().await;
        let channel = channel.map_err(|error| wrap(ErrorKind::Unavailable, error))?;
        // Without `require_leader`, a member that is cut off keeps its watches open and silent.
        let mut options =
            ConnectOptions::default().with_require_leader(true).with_auto_token_refresh(true);
        if let Some(credentials) = &target.credentials {
            options = options.with_user(&credentials.user, &credentials.password);
        }
        let client =
            Client::from_channel(Channel::Tonic(channel), Some(options)).await.map_err(classify)?;
        let mut kv = client.kv_client().max_decoding_message_size(usize::MAX);
        // A linearizable read shows that the member is in a quorum, and that we may read here.
        let probe =
            kv.get(format!("{}/", target.settings.namespace), None).await.map_err(classify)?;
        Ok(Self {
            kv,
            leases: client.lease_client(),
            keeper: Mutex::new(None),
            term: probe.header().ok_or_else(malformed)?.raft_term(),
            wakeups: Wakeups::spawn(crew, client.watch_client(), severed),
        })
    }

    pub(crate) fn kv(&self) -> KvClient {
        self.kv.clone()
    }

    pub(crate) fn leases(&self) -> LeaseClient {
        self.leases.clone()
    }

    pub(crate) async fn keep_alive(&self, lease: i64) -> Result<()> {
        let mut keeper = self.keeper.lock().await;
        // Taken out, so that a reply that comes too late is never counted for a later request.
        let (mut requests, mut replies) = match keeper.take() {
            Some(stream) => stream,
            None => self.leases().keep_alive(lease).await.map_err(classify)?,
        };
        requests.keep_alive().await.map_err(classify)?;
        let reply = replies.message().await.map_err(classify)?.ok_or_else(malformed)?;
        *keeper = Some((requests, replies));
        if reply.ttl() <= 0 { Err(lease_gone()) } else { self.same_leader(reply.header()) }
    }

    /// A deposed leader goes on renewing leases for a while, and an election drops writes without
    /// a word. Both are handled by starting afresh whenever the term changes.
    pub(crate) fn same_leader(&self, header: Option<&ResponseHeader>) -> Result<()> {
        match header.ok_or_else(malformed)?.raft_term() == self.term {
            true => Ok(()),
            false => {
                Err(Error::new(ErrorKind::Unavailable, "the cluster has elected a new leader"))
            }
        }
    }
}

/// Runs the jobs of a gRPC channel for as long as its link lasts.
struct OnCrew {
    crew: Crew,
    severed: CancellationToken,
}

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for OnCrew {
    fn execute(&self, job: F) {
        self.crew.serve(&self.severed, job);
    }
}

fn endpoint(target: &Target, host: &Host) -> Result<Endpoint> {
    let invalid = |error| wrap(ErrorKind::InvalidInput, error);
    #[cfg(feature = "tls")]
    if let Some(tls) = &target.tls {
        use etcd_client::{Certificate, Identity, TlsOptions};
        let pems = tls.load()?;
        let mut options = match pems.ca {
            Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(ca)),
            None => TlsOptions::new().with_native_roots(),
        };
        if let Some((cert, key)) = pems.identity {
            options = options.identity(Identity::from_pem(cert, key));
        }
        let endpoint = Endpoint::from_shared(format!("https://{host}")).map_err(invalid)?;
        return endpoint.tls_config(options.domain_name(&host.name)).map_err(invalid);
    }
    target.refuse_tls()?;
    Endpoint::from_shared(format!("http://{host}")).map_err(invalid)
}
