//! Looks at queues without joining them, for `inspect`, `watch`, `list` and `force_release`.

use futures_util::{FutureExt, future::select_all};
use lock_core::driver::Stored;
use tokio::time::sleep;
use zookeeper_client::{Client, Error, MultiReadResult};

use crate::{
    error::{Result, existed},
    keep::Keep,
    listing::{Child, Listing, own_node},
    protocol::{OPS_PER_MULTI, Watch, change},
    tree::Tree,
};

impl Tree {
    /// An entry with a keep is listed under the keep's node.
    pub(crate) async fn read(&self, zk: &Client, name: &str) -> Result<Vec<Stored>> {
        zk.sync("/").await?;
        let (listing, mut queue) = (self.list(zk, name).await?, Vec::new());
        for children in listing.children.chunks(OPS_PER_MULTI) {
            let keep_paths: Vec<_> =
                children.iter().flat_map(|c| &c.keep).map(|keep| self.child(name, keep)).collect();
            let mut keeps = self.keeps(zk, &keep_paths).await?.into_iter();
            let mut reader = zk.new_multi_reader();
            for node in children.iter().flat_map(|child| &child.node) {
                reader.add_get_data(&self.child(name, node))?;
            }
            let mut nodes = reader.commit().await?.into_iter();
            for child in children {
                let kept = child
                    .keep
                    .as_ref()
                    .and_then(|node| Some(stored_keep(child, node, keeps.next()??)));
                let own =
                    child.node.as_ref().and_then(|node| stored_node(child, node, nodes.next()?));
                queue.extend(kept.or(own));
            }
        }
        Ok(queue)
    }

    pub(crate) async fn evict(&self, zk: &Client, name: &str, stored: &Stored) -> Result<bool> {
        let removed = existed(
            zk.delete(&self.child(name, &stored.key), i32::try_from(stored.version).ok()).await,
        )?;
        if let Some(Child { id: Some(id), mode, number, keep: Some(_), .. }) =
            Child::parse(stored.key.clone())
            && removed
        {
            existed(zk.delete(&self.child(name, &own_node(id, mode, number)), None).await)?;
        }
        Ok(removed)
    }

    pub(crate) async fn names(&self, zk: &Client, prefix: &str) -> Result<Vec<String>> {
        zk.sync("/").await?;
        let mut candidates = self.containers(zk).await?;
        candidates.retain(|name| name.starts_with(prefix));
        self.in_use(zk, &candidates).await
    }

    /// The names that have a container.
    pub(crate) async fn containers(&self, zk: &Client) -> Result<Vec<String>> {
        match zk.list_children(&self.root).await {
            Err(Error::NoNode) => Ok(Vec::new()),
            names => names,
        }
    }

    /// Those of `candidates` that have entries. It removes the keeps that have run out.
    pub(crate) async fn in_use(&self, zk: &Client, candidates: &[String]) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for chunk in candidates.chunks(OPS_PER_MULTI) {
            let mut reader = zk.new_multi_reader();
            for name in chunk {
                reader.add_get_children(&self.container(name))?;
            }
            let (mut kept_names, mut keep_paths) = (Vec::new(), Vec::new());
            for (name, result) in chunk.iter().zip(reader.commit().await?) {
                let MultiReadResult::Children { children } = result else { continue };
                let children = Listing::new(0, children).children;
                if children.iter().any(|child| child.node.is_some()) {
                    names.push(name.clone());
                    continue;
                }
                for keep in children.iter().flat_map(|child| &child.keep) {
                    kept_names.push(name.clone());
                    keep_paths.push(self.child(name, keep));
                }
            }
            let keeps = self.keeps(zk, &keep_paths).await?;
            names.extend(
                kept_names.into_iter().zip(keeps).filter_map(|(name, keep)| keep.map(|_| name)),
            );
        }
        Ok(names)
    }

    /// Resolves when the holders of `name` may have changed.
    pub(crate) async fn watch(&self, zk: &Client, name: &str) -> Result<Watch> {
        let (container, at_once) = (self.container(name), async {}.boxed());
        let (listing, mut changes) = match zk.list_and_watch_children(&container).await {
            Ok((nodes, watch)) => (Listing::new(0, nodes), vec![change(watch)]),
            Err(Error::NoNode) => {
                let (stat, watch) = zk.check_and_watch_stat(&container).await?;
                return Ok(if stat.is_some() { at_once } else { change(watch) });
            }
            Err(error) => return Err(error),
        };
        // A hand-over within the first entry changes only its record.
        if let Some(first) = listing.children.first().and_then(|child| child.node.as_ref()) {
            match zk.get_and_watch_data(&self.child(name, first)).await {
                Ok((_, _, watch)) => changes.push(change(watch)),
                Err(Error::NoNode | Error::NoAuth) => {}
                Err(error) => return Err(error),
            }
        }
        if let Some(left) = self.next_expiry(zk, name, &listing.children).await? {
            changes.push(sleep(left).boxed());
        }
        Ok(select_all(changes).map(drop).boxed())
    }
}

fn stored_keep(child: &Child, node: &str, keep: Keep) -> Stored {
    let mut stored = Stored::new(node.to_owned(), child.mode, keep.sequence, keep.record.into());
    (stored.version, stored.keep_left) = (keep.version.into(), Some(keep.left));
    stored.is_detached = child.node.is_none();
    stored
}

fn stored_node(child: &Child, node: &str, read: MultiReadResult) -> Option<Stored> {
    let mut stored = Stored::new(node.to_owned(), child.mode, 0, Vec::new());
    match read {
        MultiReadResult::Error { err: Error::NoNode } => return None,
        MultiReadResult::Data { data, stat } => {
            (stored.sequence, stored.version) = (stat.czxid.unsigned_abs(), stat.version.into());
            stored.record = data;
        }
        // A node that we may not read is in the queue all the same.
        _ => {}
    }
    Some(stored)
}
