use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::sleep};

use crate::{
    connection::Server,
    names::{IDLE_TIME, Names},
    protocol::{self, OPS_PER_MULTI},
    tree::Tree,
};

/// Removes the containers that the session made and no longer uses.
#[derive(Clone)]
pub(crate) struct Containers {
    pub(crate) server: Arc<Server>,
    pub(crate) tree: Arc<Tree>,
    pub(crate) names: Arc<Mutex<Names>>,
}

impl Containers {
    /// Ends with the session, which has the sender.
    pub(crate) async fn remove_in_time(self, mut idle_names: mpsc::Receiver<()>) {
        while idle_names.recv().await.is_some() {
            while self.names.lock().has_idle() && !idle_names.is_closed() {
                sleep(IDLE_TIME / 2).await;
                self.remove(false).await;
            }
        }
    }

    /// It makes no connection, which could revive a session that has been given up.
    pub(crate) async fn remove(&self, all: bool) {
        let idle = self.names.lock().take_idle(all);
        let remove = async |names: &[(String, u32)]| {
            let paths: Vec<_> = names.iter().map(|(name, _)| self.tree.container(name)).collect();
            let removed = async {
                let link = self.server.current()?;
                let zk = link.client().ok()?;
                link.call(self.server.timeouts().request, protocol::delete_all(&zk, &paths))
                    .await
                    .ok()?
                    .ok()
            };
            let removed = removed.await.unwrap_or_default();
            for (index, (name, failures)) in names.iter().enumerate() {
                if !matches!(removed.get(index), Some(Ok(_))) {
                    self.names.lock().retry_removal(name.clone(), failures + 1);
                }
            }
        };
        join_all(idle.chunks(OPS_PER_MULTI).map(remove)).await;
    }
}
