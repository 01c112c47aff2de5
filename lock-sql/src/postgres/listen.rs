//! Hints by `LISTEN` and `NOTIFY`, on a channel for each key.
//!
//! Behind a pooler, a `LISTEN` stays on a server connection that others then use, and they would get
//! its notifications. So a client first listens on a channel that nobody else knows, and notifies it
//! from its other connection. Only if that arrives does it listen for keys.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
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
    Heard,
}

pub(super) struct Listeners {
    channels: Mutex<HashMap<String, watch::Sender<()>>>,
    probe: Mutex<Probe>,
    probe_channel: String,
}

impl Listeners {
    pub(super) fn new() -> Self {
        let probe_channel = format!("lock_any_probe_{:016x}", fastrand::u64(..));
        Self { channels: Mutex::default(), probe: Mutex::new(Probe::Unneeded), probe_channel }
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

    /// The statement for the other connection, once it is time for it.
    pub(super) fn probe(&self) -> Option<String> {
        self.advance(Probe::Listening, Probe::Sent)
            .then(|| format!("NOTIFY {}", self.probe_channel))
    }

    pub(super) fn hear(&self, channel: &str) {
        if channel == self.probe_channel {
            *self.probe.lock() = Probe::Heard;
        } else if let Some(listeners) = self.channels.lock().get(channel) {
            listeners.send_replace(());
        }
    }

    fn advance(&self, from: Probe, to: Probe) -> bool {
        let mut probe = self.probe.lock();
        let is_due = *probe == from;
        if is_due {
            *probe = to;
        }
        is_due
    }
}

pub(super) fn notify(key: &str) -> String {
    format!("NOTIFY {}", channel(key))
}

/// Clients that disagree about the hash, or keys that share one, cost only time.
fn channel(key: &str) -> String {
    format!("lock_any_{:016x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(key))
}
