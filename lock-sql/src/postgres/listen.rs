//! Hints by `LISTEN` and `NOTIFY`, on a channel for each key.
//!
//! Behind a pooler, a `LISTEN` stays on a server connection that others then use, and they would get
//! its notifications. So a client first listens on a channel that nobody else knows, and notifies it
//! from its other connection. Only if that arrives does it listen for keys.
//!
//! A pooler does pass a notification on while the client has borrowed that server connection for a
//! request. So the probe counts only if no request overlapped it.

use std::{
    collections::HashSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures_util::stream::BoxStream;
use lock_core::driver::util::Notifier;
use parking_lot::Mutex;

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
    channels: Notifier,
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
            channels: Notifier::default(),
            probe: Mutex::new(Probe::Unneeded),
            probe_channel: format!("lock_any_probe_{:016x}", fastrand::u64(..)),
            requests_in_flight: AtomicUsize::new(0),
        }
    }

    /// It takes effect with the next request, which a client that waits makes soon.
    pub(super) fn subscribe(&self, key: &str) -> BoxStream<'static, ()> {
        self.advance(Probe::Unneeded, Probe::Wanted);
        self.channels.subscribe(&channel(key))
    }

    /// The channels to listen to, and the statements that lead there from `current`.
    pub(super) fn changes(&self, current: &HashSet<String>) -> (HashSet<String>, Vec<String>) {
        let wanted: HashSet<String> = match *self.probe.lock() {
            Probe::Unneeded => HashSet::new(),
            Probe::Heard => self.channels.keys().into_iter().collect(),
            _ => [self.probe_channel.clone()].into(),
        };
        let stop = current.difference(&wanted).map(|channel| format!("UNLISTEN {channel}"));
        let start = wanted.difference(current).map(|channel| format!("LISTEN {channel}"));
        let statements = stop.chain(start).collect();
        (wanted, statements)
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

    /// The statement from [`Self::probe`] has failed.
    pub(super) fn probe_failed(&self) {
        self.advance(Probe::Sent, Probe::Listening);
        self.advance(Probe::Overlapped, Probe::Listening);
    }

    pub(super) fn hear(&self, channel: &str) {
        if channel == self.probe_channel {
            self.advance(Probe::Sent, Probe::Heard);
            self.advance(Probe::Overlapped, Probe::Listening);
        } else {
            self.channels.notify(channel);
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
        let listeners = Listeners::new();
        let _hints = listeners.subscribe("key");
        let request = listeners.begin_request();
        let (current, _) = listeners.changes(&HashSet::new());
        listeners.listening();
        assert_eq!(listeners.probe(), None);
        drop(request);

        assert!(listeners.probe().is_some());
        drop(listeners.begin_request());
        assert_eq!(listeners.probe(), None, "a probe that stays silent is not repeated");
        listeners.hear(&listeners.probe_channel);
        assert!(listeners.changes(&current).1.is_empty());

        assert!(listeners.probe().is_some());
        listeners.hear(&listeners.probe_channel);
        assert_eq!(listeners.changes(&current).0, [channel("key")].into());
    }
}
