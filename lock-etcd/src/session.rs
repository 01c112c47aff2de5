//! A session is one lease, on which all of a client's keys live.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use etcd_client::LeaseTimeToLiveOptions;
use lock_core::{
    ErrorKind, Result,
    driver::{
        Driver, Entry, Place, Renewal, Roster, Session, Standing, Stored, Wake,
        support::{Batcher, Link, Redial, Route, Timeouts},
    },
};
use parking_lot::Mutex;

use crate::{
    connection::Connection,
    error::{classify, malformed},
    keys::Keys,
    queue::{self, Join, OPS_PER_TXN, Snapshot, View},
    wakeups::Follower,
};

/// Transactions under way at once, for joins and again for leaves.
const LANES: usize = 2;

pub(crate) struct EtcdDriver(pub(crate) Arc<Route>);

#[async_trait]
impl Driver for EtcdDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let settings = &self.0.target.settings;
        let redial = Redial::new(Timeouts::new(settings, settings.ttl));
        let server = Arc::new(Server { route: self.0.clone(), redial });
        let seconds = settings.ttl.as_secs() + u64::from(settings.ttl.subsec_nanos() > 0);
        let grant = server
            .request(|link| async move {
                link.leases().grant(seconds.cast_signed(), None).await.map_err(classify)
            })
            .await?;
        let ttl = u32::try_from(grant.ttl()).map_err(|_| malformed())?;
        let (lease, ttl) = (grant.id(), Duration::from_secs(ttl.into()));
        server.redial.set_timeouts(Timeouts::new(settings, ttl));

        // Apart, since a full server refuses every transaction that has a put in it.
        let (for_joins, for_leaves) = (server.clone(), server.clone());
        let joins = Batcher::spawn(&self.0.crew, LANES, OPS_PER_TXN / 2, move |joins| {
            for_joins.clone().join(lease, joins)
        });
        let leaves = Batcher::spawn(&self.0.crew, LANES, OPS_PER_TXN, move |keys| {
            for_leaves.clone().leave(keys)
        });
        Ok(Arc::new(EtcdSession {
            server,
            lease,
            ttl,
            joins,
            leaves,
            keys: Mutex::new(Keys::new(lease)),
            may_have_strays: AtomicBool::new(false),
        }))
    }
}

/// Whichever member answers.
struct Server {
    route: Arc<Route>,
    redial: Redial<Connection>,
}

impl Server {
    async fn link(&self) -> Result<Arc<Link<Connection>>> {
        self.redial
            .get(&self.route.hosts, |host, severed| Connection::dial(&self.route, host, severed))
            .await
    }

    async fn request<T, F>(&self, request: impl FnOnce(Arc<Link<Connection>>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let link = self.link().await?;
        link.request(self.redial.timeouts().request, request(link.clone())).await
    }

    async fn join(self: Arc<Self>, lease: i64, joins: Vec<Join>) -> Result<Vec<Result<Snapshot>>> {
        self.request(|link| async move {
            let snapshots = queue::join(link.kv(), lease, joins).await;
            Ok(snapshots.into_iter().map(|snapshot| link.sever_if_unavailable(snapshot)).collect())
        })
        .await
    }

    async fn leave(self: Arc<Self>, keys: Vec<Vec<u8>>) -> Result<Vec<Result<bool>>> {
        self.request(|link| queue::leave(link.kv(), keys)).await
    }
}

struct EtcdSession {
    server: Arc<Server>,
    lease: i64,
    ttl: Duration,
    joins: Batcher<Join, Snapshot>,
    leaves: Batcher<Vec<u8>, bool>,
    keys: Mutex<Keys>,
    /// A put that went unanswered can land at any later time, and would live as long as the lease.
    may_have_strays: AtomicBool,
}

impl EtcdSession {
    fn namespace(&self) -> &str {
        &self.server.route.target.settings.namespace
    }

    fn key(&self, entry: &Entry) -> Option<String> {
        self.keys.lock().of(entry.id())
    }

    async fn sweep(&self, link: &Connection) -> Result<()> {
        let with_keys = LeaseTimeToLiveOptions::new().with_keys();
        let lease =
            link.leases().time_to_live(self.lease, Some(with_keys)).await.map_err(classify)?;
        let mut strays = self.keys.lock().strays(lease.keys());
        strays.retain(|key| queue::parse(key).0.is_some());
        for keys in strays.chunks(OPS_PER_TXN) {
            queue::leave(link.kv(), keys.to_vec()).await?;
        }
        Ok(())
    }
}

/// `follower` is from before the view was read.
fn standing(
    link: Arc<Link<Connection>>,
    prefix: String,
    view: View,
    follower: Option<Follower>,
) -> Standing {
    match view.wake() {
        Some(Wake::Granted) => Standing::Granted,
        Some(_) => Standing::Gone,
        None => Standing::Blocked(Box::pin(async move {
            let news = async {
                match follower {
                    Some(follower) => return follower.wait(view).await,
                    None => link.wakeups.watch(prefix).await,
                }
                Wake::Check
            };
            tokio::select! {
                wake = news => wake,
                () = link.severed() => Wake::Check,
            }
        })),
    }
}

#[async_trait]
impl Session for EtcdSession {
    fn ttl(&self) -> Duration {
        self.ttl
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        let prefix = queue::prefix(self.namespace(), entry.name());
        let key = self.keys.lock().assign(entry.id(), &prefix, entry.mode());
        let link = self.server.link().await?;
        let follower = link.wakeups.follow(&prefix, entry.id());
        let snapshot = self
            .joins
            .call(Join { prefix: prefix.clone(), key: key.clone(), record: record.to_owned() })
            .await?;
        let view = View::new(&key, entry.mode(), snapshot);
        Ok((view.place().ok_or_else(malformed)?, standing(link, prefix, view, follower)))
    }

    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing> {
        let Some(key) = self.key(entry) else { return Ok(Standing::Gone) };
        let prefix = queue::prefix(self.namespace(), entry.name());
        self.server
            .request(|link| async move {
                let follower = link.wakeups.follow(&prefix, entry.id());
                let snapshot = queue::snapshot(link.kv(), &prefix).await?;
                let view = View::new(&key, entry.mode(), snapshot);
                Ok(if view.place() == Some(place) {
                    standing(link, prefix, view, follower)
                } else {
                    Standing::Gone
                })
            })
            .await
    }

    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        let Some(key) = self.key(entry) else { return Ok(false) };
        self.server.request(|link| queue::amend(link.kv(), self.lease, key, place, record)).await
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        let Some(key) = self.key(entry) else { return Ok(false) };
        let left = self.leaves.call(key.into()).await;
        let mut keys = self.keys.lock();
        if entry.in_doubt() || left.is_err() {
            self.may_have_strays.store(true, Relaxed);
            keys.start_new_series();
        }
        if !left.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            keys.give_back(entry.id(), &queue::prefix(self.namespace(), entry.name()));
        }
        left
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        let (link, patience) = (self.server.link().await?, self.server.redial.timeouts().patience);
        link.wakeups.close_idle();
        link.request(patience, link.keep_alive(self.lease)).await?;

        // A keep-alive bypasses Raft. It counts once a read shows that the same leader has a quorum.
        let mut renewal = Renewal::new(roster.taken_at());
        // An entry without a key has left since the roster was taken.
        let placed: Vec<_> = roster
            .placed()
            .filter_map(|(entry, place)| Some((entry.id(), place, self.key(entry)?)))
            .collect();
        for entries in placed.chunks(OPS_PER_TXN).chain(placed.is_empty().then_some(&[][..])) {
            let keys = entries.iter().map(|(.., key)| key.clone());
            let keys = keys.chain(entries.is_empty().then(|| format!("{}/", self.namespace())));
            let (response, places) =
                link.request(patience, queue::look_up(link.kv(), keys)).await?;
            link.sever_if_unavailable(link.same_leader(response.header()))?;
            let gone =
                entries.iter().zip(places).filter(|((_, place, _), found)| *found != Some(*place));
            renewal.gone.extend(gone.map(|((id, ..), _)| *id));
        }
        if self.may_have_strays.load(Relaxed) {
            // If it fails, the next renewal tries again.
            let _ = link.call(patience, self.sweep(&link)).await;
        }
        Ok(renewal)
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        self.server
            .request(|link| queue::read(link.kv(), queue::prefix(self.namespace(), name)))
            .await
    }

    async fn evict(&self, _name: &str, stored: &Stored) -> Result<bool> {
        self.server.request(|link| queue::evict(link.kv(), stored)).await
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        self.server.request(|link| queue::names(link.kv(), self.namespace(), prefix)).await
    }

    async fn close(&self) -> Result<()> {
        let revoke = |link: Arc<Link<Connection>>| async move {
            link.leases().revoke(self.lease).await.map_err(classify)
        };
        self.server.request(revoke).await.map(drop)
    }
}
