//! Hints by `LISTEN` and `NOTIFY`, on a channel for each key.
//!
//! Behind a pooler, a `LISTEN` stays on a server connection that others then use, and they would get
//! its notifications. So a client first listens on a channel that nobody else knows, and notifies it
//! from its other connection. Only if that arrives does it listen for keys.
//!
//! A pooler does pass a notification on while the client has borrowed that server connection for a
//! request. So the probe counts only if no request overlapped it.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures_util::stream::{self, BoxStream};
use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Probe {
    Unneeded,
    Wanted,
    Listening,
    Sent,
    /// A request began after it was sent. If it arrives, it is sent again.
    Overlapped,
    Heard,
}

pub(super) struct Listeners {
    channels: Mutex<HashMap<String, watch::Sender<()>>>,
    probe: Mutex<Probe>,
    probe_channel: String,
    requests_in_flight: AtomicUsize,
}

/// A request on the listening connection, until it is dropped.
pub(super) struct InFlight<'a>(&'a AtomicUsize);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Listeners {
    pub(super) fn new() -> Self {
        Self {
            channels: Mutex::default(),
            probe: Mutex::new(Probe::Unneeded),
            probe_channel: format!("lock_any_probe_{:016x}", fastrand::u64(..)),
            requests_in_flight: AtomicUsize::new(0),
        }
    }

    /// It takes effect with the next request, which a client that waits makes soon.
    pub(super) fn subscribe(&self, key: &str) -> BoxStream<'static, ()> {
        self.advance(Probe::Unneeded, Probe::Wanted);
        let changes = self.channels.lock().entry(channel(key)).or_default().subscribe();
        let next =
            async |mut changes: watch::Receiver<()>| Some((changes.changed().await.ok()?, changes));
        Box::pin(stream::unfold(changes, next))
    }

    /// The statements that make a connection listen to what is wanted, in place of `current`.
    pub(super) fn changes(&self, current: &mut HashSet<String>) -> Vec<String> {
        let mut channels = self.channels.lock();
        channels.retain(|_, listeners| !listeners.is_closed());
        let wanted: HashSet<String> = match *self.probe.lock() {
            Probe::Unneeded => return Vec::new(),
            Probe::Heard => channels.keys().cloned().collect(),
            _ => [self.probe_channel.clone()].into(),
        };
        let stop = current.difference(&wanted).map(|channel| format!("UNLISTEN {channel}"));
        let start = wanted.difference(current).map(|channel| format!("LISTEN {channel}"));
        let statements = stop.chain(start).collect();
        *current = wanted;
        statements
    }

    /// The statements from [`Self::changes`] have been run.
    pub(super) fn listening(&self) {
        self.advance(Probe::Wanted, Probe::Listening);
    }

    /// Notes a request on the listening connection that may pass through a pooler.
    pub(super) fn begin_request(&self) -> InFlight<'_> {
        self.requests_in_flight.fetch_add(1, SeqCst);
        self.advance(Probe::Sent, Probe::Overlapped);
        InFlight(&self.requests_in_flight)
    }

    /// The statement for the other connection, once it is time for it.
    pub(super) fn probe(&self) -> Option<String> {
        let mut probe = self.probe.lock();
        if *probe != Probe::Listening || self.requests_in_flight.load(SeqCst) > 0 {
            return None;
        }
        *probe = Probe::Sent;
        Some(format!("NOTIFY {}", self.probe_channel))
    }

    pub(super) fn hear(&self, channel: &str) {
        if channel == self.probe_channel {
            self.advance(Probe::Sent, Probe::Heard);
            self.advance(Probe::Overlapped, Probe::Listening);
        } else if let Some(listeners) = self.channels.lock().get(channel) {
            listeners.send_replace(());
        }
    }

    fn advance(&self, from: Probe, to: Probe) {
        let mut probe = self.probe.lock();
        if *probe == from {
            *probe = to;
        }
    }
}

pub(super) fn notify(key: &str) -> String {
    format!("NOTIFY {}", channel(key))
}

/// Clients that disagree about the hash, or keys that share one, cost only time.
fn channel(key: &str) -> String {
    format!("lock_any_{:016x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probe_counts_only_if_no_request_overlaps_it() {
        let (listeners, mut current) = (Listeners::new(), HashSet::new());
        let _hints = listeners.subscribe("key");
        let request = listeners.begin_request();
        listeners.changes(&mut current);
        listeners.listening();
        assert_eq!(listeners.probe(), None);
        drop(request);

        assert!(listeners.probe().is_some());
        drop(listeners.begin_request());
        assert_eq!(listeners.probe(), None, "a probe that stays silent is not repeated");
        listeners.hear(&listeners.probe_channel);
        assert!(listeners.changes(&mut current).is_empty());

        assert!(listeners.probe().is_some());
        listeners.hear(&listeners.probe_channel);
        listeners.changes(&mut current);
        assert_eq!(current, [channel("key")].into());
    }
}
