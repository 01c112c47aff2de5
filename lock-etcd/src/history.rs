//! Keeps lock traffic from filling the server, which by default never forgets a revision.
//!
//! Compaction is for the whole cluster. So a client compacts only where all keys, and all history since
//! the last compaction, are lock-any's. Elsewhere it refuses new locks before the server is full.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use etcd_client::{GetOptions, Txn, TxnOp, WatchOptions};
use lock_core::{
    Error, ErrorKind, Result,
    driver::util::{Link, Timeouts, spawn},
};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::{
    config::Config,
    connection::Connection,
    error::{classify, malformed},
    protocol::{is_entry, reads},
    quota,
};

/// A smaller database is not looked into.
const NEGLIGIBLE: u64 = 1 << 20;
/// It is compacted from this size, or from a quarter of its quota.
const WORTH_COMPACTING: u64 = 16 << 20;
/// Compaction leaves this many revisions, so that a watch that lags a little goes on.
const REVISIONS_KEPT: i64 = 100;
/// A client looks at the size after this many of its writes, and with a renewal after any.
const WRITES_PER_LOOK: usize = 256;
/// About the least that a revision takes.
const BYTES_PER_REVISION: u64 = 100;
/// With more keys than this outside the namespace, the cluster is taken to be shared.
const KEYS_SAMPLED: i64 = 1000;
const LONGEST_COMPACTION: Duration = Duration::from_secs(120);
/// The pause after a compaction was found to be wrong, or has failed.
const BETWEEN_REFUSALS: Duration = Duration::from_secs(30);

pub(crate) struct History {
    config: Arc<Config>,
    quota: OnceLock<u64>,
    writes: AtomicUsize,
    is_nearly_full: AtomicBool,
    /// Locked while the size is being looked at, or the history compacted. It has the earliest time for that.
    busy: Arc<Mutex<Option<Instant>>>,
}

impl History {
    pub(crate) fn new(config: Arc<Config>) -> Arc<Self> {
        let (quota, writes, is_nearly_full, busy) = Default::default();
        Arc::new(Self { config, quota, writes, is_nearly_full, busy })
    }

    /// Fails if new locks would fill the server.
    pub(crate) async fn check_quota(&self) -> Result<()> {
        if self.is_nearly_full.load(Relaxed)
            && timeout(self.config.settings.request_timeout / 2, self.idle()).await.is_err()
        {
            return Err(Error::unavailable("the server is nearly full, and is being compacted"));
        }
        if !self.is_nearly_full.load(Relaxed) {
            return Ok(());
        }
        let message = "the server has used three quarters of its quota, nobody compacts it, and this client \
                       must not, since others may need its history; start etcd with --auto-compaction-retention=1h";
        Err(Error::new(ErrorKind::Overloaded, message))
    }

    pub(crate) fn note_write(self: &Arc<Self>, link: &Arc<Link<Connection>>) {
        if self.writes.fetch_add(1, Relaxed) >= WRITES_PER_LOOK {
            self.look_soon(link);
        }
    }

    /// Looks in the background, unless nothing has changed that matters to this client.
    pub(crate) fn look_soon(self: &Arc<Self>, link: &Arc<Link<Connection>>) {
        if self.writes.swap(0, Relaxed) > 0 || self.is_nearly_full.load(Relaxed) {
            let (history, link) = (self.clone(), link.clone());
            spawn(async move { history.look(link).await });
        }
    }

    /// Finds out how full the server is, and starts a compaction if one is due. A user who may not ask
    /// for the size learns nothing.
    pub(crate) async fn look(self: &Arc<Self>, link: Arc<Link<Connection>>) {
        if self.config.settings.read_only {
            return;
        }
        let Ok(mut busy) = self.busy.clone().try_lock_owned() else { return };
        let measured = timeout(self.limit() * 2, self.measure(&link)).await;
        let Ok(Ok(Some(revision))) = measured else { return };
        if busy.is_some_and(|earliest| Instant::now() < earliest) {
            return;
        }
        let history = self.clone();
        link.clone().endpoint().spawn(async move {
            let compacted =
                timeout(LONGEST_COMPACTION, compact(&link, &history.config.root, revision)).await;
            if matches!(compacted, Ok(Ok(true))) {
                history.is_nearly_full.store(false, Relaxed);
            } else {
                *busy = Some(Instant::now() + BETWEEN_REFUSALS);
            }
        });
    }

    /// Resolves once no compaction is under way.
    pub(crate) async fn idle(&self) {
        drop(self.busy.lock().await);
    }

    /// A session's first look counts against its TTL.
    fn limit(&self) -> Duration {
        let settings = &self.config.settings;
        Timeouts::new(settings, settings.ttl).renewal.min(settings.request_timeout / 4)
    }

    /// Returns the revision to compact to, if that is worth it.
    async fn measure(&self, link: &Link<Connection>) -> Result<Option<i64>> {
        let status = link.maintenance().status().await.map_err(classify)?;
        let (used, revision) = (
            status.raft_used_db_size().unsigned_abs(),
            status.header().ok_or_else(malformed)?.revision(),
        );
        if used < NEGLIGIBLE {
            self.is_nearly_full.store(false, Relaxed);
            return Ok(None);
        }
        let quota = match status.db_size_quota() {
            ..=0 => self.quota(link).await,
            told => told.unsigned_abs(),
        };
        let root = &self.config.root;
        // Where somebody compacts, neither half of all revisions is there, nor enough to fill a quarter.
        let old =
            (revision / 2).max(revision - (quota / 4 / BYTES_PER_REVISION).cast_signed()).max(1);
        let is_nearly_full = used >= quota / 4 * 3 && has_revision(link, root, old).await?;
        self.is_nearly_full.store(is_nearly_full, Relaxed);
        let is_due = used >= WORTH_COMPACTING.min(quota / 4) && revision > REVISIONS_KEPT * 2;
        let is_due = is_due && has_revision(link, root, revision - REVISIONS_KEPT * 2).await?;
        Ok(is_due.then_some(revision - REVISIONS_KEPT))
    }

    async fn quota(&self, link: &Link<Connection>) -> u64 {
        if self.quota.get().is_none() && self.config.url.tls().is_none() {
            let read = timeout(self.limit(), quota::read(link.endpoint())).await;
            let _ = read.map(|read| self.quota.set(read.unwrap_or(quota::STOCK)));
        }
        self.quota.get().copied().unwrap_or(quota::STOCK)
    }
}

async fn has_revision(link: &Connection, key: &str, revision: i64) -> Result<bool> {
    match link.kv().get(key, Some(GetOptions::new().with_revision(revision))).await {
        Err(error) if error.to_string().contains("has been compacted") => Ok(false),
        found => found.map(|_| true).map_err(classify),
    }
}

/// Compacts to `revision` unless another application uses the cluster, and says whether it did.
async fn compact(link: &Connection, root: &str, revision: i64) -> Result<bool> {
    // No entry's key starts with either character, and all lie between the two.
    let (low, high, note) = (format!("{root}!"), format!("{root}~"), format!("{root}%shared"));
    let outside =
        [(vec![0], format!("{low}\0").into_bytes()), (high.clone().into_bytes(), vec![0])];
    let keys = GetOptions::new().with_keys_only().with_limit(KEYS_SAMPLED);
    let sample = |(start, end): &(Vec<u8>, Vec<u8>)| {
        TxnOp::get(&**start, Some(keys.clone().with_range(&**end)))
    };
    let [below, above] = outside.each_ref().map(sample);
    let gets = [below, above, TxnOp::get(root, Some(keys.with_prefix())), TxnOp::get(&*note, None)];
    let found = reads(&link.kv().txn(Txn::new().and_then(gets)).await.map_err(classify)?);
    let [below, above, _, noted] = &found[..] else { return Err(malformed()) };
    if (below.len() + above.len()) as i64 >= KEYS_SAMPLED
        || !found.iter().flatten().all(|kv| is_ours(kv.key()))
    {
        return Ok(false);
    }
    if let Some(foreign) = noted.first().and_then(|kv| kv.value_str().ok()?.parse().ok())
        && has_revision(link, root, foreign).await?
    {
        return Ok(false);
    }

    // Keys that have been deleted may still have history. A watch replays that up to a write made now.
    let puts = Txn::new().and_then([&low, &high].map(|key| TxnOp::put(&**key, "", None)));
    let last =
        link.kv().txn(puts).await.map_err(classify)?.header().ok_or_else(malformed)?.revision();
    let deletes = Txn::new().and_then([&low, &high, &note].map(|key| TxnOp::delete(&**key, None)));
    link.kv().txn(deletes).await.map_err(classify)?;
    let [below, above] = outside.map(|range| first_foreign_change(link, range, last));
    let (below, above) = tokio::try_join!(below, above)?;
    match below.max(above) {
        // A replay costs the server a scan of all its history, so no client should repeat it.
        Some(foreign) => link.kv().put(note, foreign.to_string(), None).await.map(|_| false),
        None => link.kv().compact(revision, None).await.map(|_| true),
    }
    .map_err(classify)
}

/// The revision of the first change to a key of the range that is not ours. `last` must have changed one.
async fn first_foreign_change(
    link: &Connection,
    (start, end): (Vec<u8>, Vec<u8>),
    last: i64,
) -> Result<Option<i64>> {
    let mut first = 1;
    'watching: loop {
        let options = WatchOptions::new().with_range(&*end).with_start_revision(first);
        let mut stream =
            link.watch_client().watch(&*start, Some(options)).await.map_err(classify)?;
        while let Some(response) = stream.message().await.map_err(classify)? {
            if response.canceled() {
                let oldest = response.compact_revision();
                first =
                    (first + 1..=last).contains(&oldest).then_some(oldest).ok_or_else(malformed)?;
                continue 'watching;
            }
            for kv in response.events().iter().filter_map(|event| event.kv()) {
                if !is_ours(kv.key()) {
                    return Ok(Some(kv.mod_revision()));
                } else if kv.mod_revision() >= last {
                    return Ok(None);
                }
            }
        }
        return Err(malformed());
    }
}

/// An entry of any namespace, or one of the other keys that a client writes.
fn is_ours(key: &[u8]) -> bool {
    let last = key.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    let is_timer = last
        .strip_prefix(b"%")
        .is_some_and(|id| id.len() == 16 && id.iter().all(u8::is_ascii_hexdigit));
    is_entry(key) || is_timer || matches!(last, b"!" | b"~" | b"%shared")
}
