//! Redis has no sessions. Each entry expires by itself, and a renewal extends them all.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::{join_all, try_join_all};
use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Driver, Entry, Place, Renewal, Roster, Session, Standing, Stored, Wake,
        support::{Link, Route, Scheme, Target, Timeouts},
    },
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    cluster::Cluster,
    connection::{Connection, query},
    error::malformed,
    node::{Answer, Context, Node},
    queue::{self, Caller, Found, Op, Verb},
    sentinel::Sentinels,
    wakeups::{Listener, POLL, Wakeups},
};

/// Keeps one call from blocking the server for more than a few milliseconds.
const RENEWALS_PER_CALL: usize = 250;

pub(crate) struct RedisDriver(pub(crate) Arc<Route>);

#[async_trait]
impl Driver for RedisDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let Target { scheme, settings, hosts, .. } = &self.0.target;
        let wakeups = Wakeups::new(&settings.namespace);
        let in_cluster = *scheme == Scheme::RedisCluster;
        let caller = Caller {
            namespace: settings.namespace.clone(),
            ttl: settings.ttl,
            channel: wakeups.channel.clone(),
            in_cluster,
        };
        let timeouts = Timeouts::new(settings, settings.ttl);
        let context = Arc::new(Context { route: self.0.clone(), timeouts, caller, wakeups });
        let topology = match hosts.first() {
            Some(host) if !in_cluster => {
                let sentinels =
                    (*scheme == Scheme::RedisSentinel).then(|| Sentinels::new(context.clone()));
                let node = Node::new(context.clone(), host.clone(), sentinels.clone());
                node.master.link().await?;
                if let Some(sentinels) = sentinels {
                    tokio::spawn(sentinels.follow(Arc::downgrade(&node.master)));
                }
                Topology::Single(node)
            }
            _ => Topology::Cluster(Cluster::discover(context.clone()).await?),
        };
        Ok(Arc::new(RedisSession { context, topology, doubtful: Mutex::default() }))
    }
}

enum Topology {
    Single(Arc<Node>),
    Cluster(Arc<Cluster>),
}

impl Topology {
    fn node(&self, name: &str) -> Result<Arc<Node>> {
        match self {
            Self::Single(node) => Ok(node.clone()),
            Self::Cluster(cluster) => cluster.node(name),
        }
    }

    fn nodes(&self) -> Vec<Arc<Node>> {
        match self {
            Self::Single(node) => vec![node.clone()],
            Self::Cluster(cluster) => cluster.nodes(),
        }
    }

    fn doubt(&self) {
        if let Self::Cluster(cluster) = self {
            cluster.doubt();
        }
    }
}

struct RedisSession {
    context: Arc<Context>,
    topology: Topology,
    /// Entries that have left, but whose `join` may land yet; and until when to look for them.
    /// One that lands even later expires, since nobody renews it.
    doubtful: Mutex<Vec<(Entry, Instant)>>,
}

impl RedisSession {
    fn namespace(&self) -> &str {
        &self.context.route.target.settings.namespace
    }

    async fn run(&self, op: Op) -> Result<Answer> {
        let answer = async { self.topology.node(op.name())?.run(op).await };
        answer.await.inspect_err(|_| self.topology.doubt())
    }

    async fn confirm(&self, link: &Link<Connection>, entry: &Entry) -> Result<()> {
        if self.context.route.target.replicas == 0 {
            return Ok(());
        }
        let key = queue::key(self.namespace(), entry.name());
        link.call(self.context.timeouts.patience, link.confirm(&key)).await?
    }

    async fn standing(
        &self,
        entry: &Entry,
        found: Found,
        listener: Listener,
        link: Arc<Link<Connection>>,
    ) -> Result<Standing> {
        let (sequence, look_again) = match found {
            Found::Gone => return Ok(Standing::Gone),
            Found::Held { .. } => {
                return self.confirm(&link, entry).await.map(|()| Standing::Granted);
            }
            Found::Waiting { sequence, look_again } => (sequence, look_again),
        };
        // The script publishes as it hands the key on, so its message is as good as its reply.
        // Only a check, though, has the replicas confirm the grant.
        let proof = Some(sequence).filter(|_| self.context.route.target.replicas == 0);
        let told = listener.wait(entry.name(), look_again);
        Ok(Standing::Blocked(Box::pin(async move {
            tokio::select! {
                biased;
                granted = told => if granted.is_some() && granted == proof { Wake::Granted } else { Wake::Check },
                () = link.severed() => Wake::Check,
                () = sleep(POLL), if !link.subscribed => Wake::Check,
            }
        })))
    }

    /// Extends the entries on one node, and says for each whether it exists.
    async fn renew_on(
        &self,
        node: &Node,
        entries: &[&(Entry, Option<Place>)],
    ) -> Result<Vec<Result<bool>>> {
        let patience = self.context.timeouts.patience;
        // A node's first dial may take longer, and the other nodes' entries cannot wait for it.
        let link = timeout(patience, node.master.link()).await;
        let link =
            link.map_err(|_| Error::new(ErrorKind::Unavailable, "a node does not answer"))??;
        let mut outcomes = Vec::with_capacity(entries.len());
        for entries in entries.chunks(RENEWALS_PER_CALL) {
            let granted: Vec<bool> = entries.iter().map(|(entry, _)| entry.is_granted()).collect();
            let ops: Vec<Op> =
                entries.iter().map(|(entry, _)| Op::on(entry, Verb::Renew, "")).collect();
            let replies = node.master.send(&link, patience, &ops).await?;
            outcomes.extend(entries.iter().zip(granted).zip(replies).map(
                |(((entry, place), granted), reply)| {
                    let found = Found::parse(&reply?)?;
                    match found {
                        // This makes up for a message that was lost.
                        Found::Held { .. } if !granted => {
                            self.context.wakeups.tell(entry.id(), None)
                        }
                        Found::Waiting { look_again, .. } => {
                            self.context.wakeups.reset_alarm(entry.name(), look_again)
                        }
                        _ => {}
                    }
                    Ok(place.is_none_or(|place| exists(found, place, granted)))
                },
            ));
        }
        match entries.first() {
            None => link.request(patience, query(link.redis(), &["PING"])).await?,
            // A holder counts on the replicas, but one that is gone is gone.
            Some((entry, _)) => {
                if let Err(error) = self.confirm(&link, entry).await {
                    let kept = outcomes.iter_mut().filter(|outcome| matches!(outcome, Ok(true)));
                    kept.for_each(|outcome| *outcome = Err(error.clone()));
                }
            }
        }
        Ok(outcomes)
    }

    async fn sweep(&self) {
        let entries = {
            let mut doubtful = self.doubtful.lock();
            doubtful.retain(|(_, until)| Instant::now() < *until);
            doubtful.shrink_to_fit();
            doubtful.clone()
        };
        let leaves =
            join_all(entries.iter().map(|(entry, _)| self.run(Op::on(entry, Verb::Leave, ""))));
        let _ = timeout(self.context.timeouts.patience / 4, leaves).await;
    }

    async fn names_on(&self, node: &Node, prefix: &str) -> Result<Vec<String>> {
        let link = node.master.link().await?;
        // Neither a namespace nor an escaped name has a character that means something here.
        let pattern = format!("*{}*", queue::key(self.namespace(), prefix));
        // For each name, whether its lock was seen, and not only its queue.
        let (mut cursor, mut names) = ("0".to_owned(), HashMap::<String, bool>::new());
        loop {
            let scan = ["SCAN", &cursor, "MATCH", &pattern, "COUNT", "5000"];
            let (next, keys): (String, Vec<Vec<u8>>) =
                link.request(self.context.timeouts.request, query(link.redis(), &scan)).await?;
            for key in keys.iter().filter_map(|key| str::from_utf8(key).ok()) {
                let Some(name) = queue::name_in(self.namespace(), key) else { continue };
                *names.entry(name.to_owned()).or_default() |= !key.starts_with('{');
            }
            if next == "0" {
                break;
            }
            cursor = next;
        }
        // A queue outlives its last entry if that expired.
        let in_use = names.into_iter().map(|(name, held)| async move {
            (held || self.read(&name).await.is_ok_and(|queue| !queue.is_empty())).then_some(name)
        });
        Ok(join_all(in_use).await.into_iter().flatten().collect())
    }

    async fn warnings_of(&self, node: &Node) -> Result<Vec<String>> {
        let link = node.master.link().await?;
        let mut warnings = Vec::new();
        if !link.subscribed {
            let namespace = self.namespace();
            warnings.push(format!(
                "this user may not use channels, so waiters poll; grant it &{namespace}:*"
            ));
        }
        let info = query::<String>(link.redis(), &["INFO", "memory"]).await.unwrap_or_default();
        let policy = info.lines().find_map(|line| line.strip_prefix("maxmemory_policy:"));
        if let Some(policy) = policy.filter(|policy| *policy != "noeviction") {
            warnings.push(format!(
                "maxmemory-policy is {policy:?}, so Redis may evict a held lock; use noeviction"
            ));
        }
        Ok(warnings)
    }
}

/// After a failover, a replica may still have as a waiter what its master had granted.
fn exists(found: Found, place: Place, granted: bool) -> bool {
    found.sequence() == Some(place.sequence) && (!granted || matches!(found, Found::Held { .. }))
}

#[async_trait]
impl Session for RedisSession {
    fn ttl(&self) -> Duration {
        self.context.timeouts.ttl
    }

    async fn warnings(&self) -> Vec<String> {
        let (nodes, patience) = (self.topology.nodes(), self.context.timeouts.patience);
        let asked = nodes.iter().map(|node| timeout(patience, self.warnings_of(node)));
        let mut warnings: Vec<_> =
            join_all(asked).await.into_iter().flatten().flatten().flatten().collect();
        warnings.sort();
        warnings.dedup();
        warnings
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        let listener = self.context.wakeups.listen(entry.id());
        let (reply, link) = self.run(Op::on(entry, Verb::Join, record)).await?;
        let found = Found::parse(&reply)?;
        let place = Place::new(found.sequence().ok_or_else(malformed)?);
        Ok((place, self.standing(entry, found, listener, link).await?))
    }

    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing> {
        let listener = self.context.wakeups.listen(entry.id());
        let (reply, link) = self.run(Op::on(entry, Verb::Renew, "")).await?;
        let found = Some(Found::parse(&reply)?).filter(|found| exists(*found, place, false));
        self.standing(entry, found.unwrap_or(Found::Gone), listener, link).await
    }

    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        let granted = entry.is_granted();
        let found = Found::parse(&self.run(Op::on(entry, Verb::Amend, record)).await?.0)?;
        if !granted && matches!(found, Found::Held { .. }) {
            self.context.wakeups.tell(entry.id(), None);
        }
        Ok(exists(found, place, granted))
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        let (reply, _) = self.run(Op::on(entry, Verb::Leave, "")).await?;
        if entry.in_doubt() {
            self.doubtful.lock().push((entry.clone(), Instant::now() + self.ttl() * 2));
        }
        queue::removed(&reply)
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        let mut renewal = Renewal::new(roster.taken_at());
        let mut shares: Vec<_> =
            self.topology.nodes().into_iter().map(|node| (node, Vec::new())).collect();
        for listed @ (entry, _) in roster.entries() {
            let node = self.topology.node(entry.name()).ok();
            match shares
                .iter_mut()
                .find(|(known, _)| node.as_ref().is_some_and(|node| Arc::ptr_eq(node, known)))
            {
                Some((_, entries)) => entries.push(listed),
                None => renewal.unconfirmed.push(entry.id()),
            }
        }
        let results =
            join_all(shares.iter().map(|(node, entries)| self.renew_on(node, entries))).await;
        for ((_, entries), result) in shares.iter().zip(&results) {
            for (index, (entry, _)) in entries.iter().enumerate() {
                match result.as_ref().ok().and_then(|outcomes| outcomes.get(index)) {
                    Some(Ok(true)) => {}
                    Some(Ok(false)) => renewal.gone.push(entry.id()),
                    _ => renewal.unconfirmed.push(entry.id()),
                }
            }
        }
        if !renewal.unconfirmed.is_empty() || results.iter().any(Result::is_err) {
            self.topology.doubt();
        }
        // One node that answers keeps the session, and with it the entries on that node.
        results.into_iter().reduce(Result::or).transpose()?;
        self.sweep().await;
        Ok(renewal)
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        queue::stored(self.run(Op::Read { name: name.to_owned() }).await?.0)
    }

    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool> {
        queue::removed(
            &self.run(Op::Evict { name: name.to_owned(), stored: stored.clone() }).await?.0,
        )
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let nodes = self.topology.nodes();
        let names = try_join_all(nodes.iter().map(|node| self.names_on(node, prefix))).await;
        Ok(names.inspect_err(|_| self.topology.doubt())?.concat())
    }

    async fn close(&self) -> Result<()> {
        Ok(())
    }
}
