//! Holds that outlive their session: the entry's keep key is on a lease of its own, which nobody renews.

use std::time::Duration;

use etcd_client::{
    Compare, CompareOp, KeyValue, LeaseGrantOptions, PutOptions, Txn, TxnOp, TxnOpResponse,
};
use lock_core::{Error, ErrorKind, Result, driver::Stored};

use crate::{
    connection::Connection,
    error::{classify, malformed},
    protocol::{FIRST_KEEP_LEASE, if_on_lease, keep_key_of, was_created_at, whole_seconds},
};

/// Moves the keep key of a granted entry to a lease of `duration`. Returns false if either is gone.
pub(crate) async fn keep(
    link: &Connection,
    key: &str,
    sequence: u64,
    record: &str,
    duration: Duration,
) -> Result<bool> {
    let (keep_key, lease) = (keep_key_of(key), grant(link, whole_seconds(duration)).await?);
    let put = TxnOp::put(&*keep_key, record, Some(PutOptions::new().with_lease(lease)));
    // Only once, or a copy that lands late could undo an extension.
    let move_keep_key = if_on_lease(&keep_key, 1..FIRST_KEEP_LEASE, put);
    let update = TxnOp::put(key, record, Some(PutOptions::new().with_ignore_lease()));
    let txn = Txn::new().when([was_created_at(key, sequence)]).and_then([move_keep_key, update]);
    let response = link.kv().txn(txn).await.map_err(failure)?;
    if matches!(response.op_responses().first(), Some(TxnOpResponse::Txn(moved)) if moved.succeeded())
    {
        return Ok(true);
    }
    let _ = link.leases().revoke(lease).await;
    // An earlier attempt has landed, and the time must count from this one.
    while let Some(found) = get(link, &keep_key).await?.filter(|_| response.succeeded()) {
        if lengthen(link, &found, duration).await? {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(crate) async fn extend(
    link: &Connection,
    keep_key: &Stored,
    duration: Duration,
) -> Result<bool> {
    match get(link, &keep_key.key).await? {
        Some(found) if found.mod_revision() == keep_key.version => {
            lengthen(link, &found, duration).await
        }
        _ => Ok(false),
    }
}

/// Moves a keep key to a lease that lasts at least `duration`, and no less than its present one.
/// Returns false if the keep key has changed.
async fn lengthen(link: &Connection, keep_key: &KeyValue, duration: Duration) -> Result<bool> {
    let present = link.leases().time_to_live(keep_key.lease(), None).await.map_err(failure)?;
    // The server rounds down what is left.
    let (left, term) = (present.ttl(), present.header().ok_or_else(malformed)?.raft_term());
    // A former leader may end a lease at the time that it knew of, whatever its successor says.
    if left >= whole_seconds(duration)
        && keep_key.lease() & TERM_BITS == term.cast_signed() & TERM_BITS
    {
        return Ok(true);
    }
    let lease = grant(link, whole_seconds(duration).max(left.saturating_add(1))).await?;
    let unchanged =
        Compare::mod_revision(keep_key.key(), CompareOp::Equal, keep_key.mod_revision());
    let put = TxnOp::put(
        keep_key.key(),
        "",
        Some(PutOptions::new().with_ignore_value().with_lease(lease)),
    );
    let txn = Txn::new().when([unchanged]).and_then([put]);
    let moved = link.kv().txn(txn).await.map_err(failure)?.succeeded();
    let _ = link.leases().revoke(if moved { keep_key.lease() } else { lease }).await;
    Ok(moved)
}

/// The low 16 bits of a keep's lease id are the Raft term at its grant.
const TERM_BITS: i64 = 0xffff;

pub(crate) async fn grant(link: &Connection, seconds: i64) -> Result<i64> {
    let id =
        FIRST_KEEP_LEASE | fastrand::i64(0..1 << 46) << 16 | link.term.cast_signed() & TERM_BITS;
    link.leases()
        .grant(seconds, Some(LeaseGrantOptions::new().with_id(id)))
        .await
        .map_err(classify)?;
    Ok(id)
}

/// The keep key, if it is on a keep's lease.
async fn get(link: &Connection, keep_key: &str) -> Result<Option<KeyValue>> {
    let found = link.kv().get(keep_key, None).await.map_err(classify)?.take_kvs().pop();
    Ok(found.filter(|keep_key| keep_key.lease() >= FIRST_KEEP_LEASE))
}

/// That a keep's lease is missing says nothing of the session's.
pub(crate) fn failure(error: etcd_client::Error) -> Error {
    match classify(error) {
        error if error.kind() == ErrorKind::Lost => Error::unavailable(error.to_string()),
        error => error,
    }
}
