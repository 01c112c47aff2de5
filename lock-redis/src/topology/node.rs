//! One master: the connection to it, and whether it is still the master.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use lock_core::{
    Error, Result,
    driver::{
        Host,
        util::{Batcher, Link, Reconnector},
    },
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::sentinel::{Sentinels, Wait};
use crate::{
    config::{Config, Deployment},
    connection::Connection,
    protocol::{self, Answer, NamedOp},
    socket::{self, Login, info_field, query},
    wakeups::Wakeups,
};

pub(crate) struct Node {
    pub(crate) master: Arc<Master>,
    pub(crate) batcher: Batcher<NamedOp, Answer>,
}

impl Node {
    /// With `sentinels`, the host is whichever they name.
    pub(super) fn new(
        config: Arc<Config>,
        wakeups: Arc<Wakeups>,
        hosts: &[Host],
        sentinels: Option<Sentinels>,
    ) -> Arc<Self> {
        let reconnector = Arc::new(Reconnector::new(hosts, config.timeouts));
        let master = Arc::new(Master {
            has_majority: AtomicBool::new(!config.is_cluster() || !config.has_gate()),
            first_marker: Arc::default(),
            config,
            wakeups,
            sentinels,
            current: Mutex::new((None, reconnector)),
        });
        Arc::new(Self { batcher: protocol::batcher(master.clone()), master })
    }

    /// After a failover the old master may take writes for ten more seconds, so it is not enough to
    /// wait for an error.
    pub(super) async fn follow_sentinels(node: Weak<Self>) {
        while let Some(master) = node.upgrade().map(|node| node.master.clone()) {
            let link = master.reconnector().current();
            if let (Some(sentinels), Some(link)) = (&master.sentinels, link) {
                let _ = tokio::join!(
                    sentinels.confirm(link.endpoint(), Wait::Majority),
                    sentinels.reconnect()
                );
            }
            let pause = master.config.timeouts.renewal.min(Duration::from_secs(1));
            drop(master);
            sleep(pause).await;
        }
    }
}

pub(crate) struct Master {
    config: Arc<Config>,
    wakeups: Arc<Wakeups>,
    sentinels: Option<Sentinels>,
    /// The host that the Sentinels last named, and the way to it.
    current: Mutex<(Option<Host>, Arc<Reconnector<Connection>>)>,
    /// In a cluster, the number of the first marker whose slot it has.
    pub(super) first_marker: Arc<AtomicU32>,
    /// In a cluster, whether most masters took it for one of them when they were last asked.
    pub(super) has_majority: AtomicBool,
}

impl Master {
    pub(crate) async fn link(&self) -> Result<Arc<Link<Connection>>> {
        match self.reconnector().current() {
            Some(link) => Ok(link),
            None => Box::pin(self.connect()).await,
        }
    }

    async fn connect(&self) -> Result<Arc<Link<Connection>>> {
        let reconnector = match &self.sentinels {
            Some(sentinels) => self.reconnector_for(sentinels.master().await?.host),
            None => self.reconnector(),
        };
        let open = |endpoint| {
            Connection::open(
                self.config.clone(),
                self.wakeups.clone(),
                endpoint,
                self.first_marker.clone(),
            )
        };
        reconnector.get(open).await
    }

    pub(crate) fn current_link(&self) -> Option<Arc<Link<Connection>>> {
        self.reconnector().current()
    }

    fn reconnector(&self) -> Arc<Reconnector<Connection>> {
        self.current.lock().1.clone()
    }

    fn reconnector_for(&self, host: Host) -> Arc<Reconnector<Connection>> {
        let (named, reconnector) = &mut *self.current.lock();
        if named.as_ref() != Some(&host) {
            let mut timeouts = self.config.timeouts;
            // Guards depend on a replacement as on any reconnect.
            if named.is_some() {
                timeouts.request = timeouts.renewal;
            }
            *reconnector = Arc::new(Reconnector::new(std::slice::from_ref(&host), timeouts));
            *named = Some(host);
        }
        reconnector.clone()
    }

    /// With `replicas`, waits until a failover can no longer undo what the server has answered.
    pub(crate) async fn confirm(&self, link: &Link<Connection>, name: &str) -> Result<()> {
        if self.config.replicas == 0 {
            return Ok(());
        }
        // An old master may still find replicas to confirm, while another is being promoted.
        let replicated = link.call(self.config.timeouts.renewal, link.replicated(name));
        let (replicated, named) = tokio::join!(replicated, self.is_named(link, Wait::All));
        replicated?.and(named)
    }

    /// Fails unless the Sentinels, or else the URL, still lead to this master. Returns the last instant at
    /// which they are known to have, if that is before this call.
    pub(crate) async fn is_still_master(
        &self,
        link: &Link<Connection>,
        is_holding: bool,
    ) -> Result<Option<Instant>> {
        let info = link.recovery.info();
        // A proxy that speaks the protocol moves the connections that it has.
        if self.config.deployment != Deployment::Single
            || self.config.is_proxy()
            || !info.is_known()
        {
            return self.is_named(link, Wait::Majority).await.map(|()| None);
        }
        let dial = async {
            if link.is_direct && link.endpoint().is_only_address().await {
                return Ok(true);
            }
            let is_same = self.dial().await? == info.run_id();
            if !is_same {
                link.endpoint().close();
            }
            Ok(is_same)
        };
        link.redial.confirm(info.has_had_replica(), is_holding, Box::pin(dial)).await
    }

    /// Has the connection look for a loss of data, unless the server may not be the master yet.
    pub(crate) async fn look(&self) -> Result<()> {
        self.check_majority()?;
        let no_answer = || Error::unavailable("the master does not answer");
        let link = self.current_link().ok_or_else(no_answer)?;
        timeout(self.config.timeouts.renewal, link.recovery.look())
            .await
            .map_err(|_| no_answer())?
    }

    /// Fails if this is a cluster's master that may have been replaced.
    pub(crate) fn check_majority(&self) -> Result<()> {
        if self.has_majority.load(Relaxed) {
            return Ok(());
        }
        let message = "no majority of the cluster's masters confirms the one that has this name";
        Err(Error::unavailable(message))
    }

    /// The run id of the master that a new connection reaches.
    async fn dial(&self) -> Result<String> {
        let login = &Login::current(&self.config, 0).await?;
        let run_id = |endpoint| async move {
            let info: String = query(socket::open(&endpoint, login).await?, &["INFO"]).await?;
            if info_field(&info, "role") != Some("master") {
                return Err(Error::unavailable("it reaches a replica"));
            }
            Ok(info_field(&info, "run_id").unwrap_or_default().to_owned())
        };
        let reconnector = Reconnector::new(&self.config.hosts, self.config.timeouts);
        Ok(String::clone(&*reconnector.get(run_id).await?))
    }

    async fn is_named(&self, link: &Link<Connection>, wait: Wait) -> Result<()> {
        match &self.sentinels {
            Some(sentinels) => sentinels.confirm(link.endpoint(), wait).await,
            None => Ok(()),
        }
    }

    pub(crate) fn sentinel_warning(&self) -> Option<String> {
        self.sentinels.as_ref()?.warning()
    }
}
