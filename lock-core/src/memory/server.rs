//! What a server would keep: a queue for each name, and the times at which things expire.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::future::pending;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep_until},
};

use crate::{
    Loss, Mode,
    driver::{
        entry::{Entry, EntryId, Wake},
        rule,
        util::shrink,
    },
    system::HashMap,
};

/// What the server knows of one client.
#[derive(Default)]
pub(super) struct Client {
    pub(super) state: Mutex<ClientState>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct ClientState {
    pub(super) ttl: Duration,
    /// The client's session, unless that has expired.
    pub(super) session: Option<u64>,
    pub(super) cut_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Server {
    data: Mutex<Data>,
    /// There is no task to act on expiries, so those who wait for a name set their own timers.
    expiry_added: Notify,
}

#[derive(Default)]
pub(super) struct Data {
    /// By `namespace/name`.
    pub(super) queues: HashMap<String, Queue>,
    /// Numbers both sessions and entries.
    counter: u64,
    expiries: BTreeSet<(Instant, Expiry)>,
    watchers: BTreeMap<String, Vec<oneshot::Sender<()>>>,
    watched_names: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Expiry {
    Session(u64),
    Keep { key: String, sequence: u64 },
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) order: rule::Queue<oneshot::Sender<Wake>>,
    /// By sequence.
    pub(super) entries: BTreeMap<u64, Queued>,
    pub(super) sequences: HashMap<EntryId, u64>,
}

/// An entry lasts for as long as it has a session or is kept.
pub(super) struct Queued {
    pub(super) id: EntryId,
    pub(super) mode: Mode,
    pub(super) record: String,
    pub(super) session: Option<u64>,
    pub(super) kept_until: Option<Instant>,
    /// Through which a forced release ends the guard at once. No renewal may come to do that.
    pub(super) holder: Option<Entry>,
}

impl Server {
    pub(super) fn of_the_process() -> Arc<Self> {
        static SERVER: LazyLock<Arc<Server>> = LazyLock::new(Arc::default);
        SERVER.clone()
    }

    /// The data, without what has expired.
    pub(super) fn lock(&self) -> MutexGuard<'_, Data> {
        let mut data = self.data.lock();
        while data.expiries.first().is_some_and(|(at, _)| *at <= Instant::now()) {
            match data.expiries.pop_first() {
                Some((_, Expiry::Session(session))) => data.end_session(session),
                Some((at, Expiry::Keep { key, sequence })) => {
                    data.update(&key, sequence, |queued| {
                        if queued.kept_until == Some(at) {
                            queued.kept_until = None;
                        }
                    })
                }
                None => {}
            }
        }
        data
    }

    /// Awaits `future`, and meanwhile lets things expire on time.
    pub(super) async fn expiring<T>(&self, future: impl Future<Output = T>) -> T {
        let expire = async {
            loop {
                let added = self.expiry_added.notified();
                let next = self.lock().expiries.first().map(|(at, _)| *at);
                let due = async {
                    if let Some(at) = next { sleep_until(at).await } else { pending().await }
                };
                tokio::select! {
                    biased;
                    () = added => {}
                    () = due => {}
                }
            }
        };
        tokio::select! {
            biased;
            output = future => output,
            never = expire => never,
        }
    }

    /// Keeps the entry for at least `duration` from now.
    pub(super) fn keep(&self, data: &mut Data, key: String, sequence: u64, duration: Duration) {
        let until = Instant::now() + duration;
        data.update(&key, sequence, |queued| {
            queued.kept_until = queued.kept_until.max(Some(until))
        });
        data.expiries.insert((until, Expiry::Keep { key, sequence }));
        self.expiry_added.notify_waiters();
    }

    pub(super) fn cut_off(&self, client: &Client) {
        let (mut data, mut client) = (self.lock(), client.state.lock());
        let cut_at = *client.cut_at.get_or_insert_with(Instant::now);
        if let Some(session) = client.session {
            data.expiries.insert((cut_at + client.ttl, Expiry::Session(session)));
            self.expiry_added.notify_waiters();
        }
    }

    pub(super) fn restore(&self, client: &Client) {
        let (mut data, mut client) = (self.lock(), client.state.lock());
        if let (Some(cut_at), Some(session)) = (client.cut_at.take(), client.session) {
            let in_time = data.expiries.remove(&(cut_at + client.ttl, Expiry::Session(session)));
            client.session = in_time.then_some(session);
        }
    }
}

impl Data {
    pub(super) fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    pub(super) fn sequence_of(&self, key: &str, id: EntryId) -> Option<u64> {
        self.queues.get(key)?.sequences.get(&id).copied()
    }

    pub(super) fn push(&mut self, key: &str, queued: Queued) -> u64 {
        let sequence = self.next_number();
        let queue = self.queues.entry(key.to_owned()).or_default();
        queue.order.insert(sequence, queued.mode);
        queue.sequences.insert(queued.id, sequence);
        queue.entries.insert(sequence, queued);
        self.changed(key);
        sequence
    }

    /// Gives an entry the id and the record of its placeholder, and ends its keep and its guard.
    pub(super) fn make_placeholder(&mut self, key: &str, sequence: u64, record: &str) {
        let Some(queue) = self.queues.get_mut(key) else { return };
        let Some(queued) = queue.entries.get_mut(&sequence) else { return };
        queue.sequences.remove(&queued.id);
        (queued.id, queued.record, queued.kept_until) =
            (queued.id.of_placeholder(), record.to_owned(), None);
        queue.sequences.insert(queued.id, sequence);
        if let Some(holder) = queued.holder.take() {
            holder.lease().end(Loss::Revoked);
        }
    }

    /// Changes an entry. If nothing keeps it after that, it leaves, and those behind it move up.
    pub(super) fn update(&mut self, key: &str, sequence: u64, change: impl FnOnce(&mut Queued)) {
        let Some(queue) = self.queues.get_mut(key) else { return };
        let Some(queued) = queue.entries.get_mut(&sequence) else { return };
        change(queued);
        if queued.session.is_none() && queued.kept_until.is_none() {
            queue.sequences.remove(&queued.id);
            queue.entries.remove(&sequence);
            queue.order.remove(sequence);
            for waiter in queue.order.take_granted() {
                let _ = waiter.send(Wake::Granted);
            }
        }
        if queue.entries.is_empty() {
            self.queues.remove(key);
            shrink(&mut self.queues);
        }
        self.changed(key);
    }

    pub(super) fn end_session(&mut self, session: u64) {
        let mut own = Vec::new();
        for (key, queue) in &self.queues {
            let entries =
                queue.entries.iter().filter(|(_, queued)| queued.session == Some(session));
            own.extend(entries.map(|(sequence, _)| (key.clone(), *sequence)));
        }
        // From the back, so that none of them is granted on its way out.
        for (key, sequence) in own.into_iter().rev() {
            self.update(&key, sequence, |queued| (queued.session, queued.holder) = (None, None));
        }
    }

    /// Resolves at the next change to the queue.
    pub(super) fn watch(&mut self, key: String) -> oneshot::Receiver<()> {
        // Those that were dropped are swept out each time that the number of names has doubled.
        if self.watchers.len() > 2 * self.watched_names {
            self.watchers.retain(|_, watchers| !watchers.iter().all(oneshot::Sender::is_closed));
            self.watched_names = self.watchers.len();
        }
        let (watcher, changed) = oneshot::channel();
        let watchers = self.watchers.entry(key).or_default();
        watchers.retain(|watcher| !watcher.is_closed());
        watchers.push(watcher);
        changed
    }

    fn changed(&mut self, key: &str) {
        // Dropping the senders wakes the watchers.
        self.watchers.remove(key);
    }
}
