use std::sync::Arc;

use futures_util::future::join_all;
use lock_core::{Result, driver::util::spawn};

use super::{cluster::Cluster, node::Node, sentinel::Sentinels};
use crate::{
    config::{Config, Deployment},
    wakeups::Wakeups,
};

/// The masters of one session.
pub(crate) enum Masters {
    One(Arc<Node>),
    Cluster(Arc<Cluster>),
}

impl Masters {
    /// Finds them, and proves that the deployment answers.
    pub(crate) async fn connect(config: Arc<Config>, wakeups: Arc<Wakeups>) -> Result<Self> {
        let sentinels = match &config.deployment {
            Deployment::Cluster => {
                let masters = Self::Cluster(Cluster::discover(config, wakeups).await?);
                masters.survey().await;
                return Ok(masters);
            }
            Deployment::Sentinel { master, credentials } => {
                Some(Sentinels::new(config.clone(), master.clone(), credentials.clone()))
            }
            Deployment::Single => None,
        };
        let follows_sentinels = sentinels.is_some();
        let node = Node::new(config.clone(), wakeups, &config.hosts, sentinels);
        node.master.link().await?;
        if follows_sentinels {
            spawn(Node::follow_sentinels(Arc::downgrade(&node)));
        }
        Ok(Self::One(node))
    }

    pub(crate) fn of(&self, name: &str) -> Result<Arc<Node>> {
        match self {
            Self::One(node) => Ok(node.clone()),
            Self::Cluster(cluster) => cluster.node(name),
        }
    }

    pub(crate) fn all(&self) -> Vec<Arc<Node>> {
        match self {
            Self::One(node) => vec![node.clone()],
            Self::Cluster(cluster) => cluster.nodes(),
        }
    }

    /// Finds out which of a cluster's masters have a [majority](Cluster::poll), and has each master looked
    /// at. A failure comes again with the next grant, and is no reason for a holder to let go.
    pub(crate) async fn survey(&self) {
        if let Self::Cluster(cluster) = self {
            cluster.poll().await;
        }
        let nodes = self.all();
        if join_all(nodes.iter().map(|node| node.master.look())).await.iter().any(Result::is_err) {
            self.refresh_soon();
        }
    }

    /// Has a cluster's layout read again. A slot that moves and a master that dies both show as
    /// failed requests.
    pub(crate) fn refresh_soon(&self) {
        if let Self::Cluster(cluster) = self {
            cluster.refresh_soon();
        }
    }
}
