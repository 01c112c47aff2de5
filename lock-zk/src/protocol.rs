//! The queue of a name: ephemeral sequential children `<id>-<mode>-lock-<number>` of a container.

use std::time::Duration;

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all, select_all, try_join_all},
};
use lock_core::driver::{Entry, EntryId, Position, rule};
use tokio::time::sleep;
use zookeeper_client::{
    Client, CreateMode, Error, MultiReadResult, MultiWriteError, OneshotWatcher,
};

use crate::{
    error::{Result, existed},
    listing::{Child, Listing, keep_node, node_prefix, own_node},
    tree::Tree,
};

/// Numbers stop rising at 2^31. Refusing them well before lets the queue drain and start again.
const LAST_NUMBER: u64 = (1 << 31) - (1 << 20);
/// Keeps the request and the reply of a multi below the server's 1 MiB.
pub(crate) const OPS_PER_MULTI: usize = 128;
const KEEPS_PER_SWEEP: usize = 16;

/// Resolves when something that was looked at may have changed.
pub(crate) type Watch = BoxFuture<'static, ()>;

/// An entry's node, and what was read right after it was made.
pub(crate) struct Created<T> {
    /// `None` if the numbers have run out.
    pub(crate) position: Option<Position>,
    pub(crate) made_container: bool,
    pub(crate) read: T,
}

/// What a listing says of an entry.
pub(crate) enum Verdict {
    Granted,
    Blocked(Watch),
    Gone,
    /// A blocker has gone meanwhile.
    ListAgain,
}

impl Tree {
    /// Creates the entry's node, and its container if that is missing. `read` sends a request that
    /// is to follow in the same round trip.
    pub(crate) async fn create<F: Future>(
        &self,
        zk: &Client,
        (entry, record): (&Entry, &str),
        mut container_missing: bool,
        read: impl Fn() -> F,
    ) -> Result<Created<F::Output>> {
        let container = self.container(&entry.name);
        let prefix = format!("{container}/{}", node_prefix(entry.id, entry.mode));
        loop {
            // All are sent at once, and the server runs them in this order.
            let made = container_missing
                .then(|| zk.create(&container, &[], &CreateMode::Container.with_acls(self.acls())));
            let mode = CreateMode::EphemeralSequential.with_acls(self.acls());
            let (created, read) = (zk.create(&prefix, record.as_bytes(), &mode), read());
            let made = match made {
                Some(made) => made.await.map(|_| true),
                None => Ok(false),
            };
            match (created.await, made) {
                (Ok((stat, number)), made) => {
                    let position = position(stat.czxid, number.into_i64());
                    return Ok(Created {
                        position,
                        made_container: made == Ok(true),
                        read: read.await,
                    });
                }
                // An empty container may be removed at any moment.
                (Err(Error::NoNode), Ok(_) | Err(Error::NodeExists)) => container_missing = true,
                (Err(Error::NoNode), Err(Error::NoNode)) => {
                    self.create_ancestors(zk).await.map_or(Ok(()), Err)?
                }
                (Err(Error::NoNode), Err(error)) | (Err(error), _) => return Err(error),
            }
        }
    }

    /// Looks for the node of an earlier attempt. That went out on an earlier connection, so if it
    /// landed, it shows in a listing from this one. The inner `None` is as in [`Created`].
    pub(crate) async fn find(
        &self,
        zk: &Client,
        entry: &Entry,
        listing: &Listing,
    ) -> Result<Option<Option<Position>>> {
        let Some(own) = listing.children.iter().find(|child| child.id == Some(entry.id)) else {
            return Ok(None);
        };
        let stat = zk
            .check_stat(&self.child(&entry.name, &own_node(entry.id, entry.mode, own.number)))
            .await?;
        Ok(stat.map(|stat| position(stat.czxid, own.number.cast_signed())))
    }

    /// The request is sent by this call, not by the first poll.
    pub(crate) fn list<'a>(
        &self,
        zk: &'a Client,
        name: &str,
    ) -> impl Future<Output = Result<Listing>> + use<'a> {
        zk.get_children(&self.container(name)).map(|listed| match listed {
            Ok((nodes, stat)) => Ok(Listing::new(stat.czxid, nodes)),
            Err(Error::NoNode) => Ok(Listing::default()),
            Err(error) => Err(error),
        })
    }

    /// Says for each of `children` whether it is still there. `None` if one has a keep, or is gone but
    /// for one, which takes a listing to handle.
    pub(crate) async fn probe(
        &self,
        zk: &Client,
        name: &str,
        children: &[Child],
    ) -> Result<Option<Vec<bool>>> {
        let mut reader = zk.new_multi_reader();
        for child in children {
            let (Some(node), Some(id), None) = (&child.node, child.id, &child.keep) else {
                return Ok(None);
            };
            // In this order, since a keep is made before its entry's node goes.
            reader.add_get_children(&self.child(name, node))?;
            reader.add_get_children(&self.child(name, &keep_node(id, child.mode, child.number)))?;
        }
        let exists =
            |read: &MultiReadResult| !matches!(read, MultiReadResult::Error { err: Error::NoNode });
        let found: Vec<bool> = reader.commit().await?.iter().map(exists).collect();
        let (pairs, _) = found.as_chunks();
        let is_plain = pairs.len() == children.len() && pairs.iter().all(|[_, has_keep]| !has_keep);
        Ok(is_plain.then(|| pairs.iter().map(|[has_node, _]| *has_node).collect()))
    }

    /// Applies the grant rule to `listing`, and watches only what blocks the entry.
    pub(crate) async fn judge(
        &self,
        zk: &Client,
        name: &str,
        (id, position): (EntryId, Position),
        listing: &Listing,
    ) -> Result<Verdict> {
        let Some(own) = listing.index_of(id, position.handle) else {
            return Ok(Verdict::Gone);
        };
        let Some(blockers) = rule::blockers(&listing.modes[..own], listing.modes[own]) else {
            return Ok(Verdict::Granted);
        };
        let blockers = &listing.children[blockers];
        let nodes = blockers.iter().filter_map(|child| child.node.as_ref().or(child.keep.as_ref()));
        let watches = try_join_all(nodes.map(|node| self.watch_deletion(zk, name, node))).await?;
        let Some(mut changes) = watches.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(Verdict::ListAgain);
        };
        match Box::pin(self.next_expiry(zk, name, &listing.children[..own])).await? {
            Some(Duration::ZERO) => return Ok(Verdict::ListAgain),
            Some(left) => changes.push(sleep(left).boxed()),
            None => {}
        }
        Ok(Verdict::Blocked(select_all(changes).map(drop).boxed()))
    }

    /// `None` if the node is already gone, since that watch would never fire.
    async fn watch_deletion(&self, zk: &Client, name: &str, node: &str) -> Result<Option<Watch>> {
        // Unlike other watches, one on the children stays quiet when the node's record is updated.
        let watch = match zk.list_and_watch_children(&self.child(name, node)).await {
            Ok((_, watch)) => Some(watch),
            Err(Error::NoNode) => None,
            // Since 3.8.4 every watch on a node needs the right to read it. Its container shows it too.
            Err(Error::NoAuth) => match zk.list_and_watch_children(&self.container(name)).await {
                Ok((nodes, watch)) => nodes.iter().any(|other| other == node).then_some(watch),
                Err(Error::NoNode) => None,
                Err(error) => return Err(error),
            },
            Err(error) => return Err(error),
        };
        Ok(watch.map(change))
    }

    pub(crate) async fn update(&self, zk: &Client, entry: &Entry, record: &str) -> Result<bool> {
        existed(zk.set_data(&self.path(entry), record.as_bytes(), None).await)
    }

    pub(crate) async fn leave_with_keep(&self, zk: &Client, entry: &Entry) -> Result<bool> {
        existed(zk.delete(&self.keep_path(entry), None).await)?;
        existed(zk.delete(&self.path(entry), None).await)
    }

    pub(crate) async fn detach(&self, zk: &Client, entry: &Entry) -> Result<bool> {
        // Readers block nobody who would remove their keeps, so each removes a few that have run out.
        let listing = self.list(zk, &entry.name).await?;
        let oldest = listing.children.iter().flat_map(|child| &child.keep).take(KEEPS_PER_SWEEP);
        let paths = oldest.map(|keep| self.child(&entry.name, keep)).chain([self.keep_path(entry)]);
        self.keeps(zk, &paths.collect::<Vec<_>>()).await?;
        existed(zk.delete(&self.path(entry), None).await)
    }

    /// For an entry without a position. It also removes the container if that is empty: the server
    /// reaps none that never had a child, and only a new one has fresh numbers.
    pub(crate) async fn leave_by_id(&self, zk: &Client, entry: &Entry) -> Result<bool> {
        let (container, id) = (self.container(&entry.name), entry.id.to_string());
        let nodes = match zk.list_children(&container).await {
            Err(Error::NoNode) => return Ok(false),
            nodes => nodes?,
        };
        let mut removed = false;
        for node in nodes.iter().filter(|node| node.starts_with(&id)) {
            removed |= existed(zk.delete(&format!("{container}/{node}"), None).await)?;
        }
        let _ = zk.delete(&container, None).await;
        Ok(removed)
    }
}

/// The number starts again with its container; the czxid never does.
pub(crate) fn position(czxid: i64, number: i64) -> Option<Position> {
    let mut position = Position::new(u64::try_from(czxid).ok()?);
    position.handle = u64::try_from(number).ok().filter(|number| *number <= LAST_NUMBER)?;
    Some(position)
}

pub(crate) fn change(watch: OneshotWatcher) -> Watch {
    watch.changed().map(drop).boxed()
}

/// Says for each node whether it was there.
pub(crate) async fn delete_all(zk: &Client, paths: &[String]) -> Result<Vec<Result<bool>>> {
    if paths.len() > 1 {
        let mut writer = zk.new_multi_writer();
        for path in paths {
            writer.add_delete(path, None)?;
        }
        match writer.commit().await {
            Ok(_) => return Ok(vec![Ok(true); paths.len()]),
            Err(MultiWriteError::RequestFailed { source }) => return Err(source),
            // A multi is all or nothing.
            Err(MultiWriteError::OperationFailed { .. }) => {}
        }
    }
    Ok(join_all(paths.iter().map(|path| zk.delete(path, None).map(existed))).await)
}
