//! Removes what dead clients have left on names that nobody asks for any more.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    name_task::NameTasks,
    records::{INBOXES, QUEUES, SESSIONS},
    sessions::SessionId,
    shared::Shared,
    swap::View,
};
use crate::{Result, system::HashSet};

const AT_ONCE: usize = 32;

/// Sweeps the namespace, and returns how long to wait before doing so again. That grows with the
/// number of clients and names, so that all clients together put little load on the store.
pub(super) async fn sweep(tasks: &NameTasks) -> Result<Duration> {
    let Shared { records, others, session: own, .. } = &*tasks.shared;
    let (sessions, inboxes) =
        tokio::try_join!(records.list(SESSIONS, ""), records.list(INBOXES, ""))?;
    let expired = sessions.iter().filter_map(|(name, item)| {
        let session = SessionId::parse(name)?;
        (matches!(others.note(session, item), Ok(None)) && session != *own).then_some(session)
    });
    check_all(&tasks.shared, expired.collect()).await?;
    for (name, item) in inboxes {
        if item.now.saturating_sub(item.written) >= records.timeouts.ttl {
            records.delete(&records.key(INBOXES, name), &item.version).await?;
        }
    }
    let names = names_in_use(tasks, "").await?;
    let for_each_client = Duration::from_millis(1000 + names.len() as u64);
    Ok(for_each_client.mul_f64(sessions.len() as f64).max(records.timeouts.ttl * 2))
}

/// Lists the names that start with `start`, and removes the dead entries that it meets.
pub(super) async fn names_in_use(tasks: &NameTasks, start: &str) -> Result<Vec<String>> {
    let shared = &*tasks.shared;
    let (mut in_use, mut views) = (Vec::new(), Vec::new());
    for (name, item) in shared.records.list(QUEUES, start).await? {
        match View::of(&shared.records, &name, item) {
            Ok(view) => views.push((name, view)),
            // It blocks its name, so an operator should see it.
            Err(_) => in_use.push(name),
        }
    }
    let entries = views.iter().flat_map(|(_, view)| &view.queue.entries);
    let sessions = entries.filter_map(|queued| queued.session).filter(|id| *id != shared.session);
    check_all(shared, sessions.collect()).await?;

    let mut doubtful = Vec::new();
    for (name, View { mut queue, now, .. }) in views {
        let before = queue.entries.len();
        let is_overdue = |session| shared.others.overdue(session).is_some();
        queue.prune(now, |session, entry| {
            shared.is_abandoned(session, entry) || is_overdue(session)
        });
        if queue.entries.len() == before { in_use.push(name) } else { doubtful.push(name) }
    }
    let look = async |name: String| -> Result<Option<String>> {
        Ok((!tasks.read(&name).await?.is_empty()).then_some(name))
    };
    let left: Vec<_> =
        stream::iter(doubtful).map(look).buffer_unordered(AT_ONCE).try_collect().await?;
    in_use.extend(left.into_iter().flatten());
    Ok(in_use)
}

async fn check_all(shared: &Shared, sessions: HashSet<SessionId>) -> Result<()> {
    let check = async |session| shared.others.check(&shared.records, session).await.map(drop);
    stream::iter(sessions).map(Ok).try_for_each_concurrent(AT_ONCE, check).await
}
