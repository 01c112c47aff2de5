//! Passes a server's notifications on to those who wait for their keys.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use parking_lot::Mutex;

use crate::system::{HashMap, shrink, watch};

/// Subscriptions by key. Clones are the same notifier.
#[derive(Clone, Default)]
pub struct Notifier(Arc<Mutex<HashMap<String, watch::Sender<()>>>>);

/// The last one for a key removes the key.
struct Subscription {
    notifier: Notifier,
    key: String,
    changes: watch::Receiver<()>,
}

impl Notifier {
    /// Yields after `key` has been notified, from this call on. Several notifications may yield once.
    pub fn subscribe(&self, key: &str) -> BoxStream<'static, ()> {
        let changes = self.0.lock().entry(key.to_owned()).or_default().subscribe();
        let subscription = Subscription { notifier: self.clone(), key: key.to_owned(), changes };
        let next = async |mut own: Subscription| Some((own.changes.changed().await.ok()?, own));
        Box::pin(stream::unfold(subscription, next))
    }

    /// Wakes the subscribers of `key`.
    pub fn notify(&self, key: &str) {
        if let Some(subscribers) = self.0.lock().get(key) {
            subscribers.send_replace(());
        }
    }

    /// The keys that have subscribers.
    pub fn keys(&self) -> Vec<String> {
        self.0.lock().keys().cloned().collect()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut all = self.notifier.0.lock();
        // Dropped under the mutex, so that of two that end together one sees that it is the last.
        self.changes = watch::Sender::new(()).subscribe();
        if all.get(&self.key).is_some_and(watch::Sender::is_closed) {
            all.remove(&self.key);
            shrink(&mut all);
        }
    }
}
