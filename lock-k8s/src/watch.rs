//! One watch for all of a session's waiters and watchers, which runs while there are any.
//!
//! `kube`'s watcher is not used, since it lists every Lease each time that it starts, which here is
//! whenever a client begins to wait. With 1,000 names held, kube-apiserver 1.34 took 25 ms and 1.5 MB for
//! that list on loopback. This lists one Lease, in 3 ms and 2 KB.

use std::{
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{ListParams, ObjectList, WatchEvent, WatchParams};
use lock_core::{
    Result,
    driver::util::{Notifier, spawn},
};
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until, timeout},
};

use crate::{connection::Connections, error::malformed, lease};

/// The server ends a watch after this long. One that lasts longer has fallen silent.
const LIFETIME: Duration = Duration::from_secs(60);
const BETWEEN_STARTS: Duration = Duration::from_secs(1);

pub(crate) struct Watch {
    connections: Arc<Connections>,
    listeners: Notifier,
    /// Every listener has a share in it, and the watch ends when it is dropped.
    running: Mutex<Weak<oneshot::Sender<()>>>,
    is_failing: AtomicBool,
}

impl Watch {
    pub(crate) fn new(connections: Arc<Connections>) -> Self {
        let (listeners, running, is_failing) = Default::default();
        Self { connections, listeners, running, is_failing }
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    /// All keys are in one folder, that of the queues.
    pub(crate) fn subscribe(self: &Arc<Self>, key: &str) -> BoxStream<'static, ()> {
        let (changes, mut running) = (self.listeners.subscribe(key), self.running.lock());
        // A change may have come just before this call. A watch that starts tells everyone anyway.
        let missed = stream::iter(running.upgrade().map(drop));
        let share = running.upgrade().unwrap_or_else(|| self.start(lease::selector(key)));
        *running = Arc::downgrade(&share);
        missed.chain(changes).map(move |()| drop(share.clone())).boxed()
    }

    fn start(self: &Arc<Self>, selector: String) -> Arc<oneshot::Sender<()>> {
        let (this, (running, unwanted)) = (self.clone(), oneshot::channel());
        let keep_following = async move {
            loop {
                let started = Instant::now();
                let _ = timeout(LIFETIME + BETWEEN_STARTS, this.follow(&selector)).await;
                // Until it runs again, waiters poll.
                this.tell_all(true);
                sleep_until(started + BETWEEN_STARTS).await;
            }
        };
        spawn(async {
            tokio::select! {
                biased;
                _ = unwanted => {}
                () = keep_following => {}
            }
        });
        Arc::new(running)
    }

    /// Each watch starts from now, so a `410 Gone` ends it like any other error.
    async fn follow(&self, selector: &str) -> Result<()> {
        let list = ListParams::default().labels(selector).limit(1);
        let listed: ObjectList<Lease> =
            self.connections.send(|leases| leases.list(&list)).await?.parse()?;
        let version = listed.metadata.resource_version.unwrap_or_default();
        let params = WatchParams::default()
            .labels(selector)
            .timeout(LIFETIME.as_secs() as u32)
            .disable_bookmarks();
        let api = self.connections.api().await?;
        let request = api.leases.watch(&params, &version).map_err(malformed)?;
        let mut events =
            pin!(api.client.request_events::<Lease>(request).await.map_err(malformed)?);
        self.tell_all(false);
        while let Some(Ok(
            WatchEvent::Added(lease) | WatchEvent::Modified(lease) | WatchEvent::Deleted(lease),
        )) = events.next().await
        {
            self.listeners.notify(lease::key_of(&lease).unwrap_or_default());
        }
        Ok(())
    }

    fn tell_all(&self, is_failing: bool) {
        self.is_failing.store(is_failing, Relaxed);
        self.listeners.keys().iter().for_each(|key| self.listeners.notify(key));
    }
}
