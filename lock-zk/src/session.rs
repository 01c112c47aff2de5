//! A ZooKeeper session, which moves from connection to connection.

use std::{collections::HashSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Driver, Entry, Place, Renewal, Roster, Session, Standing, Stored, Wake,
        util::{Batcher, Link, spawn},
    },
};
use tokio::sync::mpsc;
use zookeeper_client::{Client, Error as ZkError};

use crate::{
    config::Config,
    connection::{Connection, Server},
    containers::Containers,
    error::classify,
    joins::{FirstLook, Join, Joined},
    listing::{Child, Listing},
    names::Usage,
    protocol::{self, Change, Created, OPS_PER_MULTI, Verdict},
    reader::QueueReader,
    sweep::Sweeper,
    tree::Tree,
};

/// Batches of creates under way at once, and as many of deletes.
const BATCHES_IN_FLIGHT: usize = 4;
/// With up to this many entries on a name, a new one joins in a batch. The second is often there only
/// because the entry of a guard that was dropped is still leaving.
const BATCHED_ENTRIES: usize = 2;
/// With more entries than this on a name, they share listings of its queue.
const FEW_ENTRIES: usize = 4;

type ZkResult<T> = Result<T, ZkError>;

pub(crate) struct ZkDriver(pub(crate) Arc<Config>);

#[async_trait]
impl Driver for ZkDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let (server, tree) = (Arc::new(Server::new(self.0.clone())), Arc::new(Tree::new(&self.0)));
        let entered = &tree;
        server.request(|zk, _| async move { entered.enter(&zk).await }).await?;

        let for_joins = (server.clone(), tree.clone());
        let joins = Batcher::spawn(BATCHES_IN_FLIGHT, OPS_PER_MULTI, move |joins| {
            create(for_joins.clone(), joins)
        });
        let for_leaves = server.clone();
        let leaves = Batcher::spawn(BATCHES_IN_FLIGHT, OPS_PER_MULTI, move |paths| {
            delete(for_leaves.clone(), paths)
        });
        let containers =
            Containers { server: server.clone(), tree: tree.clone(), names: Arc::default() };
        let (name_is_idle, idle_names) = mpsc::channel(1);
        spawn(containers.clone().remove_in_time(idle_names));
        let sweeper = Sweeper::new(server.clone(), tree.clone());
        Ok(Arc::new(ZkSession { server, tree, joins, leaves, containers, name_is_idle, sweeper }))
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

struct ZkSession {
    server: Arc<Server>,
    tree: Arc<Tree>,
    joins: Batcher<Join, Joined>,
    leaves: Batcher<String, bool>,
    containers: Containers,
    name_is_idle: mpsc::Sender<()>,
    sweeper: Arc<Sweeper>,
}

impl ZkSession {
    /// Creates the entry's node without a batch, or finds it.
    async fn create(
        &self,
        zk: &Client,
        entry: &Entry,
        record: &str,
        usage: &Usage,
    ) -> ZkResult<Joined> {
        let (tree, name) = (&self.tree, entry.name());
        if entry.in_doubt() {
            let listing = self.list(zk, name, &usage.reader).await?;
            if let Some(place) = tree.find(zk, entry, &listing).await? {
                return Ok(Joined {
                    place,
                    made_container: false,
                    read: FirstLook::Listing(listing),
                });
            }
        }
        if usage.entries <= FEW_ENTRIES {
            return tree.create_and_list(zk, (entry, record), usage.is_new).await;
        }
        let container = tree.container(name);
        let Created { place, made_container, read } =
            tree.create(zk, (entry, record), false, || zk.check_stat(&container)).await?;
        let granted = read?.zip(place).is_some_and(|(container, place)| {
            usage.reader.grants(container.czxid, place.handle, entry.mode())
        });
        let read = if granted { FirstLook::Granted } else { FirstLook::Nothing };
        Ok(Joined { place, made_container, read })
    }

    async fn list(&self, zk: &Client, name: &str, reader: &QueueReader) -> ZkResult<Arc<Listing>> {
        reader.list(async { self.tree.list(zk, name).await }).await
    }

    /// The queue as it is now, at least from its front to the entry.
    async fn look(&self, zk: &Client, entry: &Entry, place: Place) -> ZkResult<Arc<Listing>> {
        let (name, reader) = (entry.name(), self.containers.names.lock().reader(entry.name()));
        if let Some(children) = reader.few_ahead(entry.id(), place.handle)
            && let Some(found) = self.tree.probe(zk, name, &children).await?
        {
            let mut present = Vec::new();
            for (child, exists) in children.into_iter().zip(found) {
                if exists { present.push(child) } else { reader.has_gone(&child) }
            }
            return Ok(Arc::new(Listing::of(0, present)));
        }
        self.list(zk, name, &reader).await
    }

    async fn standing(
        &self,
        (zk, link): (&Client, Arc<Link<Connection>>),
        (entry, place): (&Entry, Place),
        mut look: FirstLook,
    ) -> ZkResult<Standing> {
        loop {
            let listing = match std::mem::replace(&mut look, FirstLook::Nothing) {
                FirstLook::Granted => return Ok(Standing::Granted),
                FirstLook::Listing(listing) => listing,
                FirstLook::Nothing => self.look(zk, entry, place).await?,
            };
            match self.tree.judge(zk, entry, place, &listing).await? {
                Verdict::Granted => return Ok(Standing::Granted),
                Verdict::Gone => return Ok(Standing::Gone),
                Verdict::Blocked(change) => {
                    let change = or_closed(change, link);
                    return Ok(Standing::Blocked(Box::pin(async {
                        (change.await, Wake::Check).1
                    })));
                }
                Verdict::ListAgain => {}
            }
        }
    }
}

/// Watches end with their connection. This also keeps the link alive for as long as they exist.
fn or_closed(change: Change, link: Arc<Link<Connection>>) -> Change {
    Box::pin(async move {
        tokio::select! {
            () = change => {}
            () = link.endpoint().closed() => {}
        }
    })
}

#[async_trait]
impl Session for ZkSession {
    fn ttl(&self) -> Duration {
        self.server.timeouts().ttl
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        self.sweeper.note_join();
        let usage = self.containers.names.lock().add(
            entry.name(),
            entry.id(),
            &self.tree.path(entry, 0),
        )?;
        let joined = if usage.entries <= BATCHED_ENTRIES && !entry.in_doubt() {
            let _in_batch = usage.in_batch.lock().await;
            let (record, container_missing) = (record.to_owned(), usage.is_new);
            self.joins.call(Join { entry: entry.clone(), record, container_missing }).await?
        } else {
            drop(usage.in_batch.lock().await);
            let create = |zk, _| async move { self.create(&zk, entry, record, &usage).await };
            Box::pin(self.server.request(create)).await?
        };
        if joined.made_container {
            self.containers.names.lock().created_container(entry.name());
        }
        let join = |zk, link| async move {
            let Some(place) = joined.place else {
                return self.tree.leave_unplaced(&zk, entry).await.map(|_| None);
            };
            Ok(Some((place, self.standing((&zk, link), (entry, place), joined.read).await?)))
        };
        self.server.request(join).await?.ok_or_else(|| {
            Error::new(
                ErrorKind::Unavailable,
                "its sequence numbers have run out; its queue must drain first",
            )
        })
    }

    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing> {
        let check = |zk, link| async move {
            self.standing((&zk, link), (entry, place), FirstLook::Nothing).await
        };
        self.server.request(check).await
    }

    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        self.server
            .request(|zk, _| async move { self.tree.amend(&zk, entry, place, record).await })
            .await
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        let left =
            match entry.place() {
                Some(place) if entry.keep_for().is_none() => {
                    self.leaves.call(self.tree.path(entry, place.handle)).await
                }
                Some(place) => {
                    Box::pin(self.server.request(|zk, _| async move {
                        self.tree.leave_kept(&zk, entry, place).await
                    }))
                    .await
                }
                None => {
                    let leave = |zk, _| async move { self.tree.leave_unplaced(&zk, entry).await };
                    Box::pin(self.server.request(leave)).await
                }
            };
        if !left.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            self.containers.names.lock().remove(entry.name(), entry.id());
            let _ = self.name_is_idle.try_send(());
        }
        left
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        let (link, limit) = (self.server.link().await?, self.server.timeouts().renewal);
        let zk = link.client()?;
        let (heartbeat, listed) = (link.heartbeat(&zk), zk.list_ephemerals(&self.tree.root));
        let proven = link.request(limit, async { heartbeat.await.map_err(classify) }).await?;
        let mut present = HashSet::new();
        for path in link.request(limit, async { listed.await.map_err(classify) }).await? {
            let id = path.rsplit('/').next().and_then(|node| Child::parse(node.to_owned())?.id);
            match id {
                Some(id) if !roster.is_stray(id) => drop(present.insert(id)),
                // The request is on its way without being awaited. If it fails, the next renewal tries.
                _ => drop(zk.delete(&path, None)),
            }
        }
        self.sweeper.sweep_if_due();
        let mut renewal = Renewal::new(proven);
        renewal.gone.extend(
            roster.placed().map(|(entry, _)| entry.id()).filter(|id| !present.contains(id)),
        );
        Ok(renewal)
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        self.server.request(|zk, _| async move { self.tree.read(&zk, name).await }).await
    }

    async fn watch(&self, name: &str) -> Result<BoxFuture<'static, ()>> {
        self.server
            .request(
                |zk, link| async move { Ok(or_closed(self.tree.watch(&zk, name).await?, link)) },
            )
            .await
    }

    fn can_keep(&self) -> bool {
        true
    }

    async fn keep(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        self.server
            .request(|zk, _| async move { self.tree.keep(&zk, entry, place, record).await })
            .await
    }

    async fn extend(&self, name: &str, stored: &Stored, duration: Duration) -> Result<bool> {
        self.server
            .request(|zk, _| async move { self.tree.extend(&zk, name, stored, duration).await })
            .await
    }

    async fn revoke(
        &self,
        name: &str,
        stored: &Stored,
        record: &str,
        ttl: Duration,
    ) -> Result<bool> {
        self.server
            .request(|zk, _| async move { self.tree.revoke(&zk, name, stored, record, ttl).await })
            .await
    }

    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool> {
        self.server.request(|zk, _| async move { self.tree.evict(&zk, name, stored).await }).await
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        self.server.request(|zk, _| async move { self.tree.names(&zk, prefix).await }).await
    }

    async fn close(&self) -> Result<()> {
        tokio::join!(self.containers.remove(true), self.sweeper.sweep_before_closing());
        self.server.close().await
    }
}
