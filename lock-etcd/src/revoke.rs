//! A forced release: one transaction removes the holder's key, and leaves a placeholder that expires.

use std::time::Duration;

use etcd_client::{Compare, CompareOp, PutOptions, Txn, TxnOp};
use lock_core::{Result, driver::Stored};

use crate::{
    connection::Connection,
    error::classify,
    keep::{failure, grant},
    protocol::{self, KEPT, deletes, placeholder_of, revoke_emptied, whole_seconds},
};

/// The placeholder's lease runs from its grant, and the holder's deadline from the transaction. So that
/// also writes a key on a lease of this many seconds, and fails if it arrives later than that.
const LATEST: i64 = 2;

/// `prefix` is that of the name, and `root` that of the namespace.
pub(crate) async fn revoke(
    link: &Connection,
    (root, prefix): (&str, &str),
    stored: &Stored,
    record: &str,
    ttl: Duration,
) -> Result<bool> {
    let key = stored.key.strip_suffix(KEPT).unwrap_or(&stored.key);
    let Some(holder) = link.kv().get(key, None).await.map_err(classify)?.take_kvs().pop() else {
        return protocol::evict(link.kv(), link.leases(), stored).await;
    };
    // The record of an earlier version does not tell the TTL.
    let granted =
        link.leases().time_to_live(holder.lease(), None).await.map_err(failure)?.granted_ttl();
    let seconds = if granted > 0 { granted } else { whole_seconds(ttl) };
    let timer = grant(link, LATEST).await?;
    let lease = grant(link, seconds + LATEST).await?;

    let on = |lease| Some(PutOptions::new().with_lease(lease));
    let mut writes = vec![
        TxnOp::put(format!("{root}%{timer:x}"), "", on(timer)),
        // Before the deletes, so that no watcher sees the position empty.
        TxnOp::put(placeholder_of(prefix, stored), record, on(lease)),
    ];
    writes.extend(deletes([key].into_iter().chain((key != stored.key).then_some(&*stored.key))));
    let unchanged = Compare::mod_revision(&*stored.key, CompareOp::Equal, stored.version);
    let response =
        link.kv().txn(Txn::new().when([unchanged]).and_then(writes)).await.map_err(failure)?;
    let _ = link.leases().revoke(timer).await;
    if !response.succeeded() {
        let _ = link.leases().revoke(lease).await;
    }
    revoke_emptied(link.leases(), &response).await;
    Ok(response.succeeded())
}
