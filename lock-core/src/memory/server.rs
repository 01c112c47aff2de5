//! What a server would keep: a queue for each name, and the times at which things expire.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    sync::{Arc, LazyLock},
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use crate::{
    api::{Lease, Loss, Mode},
    net::Notifier,
    proto::{EntryId, EntryStatus, Op, Stored, rule},
    system::{HashMap, shrink},
};

/// What the server knows of one client.
pub(super) type Client = Mutex<ClientState>;

#[derive(Clone, Copy, Default)]
pub(super) struct ClientState {
    pub(super) ttl: Duration,
    /// The client's session, unless that has expired.
    pub(super) session: Option<u64>,
    pub(super) cut_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Server(Mutex<Data>);

#[derive(Default)]
pub(super) struct Data {
    /// By `namespace/name`.
    pub(super) queues: HashMap<String, ServerQueue>,
    /// By the same keys.
    pub(super) changes: Notifier,
    /// Numbers both sessions and entries.
    counter: u64,
    expiries: BTreeSet<(Instant, Expiry)>,
    /// There is no task to act on expiries, so those who wait for a name set their own timers.
    expiry_added: Arc<Notify>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Expiry {
    Session(u64),
    Keep { key: String, sequence: u64 },
}

#[derive(Default)]
pub(super) struct ServerQueue {
    pub(super) order: rule::Order,
    /// By sequence.
    entries: BTreeMap<u64, Queued>,
    sequences: HashMap<EntryId, u64>,
}

/// An entry lasts for as long as it has a session or is kept.
pub(super) struct Queued {
    pub(super) id: EntryId,
    pub(super) mode: Mode,
    pub(super) record: String,
    pub(super) session: Option<u64>,
    pub(super) kept_until: Option<Instant>,
    /// Through which a forced release ends the guard at once. No renewal may come to do that.
    pub(super) lease: Option<Arc<Lease>>,
}

impl Server {
    pub(super) fn of_the_process() -> Arc<Self> {
        static SERVER: LazyLock<Arc<Server>> = LazyLock::new(Arc::default);
        SERVER.clone()
    }

    /// The data, without what has expired.
    pub(super) fn lock(&self) -> MutexGuard<'_, Data> {
        let mut data = self.0.lock();
        while data.expiries.first().is_some_and(|(at, _)| *at <= Instant::now()) {
            match data.expiries.pop_first() {
                Some((_, Expiry::Session(session))) => data.end_session(session),
                Some((at, Expiry::Keep { key, sequence })) => {
                    data.update(&key, sequence, |queued| {
                        queued.kept_until.take_if(|until| *until == at)
                    });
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
                let added = self.lock().expiry_added.clone().notified_owned();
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

    pub(super) fn cut_off(&self, client: &Client) {
        let (mut data, mut client) = (self.lock(), client.lock());
        let cut_at = *client.cut_at.get_or_insert_with(Instant::now);
        if let Some(session) = client.session {
            data.add_expiry(cut_at + client.ttl, Expiry::Session(session));
        }
    }

    pub(super) fn restore(&self, client: &Client) {
        let (mut data, mut client) = (self.lock(), client.lock());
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

    /// The sequence of an entry that is still as it was read.
    pub(super) fn find(&self, key: &str, stored: &Stored) -> Option<u64> {
        let queued = self.queues.get(key)?.entries.get(&stored.sequence)?;
        (queued.record.as_bytes() == stored.record).then_some(stored.sequence)
    }

    pub(super) fn status(&self, key: &str, sequence: u64) -> EntryStatus {
        self.queues.get(key).map_or(EntryStatus::Gone, |queue| queue.order.status(sequence))
    }

    pub(super) fn read(&self, key: &str) -> Vec<Stored> {
        let stored = |(sequence, queued): (&u64, &Queued)| Stored {
            keep_left: queued.kept_until.map(|until| until.duration_since(Instant::now())),
            is_detached: queued.session.is_none(),
            ..Stored::new(
                queued.id.to_string(),
                queued.mode,
                *sequence,
                queued.record.clone().into(),
            )
        };
        self.queues.get(key).into_iter().flat_map(|queue| &queue.entries).map(stored).collect()
    }

    pub(super) fn push(&mut self, key: &str, queued: Queued) -> u64 {
        let sequence = self.next_number();
        let queue = self.queues.entry(key.to_owned()).or_default();
        queue.order.insert(sequence, queued.mode);
        queue.entries.insert(sequence, queued);
        self.update(key, sequence, |_| ());
        sequence
    }

    /// Applies `op` to the entry with `sequence`. Returns false if there was no keep to extend.
    pub(super) fn change(&mut self, key: &str, sequence: u64, op: &Op) -> bool {
        let after = |duration: Duration| Some(Instant::now() + duration);
        let kept_until = self.update(key, sequence, |queued| {
            match op {
                Op::Update(_, record) => queued.record.clone_from(record),
                Op::Keep(entry, record) => {
                    (queued.record, queued.kept_until) =
                        (record.clone(), entry.keep_for.and_then(after));
                }
                Op::Extend(_, duration) => {
                    queued.kept_until =
                        queued.kept_until.and(queued.kept_until.max(after(*duration)));
                }
                Op::Detach(_) => queued.session = None,
                Op::Revoke(_, record, ttl) => {
                    (queued.id, queued.record) = (queued.id.of_placeholder(), record.clone());
                    queued.kept_until = queued.session.take().and(after(*ttl));
                    queued.lease.take().map(|lease| lease.end(Loss::Revoked));
                }
                _ => (queued.session, queued.kept_until) = (None, None),
            }
            queued.kept_until
        });
        if let Some(until) = kept_until.flatten() {
            self.add_expiry(until, Expiry::Keep { key: key.to_owned(), sequence });
        }
        kept_until.flatten().is_some() || !matches!(op, Op::Extend(..))
    }

    /// Changes an entry. If nothing keeps it after that, it leaves.
    fn update<T>(
        &mut self,
        key: &str,
        sequence: u64,
        change: impl FnOnce(&mut Queued) -> T,
    ) -> Option<T> {
        let queue = self.queues.get_mut(key)?;
        let queued = queue.entries.get_mut(&sequence)?;
        queue.sequences.remove(&queued.id);
        let output = change(queued);
        if queued.session.is_some() || queued.kept_until.is_some() {
            queue.sequences.insert(queued.id, sequence);
        } else {
            queue.entries.remove(&sequence);
            queue.order.remove(sequence);
        }
        if queue.entries.is_empty() {
            self.queues.remove(key);
            shrink(&mut self.queues);
        }
        self.changes.notify(key);
        Some(output)
    }

    pub(super) fn end_session(&mut self, session: u64) {
        let mut own = Vec::new();
        for (key, queue) in &self.queues {
            let entries =
                queue.entries.iter().filter(|(_, queued)| queued.session == Some(session));
            own.extend(entries.map(|(sequence, _)| (key.clone(), *sequence)));
        }
        for (key, sequence) in own {
            self.update(&key, sequence, |queued| queued.session = None);
        }
    }

    fn add_expiry(&mut self, at: Instant, expiry: Expiry) {
        self.expiries.insert((at, expiry));
        self.expiry_added.notify_waiters();
    }
}
