//! A session, of which the server knows only the entries. Each expires by itself, and a renewal extends them all.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::{join_all, try_join_all};
use lock_core::{
    Error, Result,
    driver::{Driver, Entry, Op, Pause, Queue, Renewal, Session},
};
use tokio::time::{Instant, timeout};

use crate::{
    config::Config,
    protocol::{self, Found},
    queue::RedisQueue,
    read::read,
    rights,
    socket::query,
    topology::{Masters, Node},
    wakeups::Wakeups,
    warnings,
};

pub(crate) struct RedisDriver(pub(crate) Arc<Config>);

#[async_trait]
impl Driver for RedisDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let (config, wakeups) = (self.0.clone(), Wakeups::new(self.0.keys.new_channel()));
        let masters = Masters::connect(config.clone(), wakeups.clone()).await?;
        Ok(Arc::new(RedisSession { config, wakeups, masters }))
    }

    fn can_keep(&self) -> bool {
        true
    }
}

pub(crate) struct RedisSession {
    pub(crate) config: Arc<Config>,
    pub(crate) wakeups: Arc<Wakeups>,
    pub(crate) masters: Masters,
}

/// What a renewal has found on one node.
struct Renewed {
    /// As in [`Renewal`].
    proven: Option<Instant>,
    /// For each entry, whether it exists.
    exist: Vec<Result<bool>>,
}

#[async_trait]
impl Session for RedisSession {
    fn ttl(&self) -> Duration {
        self.config.timeouts.ttl
    }

    fn queue(self: Arc<Self>, name: Arc<str>) -> Box<dyn Queue> {
        Box::new(RedisQueue::new(self, name))
    }

    async fn renew(&self, entries: &[Entry]) -> Result<Renewal> {
        let (nodes, mut renewal) = (self.masters.all(), Renewal::default());
        let mut shares = vec![Vec::new(); nodes.len()];
        for entry in entries {
            let own = self.partition(&entry.name);
            match nodes.iter().position(|node| node_id(node) == own) {
                Some(index) => shares[index].push(entry),
                None => renewal.unconfirmed.push(entry.id),
            }
        }
        let renewals = nodes.iter().zip(&shares).map(|(node, share)| self.renew_on(node, share));
        let (results, ()) = tokio::join!(join_all(renewals), self.masters.survey());
        let mut node_failures = Vec::new();
        for ((node, share), result) in nodes.iter().zip(&shares).zip(results) {
            let result = result.and_then(|renewed| node.master.check_majority().map(|()| renewed));
            let Renewed { proven, exist } = result.unwrap_or_else(|error| {
                node_failures.push(error.clone());
                Renewed { proven: None, exist: vec![Err(error); share.len()] }
            });
            renewal.proven = renewal.proven.into_iter().chain(proven).min();
            let mut exist = exist.into_iter();
            for entry in share {
                match exist.next() {
                    Some(Ok(true)) => {}
                    Some(Ok(false)) => renewal.gone.push(entry.id),
                    unconfirmed => {
                        renewal.failure = renewal.failure.or(unconfirmed.and_then(Result::err));
                        renewal.unconfirmed.push(entry.id);
                    }
                }
            }
        }
        if !renewal.unconfirmed.is_empty() || !node_failures.is_empty() {
            self.masters.refresh_soon();
        }
        // One node that answers keeps the session, and with it the entries on that node.
        let have_all_failed = node_failures.len() == nodes.len();
        node_failures.pop().filter(|_| have_all_failed).map_or(Ok(renewal), Err)
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let nodes = self.masters.all();
        let names = try_join_all(nodes.iter().map(|node| self.names_on(node, prefix))).await;
        Ok(names.inspect_err(|_| self.masters.refresh_soon())?.concat())
    }

    async fn close(&self) -> Result<()> {
        Ok(())
    }

    async fn warnings(&self) -> Vec<String> {
        warnings::find(&self.config, &self.masters.all()).await
    }

    async fn missing_rights(&self) -> Result<Vec<String>> {
        rights::missing(&self.config, &*self.masters.of(rights::NAME)?.master.link().await?).await
    }

    fn partition(&self, name: &str) -> u64 {
        self.masters.of(name).map_or(0, |node| node_id(&node))
    }

    fn pause(&self) -> Option<Pause> {
        let nodes = self.masters.all();
        let pauses = nodes.iter().filter_map(|node| node.master.current_link()?.recovery.pause());
        pauses.max_by_key(|pause| pause.until)
    }

    async fn needs_renewal(&self) {
        self.wakeups.needs_renewal().await;
    }
}

impl RedisSession {
    /// Fails if the server of `name` cannot be trusted with a keep of this length.
    pub(crate) async fn check_keep(&self, name: &str, duration: Duration) -> Result<()> {
        if duration <= self.ttl() || self.config.allows_data_loss() {
            return Ok(());
        }
        let link = self.masters.of(name)?.master.link().await?;
        if link.recovery.info().check_keep().is_err() {
            // It may have been configured since the last renewal.
            link.call(self.config.timeouts.request, link.recovery.look()).await??;
        }
        link.recovery.info().check_keep()
    }

    /// Passes what a renewal or an update has found on to a waiter, and says whether the entry exists.
    pub(crate) fn note_found(&self, entry: &Entry, found: Found) -> bool {
        match found {
            // This makes up for a message that was lost.
            Found::Held(_) if !entry.is_granted => self.wakeups.tell(entry.id, None),
            Found::Waiting { look_again, .. } => self.wakeups.set_alarm(entry.id, look_again),
            _ => {}
        }
        entry.position.is_none() || found.of(entry) != Found::Gone
    }

    /// Extends the entries on one node.
    async fn renew_on(&self, node: &Node, entries: &[&Entry]) -> Result<Renewed> {
        let (master, limit) = (&node.master, self.config.timeouts.renewal);
        // A node's first connection may take longer, and the other nodes' entries cannot wait for it.
        let link = timeout(limit * 2, master.link()).await;
        let link = link.map_err(|_| Error::unavailable("a node does not answer"))??;
        let check = |entry: &&Entry| (entry.name.clone(), Op::Check(Entry::clone(entry)));
        let checks: Vec<_> = entries.iter().map(check).collect();
        let extend = async {
            if checks.is_empty() {
                Ok(Vec::new())
            } else {
                protocol::send(&link, limit, &checks).await
            }
        };
        let (clock, replies, proven) = tokio::join!(
            biased;
            link.request(limit, link.read_clock()),
            extend,
            master.is_still_master(&link, entries.iter().any(|entry| entry.is_granted)),
        );
        let proven = clock.and(proven)?;
        let exists = |(entry, reply): (&&Entry, Result<_>)| {
            Ok(self.note_found(entry, Found::parse(&reply?)?))
        };
        let mut exist: Vec<_> = entries.iter().zip(replies?).map(exists).collect();
        if let Some(entry) = entries.first()
            && let Err(error) = master.confirm(&link, &entry.name).await
        {
            // A holder counts on the replicas, but one that is gone is gone.
            for exists in exist.iter_mut().filter(|exists| matches!(exists, Ok(true))) {
                *exists = Err(error.clone());
            }
        }
        Ok(Renewed { proven, exist })
    }

    async fn names_on(&self, node: &Node, prefix: &str) -> Result<Vec<String>> {
        let (link, keys) = (node.master.link().await?, &self.config.keys);
        let pattern = keys.pattern(prefix);
        // For each name, whether its lock was seen, and not only its queue.
        let (mut cursor, mut names) = ("0".to_owned(), HashMap::<String, bool>::new());
        loop {
            let scan = ["SCAN", &cursor, "MATCH", &pattern, "COUNT", "5000"];
            let (next, found): (String, Vec<Vec<u8>>) =
                link.request(self.config.timeouts.request, query(link.redis(), &scan)).await?;
            for key in found.iter().filter_map(|key| str::from_utf8(key).ok()) {
                if let Some(name) = keys.name_of_lock(key) {
                    names.insert(name.to_owned(), true);
                } else if let Some(name) = keys.name_of_queue(key) {
                    names.entry(name.to_owned()).or_insert(false);
                }
            }
            if next == "0" {
                break;
            }
            cursor = next;
        }
        // A queue outlives its last entry if that expired.
        let in_use = names.into_iter().map(|(name, held)| async move {
            (held || read(self, &name.as_str().into()).await.is_ok_and(|queue| !queue.is_empty()))
                .then_some(name)
        });
        Ok(join_all(in_use).await.into_iter().flatten().collect())
    }
}

/// Tells a node from the others, for as long as it is in use.
fn node_id(node: &Arc<Node>) -> u64 {
    Arc::as_ptr(node).addr() as u64
}
