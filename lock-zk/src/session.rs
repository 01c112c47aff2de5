//! A ZooKeeper session, which moves from connection to connection.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use async_trait::async_trait;
use lock_core::{
    Result,
    driver::{
        Driver, Entry, Queue, Renewal, Session,
        util::{Batcher, Link},
    },
};

use crate::{
    config::Config,
    connection::{Connection, Server},
    containers::Containers,
    error::classify,
    joins::{Join, Joined},
    listing::Child,
    protocol::{self, OPS_PER_MULTI},
    queue::ZkQueue,
    sweep::Sweeper,
    tree::Tree,
};

/// Batches of creates under way at once, and as many of deletes.
const BATCHES_IN_FLIGHT: usize = 4;

pub(crate) struct ZkDriver(pub(crate) Arc<Config>);

#[async_trait]
impl Driver for ZkDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let (server, tree) = (Arc::new(Server::new(self.0.clone())), Arc::new(Tree::new(&self.0)));
        let entered = &tree;
        server.request(|zk, _| async move { entered.enter(&zk).await }).await?;
        let (for_joins, for_leaves) = ((server.clone(), tree.clone()), server.clone());
        let create = move |joins| create(for_joins.clone(), joins);
        let delete = move |paths| delete(for_leaves.clone(), paths);
        Ok(Arc::new(ZkSession {
            joins: Batcher::spawn(BATCHES_IN_FLIGHT, OPS_PER_MULTI, create),
            leaves: Batcher::spawn(BATCHES_IN_FLIGHT, OPS_PER_MULTI, delete),
            containers: Containers::new(server.clone()),
            sweeper: Sweeper::new(server.clone(), tree.clone()),
            path_bytes: AtomicUsize::new(0),
            server,
            tree,
        }))
    }

    fn can_keep(&self) -> bool {
        true
    }
}

async fn create(
    (server, tree): (Arc<Server>, Arc<Tree>),
    joins: Vec<Join>,
) -> Result<Vec<Result<Joined>>> {
    let create = |zk, link: Arc<Link<Connection>>| async move {
        let joined = tree.create_all(&zk, &joins).await?.into_iter();
        Ok(joined.map(|joined| link.close_if_unavailable(joined.map_err(classify))).collect())
    };
    server.request(create).await
}

async fn delete(server: Arc<Server>, paths: Vec<String>) -> Result<Vec<Result<bool>>> {
    let delete = |zk, link: Arc<Link<Connection>>| async move {
        let deleted = protocol::delete_all(&zk, &paths).await?.into_iter();
        Ok(deleted.map(|deleted| link.close_if_unavailable(deleted.map_err(classify))).collect())
    };
    server.request(delete).await
}

pub(crate) struct ZkSession {
    pub(crate) server: Arc<Server>,
    pub(crate) tree: Arc<Tree>,
    pub(crate) joins: Batcher<Join, Joined>,
    pub(crate) leaves: Batcher<String, bool>,
    pub(crate) containers: Containers,
    pub(crate) sweeper: Arc<Sweeper>,
    /// The size of all of its entries' paths.
    pub(crate) path_bytes: AtomicUsize,
}

#[async_trait]
impl Session for ZkSession {
    fn ttl(&self) -> Duration {
        self.server.timeouts().ttl
    }

    fn queue(self: Arc<Self>, name: Arc<str>) -> Box<dyn Queue> {
        Box::new(ZkQueue::new(self, name))
    }

    async fn renew(&self, entries: &[Entry]) -> Result<Renewal> {
        let (link, limit) = (self.server.link().await?, self.server.timeouts().renewal);
        let zk = link.client()?;
        let (heartbeat, listed) = (link.heartbeat(&zk), zk.list_ephemerals(&self.tree.root));
        let proven = link.request(limit, async { heartbeat.await.map_err(classify) }).await?;
        let paths = link.request(limit, async { listed.await.map_err(classify) }).await?;
        let id = |path: &String| Child::parse(path.rsplit('/').next()?.to_owned())?.id;
        let present: HashSet<_> = paths.iter().filter_map(id).collect();
        self.sweeper.sweep_if_due();
        let joined = entries.iter().filter(|entry| entry.position.is_some()).map(|entry| entry.id);
        let gone = joined.filter(|id| !present.contains(id)).collect();
        Ok(Renewal { proven: Some(proven), gone, ..Renewal::default() })
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        self.server.request(|zk, _| async move { self.tree.names(&zk, prefix).await }).await
    }

    async fn close(&self) -> Result<()> {
        tokio::join!(self.containers.remove_all(), self.sweeper.sweep_before_closing());
        self.server.close().await
    }
}
