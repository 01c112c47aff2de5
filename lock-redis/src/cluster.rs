//! Which master of a Redis Cluster has which keys.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    sync::{Arc, Weak},
    time::Duration,
};

use lock_core::{
    Error, ErrorKind, Result,
    driver::support::{Host, Hosts, Redial},
};
use parking_lot::Mutex;
use redis::{Value, from_redis_value_ref};
use tokio::{sync::mpsc, time::sleep};

use crate::{
    connection::{open, query},
    node::{Context, Node},
    queue,
};

const SLOTS: u16 = 16384;
const BETWEEN_REFRESHES: Duration = Duration::from_millis(50);

type Layout = Vec<(RangeInclusive<u16>, Host)>;

pub(crate) struct Cluster {
    context: Arc<Context>,
    map: Mutex<(Layout, HashMap<Host, Arc<Node>>)>,
    doubts: mpsc::Sender<()>,
}

impl Cluster {
    pub(crate) async fn discover(context: Arc<Context>) -> Result<Arc<Self>> {
        let (doubts, doubted) = mpsc::channel(1);
        let cluster = Arc::new(Self { context, map: Mutex::default(), doubts });
        cluster.refresh().await?;
        tokio::spawn(refresh_on_doubt(Arc::downgrade(&cluster), doubted));
        Ok(cluster)
    }

    /// An escaped name has no braces, so the whole key is hashed, as its helpers' tag is.
    pub(crate) fn node(&self, name: &str) -> Result<Arc<Node>> {
        let key = queue::key(&self.context.caller.namespace, name);
        let slot = crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS;
        let (layout, nodes) = &*self.map.lock();
        let owner = layout.iter().find(|(slots, _)| slots.contains(&slot));
        let node = owner.and_then(|(_, host)| nodes.get(host)).cloned();
        node.ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, format!("no node serves slot {slot}"))
        })
    }

    pub(crate) fn nodes(&self) -> Vec<Arc<Node>> {
        self.map.lock().1.values().cloned().collect()
    }

    /// Has the layout read again. A slot that moves and a master that dies both show as failures.
    pub(crate) fn doubt(&self) {
        let _ = self.doubts.try_send(());
    }

    /// Asks another node each time, so that one with an old view cannot mislead us for long.
    async fn refresh(&self) -> Result<()> {
        let (target, timeouts) = (&self.context.route.target, &self.context.timeouts);
        let mut hosts: Vec<Host> = self.map.lock().1.keys().cloned().collect();
        hosts.extend(target.hosts.iter().cloned());
        let ask = |host: Host, _| async move {
            let redis = open(target, target.credentials.as_ref(), &host).await?;
            let rows: Vec<Value> = query(redis, &["CLUSTER", "SLOTS"]).await?;
            let layout: Layout = rows.iter().filter_map(|row| parse_range(row, &host)).collect();
            match layout.is_empty() {
                true => {
                    Err(Error::new(ErrorKind::Unavailable, "the cluster has assigned no slots"))
                }
                false => Ok(layout),
            }
        };
        let layout = Layout::clone(&*Redial::new(*timeouts).get(&Hosts::new(hosts), ask).await?);
        let (current, nodes) = &mut *self.map.lock();
        nodes.retain(|host, _| layout.iter().any(|(_, owner)| owner == host));
        for (_, host) in &layout {
            nodes
                .entry(host.clone())
                .or_insert_with(|| Node::new(self.context.clone(), host.clone(), None));
        }
        *current = layout;
        Ok(())
    }
}

async fn refresh_on_doubt(cluster: Weak<Cluster>, mut doubted: mpsc::Receiver<()>) {
    while let (Some(()), Some(cluster)) = (doubted.recv().await, cluster.upgrade()) {
        // If it fails, so will the next request, which asks for another.
        let _ = cluster.refresh().await;
        sleep(BETWEEN_REFRESHES).await;
    }
}

/// A node that does not know its own address leaves it empty.
fn parse_range(row: &Value, asked: &Host) -> Option<(RangeInclusive<u16>, Host)> {
    let [first, last, master, ..] = row.as_sequence()? else { return None };
    let [name, port, ..] = master.as_sequence()? else { return None };
    let name = from_redis_value_ref::<String>(name).ok().filter(|name| !name.is_empty());
    let host = Host {
        name: name.unwrap_or_else(|| asked.name.clone()),
        port: from_redis_value_ref(port).ok()?,
    };
    Some((from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?, host))
}
