//! Any number of watches over one stream. Each starts now, never in the past: the server serves
//! such a watch from a loop that runs every 100 ms.

use std::{collections::HashMap, future::pending, sync::Arc};

use etcd_client::{WatchClient, WatchOptions, WatchResponse};
use futures_util::FutureExt;
use lock_core::driver::util::{Endpoint, shrink};
use parking_lot::Mutex;
use tokio::sync::mpsc;

#[derive(Clone)]
pub(crate) struct Watches {
    table: Arc<Mutex<Table>>,
    commands: mpsc::UnboundedSender<Command>,
}

enum Command {
    Watch(Vec<u8>, WatchOptions),
    Cancel(i64),
}

#[derive(Default)]
struct Table {
    last_id: i64,
    open: HashMap<i64, mpsc::UnboundedSender<WatchResponse>>,
}

impl Watches {
    /// The stream ends at the first trouble, and closes the connection: a new one also has a new
    /// auth token. The watches then fall silent, so whoever awaits one also awaits that closing.
    pub(crate) fn spawn(client: WatchClient, endpoint: Endpoint) -> Self {
        let (commands, queue) = mpsc::unbounded_channel();
        let table = Arc::<Mutex<Table>>::default();
        endpoint.clone().spawn(stream(client, queue, table.clone()).map(move |_| endpoint.close()));
        Self { table, commands }
    }

    /// Returns once the server has confirmed the watch, so that it sees every later change.
    pub(crate) async fn watch(&self, key: Vec<u8>, options: WatchOptions) -> Watch {
        let (sender, responses) = mpsc::unbounded_channel();
        let id = {
            let Table { last_id, open } = &mut *self.table.lock();
            *last_id += 1;
            open.insert(*last_id, sender);
            *last_id
        };
        let _ = self.commands.send(Command::Watch(key, options.with_watch_id(id)));
        let mut watch = Watch { watches: self.clone(), id, responses };
        watch.next().await;
        watch
    }
}

/// Dropping it cancels the watch.
pub(crate) struct Watch {
    watches: Watches,
    id: i64,
    responses: mpsc::UnboundedReceiver<WatchResponse>,
}

impl Watch {
    pub(crate) async fn next(&mut self) -> WatchResponse {
        match self.responses.recv().await {
            Some(response) => response,
            None => pending().await,
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let open = &mut self.watches.table.lock().open;
        open.remove(&self.id);
        shrink(open);
        let _ = self.watches.commands.send(Command::Cancel(self.id));
    }
}

async fn stream(
    mut client: WatchClient,
    mut commands: mpsc::UnboundedReceiver<Command>,
    table: Arc<Mutex<Table>>,
) -> Option<()> {
    let Command::Watch(key, options) = commands.recv().await? else { return None };
    let (mut requests, mut responses) = client.watch(key, Some(options)).await.ok()?.split();
    let send = async {
        loop {
            match commands.recv().await? {
                Command::Watch(key, options) => requests.watch(key, Some(options)).await.ok()?,
                Command::Cancel(id) => requests.cancel(id).await.ok()?,
            }
        }
    };
    let receive = async {
        loop {
            let response = responses.message().await.ok()??;
            let table = table.lock();
            let watch = table.open.get(&response.watch_id());
            let is_refused_or_dropped =
                response.canceled() && (response.created() || watch.is_some());
            if is_refused_or_dropped {
                return None;
            }
            if let Some(watch) = watch {
                let _ = watch.send(response);
            }
        }
    };
    tokio::select! {
        end = send => end,
        end = receive => end,
    }
}
