//! Wakes waiters: by a message when the script hands them the lock, and by an alarm for what
//! publishes nothing, which is an expiry or another library's release.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    str,
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use futures_util::FutureExt;
use lock_core::{
    Result,
    driver::{EntryId, util::shrink},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep_until},
};

use crate::error::malformed;

/// How often a name is polled while nothing can be pushed.
pub(crate) const POLL: Duration = Duration::from_millis(200);

/// A server that evicts the marker again and again would otherwise keep every client busy.
const BETWEEN_DISTURBANCES: Duration = Duration::from_millis(500);

/// What a script has published for a waiter.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub(crate) sequence: u64,
    /// The script has found that the server has lost no data.
    pub(crate) is_safe: bool,
}

pub(crate) struct Wakeups {
    /// The session's own channel.
    pub(crate) channel: String,
    /// Each hears of its grant, or `None` if it should look for itself.
    listeners: Mutex<HashMap<EntryId, oneshot::Sender<Option<Grant>>>>,
    /// One per name, since one look moves the whole queue.
    alarms: Mutex<HashMap<String, Arc<Alarm>>>,
    /// Those who watch a name, by an id made from it.
    watchers: Mutex<HashMap<EntryId, Watchers>>,
    disturbed: Notify,
    next_disturbance: Mutex<Instant>,
}

#[derive(Default)]
struct Watchers {
    count: usize,
    changed: Arc<Notify>,
}

struct Watcher {
    wakeups: Arc<Wakeups>,
    id: EntryId,
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let mut all = self.wakeups.watchers.lock();
        if let Some(watchers) = all.get_mut(&self.id) {
            watchers.count -= 1;
            if watchers.count == 0 {
                all.remove(&self.id);
                shrink(&mut all);
            }
        }
    }
}

struct Alarm {
    at: Mutex<Instant>,
    brought_forward: Notify,
}

impl Alarm {
    fn set(&self, wait: Duration) {
        let at = Instant::now() + wait.min(Duration::from_secs(3600));
        if std::mem::replace(&mut *self.at.lock(), at) > at + Duration::from_millis(5) {
            self.brought_forward.notify_waiters();
        }
    }

    /// Resolves for one of the name's waiters at a time.
    async fn ring(&self) {
        loop {
            let brought_forward = self.brought_forward.notified();
            let at = {
                let mut at = self.at.lock();
                if *at <= Instant::now() {
                    *at = Instant::now() + POLL;
                    return;
                }
                *at
            };
            tokio::select! {
                () = sleep_until(at) => {}
                () = brought_forward => {}
            }
        }
    }
}

impl Wakeups {
    pub(crate) fn new(channel: String) -> Arc<Self> {
        let (listeners, alarms, watchers, disturbed) = Default::default();
        let next_disturbance = Mutex::new(Instant::now());
        Arc::new(Self { channel, listeners, alarms, watchers, disturbed, next_disturbance })
    }

    /// Asks for a renewal at once: the server has hung up, has lost its marker, or is new.
    pub(crate) fn disturb(&self) {
        self.disturbed.notify_one();
    }

    pub(crate) async fn disturbed(&self) {
        let next = *self.next_disturbance.lock();
        sleep_until(next).await;
        self.disturbed.notified().await;
        *self.next_disturbance.lock() = Instant::now() + BETWEEN_DISTURBANCES;
    }

    /// Returns the id under which the script is to tell of changes to `name`, and what hears it.
    /// The id is always the same, so a session signs up at most once for a name.
    pub(crate) fn watch(
        self: &Arc<Self>,
        name: &str,
    ) -> Result<(EntryId, impl Future<Output = ()> + use<>)> {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(name);
        let id = EntryId::parse(&format!("{hash:016x}")).ok_or_else(malformed)?;
        let mut all = self.watchers.lock();
        let watchers = all.entry(id).or_default();
        watchers.count += 1;
        let watcher = Watcher { wakeups: self.clone(), id };
        Ok((id, watchers.changed.clone().notified_owned().map(move |()| drop(watcher))))
    }

    /// Call it before the request: the message can overtake the reply.
    pub(crate) fn listen(self: &Arc<Self>, id: EntryId) -> Listener {
        let (tell, told) = oneshot::channel();
        self.listeners.lock().insert(id, tell);
        Listener { wakeups: self.clone(), id, told, alarm: None }
    }

    /// Takes a message from a script: `<id> <sequence> [safe]` for a grant, `<id>` alone, or `lost`.
    pub(crate) fn receive(&self, message: &[u8]) {
        if message == b"lost" {
            return self.disturb();
        }
        let mut words = str::from_utf8(message).unwrap_or_default().split(' ');
        if let Some(id) = words.next().and_then(EntryId::parse) {
            if let Some(watchers) = self.watchers.lock().get(&id) {
                watchers.changed.notify_waiters();
            }
            let sequence = words.next().and_then(|sequence| sequence.parse().ok());
            let is_safe = words.next() == Some("safe");
            self.tell(id, sequence.map(|sequence| Grant { sequence, is_safe }));
        }
    }

    pub(crate) fn tell(&self, id: EntryId, granted: Option<Grant>) {
        if let Some(listener) = self.listeners.lock().remove(&id) {
            let _ = listener.send(granted);
        }
    }

    pub(crate) fn reset_alarm(&self, name: &str, wait: Duration) {
        if let Some(alarm) = self.alarms.lock().get(name) {
            alarm.set(wait);
        }
    }
}

pub(crate) struct Listener {
    wakeups: Arc<Wakeups>,
    id: EntryId,
    told: oneshot::Receiver<Option<Grant>>,
    alarm: Option<(String, Arc<Alarm>)>,
}

impl Listener {
    /// Resolves with the grant, or with `None` when it is time to look again.
    pub(crate) fn wait(
        mut self,
        name: &str,
        look_again: Duration,
    ) -> impl Future<Output = Option<Grant>> + use<> {
        let new =
            || Arc::new(Alarm { at: Mutex::new(Instant::now()), brought_forward: Notify::new() });
        let alarm = self.wakeups.alarms.lock().entry(name.to_owned()).or_insert_with(new).clone();
        alarm.set(look_again);
        self.alarm = Some((name.to_owned(), alarm));
        async move {
            let Self { told, alarm, .. } = &mut self;
            tokio::select! {
                biased;
                granted = told => granted.ok().flatten(),
                () = alarm.as_ref()?.1.ring() => None,
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut listeners = self.wakeups.listeners.lock();
        listeners.remove(&self.id);
        shrink(&mut listeners);
        if let Some((name, alarm)) = self.alarm.take() {
            let mut alarms = self.wakeups.alarms.lock();
            drop(alarm);
            if alarms.get(&name).is_some_and(|alarm| Arc::strong_count(alarm) == 1) {
                alarms.remove(&name);
                shrink(&mut alarms);
            }
        }
    }
}
