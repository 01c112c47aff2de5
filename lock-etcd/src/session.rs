//! A session is a set of leases, on which all of a client's keys live.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use etcd_client::WatchOptions;
use futures_util::future::{BoxFuture, join_all};
use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Driver, Entry, EntryId, Place, Renewal, Roster, Session, Standing, Stored,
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
    keep,
    keys::Keys,
    leases::Leases,
    protocol::{self, Join, Joined, NESTED_PER_TXN, OPS_PER_TXN},
    revoke::revoke,
    wakeups::{FEW_ENTRIES, Waiter},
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
}

/// Sends the joins at once, in as few transactions as there are joins for one name.
async fn join(server: Arc<Server>, joins: Vec<Join>) -> Result<Vec<Result<Joined>>> {
    let mut rounds: Vec<Vec<usize>> = Vec::new();
    for (index, join) in joins.iter().enumerate() {
        let has_room =
            |round: &&mut Vec<usize>| round.iter().all(|other| joins[*other].prefix != join.prefix);
        match rounds.iter_mut().find(has_room) {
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

struct EtcdSession {
    config: Arc<Config>,
    server: Arc<Server>,
    history: Arc<History>,
    leases: Leases,
    joins: Batcher<Join, Joined>,
    leaves: Batcher<String, bool>,
    keys: Mutex<Keys>,
    /// Whether some keys may still be on leases that have been replaced.
    must_move: AtomicBool,
}

impl EtcdSession {
    fn key(&self, entry: &Entry) -> Option<String> {
        Some(self.keys.lock().of(entry.id())?.key.clone())
    }

    fn waiter(&self, entry: &Entry, sequence: u64) -> Waiter {
        Waiter { prefix: self.config.prefix(entry.name()), sequence, mode: entry.mode() }
    }

    /// Creates the entry's key, and returns once that is on its slot's present lease.
    async fn create(&self, entry: &Entry, record: &str) -> Result<(Joined, Arc<Link<Connection>>)> {
        let (prefix, limit) = (self.config.prefix(entry.name()), self.server.timeouts().request);
        let id = (entry.id(), entry.mode(), entry.keep_for().is_some());
        let (assigned, own_entries) =
            self.keys.lock().assign(id, &prefix, || self.leases.take_slot());
        let link = self.server.link().await?;
        let lease = self.leases.get(&link, limit, assigned.slot).await?;
        let reads_queue = own_entries <= FEW_ENTRIES && !link.wakeups.has_mirror(&prefix);
        let (key, record, has_twin) = (assigned.key.clone(), record.to_owned(), assigned.has_twin);
        let request = Join { prefix, key, record, lease, has_twin, reads_queue };
        // A key that may exist would spoil the batch for the others, and a twin overfill it.
        let joined = if entry.in_doubt() || has_twin {
            Box::pin(join(self.server.clone(), vec![request])).await?.remove(0)
        } else {
            self.joins.call(request).await
        };
        // The leases may have been replaced, and the keys moved, while this one was on its way.
        let present = self.leases.id(assigned.slot).unwrap_or(lease);
        match joined {
            Ok(joined) if joined.lease != present => {
                let moves = assigned.keys().map(|key| (key, present)).collect::<Vec<_>>();
                let moved = protocol::move_keys(link.kv(), self.leases.first, &moves);
                link.request(limit, Box::pin(moved)).await?;
                // They may have been replaced again since, so the engine is to call once more.
                Err(Error::new(ErrorKind::Unavailable, "the session's lease has been replaced"))
            }
            Err(error) if error.kind() == ErrorKind::Lost && lease != present => {
                Err(Error::new(ErrorKind::Unavailable, error.to_string()))
            }
            joined => Ok((joined?, link)),
        }
    }

    /// Has every lease last a whole TTL from now, by new leases if the old ones will not do.
    async fn renew_leases(&self, link: &Link<Connection>, limit: Duration) -> Result<()> {
        self.leases.drop_unused();
        let had_election = self.leases.term() != link.term;
        if had_election || self.keys.lock().needs_fence(self.leases.ttl) {
            match self.leases.replace(link, limit).await {
                Ok(()) => {
                    self.must_move.store(true, Relaxed);
                    self.keys.lock().fence(self.leases.ttl);
                    return Ok(());
                }
                Err(error) if had_election => return Err(error),
                Err(_) => {}
            }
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

    /// Finds the roster's entries that are gone, and proves that the leases' term has not ended.
    async fn find_gone(
        &self,
        link: &Link<Connection>,
        limit: Duration,
        roster: &Roster,
    ) -> Result<Vec<EntryId>> {
        // An entry without a key has left since the roster was taken.
        let with_key = |(entry, place): (&Entry, Place)| {
            Some((entry.id(), (self.key(entry)?, place.sequence)))
        };
        let (ids, keys): (Vec<_>, Vec<_>) = roster.placed().filter_map(with_key).unzip();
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
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    "the cluster has elected a new leader",
                ));
            }
            gone.extend(positions.into_iter().map(|at| ids[chunk * OPS_PER_TXN + at]));
        }
        Ok(gone)
    }

    /// Removes, in the background, the keys that a late join may have made.
    fn remove_strays(&self, link: &Link<Connection>) {
        let (keys, kv) = (self.keys.lock().possible_strays(), link.kv());
        if !keys.is_empty() {
            link.endpoint().spawn(async move {
                join_all(
                    keys.chunks(NESTED_PER_TXN)
                        .map(|keys| protocol::remove_strays(kv.clone(), keys)),
                )
                .await
            });
        }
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

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        self.history.check_room().await?;
        let (joined, link) = self.create(entry, record).await?;
        self.history.note_write(&link);
        let waiter = self.waiter(entry, joined.sequence);
        let (wakeups, limit) = (&link.wakeups, self.server.timeouts().request);
        let standing = match joined.queue.map(|queue| wakeups.standing_in(&waiter, &queue)) {
            Some(Some(standing)) => standing,
            Some(None) => link.request(limit, Box::pin(wakeups.read_standing(waiter))).await?,
            None => link.call(limit, wakeups.standing(waiter)).await?,
        };
        Ok((Place::new(joined.sequence), standing))
    }

    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing> {
        let Some(key) = self.key(entry) else { return Ok(Standing::Gone) };
        let check = |link: Arc<Link<Connection>>| async move {
            if !entry.is_granted() {
                return Ok(link.wakeups.standing(self.waiter(entry, place.sequence)).await);
            }
            // A mirror lags a little, and a holder needs word from now.
            let (_, gone) =
                protocol::find_gone(link.kv(), &self.config.root, &[(key, place.sequence)]).await?;
            Ok(if gone.is_empty() { Standing::Granted } else { Standing::Gone })
        };
        self.server.request(check).await
    }

    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        let Some(key) = self.key(entry) else { return Ok(false) };
        let amend = |link| {
            self.history.note_write(&link);
            protocol::amend(link.kv(), &key, place.sequence, record)
        };
        self.server.request(amend).await
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        let Some(key) = self.key(entry) else { return Ok(false) };
        let left = if entry.keep_for().is_some() && !entry.is_kept() {
            Box::pin(self.server.request(|link| protocol::withdraw(link.kv(), link.leases(), &key)))
                .await
        } else {
            self.leaves.call(key).await
        };
        let mut keys = self.keys.lock();
        if entry.in_doubt() || left.is_err() {
            keys.put_in_doubt(entry.id());
        }
        let will_retry = left.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable);
        if !will_retry
            && let Some(slot) = keys.give_back(entry.id(), &self.config.prefix(entry.name()))
        {
            self.leases.give_back(slot);
        }
        left
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        let (link, limit) = (self.server.link().await?, self.server.timeouts().renewal);
        self.renew_leases(&link, limit).await?;
        if self.must_move.load(Relaxed) {
            self.move_keys(&link, limit).await?;
        }
        // A keep-alive bypasses Raft. It counts once a read shows that the same leader has a quorum.
        let mut renewal = Renewal::new(roster.taken_at());
        renewal.gone = self.find_gone(&link, limit, roster).await?;
        self.remove_strays(&link);
        self.history.look_soon(&link);
        Ok(renewal)
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        let prefix = self.config.prefix(name);
        self.server.request(|link| protocol::read(link.kv(), &prefix)).await
    }

    async fn watch(&self, name: &str) -> Result<BoxFuture<'static, ()>> {
        let watch = |link: Arc<Link<Connection>>| async move {
            let options = WatchOptions::new().with_prefix();
            let mut watch =
                link.wakeups.watches.watch(self.config.prefix(name).into(), options).await;
            Ok(Box::pin(async move {
                tokio::select! {
                    _ = watch.next() => {}
                    () = link.endpoint().closed() => {}
                }
            }) as BoxFuture<'static, ()>)
        };
        self.server.request(watch).await
    }

    fn can_keep(&self) -> bool {
        true
    }

    async fn keep(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        let Some(key) = self.key(entry) else { return Ok(false) };
        let duration = entry.keep_for().unwrap_or_default();
        self.server
            .request(|link| async move {
                keep::keep(&link, &key, place.sequence, record, duration).await
            })
            .await
    }

    async fn extend(&self, _name: &str, stored: &Stored, duration: Duration) -> Result<bool> {
        self.server.request(|link| async move { keep::extend(&link, stored, duration).await }).await
    }

    async fn revoke(
        &self,
        name: &str,
        stored: &Stored,
        record: &str,
        ttl: Duration,
    ) -> Result<bool> {
        let prefixes = (&*self.config.root, &*self.config.prefix(name));
        self.server
            .request(|link| async move { revoke(&link, prefixes, stored, record, ttl).await })
            .await
    }

    async fn evict(&self, _name: &str, stored: &Stored) -> Result<bool> {
        self.server.request(|link| protocol::evict(link.kv(), link.leases(), stored)).await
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
