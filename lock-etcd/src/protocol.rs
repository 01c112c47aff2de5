//! The queue of a name: keys `<namespace>/<name>/<id>-<mode>`, in the order of their creation.
//!
//! An entry that is to be kept has a keep key, `<key>-kept`, which is created with it and so shares its
//! position. At the grant the keep key moves to a lease of its own, and outlives the session.
//!
//! A new key cannot take the position of an old one. So the placeholder that a forced release leaves is
//! `revoked-<sequence>-<mode>`, and stands where its name says.

use std::{ops::Range, str, time::Duration};

use etcd_client::{
    Compare, CompareOp, DeleteOptions, GetOptions, KeyValue, KvClient, LeaseClient, PutOptions,
    Txn, TxnOp, TxnOpResponse, TxnResponse,
};
use futures_util::future::try_join_all;
use lock_core::{
    Mode, Result,
    driver::{Stored, util::label},
};

use crate::{
    error::{classify, malformed},
    keep,
};

/// The server's default limit.
pub(crate) const OPS_PER_TXN: usize = 128;
/// Nested transactions count towards the limit of their parent.
pub(crate) const NESTED_PER_TXN: usize = OPS_PER_TXN / 2;
/// The ids of leases that keep a hold start here, and those of sessions are below.
pub(crate) const FIRST_KEEP_LEASE: i64 = 1 << 62;
/// A join reads at most this many keys, since all writes wait for it. Keys come in the order of their
/// random ids, so those of a longer queue are a sample from all of it.
const JOIN_READ_LIMIT: usize = 48;
pub(crate) const KEPT: &str = "-kept";
const PLACEHOLDER: &str = "revoked-";

pub(crate) fn keep_key_of(key: &str) -> String {
    format!("{key}{KEPT}")
}

pub(crate) fn placeholder_of(prefix: &str, stored: &Stored) -> String {
    format!("{prefix}{PLACEHOLDER}{}-{}", stored.sequence, label::mode_code(stored.mode))
}

/// The sequence and the mode, if `key` is a placeholder's.
fn parse_placeholder(key: &[u8]) -> Option<(u64, Mode)> {
    let last = key.rsplit(|byte| *byte == b'/').next()?.strip_prefix(PLACEHOLDER.as_bytes())?;
    let (sequence, mode) = str::from_utf8(last).ok()?.split_once('-')?;
    Some((sequence.parse().ok()?, label::parse_mode(mode)))
}

/// Whether `key` is an entry of some lock-any client, in whatever namespace.
pub(crate) fn is_entry(key: &[u8]) -> bool {
    let last = str::from_utf8(key).unwrap_or_default().rsplit('/').next().unwrap_or_default();
    let (id, mode) = label::parse(last.strip_suffix(KEPT).unwrap_or(last));
    id.is_some_and(|id| last.starts_with(&label::of(id, mode))) || parse_placeholder(key).is_some()
}

/// Any key under a name's prefix is in the queue, whoever made it.
pub(crate) fn mode_of(prefix: &str, key: &[u8]) -> Mode {
    if let Some((_, mode)) = parse_placeholder(key) {
        return mode;
    }
    let label = str::from_utf8(key).unwrap_or_default().strip_prefix(prefix).unwrap_or_default();
    label::parse(label.strip_suffix(KEPT).unwrap_or(label)).1
}

pub(crate) fn sequence_of(kv: &KeyValue) -> u64 {
    parse_placeholder(kv.key())
        .map_or(kv.create_revision().unsigned_abs(), |(sequence, _)| sequence)
}

pub(crate) fn was_created_at(key: &str, sequence: u64) -> Compare {
    Compare::create_revision(key, CompareOp::Equal, sequence.cast_signed())
}

/// A name's keys, without their values, at one revision.
pub(crate) struct Snapshot {
    pub(crate) revision: i64,
    pub(crate) keys: Vec<KeyValue>,
    /// Whether keys may have been left out. It can then show that an entry waits, but not that it holds.
    pub(crate) is_sample: bool,
}

/// With `through`, it leaves out the entries behind the one of that sequence.
pub(crate) async fn snapshot(
    mut kv: KvClient,
    prefix: &str,
    through: Option<u64>,
) -> Result<Snapshot> {
    let all = GetOptions::new().with_prefix().with_keys_only();
    let front = all.clone().with_max_create_revision(through.unwrap_or(0).cast_signed());
    let mut gets = vec![TxnOp::get(prefix, Some(front))];
    gets.extend(through.map(|_| TxnOp::get(format!("{prefix}{PLACEHOLDER}"), Some(all))));
    let response = kv.txn(Txn::new().and_then(gets)).await.map_err(classify)?;
    let revision = response.header().ok_or_else(malformed)?.revision();
    Ok(Snapshot { revision, keys: reads(&response).concat(), is_sample: false })
}

pub(crate) struct Join {
    pub(crate) prefix: String,
    pub(crate) key: String,
    pub(crate) record: String,
    pub(crate) lease: i64,
    pub(crate) has_keep_key: bool,
    /// Whether to read the queue in the same transaction.
    pub(crate) reads_queue: bool,
}

pub(crate) struct Joined {
    pub(crate) sequence: u64,
    /// The lease that the key is on.
    pub(crate) lease: i64,
    pub(crate) queue: Option<Snapshot>,
}

/// Creates the keys, or finds them after an earlier attempt. It never writes over a key, so a copy
/// that lands late cannot put one back on an old lease. The joins must be for different names, since
/// a transaction's writes share one revision.
pub(crate) async fn join(mut kv: KvClient, joins: &[&Join]) -> Result<Vec<Result<Joined>>> {
    let (mut absent, mut create, mut find) = (Vec::new(), Vec::new(), Vec::new());
    for join in joins {
        let put = |key: &str| {
            TxnOp::put(key, &*join.record, Some(PutOptions::new().with_lease(join.lease)))
        };
        absent.push(was_created_at(&join.key, 0));
        create.push(put(&join.key));
        if join.has_keep_key {
            absent.push(was_created_at(&keep_key_of(&join.key), 0));
            create.push(put(&keep_key_of(&join.key)));
        }
        if join.reads_queue {
            let keys = GetOptions::new().with_prefix().with_keys_only();
            create.push(TxnOp::get(&*join.prefix, Some(keys.with_limit(JOIN_READ_LIMIT as i64))));
        }
        find.push(TxnOp::get(&*join.key, Some(GetOptions::new().with_keys_only())));
    }
    let response =
        kv.txn(Txn::new().when(absent).and_then(create).or_else(find)).await.map_err(classify)?;
    let revision = response.header().ok_or_else(malformed)?.revision();
    let mut reads = reads(&response).into_iter();
    let joined = |join: &&Join| {
        if response.succeeded() {
            let keys = join.reads_queue.then(|| reads.next().ok_or_else(malformed)).transpose()?;
            let queue = keys.map(|keys| Snapshot {
                revision,
                is_sample: keys.len() >= JOIN_READ_LIMIT,
                keys,
            });
            return Ok(Joined { sequence: revision.unsigned_abs(), lease: join.lease, queue });
        }
        let own = reads.next().and_then(|mut found| found.pop()).ok_or_else(malformed)?;
        Ok(Joined { sequence: sequence_of(&own), lease: own.lease(), queue: None })
    };
    Ok(joins.iter().map(joined).collect())
}

pub(crate) async fn update(
    mut kv: KvClient,
    key: &str,
    sequence: u64,
    record: &str,
) -> Result<bool> {
    let put = TxnOp::put(key, record, Some(PutOptions::new().with_ignore_lease()));
    let txn = Txn::new().when([was_created_at(key, sequence)]).and_then([put]);
    Ok(kv.txn(txn).await.map_err(classify)?.succeeded())
}

/// Says for each key whether it was there.
pub(crate) async fn leave(mut kv: KvClient, keys: Vec<String>) -> Result<Vec<Result<bool>>> {
    if let [key] = &keys[..] {
        return Ok(vec![Ok(kv.delete(&**key, None).await.map_err(classify)?.deleted() > 0)]);
    }
    let deletes: Vec<_> = keys.into_iter().map(|key| TxnOp::delete(key, None)).collect();
    let response = kv.txn(Txn::new().and_then(deletes)).await.map_err(classify)?;
    let deleted = |op| match op {
        TxnOpResponse::Delete(delete) => Ok(delete.deleted() > 0),
        _ => Err(malformed()),
    };
    Ok(response.op_responses().into_iter().map(deleted).collect())
}

/// Does `op` only if `key` exists, on a lease whose id is in `leases`.
pub(crate) fn if_on_lease(key: &str, leases: Range<i64>, op: TxnOp) -> TxnOp {
    let above = Compare::lease(key, CompareOp::Greater, leases.start - 1);
    TxnOp::txn(
        Txn::new().when([above, Compare::lease(key, CompareOp::Less, leases.end)]).and_then([op]),
    )
}

/// Moves each key to its lease, from an earlier one of the session whose first lease was `first`. A
/// put keeps the key's position, and a copy that lands late finds nothing to do.
pub(crate) async fn move_keys(mut kv: KvClient, first: i64, keys: &[(String, i64)]) -> Result<()> {
    let move_key = |(key, lease): &(String, i64)| {
        let put =
            TxnOp::put(&**key, "", Some(PutOptions::new().with_ignore_value().with_lease(*lease)));
        if_on_lease(key, first..*lease, put)
    };
    let moves: Vec<_> = keys.iter().map(move_key).collect();
    kv.txn(Txn::new().and_then(moves)).await.map(drop).map_err(classify)
}

/// Deletes an entry's key, and says whether it was there. Its keep key stays, unless that is on a
/// session's lease, as after a late join.
pub(crate) async fn detach(mut kv: KvClient, key: &str) -> Result<bool> {
    let keep_key = keep_key_of(key);
    let unused = if_on_lease(&keep_key, 1..FIRST_KEEP_LEASE, TxnOp::delete(&*keep_key, None));
    let response = kv.txn(Txn::new().and_then([TxnOp::delete(key, None), unused])).await;
    Ok(has_deleted_first(&response.map_err(classify)?))
}

fn has_deleted_first(response: &TxnResponse) -> bool {
    matches!(response.op_responses().first(), Some(TxnOpResponse::Delete(key)) if key.deleted() > 0)
}

/// A linearizable read of whether each key still has its sequence. Returns the Raft term, and the
/// positions of those that do not. `probe` is any key that may be read.
pub(crate) async fn find_gone(
    mut kv: KvClient,
    probe: &str,
    keys: &[(String, u64)],
) -> Result<(u64, Vec<usize>)> {
    let get = |key: &str| TxnOp::get(key, Some(GetOptions::new().with_keys_only()));
    let all_there: Vec<_> =
        keys.iter().map(|(key, sequence)| was_created_at(key, *sequence)).collect();
    // Without a get, a member would answer from its own state.
    let response =
        kv.txn(Txn::new().when(all_there).and_then([get(probe)])).await.map_err(classify)?;
    let term = response.header().ok_or_else(malformed)?.raft_term();
    if response.succeeded() {
        return Ok((term, Vec::new()));
    }
    let gets: Vec<_> = keys.iter().map(|(key, _)| get(key)).collect();
    let found = reads(&kv.txn(Txn::new().and_then(gets)).await.map_err(classify)?);
    if found.len() != keys.len() {
        return Err(malformed());
    }
    let is_gone = |at: &usize| found[*at].first().map(sequence_of) != Some(keys[*at].1);
    Ok((term, (0..keys.len()).filter(is_gone).collect()))
}

pub(crate) fn reads(response: &TxnResponse) -> Vec<Vec<KeyValue>> {
    let read =
        |op| if let TxnOpResponse::Get(mut read) = op { Some(read.take_kvs()) } else { None };
    response.op_responses().into_iter().filter_map(read).collect()
}

/// An entry with a keep key is listed once, under the keep key.
pub(crate) async fn read(
    mut kv: KvClient,
    leases: LeaseClient,
    prefix: &str,
) -> Result<Vec<Stored>> {
    let response = kv.get(prefix, Some(GetOptions::new().with_prefix())).await.map_err(classify)?;
    // Each with the lease of its keep, if it has one.
    let mut queue: Vec<(Stored, Option<i64>)> = Vec::new();
    // The keys come sorted, so a keep key follows its entry.
    for kv in response.kvs() {
        let key = String::from_utf8_lossy(kv.key()).into_owned();
        let mut stored =
            Stored::new(key, mode_of(prefix, kv.key()), sequence_of(kv), kv.value().to_vec());
        stored.version = kv.mod_revision();
        let mut keep = None;
        if let Some(entry) = stored.key.strip_suffix(KEPT) {
            let own =
                queue.pop_if(|(last, _)| last.key == entry && last.sequence == stored.sequence);
            stored.is_detached = own.is_none();
            keep = Some(kv.lease()).filter(|lease| *lease >= FIRST_KEEP_LEASE);
        }
        queue.push((stored, keep));
    }
    let with_time_left = |(mut stored, keep): (Stored, Option<i64>)| {
        let mut leases = leases.clone();
        async move {
            if let Some(lease) = keep {
                let left = leases.time_to_live(lease, None).await.map_err(keep::failure)?.ttl();
                stored.keep_left = Some(Duration::from_secs(left.try_into().unwrap_or(0)));
            }
            Result::Ok(stored)
        }
    };
    let mut queue = try_join_all(queue.into_iter().map(with_time_left)).await?;
    queue.sort_by_key(|stored| stored.sequence);
    Ok(queue)
}

pub(crate) async fn evict(mut kv: KvClient, leases: LeaseClient, stored: &Stored) -> Result<bool> {
    let unchanged = Compare::mod_revision(&*stored.key, CompareOp::Equal, stored.version);
    let keys = [&*stored.key].into_iter().chain(stored.key.strip_suffix(KEPT));
    let response =
        kv.txn(Txn::new().when([unchanged]).and_then(deletes(keys))).await.map_err(classify)?;
    revoke_emptied(leases, &response).await;
    Ok(response.succeeded())
}

/// Removes an entry with its keep key, and says whether it was there.
pub(crate) async fn leave_with_keep(
    mut kv: KvClient,
    leases: LeaseClient,
    key: &str,
) -> Result<bool> {
    let txn = Txn::new().and_then(deletes([key, &keep_key_of(key)].into_iter()));
    let response = kv.txn(txn).await.map_err(classify)?;
    revoke_emptied(leases, &response).await;
    Ok(has_deleted_first(&response))
}

pub(crate) fn deletes<'a>(keys: impl Iterator<Item = &'a str>) -> Vec<TxnOp> {
    keys.map(|key| TxnOp::delete(key, Some(DeleteOptions::new().with_prev_key()))).collect()
}

/// Revokes the lease of a keep key that `response` has deleted. If that fails, it expires.
pub(crate) async fn revoke_emptied(mut leases: LeaseClient, response: &TxnResponse) {
    for op in response.op_responses() {
        if let TxnOpResponse::Delete(delete) = op
            && let Some(keep_key) =
                delete.prev_kvs().first().filter(|kv| kv.lease() >= FIRST_KEEP_LEASE)
        {
            let _ = leases.revoke(keep_key.lease()).await;
        }
    }
}

pub(crate) fn whole_seconds(duration: Duration) -> i64 {
    (duration.as_secs() + u64::from(duration.subsec_nanos() > 0)).cast_signed()
}

/// The names under `root` that start with `prefix` and have keys.
pub(crate) async fn names(kv: KvClient, root: &str, prefix: &str) -> Result<Vec<String>> {
    let name = |kv: &KeyValue| {
        let (name, _entry) = str::from_utf8(kv.key()).ok()?.strip_prefix(root)?.split_once('/')?;
        Some(name.to_owned())
    };
    Ok(snapshot(kv, &format!("{root}{prefix}"), None).await?.keys.iter().filter_map(name).collect())
}
