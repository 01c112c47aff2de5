//! One watch for all of a session's waiters and watchers, which runs while there are any.

use std::{
    collections::HashMap,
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
use lock_core::{Result, driver::util::spawn};
use parking_lot::Mutex;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep_until, timeout},
};

use crate::{connection::Connections, error::malformed, lease};

/// The server ends a watch after this long. One that lasts longer has fallen silent.
const LIFETIME: Duration = Duration::from_secs(60);
const BETWEEN_STARTS: Duration = Duration::from_secs(1);

pub(crate) struct Watch {
    connections: Arc<Connections>,
    listeners: Mutex<HashMap<String, watch::Sender<()>>>,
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
        let mut listeners = self.listeners.lock();
        listeners.retain(|_, listeners| !listeners.is_closed());
        let mut changes = listeners.entry(key.to_owned()).or_default().subscribe();
        let mut running = self.running.lock();
        let share = match running.upgrade() {
            Some(share) => {
                // A change may have come just before this call.
                changes.mark_changed();
                share
            }
            None => self.start(lease::selector(key)),
        };
        *running = Arc::downgrade(&share);
        let next = async |(mut changes, share): (watch::Receiver<()>, _)| {
            Some((changes.changed().await.ok()?, (changes, share)))
        };
        Box::pin(stream::unfold((changes, share), next))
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
            if let Some(listeners) =
                self.listeners.lock().get(lease::key_of(&lease).unwrap_or_default())
            {
                listeners.send_replace(());
            }
        }
        Ok(())
    }

    fn tell_all(&self, is_failing: bool) {
        self.is_failing.store(is_failing, Relaxed);
        for listeners in self.listeners.lock().values() {
            listeners.send_replace(());
        }
    }
}
