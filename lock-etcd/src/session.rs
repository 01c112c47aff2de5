//! A session is a set of leases, on which all of a client's keys live.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use futures_util::future::join_all;
use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Driver, Entry, EntryId, Queue, Renewal, Session,
        util::{Batcher, Link},
    },
};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    config::Config,
    connection::{Connection, Server, keep_alive},
    error::classify,
    history::History,
    keys::{Assigned, Keys},
    leases::Leases,
    protocol::{self, Join, Joined, NESTED_PER_TXN, OPS_PER_TXN},
    queue::EtcdQueue,
};

/// Batches under way at once, for joins and again for leaves.
const BATCHES_IN_FLIGHT: usize = 4;
/// How long closing waits for a compaction. Otherwise a fleet of short jobs would never finish one.
const CLOSING_COMPACTION: Duration = Duration::from_millis(750);

pub(crate) struct EtcdDriver(pub(crate) Arc<Config>);

#[async_trait]
impl Driver for EtcdDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let (config, server) = (self.0.clone(), Arc::new(Server::new(self.0.clone())));
        let ttl = config.settings.ttl;
        let (link, history) = (server.link().await?, History::new(config.clone()));
        let leases = link.request(server.timeouts().request, Leases::grant_first(&link, ttl));
        let (leases, ()) = tokio::join!(leases, history.look(link.clone()));
        let leases = leases?;
        server.set_ttl(leases.ttl);

        // Apart, since a full server refuses every transaction that has a put in it.
        let (for_joins, for_leaves) = (server.clone(), server.clone());
        let joins = Batcher::spawn(BATCHES_IN_FLIGHT, OPS_PER_TXN / 2, move |joins| {
            join(for_joins.clone(), joins)
        });
        let leaves = Batcher::spawn(BATCHES_IN_FLIGHT, OPS_PER_TXN, move |keys| {
            let server = for_leaves.clone();
            async move { server.request(|link| protocol::leave(link.kv(), keys)).await }
        });
        let (keys, must_move) = Default::default();
        Ok(Arc::new(EtcdSession {
            config,
            server,
            history,
            leases,
            joins,
            leaves,
            keys,
            must_move,
        }))
    }

    fn can_keep(&self) -> bool {
        true
    }
}

/// Sends the joins at once, in as few transactions as there are joins for one name.
async fn join(server: Arc<Server>, joins: Vec<Join>) -> Result<Vec<Result<Joined>>> {
    let mut rounds: Vec<Vec<usize>> = Vec::new();
    for (index, join) in joins.iter().enumerate() {
        let lacks_name =
            |round: &&mut Vec<usize>| round.iter().all(|other| joins[*other].prefix != join.prefix);
        match rounds.iter_mut().find(lacks_name) {
            Some(round) => round.push(index),
            None => rounds.push(vec![index]),
        }
    }
    let (link, mut results) = (server.link().await?, Vec::new());
    let send = async |round: &Vec<usize>| {
        let joins: Vec<&Join> = round.iter().map(|index| &joins[*index]).collect();
        let joined = protocol::join(link.kv(), &joins).await;
        joined.unwrap_or_else(|error| round.iter().map(|_| Err(error.clone())).collect())
    };
    let sent = link.call(server.timeouts().request, join_all(rounds.iter().map(send))).await?;
    for (round, joined) in rounds.iter().zip(sent) {
        results.extend(round.iter().zip(joined));
    }
    results.sort_unstable_by_key(|(index, _)| **index);
    Ok(results.into_iter().map(|(_, joined)| link.close_if_unavailable(joined)).collect())
}

pub(crate) struct EtcdSession {
    pub(crate) config: Arc<Config>,
    pub(crate) server: Arc<Server>,
    pub(crate) history: Arc<History>,
    pub(crate) leases: Leases,
    joins: Batcher<Join, Joined>,
    pub(crate) leaves: Batcher<String, bool>,
    pub(crate) keys: Mutex<Keys>,
    /// Whether some keys may still be on leases that have been replaced.
    must_move: AtomicBool,
}

impl EtcdSession {
    /// Creates the entry's key, and returns once that is on its slot's present lease.
    pub(crate) async fn create(
        &self,
        entry: &Entry,
        assigned: &Assigned,
        (prefix, record): (&str, &str),
        reads_queue: bool,
    ) -> Result<Joined> {
        self.history.check_quota().await?;
        let (link, limit) = (self.server.link().await?, self.server.timeouts().request);
        let lease = self.leases.get(&link, limit, assigned.slot).await?;
        let (Assigned { key, has_keep_key, .. }, record) = (assigned.clone(), record.to_owned());
        let request =
            Join { prefix: prefix.to_owned(), key, record, lease, has_keep_key, reads_queue };
        // A key that may exist would spoil the batch for the others, and a keep key overfill it.
        let joined = if entry.has_unanswered_join || has_keep_key {
            Box::pin(join(self.server.clone(), vec![request])).await?.remove(0)
        } else {
            self.joins.call(request).await
        };
        self.history.note_write(&link);
        // The leases may have been replaced, and the keys moved, while this one was on its way.
        let present = self.leases.id(assigned.slot).unwrap_or(lease);
        match joined {
            Ok(joined) if joined.lease != present => {
                let moves = assigned.keys().map(|key| (key, present)).collect::<Vec<_>>();
                let moved = protocol::move_keys(link.kv(), self.leases.first, &moves);
                link.request(limit, Box::pin(moved)).await?;
                // They may have been replaced again since, so the engine is to call once more.
                Err(Error::unavailable("the session's lease has been replaced"))
            }
            Err(error) if error.kind() == ErrorKind::Lost && lease != present => {
                Err(Error::unavailable(error.to_string()))
            }
            joined => joined,
        }
    }

    /// Has every lease last a whole TTL from now, by new leases if the old ones will not do.
    async fn renew_leases(&self, link: &Link<Connection>, limit: Duration) -> Result<()> {
        self.leases.drop_unused();
        if self.leases.term() != link.term {
            self.leases.replace(link, limit).await?;
            self.must_move.store(true, Relaxed);
            return Ok(());
        }
        keep_alive(link, limit, &link.call(limit, self.leases.ids_to_renew()).await?).await
    }

    async fn move_keys(&self, link: &Link<Connection>, limit: Duration) -> Result<()> {
        let (ids, mut moves) = (self.leases.ids(), Vec::new());
        for assigned in self.keys.lock().take_for_moving() {
            if let Some(lease) = ids.get(assigned.slot) {
                moves.extend(assigned.keys().map(|key| (key, *lease)));
            }
        }
        let move_keys = |keys| protocol::move_keys(link.kv(), self.leases.first, keys);
        let requests: Vec<_> = moves.chunks(NESTED_PER_TXN).map(move_keys).collect();
        for moved in link.call_all(limit, requests).await? {
            link.close_if_unavailable(moved)?;
        }
        self.must_move.store(false, Relaxed);
        Ok(())
    }

    /// Finds those of `entries` that are gone, and proves that the leases' term has not ended.
    async fn find_gone(
        &self,
        link: &Link<Connection>,
        limit: Duration,
        entries: &[Entry],
    ) -> Result<Vec<EntryId>> {
        // An entry without a key has left since the renewal began.
        let with_key = |entry: &Entry| {
            Some((entry.id, (self.keys.lock().of(entry.id)?.key.clone(), entry.position?.sequence)))
        };
        let (ids, keys): (Vec<_>, Vec<_>) = entries.iter().filter_map(with_key).unzip();
        let mut chunks: Vec<_> = keys.chunks(OPS_PER_TXN).collect();
        if chunks.is_empty() {
            chunks.push(&[]);
        }
        let find = |keys| protocol::find_gone(link.kv(), &self.config.root, keys);
        let requests: Vec<_> = chunks.into_iter().map(find).collect();
        let mut gone = Vec::new();
        for (chunk, found) in link.call_all(limit, requests).await?.into_iter().enumerate() {
            let (term, positions) = link.close_if_unavailable(found)?;
            if term != self.leases.term() {
                // An election also drops writes without a word, so the connection starts afresh.
                link.endpoint().close();
                return Err(Error::unavailable("the cluster has elected a new leader"));
            }
            gone.extend(positions.into_iter().map(|at| ids[chunk * OPS_PER_TXN + at]));
        }
        Ok(gone)
    }
}

#[async_trait]
impl Session for EtcdSession {
    fn ttl(&self) -> Duration {
        self.leases.ttl
    }

    /// Connecting has shown that the user may read.
    async fn missing_rights(&self) -> Result<Vec<String>> {
        let root = &*self.config.root;
        let delete = |link: Arc<Link<Connection>>| async move {
            link.kv().delete(root, None).await.map_err(classify)
        };
        match self.server.request(delete).await {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                Ok(vec![format!("write on the prefix {root}")])
            }
            outcome => outcome.map(|_| Vec::new()),
        }
    }

    fn queue(self: Arc<Self>, name: Arc<str>) -> Box<dyn Queue> {
        Box::new(EtcdQueue::new(self, &name))
    }

    async fn renew(&self, entries: &[Entry]) -> Result<Renewal> {
        let (link, limit) = (self.server.link().await?, self.server.timeouts().renewal);
        self.renew_leases(&link, limit).await?;
        if self.must_move.load(Relaxed) {
            self.move_keys(&link, limit).await?;
        }
        // A keep-alive bypasses Raft. It counts once a read shows that the same leader has a quorum.
        let gone = self.find_gone(&link, limit, entries).await?;
        self.history.look_soon(&link);
        Ok(Renewal { gone, ..Renewal::default() })
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        self.server.request(|link| protocol::names(link.kv(), &self.config.root, prefix)).await
    }

    async fn close(&self) -> Result<()> {
        let revoke = |link: Arc<Link<Connection>>| async move {
            let revoke = async |id| link.leases().revoke(id).await.map(drop).map_err(classify);
            let revoked = join_all(self.leases.ids().into_iter().map(revoke)).await;
            let is_gone =
                |revoked: &Result<()>| revoked.as_ref().is_err_and(|e| e.kind() == ErrorKind::Lost);
            revoked.into_iter().filter(|revoked| !is_gone(revoked)).collect::<Result<()>>()
        };
        self.server.request(revoke).await?;
        let _ = timeout(CLOSING_COMPACTION, self.history.idle()).await;
        Ok(())
    }
}
