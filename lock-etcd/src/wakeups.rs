//! Follows the deletions in queues that have waiters, over one watch stream.
//!
//! A watch that starts in the past waits for a 100 ms loop in the server. So a name's watch is kept
//! open, and a waiter applies its events to the queue that it read when it joined. Events come in
//! order, so a waiter that sees the way clear would also have seen its own key go.

use std::{collections::HashMap, sync::Arc};

use etcd_client::{WatchClient, WatchFilterType, WatchOptions, WatchResponse};
use futures_util::FutureExt;
use lock_core::driver::{
    EntryId, Wake,
    support::{Crew, shrink},
};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::queue::View;

#[derive(Clone)]
pub(crate) struct Wakeups {
    table: Arc<Mutex<Table>>,
    commands: mpsc::UnboundedSender<Command>,
}

enum Command {
    Watch(i64, String),
    Cancel(i64),
}

#[derive(Default)]
struct Table {
    ids: HashMap<String, i64>,
    watches: HashMap<i64, Watch>,
    last_id: i64,
}

#[derive(Default)]
struct Watch {
    /// Cancelled once the server has confirmed the watch.
    open: CancellationToken,
    idle: bool,
    followers: HashMap<EntryId, Following>,
}

#[derive(Default)]
struct Following {
    /// Revisions and keys, kept until the view is there to apply them to.
    deletions: Vec<(i64, Vec<u8>)>,
    waiter: Option<(View, oneshot::Sender<Wake>)>,
}

impl Following {
    fn settle(&mut self) {
        let Some((view, _)) = &mut self.waiter else { return };
        self.deletions.drain(..).for_each(|(revision, key)| view.delete(revision, &key));
        if let Some(wake) = view.wake()
            && let Some((_, waiter)) = self.waiter.take()
        {
            let _ = waiter.send(wake);
        }
    }
}

impl Wakeups {
    pub(crate) fn spawn(crew: &Crew, client: WatchClient, severed: CancellationToken) -> Self {
        let (commands, queue) = mpsc::unbounded_channel();
        let table = Arc::<Mutex<Table>>::default();
        let stream = stream(client, queue, table.clone());
        let sever = severed.clone().drop_guard();
        crew.serve(&severed, stream.map(|_| drop(sever)));
        Self { table, commands }
    }

    /// Starts to collect deletions for an entry, if the queue under `prefix` is being watched.
    pub(crate) fn follow(&self, prefix: &str, entry: EntryId) -> Option<Follower> {
        let mut table = self.table.lock();
        let id = *table.ids.get(prefix)?;
        let watch = table.watches.get_mut(&id).filter(|watch| watch.open.is_cancelled())?;
        watch.idle = false;
        watch.followers.insert(entry, Following::default());
        Some(Follower { table: self.table.clone(), watch: id, entry })
    }

    /// Waits until the queue under `prefix` is being watched.
    pub(crate) async fn watch(&self, prefix: String) {
        let open = {
            let Table { ids, watches, last_id } = &mut *self.table.lock();
            let id = *ids.entry(prefix).or_insert_with_key(|prefix| {
                *last_id += 1;
                let _ = self.commands.send(Command::Watch(*last_id, prefix.clone()));
                *last_id
            });
            let watch = watches.entry(id).or_default();
            watch.idle = false;
            watch.open.clone()
        };
        open.cancelled().await;
    }

    /// Closes the watches that nobody has used since the last call.
    pub(crate) fn close_idle(&self) {
        let Table { ids, watches, .. } = &mut *self.table.lock();
        watches.retain(|id, watch| {
            let unused = watch.open.is_cancelled() && watch.followers.is_empty();
            let close = std::mem::replace(&mut watch.idle, unused) && unused;
            if close {
                let _ = self.commands.send(Command::Cancel(*id));
            }
            !close
        });
        ids.retain(|_, id| watches.contains_key(id));
        shrink(ids);
        shrink(watches);
    }
}

/// An entry's subscription to its queue's deletions.
pub(crate) struct Follower {
    table: Arc<Mutex<Table>>,
    watch: i64,
    entry: EntryId,
}

impl Follower {
    /// `view` must have been read after the follower was made.
    pub(crate) async fn wait(self, view: View) -> Wake {
        let (wake, woken) = oneshot::channel();
        if let Some(watch) = self.table.lock().watches.get_mut(&self.watch)
            && let Some(following) = watch.followers.get_mut(&self.entry)
        {
            following.waiter = Some((view, wake));
            following.settle();
        } else {
            return Wake::Check;
        }
        woken.await.unwrap_or(Wake::Check)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        if let Some(watch) = self.table.lock().watches.get_mut(&self.watch) {
            watch.followers.remove(&self.entry);
        }
    }
}

/// Ends at the first trouble, and with it the connection: a new one also has a new auth token.
async fn stream(
    mut client: WatchClient,
    mut commands: mpsc::UnboundedReceiver<Command>,
    table: Arc<Mutex<Table>>,
) -> Option<()> {
    let options = |id| {
        Some(
            WatchOptions::new()
                .with_prefix()
                .with_watch_id(id)
                .with_filters([WatchFilterType::NoPut]),
        )
    };
    let Command::Watch(id, prefix) = commands.recv().await? else { return None };
    let (mut requests, mut responses) = client.watch(prefix, options(id)).await.ok()?.split();
    let send = async {
        loop {
            match commands.recv().await? {
                Command::Watch(id, prefix) => requests.watch(prefix, options(id)).await.ok()?,
                Command::Cancel(id) => requests.cancel(id).await.ok()?,
            }
        }
    };
    let receive = async {
        loop {
            let response = responses.message().await.ok()??;
            table.lock().apply(&response)?;
        }
    };
    tokio::select! {
        end = send => end,
        end = receive => end,
    }
}

impl Table {
    /// Returns `None` if the server has refused or dropped a watch.
    fn apply(&mut self, response: &WatchResponse) -> Option<()> {
        let watch = self.watches.get_mut(&response.watch_id());
        if response.canceled() && (response.created() || watch.is_some()) {
            return None;
        }
        let Some(watch) = watch else { return Some(()) };
        watch.open.cancel();
        for following in watch.followers.values_mut() {
            let deleted = response.events().iter().filter_map(|event| event.kv());
            following.deletions.extend(deleted.map(|kv| (kv.mod_revision(), kv.key().to_vec())));
            following.settle();
        }
        Some(())
    }
}
