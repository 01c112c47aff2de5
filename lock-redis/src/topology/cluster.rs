//! Which master of a Redis Cluster has which keys.

use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
    slice,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use lock_core::{
    Error, Result,
    driver::{
        Host,
        util::{Endpoint, Reconnector, spawn},
    },
};
use parking_lot::Mutex;
use redis::{Value, from_redis_value_ref};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::node::Node;
use crate::{
    config::Config,
    keys::GATE,
    socket::{self, Login, query},
    wakeups::Wakeups,
};

const BETWEEN_REFRESHES: Duration = Duration::from_millis(50);

/// With so many markers to choose from, a master with a single slot is likely to have one.
const MARKERS: u32 = 1 << 17;

type Layout = Vec<Range>;

#[derive(Clone)]
struct Range {
    slots: RangeInclusive<u16>,
    master: Host,
    /// The master's node id. Unlike its address, that is the same in every node's view.
    id: String,
}

pub(crate) struct Cluster {
    config: Arc<Config>,
    wakeups: Arc<Wakeups>,
    map: Mutex<(Layout, HashMap<Host, Arc<Node>>)>,
    refresh_requests: mpsc::Sender<()>,
}

impl Cluster {
    pub(super) async fn discover(config: Arc<Config>, wakeups: Arc<Wakeups>) -> Result<Arc<Self>> {
        let (refresh_requests, requests) = mpsc::channel(1);
        let cluster = Arc::new(Self { config, wakeups, map: Mutex::default(), refresh_requests });
        cluster.refresh().await?;
        spawn(refresh_on_request(Arc::downgrade(&cluster), requests));
        Ok(cluster)
    }

    pub(super) fn node(&self, name: &str) -> Result<Arc<Node>> {
        let slot = self.config.keys.slot(name);
        let (layout, nodes) = &*self.map.lock();
        let owner = layout.iter().find(|range| range.slots.contains(&slot));
        let node = owner.and_then(|range| nodes.get(&range.master)).cloned();
        node.ok_or_else(|| Error::unavailable(format!("no node serves slot {slot}")))
    }

    pub(super) fn nodes(&self) -> Vec<Arc<Node>> {
        self.map.lock().1.values().cloned().collect()
    }

    pub(super) fn refresh_soon(&self) {
        let _ = self.refresh_requests.try_send(());
    }

    /// Asks the masters who the masters are, and notes which of them a majority names. After a takeover,
    /// a master that is cut off goes on serving for as long as `cluster-node-timeout`.
    pub(super) async fn poll(&self) {
        if !self.config.has_gate() {
            return;
        }
        let masters: HashMap<String, Arc<Node>> = {
            let (layout, nodes) = &*self.map.lock();
            let with_node =
                |range: &Range| Some((range.id.clone(), nodes.get(&range.master)?.clone()));
            layout.iter().filter_map(with_node).collect()
        };
        let limit = self.config.timeouts.renewal * 2;
        let ask = |node| timeout(limit, view_of(node));
        let mut views: FuturesUnordered<_> = masters.values().cloned().map(ask).collect();
        let mut votes = HashMap::<String, usize>::new();
        let has_majority = |votes: &HashMap<String, usize>, id| {
            votes.get(id).is_some_and(|count| count * 2 > masters.len())
        };
        while !masters.keys().all(|id| has_majority(&votes, id))
            && let Some(view) = views.next().await
        {
            let Ok(Ok(view)) = view else { continue };
            // All clients of a master must use the same marker, and that depends on its slots.
            if owners(&view) != owners(&self.map.lock().0) {
                self.refresh_soon();
            }
            for id in view.into_iter().map(|range| range.id).collect::<HashSet<_>>() {
                *votes.entry(id).or_default() += 1;
            }
        }
        for (id, node) in &masters {
            node.master.has_majority.store(has_majority(&votes, id), Relaxed);
        }
    }

    /// Asks another node each time, so that one with an old view cannot mislead us for long.
    async fn refresh(&self) -> Result<()> {
        let mut hosts: Vec<Host> = self.map.lock().1.keys().cloned().collect();
        hosts.extend(self.config.hosts.iter().cloned());
        let any_node = Reconnector::new(&hosts, self.config.timeouts);
        let layout = Layout::clone(&*any_node.get(|endpoint| self.layout_at(endpoint)).await?);
        let (current, nodes) = &mut *self.map.lock();
        nodes.retain(|host, _| layout.iter().any(|range| range.master == *host));
        for host in layout.iter().map(|range| &range.master).collect::<HashSet<_>>() {
            let new = || {
                Node::new(self.config.clone(), self.wakeups.clone(), slice::from_ref(host), None)
            };
            let has_slot = |number: &u32| {
                let slot = self.config.keys.slot(&format!("{GATE}{number}"));
                layout.iter().any(|range| range.master == *host && range.slots.contains(&slot))
            };
            // A new master grants nothing before a renewal has found its majority.
            if !current.is_empty() && !nodes.contains_key(host) {
                self.wakeups.ask_for_renewal();
            }
            let node = nodes.entry(host.clone()).or_insert_with(new);
            node.master.first_marker.store((0..MARKERS).find(has_slot).unwrap_or(0), Relaxed);
        }
        *current = layout;
        Ok(())
    }

    async fn layout_at(&self, endpoint: Endpoint) -> Result<Layout> {
        let redis = socket::open(&endpoint, &Login::current(&self.config, 0).await?).await?;
        let rows: Vec<Value> = query(redis, &["CLUSTER", "SLOTS"]).await?;
        let layout: Layout =
            rows.iter().filter_map(|row| parse_range(row, endpoint.host())).collect();
        if layout.is_empty() {
            return Err(Error::unavailable("the cluster has assigned no slots"));
        }
        Ok(layout)
    }
}

async fn view_of(node: Arc<Node>) -> Result<Layout> {
    let link = node.master.link().await?;
    let rows: Vec<Value> = query(link.redis(), &["CLUSTER", "SLOTS"]).await?;
    Ok(rows.iter().filter_map(|row| parse_range(row, link.endpoint().host())).collect())
}

fn owners(layout: &Layout) -> HashSet<(&RangeInclusive<u16>, &str)> {
    layout.iter().map(|range| (&range.slots, &*range.id)).collect()
}

async fn refresh_on_request(cluster: Weak<Cluster>, mut requests: mpsc::Receiver<()>) {
    while let (Some(()), Some(cluster)) = (requests.recv().await, cluster.upgrade()) {
        // If it fails, so will the next operation, which asks for another.
        let _ = cluster.refresh().await;
        sleep(BETWEEN_REFRESHES).await;
    }
}

/// A node that does not know its own address leaves it empty.
fn parse_range(row: &Value, asked: &Host) -> Option<Range> {
    let [first, last, master, ..] = row.as_sequence()? else { return None };
    let [name, port, id, ..] = master.as_sequence()? else { return None };
    let name = from_redis_value_ref::<String>(name).ok().filter(|name| !name.is_empty());
    let host =
        Host::new(name.unwrap_or_else(|| asked.name.clone()), from_redis_value_ref(port).ok()?);
    let slots = from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?;
    Some(Range { slots, master: host, id: from_redis_value_ref(id).ok()? })
}
