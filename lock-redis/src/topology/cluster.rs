//! Which master of a Redis Cluster has which keys.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    slice,
    sync::{Arc, Weak},
    time::Duration,
};

use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Host,
        util::{Endpoint, Reconnector, spawn},
    },
};
use parking_lot::Mutex;
use redis::{Value, from_redis_value_ref};
use tokio::{sync::mpsc, time::sleep};

use super::node::Node;
use crate::{
    config::Config,
    socket::{self, Login, query},
    wakeups::Wakeups,
};

const BETWEEN_REFRESHES: Duration = Duration::from_millis(50);

type Layout = Vec<(RangeInclusive<u16>, Host)>;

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
        let owner = layout.iter().find(|(slots, _)| slots.contains(&slot));
        let node = owner.and_then(|(_, host)| nodes.get(host)).cloned();
        node.ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, format!("no node serves slot {slot}"))
        })
    }

    pub(super) fn nodes(&self) -> Vec<Arc<Node>> {
        self.map.lock().1.values().cloned().collect()
    }

    pub(super) fn refresh_soon(&self) {
        let _ = self.refresh_requests.try_send(());
    }

    /// Asks another node each time, so that one with an old view cannot mislead us for long.
    async fn refresh(&self) -> Result<()> {
        let mut hosts: Vec<Host> = self.map.lock().1.keys().cloned().collect();
        hosts.extend(self.config.hosts.iter().cloned());
        let any_node = Reconnector::new(&hosts, self.config.timeouts);
        let layout = Layout::clone(&*any_node.get(|endpoint| self.layout_at(endpoint)).await?);
        let (current, nodes) = &mut *self.map.lock();
        nodes.retain(|host, _| layout.iter().any(|(_, owner)| owner == host));
        for (_, host) in &layout {
            let new = || {
                Node::new(self.config.clone(), self.wakeups.clone(), slice::from_ref(host), None)
            };
            nodes.entry(host.clone()).or_insert_with(new);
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
            return Err(Error::new(ErrorKind::Unavailable, "the cluster has assigned no slots"));
        }
        Ok(layout)
    }
}

async fn refresh_on_request(cluster: Weak<Cluster>, mut requests: mpsc::Receiver<()>) {
    while let (Some(()), Some(cluster)) = (requests.recv().await, cluster.upgrade()) {
        // If it fails, so will the next operation, which asks for another.
        let _ = cluster.refresh().await;
        sleep(BETWEEN_REFRESHES).await;
    }
}

/// A node that does not know its own address leaves it empty.
fn parse_range(row: &Value, asked: &Host) -> Option<(RangeInclusive<u16>, Host)> {
    let [first, last, master, ..] = row.as_sequence()? else { return None };
    let [name, port, ..] = master.as_sequence()? else { return None };
    let name = from_redis_value_ref::<String>(name).ok().filter(|name| !name.is_empty());
    let host =
        Host::new(name.unwrap_or_else(|| asked.name.clone()), from_redis_value_ref(port).ok()?);
    Some((from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?, host))
}
