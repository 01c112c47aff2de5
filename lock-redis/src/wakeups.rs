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

pub(crate) struct Wakeups {
    /// The session's own channel.
    pub(crate) channel: String,
    /// Each hears the sequence that was granted, or `None` if it should look for itself.
    listeners: Mutex<HashMap<EntryId, oneshot::Sender<Option<u64>>>>,
    /// One per name, since one look moves the whole queue.
    alarms: Mutex<HashMap<String, Arc<Alarm>>>,
    /// Those who watch a name, by an id made from it.
    watchers: Mutex<HashMap<EntryId, Watchers>>,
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
        let (listeners, alarms, watchers) = Default::default();
        Arc::new(Self { channel, listeners, alarms, watchers })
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

    /// Takes a message from the script: `<id> <sequence>` for a grant, or `<id>` alone.
    pub(crate) fn receive(&self, message: &[u8]) {
        let mut words = str::from_utf8(message).unwrap_or_default().split(' ');
        if let Some(id) = words.next().and_then(EntryId::parse) {
            if let Some(watchers) = self.watchers.lock().get(&id) {
                watchers.changed.notify_waiters();
            }
            self.tell(id, words.next().and_then(|sequence| sequence.parse().ok()));
        }
    }

    pub(crate) fn tell(&self, id: EntryId, granted: Option<u64>) {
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
    told: oneshot::Receiver<Option<u64>>,
    alarm: Option<(String, Arc<Alarm>)>,
}

impl Listener {
    /// Resolves with the sequence that was granted, or with `None` when it is time to look again.
    pub(crate) fn wait(
        mut self,
        name: &str,
        look_again: Duration,
    ) -> impl Future<Output = Option<u64>> + use<> {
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
