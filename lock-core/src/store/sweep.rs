//! Removes what dead clients have left on names that nobody asks for any more.
//!
//! An item that cannot be read is left alone, and stops nothing else.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use tokio::time::Instant;

use super::{
    liveness::SessionId,
    namespace::{COUNTERS, INBOXES, Namespace, QUEUES, SESSIONS, parse},
    shared::Shared,
    swap::{Swapper, View},
    traits::{Item, Page},
};
use crate::{
    api::{ErrorKind, Result},
    proto::Op,
    system::HashSet,
};

const FOLDERS: [&str; 3] = [SESSIONS, INBOXES, QUEUES];
/// The items of each folder that a short-lived client reads, and the names that are cleaned at once.
const PAGE: usize = 64;
/// For this long, a short-lived client goes on to further pages while they are mostly dead.
const CATCHING_UP: Duration = Duration::from_secs(1);

type Listed = Vec<(String, Item)>;

/// Sweeps the namespace, and returns how long to wait before doing so again. That grows with the
/// number of clients and names, so that all clients together put little load on the store.
pub(super) async fn sweep_all(shared: &Arc<Shared>) -> Result<Duration> {
    let Shared { namespace, others, .. } = &**shared;
    let [sessions, inboxes, queues] = FOLDERS.map(|folder| namespace.list(folder, ""));
    let (sessions, inboxes, queues) = tokio::try_join!(sessions, inboxes, queues)?;
    let ids: Vec<_> = sessions.iter().filter_map(|(name, _)| SessionId::parse(name)).collect();
    let names = clean(shared, [sessions, inboxes, queues]).await?;
    // An outage leaves many dead sessions, which make no load.
    let is_alive = |id: &&SessionId| !others.is_over(**id) && others.overdue(**id).is_none();
    let clients = ids.iter().filter(is_alive).count();
    let for_each_client = Duration::from_millis(1000 + names as u64);
    Ok(for_each_client.mul_f64(clients as f64).max(namespace.timeouts.ttl * 2))
}

/// Sweeps from where the last client stopped, at a cost that does not grow with the namespace.
pub(super) async fn sweep_some(shared: &Arc<Shared>) -> Result<()> {
    let (namespace, started) = (&shared.namespace, Instant::now());
    loop {
        let bookmark = Bookmark::read(namespace).await?;
        let read = |(folder, from): (&'static str, String)| async move {
            namespace.page(folder, &from, PAGE).await
        };
        let pages =
            try_join_all(FOLDERS.into_iter().zip(bookmark.starts.clone()).map(read)).await?;
        let mut pages: [Page; 3] = pages.try_into().unwrap_or_default();
        let next = pages.each_ref().map(|page| page.next.clone());
        let listed = pages.each_mut().map(|page| std::mem::take(&mut page.items));
        let ((), in_use) =
            tokio::try_join!(bookmark.replace(namespace, &next), clean(shared, listed))?;
        let [.., next_queue] = &next;
        if next_queue.is_empty() || in_use > PAGE / 2 || started.elapsed() > CATCHING_UP {
            return Ok(());
        }
    }
}

/// Where the next page of each folder starts, a line for each. It exists only while a folder has
/// further pages.
struct Bookmark {
    key: String,
    version: Option<String>,
    starts: [String; 3],
}

impl Bookmark {
    async fn read(namespace: &Namespace) -> Result<Self> {
        let key = namespace.key(COUNTERS, "sweep");
        let item = namespace.read(&key).await?;
        let lines =
            |body: &str| Vec::from_iter(body.split('\n').map(str::to_owned)).try_into().ok();
        let starts = item.as_ref().and_then(|item| parse(&key, item, lines).ok());
        Ok(Self { key, version: item.map(|item| item.version), starts: starts.unwrap_or_default() })
    }

    /// If another client has moved it meanwhile, that stands.
    async fn replace(&self, namespace: &Namespace, starts: &[String; 3]) -> Result<()> {
        let version = self.version.as_deref();
        if starts.iter().any(|start| !start.is_empty()) {
            namespace.write(&self.key, "sweep", starts.join("\n"), version).await?;
        } else if let Some(version) = version {
            namespace.delete(&self.key, version).await?;
        }
        Ok(())
    }
}

/// Returns how many of the queues are still in use.
async fn clean(shared: &Arc<Shared>, [sessions, inboxes, queues]: [Listed; 3]) -> Result<usize> {
    let Shared { namespace, others, session: own, .. } = &**shared;
    let expired = sessions.iter().filter_map(|(name, item)| {
        let session = SessionId::parse(name).filter(|session| session != own)?;
        matches!(others.note(session, item), Ok(None)).then_some(session)
    });
    check_all(shared, expired.collect()).await?;
    for (name, item) in inboxes {
        if item.now.saturating_sub(item.written) >= namespace.timeouts.ttl {
            namespace.delete(&namespace.key(INBOXES, name), &item.version).await?;
        }
    }
    Ok(names_in_use(shared, queues).await?.len())
}

/// The names of those `queues` that have a live entry. It removes the dead entries that it meets.
pub(super) async fn names_in_use(shared: &Arc<Shared>, queues: Listed) -> Result<Vec<String>> {
    let (mut in_use, mut views) = (Vec::new(), Vec::new());
    for (name, item) in queues {
        match View::of(&shared.namespace, &name, item) {
            Ok(view) => views.push((name, view)),
            // It blocks its name, so an operator should see it.
            Err(_) => in_use.push(name),
        }
    }
    let entries = views.iter().flat_map(|(_, view)| &view.queue.lines);
    let sessions = entries.filter_map(|line| line.session).filter(|id| *id != shared.session);
    check_all(shared, sessions.collect()).await?;

    let mut with_dead = Vec::new();
    for (name, View { mut queue, now, .. }) in views {
        let before = queue.lines.len();
        let is_overdue = |session| shared.others.overdue(session).is_some();
        queue.prune(now, |session, entry| {
            shared.is_abandoned(session, entry) || is_overdue(session)
        });
        if queue.lines.len() == before { in_use.push(name) } else { with_dead.push(name) }
    }
    let look = async |name: String| -> Result<Option<String>> {
        let read =
            unless_garbled(Swapper::new(shared.clone(), &name).run(None, &[Op::Read]).await)?;
        Ok(read.is_none_or(|read| !shared.alive(&read.view).is_empty()).then_some(name))
    };
    let left: Vec<_> =
        stream::iter(with_dead).map(look).buffer_unordered(PAGE).try_collect().await?;
    in_use.extend(left.into_iter().flatten());
    Ok(in_use)
}

async fn check_all(shared: &Shared, sessions: HashSet<SessionId>) -> Result<()> {
    let check = async |session| unless_garbled(shared.others.check(session).await).map(drop);
    stream::iter(sessions).map(Ok).try_for_each_concurrent(PAGE, check).await
}

/// `None` in place of an error that is about one item.
fn unless_garbled<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Other => Ok(None),
        result => result.map(Some),
    }
}
