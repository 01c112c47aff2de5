//! The paths of a namespace's nodes, and the nodes above them.

use lock_core::driver::Entry;
use zookeeper_client::{Acls, Client, CreateMode, Error};

use crate::{
    config::Config,
    error::Result,
    listing::{keep_node, own_node},
};

/// Where the queues are, and who may touch them.
pub(crate) struct Tree {
    /// The chroot's nodes and then the namespace, from the top.
    ancestors: Vec<(String, CreateMode)>,
    pub(crate) root: String,
    /// Whether the nodes are closed to clients with other credentials.
    is_private: bool,
    pub(crate) is_read_only: bool,
}

impl Tree {
    pub(crate) fn new(config: &Config) -> Self {
        let is_private = config.url.credentials().is_some();
        // A private namespace stays, or the first client with a wrong password could claim it.
        let namespace_mode =
            if is_private { CreateMode::Persistent } else { CreateMode::Container };
        let levels = config.chroot.iter().map(|node| (node, CreateMode::Persistent));
        let (mut root, mut ancestors) = (String::new(), Vec::new());
        for (node, mode) in levels.chain([(&config.settings.namespace, namespace_mode)]) {
            root = format!("{root}/{node}");
            ancestors.push((root.clone(), mode));
        }
        Self { ancestors, root, is_private, is_read_only: config.settings.read_only }
    }

    pub(crate) fn acls(&self) -> Acls<'static> {
        if self.is_private { Acls::creator_all() } else { Acls::anyone_all() }
    }

    pub(crate) fn container(&self, name: &str) -> String {
        format!("{}/{name}", self.root)
    }

    pub(crate) fn child(&self, name: &str, node: &str) -> String {
        format!("{}/{name}/{node}", self.root)
    }

    pub(crate) fn path(&self, entry: &Entry) -> String {
        self.child(&entry.name, &own_node(entry.id, entry.mode, number_of(entry)))
    }

    pub(crate) fn keep_path(&self, entry: &Entry) -> String {
        self.child(&entry.name, &keep_node(entry.id, entry.mode, number_of(entry)))
    }

    /// A new path for a node that is deleted at once. No lock's name is stored like this.
    pub(crate) fn scratch_node(&self) -> String {
        format!("{}/%clock-{:016x}-", self.root, fastrand::u64(..))
    }

    /// Fails if the namespace is closed to this client. A private one is claimed if it is missing.
    pub(crate) async fn enter(&self, zk: &Client) -> Result<()> {
        match zk.get_data(&self.root).await {
            Err(Error::NoNode) if self.is_private && !self.is_read_only => {
                let failure = self.create_ancestors(zk).await;
                zk.get_data(&self.root).await.map(drop).map_err(|error| failure.unwrap_or(error))
            }
            Ok(_) | Err(Error::NoNode) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Returns the last refusal, which matters only if the namespace turns out to be missing.
    pub(crate) async fn create_ancestors(&self, zk: &Client) -> Option<Error> {
        let mut failure = None;
        for (path, mode) in &self.ancestors {
            match zk.create(path, &[], &mode.with_acls(self.acls())).await {
                Ok(_) | Err(Error::NodeExists) => failure = None,
                Err(Error::NoNode) => {}
                Err(error) => failure = Some(error),
            }
        }
        failure
    }
}

fn number_of(entry: &Entry) -> u64 {
    entry.position.map_or(0, |position| position.handle)
}
