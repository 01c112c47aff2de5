//! A ZooKeeper session, which moves from connection to connection.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Driver, Entry, EntryId, Place, Renewal, Roster, Session, Standing, Stored,
        support::{Batcher, Link, Redial, Route, Target, Timeouts, shrink},
    },
};
use parking_lot::Mutex;
use zookeeper_client::{Client, Error as ZkError, SessionInfo};

use crate::{
    connection::Connection,
    error::classify,
    queue::{self, OPS_PER_MULTI, Tree, id_in},
};

/// The server logs all of a session's paths in one record when the session ends, and cannot start
/// again if that record is above 2 MiB. A member with a stricter limit takes 1 MiB.
const MAX_PATH_BYTES: usize = 896 * 1024;
/// Batches of deletes under way at once.
const LANES: usize = 2;

pub(crate) struct ZkDriver(pub(crate) Arc<Route>);

#[async_trait]
impl Driver for ZkDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let Target { path, settings, credentials, .. } = &self.0.target;
        let private = credentials.is_some();
        let tree = Tree::new(path, &settings.namespace, private);
        let redial = Redial::new(Timeouts::new(settings, settings.ttl));
        let server = Arc::new(Server { route: self.0.clone(), redial, granted: OnceLock::new() });
        let entered = &tree;
        server.request(|zk, _| async move { entered.enter(&zk, private).await }).await?;
        server.redial.set_timeouts(Timeouts::new(settings, server.ttl()));

        let for_leaves = server.clone();
        let leaves = Batcher::spawn(&self.0.crew, LANES, OPS_PER_MULTI, move |paths| {
            for_leaves.clone().leave(paths)
        });
        Ok(Arc::new(ZkSession { server, tree, leaves, budget: Mutex::default() }))
    }
}

struct ZkSession {
    server: Arc<Server>,
    tree: Tree,
    leaves: Batcher<String, bool>,
    budget: Mutex<Budget>,
}

/// The bytes of the session's paths.
#[derive(Default)]
struct Budget {
    by_entry: HashMap<EntryId, usize>,
    total: usize,
}

impl Budget {
    fn reserve(&mut self, id: EntryId, path: &str) -> Result<()> {
        let bytes = size_of::<u32>() + path.len();
        if self.by_entry.contains_key(&id) {
            return Ok(());
        }
        if self.total + bytes > MAX_PATH_BYTES {
            let message = format!(
                "this client's {} entries are as many as one ZooKeeper session can safely have; \
                 release some, or use more clients",
                self.by_entry.len()
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        self.total += bytes;
        self.by_entry.insert(id, bytes);
        Ok(())
    }

    fn free(&mut self, id: EntryId) {
        self.total -= self.by_entry.remove(&id).unwrap_or(0);
        shrink(&mut self.by_entry);
    }
}

/// Whichever member answers.
struct Server {
    route: Arc<Route>,
    redial: Redial<Connection>,
    /// The session's identity and timeout, from its first connection.
    granted: OnceLock<(SessionInfo, Duration)>,
}

impl Server {
    fn ttl(&self) -> Duration {
        self.granted.get().map_or(Duration::ZERO, |(_, timeout)| *timeout)
    }

    async fn link(&self) -> Result<Arc<Link<Connection>>> {
        let dial = |host, severed| async move {
            let resumed = self.granted.get().map(|(session, _)| session.clone());
            let connection = Connection::dial(&self.route, resumed, host, severed).await?;
            let zk = connection.client()?;
            let (_, timeout) =
                self.granted.get_or_init(|| (zk.session().clone(), zk.session_timeout()));
            if zk.session_timeout() < *timeout {
                return Err(Error::new(
                    ErrorKind::Lost,
                    "this server has shortened the session's timeout",
                ));
            }
            Ok(connection)
        };
        self.redial.get(&self.route.hosts, dial).await
    }

    async fn request<T, F>(
        &self,
        request: impl FnOnce(Client, Arc<Link<Connection>>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, ZkError>>,
    {
        self.request_within(self.redial.timeouts().request, request).await
    }

    /// An unknown outcome always ends the connection, so that no retry can overtake the request.
    async fn request_within<T, F>(
        &self,
        limit: Duration,
        request: impl FnOnce(Client, Arc<Link<Connection>>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, ZkError>>,
    {
        let link = self.link().await?;
        let answer = link.call(limit, request(link.client()?, link.clone())).await?;
        link.sever_if_unavailable(answer.map_err(classify))
    }

    async fn leave(self: Arc<Self>, paths: Vec<String>) -> Result<Vec<Result<bool>>> {
        self.request(|zk, link| async move {
            let left = queue::delete_all(&zk, &paths).await?.into_iter();
            Ok(left.map(|left| link.sever_if_unavailable(left.map_err(classify))).collect())
        })
        .await
    }
}

/// Resolves when the link is severed, and keeps it alive for the watchers that wait beside it.
async fn interruption(link: Arc<Link<Connection>>) {
    link.severed().await;
}

#[async_trait]
impl Session for ZkSession {
    fn ttl(&self) -> Duration {
        self.server.ttl()
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        self.budget.lock().reserve(entry.id(), &self.tree.path(entry, 0))?;
        let joined = self.server.request(|zk, link| async move {
            let Some((place, nodes)) = self.tree.join(&zk, entry, record).await? else {
                return Ok(None);
            };
            Ok(Some((place, self.tree.standing(&zk, entry, nodes, interruption(link)).await?)))
        });
        joined.await?.ok_or_else(|| {
            Error::new(
                ErrorKind::Unavailable,
                "its sequence numbers have run out; its queue must drain first",
            )
        })
    }

    async fn check(&self, entry: &Entry, _: Place) -> Result<Standing> {
        self.server
            .request(|zk, link| async move {
                let nodes = self.tree.children(&zk, entry.name()).await?;
                self.tree.standing(&zk, entry, nodes, interruption(link)).await
            })
            .await
    }

    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        self.server
            .request(|zk, _| async move { self.tree.amend(&zk, entry, place, record).await })
            .await
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        let left = match entry.place() {
            Some(place) => self.leaves.call(self.tree.path(entry, place.handle)).await,
            None => {
                self.server
                    .request(|zk, _| async move { self.tree.leave_unplaced(&zk, entry).await })
                    .await
            }
        };
        if !left.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            self.budget.lock().free(entry.id());
        }
        left
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        self.server
            .request_within(self.server.redial.timeouts().patience, |zk, link| async move {
                let mut renewal = Renewal::new(link.heartbeat(&zk).await?);
                let mut present = HashSet::new();
                for path in zk.list_ephemerals(&self.tree.root).await? {
                    match id_in(&path) {
                        Some(id) if !roster.is_stray(id) => drop(present.insert(id)),
                        // If it cannot be removed, that is no reason to lose the session's locks.
                        _ => drop(zk.delete(&path, None).await),
                    }
                }
                renewal.gone.extend(
                    roster.placed().map(|(entry, _)| entry.id()).filter(|id| !present.contains(id)),
                );
                Ok(renewal)
            })
            .await
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        self.server.request(|zk, _| async move { self.tree.read(&zk, name).await }).await
    }

    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool> {
        self.server.request(|zk, _| async move { self.tree.evict(&zk, name, stored).await }).await
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        self.server.request(|zk, _| async move { self.tree.names(&zk, prefix).await }).await
    }

    async fn close(&self) -> Result<()> {
        let link = self.server.link().await?;
        link.close();
        link.severed().await;
        Ok(())
    }
}
