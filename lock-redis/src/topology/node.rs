//! One master, and the batches of operations that go to it.

use std::{
    pin::pin,
    sync::{Arc, Weak},
    time::Duration,
};

use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Host,
        util::{Batcher, Link, Reconnector},
    },
};
use parking_lot::Mutex;
use redis::Value;
use tokio::time::sleep;

use super::sentinel::{Sentinels, Wait};
use crate::{
    config::Config, connection::Connection, error::is_refusal, protocol::Op, wakeups::Wakeups,
};

/// Several small batches let the server run one while the client works on the replies to another.
const BATCHES_IN_FLIGHT: usize = 8;
const OPS_PER_BATCH: usize = 128;
/// Keeps one call from blocking the server for more than a few milliseconds.
const OPS_PER_CALL: usize = 250;

/// A reply, and the link on which the wake-ups that follow from it arrive.
pub(crate) type Answer = (Value, Arc<Link<Connection>>);

pub(crate) struct Node {
    pub(crate) master: Arc<Master>,
    batcher: Batcher<Op, Answer>,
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
            config,
            wakeups,
            sentinels,
            current: Mutex::new((None, reconnector)),
        });
        let sender = master.clone();
        let send = move |ops: Vec<Op>| {
            let master = sender.clone();
            async move {
                let link = master.link().await?;
                let replies = master.send(&link, master.config.timeouts.request, &ops).await?;
                Ok(replies.into_iter().map(|reply| Ok((reply?, link.clone()))).collect())
            }
        };
        Arc::new(Self { master, batcher: Batcher::spawn(BATCHES_IN_FLIGHT, OPS_PER_BATCH, send) })
    }

    pub(crate) async fn run(&self, op: Op) -> Result<Answer> {
        self.batcher.call(op).await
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
}

impl Master {
    pub(crate) async fn link(&self) -> Result<Arc<Link<Connection>>> {
        match self.reconnector().current() {
            Some(link) => Ok(link),
            None => Box::pin(self.connect()).await,
        }
    }

    async fn connect(&self) -> Result<Arc<Link<Connection>>> {
        let mut failed_over = None;
        let reconnector = match &self.sentinels {
            Some(sentinels) => {
                let named = sentinels.master().await?;
                failed_over = Some(named.epoch > 0);
                self.reconnector_for(named.host)
            }
            None => self.reconnector(),
        };
        let open = |endpoint| {
            Connection::open(self.config.clone(), self.wakeups.clone(), endpoint, failed_over)
        };
        reconnector.get(open).await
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

    /// Sends `ops` at once, ahead of any that wait for a batch, and in one round trip.
    pub(crate) async fn send(
        &self,
        link: &Link<Connection>,
        limit: Duration,
        ops: &[Op],
    ) -> Result<Vec<Result<Value>>> {
        let is_cluster = self.config.is_cluster();
        let replies = if ops.len() <= OPS_PER_CALL {
            link.request(limit, pin!(link.run(ops))).await?
        } else {
            let calls: Vec<_> = ops.chunks(OPS_PER_CALL).map(|ops| link.run(ops)).collect();
            let replies =
                link.call_all(limit, calls).await?.into_iter().collect::<Result<Vec<_>>>();
            link.close_if_unavailable(replies)?.into_iter().flatten().collect()
        };
        // A demoted master refuses writes for as long as we stay connected to it. In a cluster, a
        // slot that moves is no reason to disturb the others.
        let must_reconnect = |error: &Error| {
            error.kind() == ErrorKind::Unavailable
                && !is_refusal(error)
                && (!is_cluster || error.to_string().contains("NEWMASTER"))
        };
        if replies.iter().any(|reply| reply.as_ref().is_err_and(must_reconnect)) {
            link.endpoint().close();
        }
        Ok(replies)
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

    /// Fails unless the Sentinels, if there are any, still name this master.
    pub(crate) async fn is_still_master(&self, link: &Link<Connection>) -> Result<()> {
        self.is_named(link, Wait::Majority).await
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
