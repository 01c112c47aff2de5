//! The backend without a server, and the shortest example of a driver.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    Mode, Options, Result,
    driver::{
        Driver, Engine, Entry, EntryId, Place, Renewal, Roster, Session, Settings, Standing,
        Stored, Wake, rule,
        support::{Scheme, Target, shrink},
    },
};

/// Locks in this process's memory, on the same engine as the other backends.
///
/// It excludes no other process, so it is for tests and single-process programs. Clones are the
/// same client. A client belongs to the Tokio runtime on which it is first used.
#[derive(Clone, Debug)]
pub struct MemoryLock(Engine);

crate::wrap_engine!(MemoryLock);

impl MemoryLock {
    /// A client with a store of its own.
    pub fn new() -> Self {
        Self(Engine::lazy(MemoryDriver::default(), "memory://".to_owned(), Settings::default()))
    }

    /// A client of the store that all `memory://` URLs in the process share.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url, Options::new()).await
    }

    /// As [`connect`](Self::connect), with `options` overriding the URL's settings.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn connect_with(url: &str, options: Options) -> Result<Self> {
        static STORE: LazyLock<Arc<Mutex<Store>>> = LazyLock::new(Arc::default);
        let target = Target::parse(url, options)?.require(&[Scheme::Memory])?;
        let driver = MemoryDriver { store: STORE.clone(), settings: target.settings.clone() };
        Engine::connect(driver, target.to_string(), target.settings).await.map(Self)
    }
}

#[doc(hidden)]
impl From<MemoryLock> for Engine {
    fn from(lock: MemoryLock) -> Self {
        lock.0
    }
}

impl Default for MemoryLock {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Clone, Default)]
pub(crate) struct MemoryDriver {
    store: Arc<Mutex<Store>>,
    settings: Settings,
}

#[derive(Default)]
struct Store {
    /// By `namespace/name`.
    queues: HashMap<String, Vec<Queued>>,
    /// Numbers both sessions and entries.
    counter: u64,
}

struct Queued {
    id: EntryId,
    session: u64,
    sequence: u64,
    mode: Mode,
    record: String,
    wake: Option<oneshot::Sender<Wake>>,
}

impl Store {
    fn find(&mut self, key: &str, id: EntryId) -> Option<&mut Queued> {
        self.queues.get_mut(key)?.iter_mut().find(|queued| queued.id == id)
    }

    fn standing(&mut self, key: &str, id: EntryId) -> Standing {
        let Some(queue) = self.queues.get_mut(key) else { return Standing::Gone };
        let grants = rule::grants(queue.iter().map(|queued| queued.mode));
        match queue.iter_mut().zip(grants).find(|(queued, _)| queued.id == id) {
            None => Standing::Gone,
            Some((_, true)) => Standing::Granted,
            Some((queued, false)) => {
                let (wake, woken) = oneshot::channel();
                queued.wake = Some(wake);
                Standing::Blocked(Box::pin(async { woken.await.unwrap_or(Wake::Check) }))
            }
        }
    }

    /// Removes the entries that match, wakes those that this unblocks, and says if any matched.
    fn remove(&mut self, key: &str, matches: impl Fn(&Queued) -> bool) -> bool {
        let Some(queue) = self.queues.get_mut(key) else { return false };
        let removed = queue.extract_if(.., |queued| matches(queued)).count() > 0;
        let grants = rule::grants(queue.iter().map(|queued| queued.mode));
        for (queued, granted) in queue.iter_mut().zip(grants) {
            if let Some(wake) = queued.wake.take_if(|_| granted) {
                let _ = wake.send(Wake::Granted);
            }
        }
        if queue.is_empty() {
            self.queues.remove(key);
            shrink(&mut self.queues);
        }
        removed
    }
}

#[async_trait]
impl Driver for MemoryDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let mut store = self.store.lock();
        store.counter += 1;
        Ok(Arc::new(MemorySession { id: store.counter, driver: self.clone() }))
    }
}

/// It needs no expiry: it is dropped, and takes its entries along, when its client's runtime dies.
struct MemorySession {
    id: u64,
    driver: MemoryDriver,
}

impl MemorySession {
    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.driver.settings.namespace)
    }

    fn remove_all(&self) {
        let mut store = self.driver.store.lock();
        for key in store.queues.keys().cloned().collect::<Vec<_>>() {
            store.remove(&key, |queued| queued.session == self.id);
        }
    }
}

impl Drop for MemorySession {
    fn drop(&mut self) {
        self.remove_all();
    }
}

#[async_trait]
impl Session for MemorySession {
    fn ttl(&self) -> Duration {
        self.driver.settings.ttl
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        let (key, id) = (self.key(entry.name()), entry.id());
        let mut store = self.driver.store.lock();
        let known = store.find(&key, id).map(|queued| queued.sequence);
        let sequence = known.unwrap_or_else(|| {
            store.counter += 1;
            let (sequence, mode, record) = (store.counter, entry.mode(), record.to_owned());
            let queued = Queued { id, session: self.id, sequence, mode, record, wake: None };
            store.queues.entry(key.clone()).or_default().push(queued);
            sequence
        });
        Ok((Place::new(sequence), store.standing(&key, id)))
    }

    async fn check(&self, entry: &Entry, _: Place) -> Result<Standing> {
        Ok(self.driver.store.lock().standing(&self.key(entry.name()), entry.id()))
    }

    async fn amend(&self, entry: &Entry, _: Place, record: &str) -> Result<bool> {
        let mut store = self.driver.store.lock();
        let queued = store.find(&self.key(entry.name()), entry.id());
        Ok(queued.map(|queued| queued.record = record.to_owned()).is_some())
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        let key = self.key(entry.name());
        Ok(self.driver.store.lock().remove(&key, |queued| queued.id == entry.id()))
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        let mut store = self.driver.store.lock();
        let mut renewal = Renewal::new(roster.taken_at());
        for (entry, _) in roster.placed() {
            if store.find(&self.key(entry.name()), entry.id()).is_none() {
                renewal.gone.push(entry.id());
            }
        }
        Ok(renewal)
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        let store = self.driver.store.lock();
        let queue = store.queues.get(&self.key(name)).into_iter().flatten();
        Ok(queue
            .map(|q| Stored::new(q.id.to_string(), q.mode, q.sequence, q.record.clone().into()))
            .collect())
    }

    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool> {
        Ok(self.driver.store.lock().remove(&self.key(name), |queued| {
            queued.sequence == stored.sequence && queued.record.as_bytes() == stored.record
        }))
    }

    async fn names(&self, _prefix: &str) -> Result<Vec<String>> {
        let (store, root) = (self.driver.store.lock(), self.key(""));
        Ok(store.queues.keys().filter_map(|key| Some(key.strip_prefix(&root)?.into())).collect())
    }

    async fn close(&self) -> Result<()> {
        self.remove_all();
        Ok(())
    }
}
