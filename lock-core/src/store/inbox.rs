//! Help for a client that loses every race for a queue.
//!
//! If near clients write a queue more often than once in a far client's round trip, the far one's
//! swap never succeeds. It then posts its joins and removals under another key, and one of the others
//! makes them for it. They are stored as a queue, in which an entry without a session is a removal.

use super::{
    queue::{Op, Queue, Queued},
    records::{INBOXES, Records, parse},
};
use crate::{Mode, Result, engine::this_client};

/// Returns the inbox's version, unless there is nothing to post or the inbox is in use.
pub(super) async fn post(records: &Records, name: &str, ops: &[Op]) -> Result<Option<String>> {
    let entries = ops.iter().filter_map(|op| match op {
        Op::Join(queued) => Some(queued.clone()),
        Op::Remove(id) => Some(Queued::new(*id, Mode::Exclusive, None, "")),
        _ => None,
    });
    let posted = Queue { entries: entries.collect() };
    if posted.entries.is_empty() {
        return Ok(None);
    }
    records.write(&records.key(INBOXES, name), &this_client(), posted, None).await
}

pub(super) async fn withdraw(records: &Records, name: &str, version: &str) {
    // One that stays behind grows too old to be followed, and is swept.
    let _ = records.delete(&records.key(INBOXES, name), version).await;
}

/// Empties the inbox, and returns what it asked for.
pub(super) async fn take(records: &Records, name: &str) -> Result<Vec<Op>> {
    let key = records.key(INBOXES, name);
    let Some(item) = records.read(&key).await? else { return Ok(Vec::new()) };
    let is_recent = item.now.saturating_sub(item.written) < records.timeouts.ttl;
    if !records.delete(&key, &item.version).await? || !is_recent {
        return Ok(Vec::new());
    }
    let posted = parse(&key, &item, |body| Queue::parse(body, item.written))?;
    let op = |queued: Queued| match queued.session {
        Some(_) => Op::Join(queued),
        None => Op::Remove(queued.id),
    };
    Ok(posted.entries.into_iter().map(op).collect())
}
