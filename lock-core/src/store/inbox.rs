//! Help for a client that loses every race for a queue.
//!
//! If near clients write a queue more often than once in a far client's round trip, the far one's
//! swap never succeeds. It then posts its joins and removals under another key, and one of the others
//! makes them for it. They are stored as a queue, in which an entry without a session is a removal.
//! Any other change it must make itself, so it asks the others to pause their joins until it has.

use std::time::Duration;

use tokio::time::sleep;

use super::{
    queue::{Op, Queue, Queued},
    records::{INBOXES, Records, parse},
};
use crate::{Mode, Result, driver::EntryId, engine::this_client};

/// Its removal asks for a pause. No entry has this id, so it does no harm to a client that takes it
/// at its word.
const PAUSE: EntryId = EntryId(0);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_POLL: Duration = Duration::from_millis(25);

/// Returns the inbox's version, unless the inbox is in use.
pub(super) async fn post(records: &Records, name: &str, ops: &[Op]) -> Result<Option<String>> {
    let removal = |id| Queued::new(id, Mode::Exclusive, None, "");
    let entries = ops.iter().filter_map(|op| match op {
        Op::Look => None,
        Op::Join(queued) => Some(queued.clone()),
        Op::Remove(id) => Some(removal(*id)),
        _ => Some(removal(PAUSE)),
    });
    let mut posted = Queue { entries: entries.collect() };
    // The client only wants to remove the dead.
    if posted.entries.is_empty() {
        posted.entries.push(removal(PAUSE));
    }
    records.write(&records.key(INBOXES, name), &this_client(), posted, None).await
}

pub(super) async fn withdraw(records: &Records, name: &str, version: &str) {
    // One that stays behind grows too old to be followed, and is swept.
    let _ = records.delete(&records.key(INBOXES, name), version).await;
}

/// Empties the inbox, and returns what it asked for. If it asks for a pause, this waits that out first,
/// or, unless the caller `can_wait`, leaves it alone.
pub(super) async fn take(records: &Records, name: &str, can_wait: bool) -> Result<Vec<Op>> {
    let key = records.key(INBOXES, name);
    // A bound on the reads, in case the store's clock has stepped back.
    for _ in 0..LONGEST_PAUSE.as_millis() / PAUSE_POLL.as_millis() {
        let Some(item) = records.read(&key).await? else { break };
        let posted =
            parse(&key, &item, |body| Queue::parse(body, item.written)).unwrap_or_default();
        let age = item.now.saturating_sub(item.written);
        if age < LONGEST_PAUSE && posted.entries.iter().any(|queued| queued.id == PAUSE) {
            if !can_wait {
                break;
            }
            sleep(PAUSE_POLL).await;
            continue;
        }
        if !records.delete(&key, &item.version).await? || age >= records.timeouts.ttl {
            break;
        }
        let op = |queued: Queued| match queued.session {
            Some(_) => Op::Join(queued),
            None => Op::Remove(queued.id),
        };
        return Ok(posted.entries.into_iter().map(op).collect());
    }
    Ok(Vec::new())
}
