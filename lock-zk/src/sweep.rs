//! Removes the keeps that have run out on names that nobody asks for any more. The server then removes
//! their containers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{connection::Server, tree::Tree};

/// How many names one sweep looks into. They are drawn at random, so that all get their turn.
const SAMPLE: usize = 128;
/// The mean time between a session's sweeps.
const TTLS_BETWEEN_SWEEPS: f64 = 30.0;

pub(crate) struct Sweeper {
    server: Arc<Server>,
    tree: Arc<Tree>,
    next: Mutex<Instant>,
    /// Whether the session has joined a queue since its last sweep.
    is_owed: AtomicBool,
}

impl Sweeper {
    pub(crate) fn new(server: Arc<Server>, tree: Arc<Tree>) -> Arc<Self> {
        let next = Mutex::new(Instant::now() + pause(&server));
        Arc::new(Self { server, tree, next, is_owed: AtomicBool::new(false) })
    }

    pub(crate) fn note_join(&self) {
        self.is_owed.store(true, Relaxed);
    }

    /// Starts a sweep in the background, if it is time for one.
    pub(crate) fn sweep_if_due(self: &Arc<Self>) {
        let mut next = self.next.lock();
        if let Some(link) = self.server.current()
            && *next <= Instant::now()
            && !self.tree.is_read_only
        {
            *next = Instant::now() + pause(&self.server);
            let sweeper = self.clone();
            link.endpoint().spawn(async move { sweeper.sweep().await });
        }
    }

    /// Otherwise a fleet of short jobs would never clean up.
    pub(crate) async fn sweep_before_closing(&self) {
        if self.is_owed.load(Relaxed) {
            self.sweep().await;
        }
    }

    /// It makes no connection, which could revive a session that has been given up.
    async fn sweep(&self) {
        self.is_owed.store(false, Relaxed);
        let Some(link) = self.server.current() else { return };
        let sweep = async {
            let zk = link.client().ok()?;
            let sample = fastrand::choose_multiple(self.tree.containers(&zk).await.ok()?, SAMPLE);
            self.tree.in_use(&zk, &sample).await.ok()
        };
        // Closing has half the request timeout, and must still end the session.
        let _ = tokio::time::timeout(self.server.timeouts().request / 4, sweep).await;
    }
}

fn pause(server: &Server) -> Duration {
    server.timeouts().ttl.mul_f64(TTLS_BETWEEN_SWEEPS * (0.5 + fastrand::f64()))
}
