//! The driver for a [`Server`].

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use parking_lot::MutexGuard;
use tokio::{sync::oneshot, time::Instant};

use super::server::{Client, ClientState, Data, Queued, Server};
use crate::{
    Error, ErrorKind, Result,
    driver::{
        backend::Backend,
        entry::{Entry, Place, Renewal, Roster, Standing, Stored, Wake},
        session::{Driver, Session},
    },
    url::{LockUrl, Settings},
};

/// The backend of `memory://` URLs, which all share one server in the process.
#[derive(Clone, Copy, Debug)]
pub struct MemoryBackend;

impl Backend for MemoryBackend {
    fn schemes(&self) -> &[&str] {
        &["memory"]
    }

    fn driver(&self, url: &LockUrl) -> Result<Box<dyn Driver>> {
        if !url.hosts().is_empty() || !url.segments().is_empty() {
            return Err(Error::invalid(
                "it takes no host or path; use ?namespace= to keep locks apart",
            ));
        }
        if url.tls().is_some() || url.credentials().is_some() {
            return Err(Error::invalid(
                "it has no server, so it takes neither TLS nor credentials",
            ));
        }
        Ok(Box::new(MemoryDriver::new(Server::of_the_process(), url.settings().clone())))
    }
}

#[derive(Clone, Default)]
pub(crate) struct MemoryDriver {
    server: Arc<Server>,
    client: Arc<Client>,
    settings: Settings,
    /// In the simulation, a holder must find out by itself what has become of its entry.
    is_remote: bool,
}

impl MemoryDriver {
    pub(super) fn new(server: Arc<Server>, settings: Settings) -> Self {
        Self { server, client: Arc::default(), settings, is_remote: false }
    }

    pub(super) fn cut_off(&self) {
        self.server.cut_off(&self.client);
    }

    pub(super) fn restore(&self) {
        self.server.restore(&self.client);
    }

    /// The driver of another client of the same server.
    #[cfg(test)]
    pub(crate) fn another(&self) -> Self {
        Self { is_remote: true, ..Self::new(self.server.clone(), self.settings.clone()) }
    }
}

#[async_trait]
impl Driver for MemoryDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let (mut data, mut client) = (self.server.lock(), self.client.state.lock());
        if client.cut_at.is_some() {
            return Err(cut_off());
        }
        let id = data.next_number();
        *client = ClientState { ttl: self.settings.ttl, session: Some(id), cut_at: None };
        Ok(Arc::new(MemorySession { id, driver: self.clone() }))
    }

    fn is_in_process(&self) -> bool {
        true
    }
}

fn cut_off() -> Error {
    Error::unavailable("the client is cut off")
}

/// It expires only while it is cut off. If its client's runtime dies, it is dropped, and takes its
/// entries along.
struct MemorySession {
    id: u64,
    driver: MemoryDriver,
}

impl MemorySession {
    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.driver.settings.namespace)
    }

    fn data(&self) -> Result<MutexGuard<'_, Data>> {
        let data = self.driver.server.lock();
        match *self.driver.client.state.lock() {
            ClientState { cut_at: Some(_), .. } => Err(cut_off()),
            ClientState { session, .. } if session == Some(self.id) => Ok(data),
            _ => Err(Error::new(ErrorKind::Lost, "the session has expired")),
        }
    }

    fn standing(&self, data: &mut Data, key: &str, sequence: u64) -> Standing {
        let Some(queue) = data.queues.get_mut(key) else { return Standing::Gone };
        match queue.order.is_granted(sequence) {
            None => Standing::Gone,
            Some(true) => Standing::Granted,
            Some(false) => {
                let (wake, woken) = oneshot::channel();
                queue.order.wait(sequence, wake);
                let (server, client) = (self.driver.server.clone(), self.driver.client.clone());
                Standing::Blocked(Box::pin(async move {
                    match server.expiring(woken).await {
                        Ok(wake) if client.state.lock().cut_at.is_none() => wake,
                        _ => Wake::Check,
                    }
                }))
            }
        }
    }

    /// Changes an entry of this session, and says whether there was one.
    fn update(&self, entry: &Entry, change: impl FnOnce(&mut Queued)) -> Result<bool> {
        let (key, mut data) = (self.key(entry.name()), self.data()?);
        let Some(sequence) = data.sequence_of(&key, entry.id()) else { return Ok(false) };
        data.update(&key, sequence, change);
        Ok(true)
    }
}

impl Drop for MemorySession {
    fn drop(&mut self) {
        let (mut data, mut client) = (self.driver.server.lock(), self.driver.client.state.lock());
        if client.session == Some(self.id) {
            client.session = None;
        }
        // Behind a broken link, the server waits for the TTL.
        if client.cut_at.is_none() {
            data.end_session(self.id);
        }
    }
}

fn find<'a>(data: &'a Data, key: &str, stored: &Stored) -> Option<&'a Queued> {
    let queued = data.queues.get(key)?.entries.get(&stored.sequence)?;
    (queued.record.as_bytes() == stored.record).then_some(queued)
}

#[async_trait]
impl Session for MemorySession {
    fn ttl(&self) -> Duration {
        self.driver.settings.ttl
    }

    fn proven(&self) -> Option<Instant> {
        let client = self.driver.client.state.lock();
        (client.session == Some(self.id)).then(|| client.cut_at.unwrap_or_else(Instant::now))
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        let (key, id, mut data) = (self.key(entry.name()), entry.id(), self.data()?);
        let sequence = data.sequence_of(&key, id).unwrap_or_else(|| {
            let (mode, record, session) = (entry.mode(), record.to_owned(), Some(self.id));
            let holder = (!self.driver.is_remote).then(|| entry.clone());
            data.push(&key, Queued { id, mode, record, session, kept_until: None, holder })
        });
        Ok((Place::new(sequence), self.standing(&mut data, &key, sequence)))
    }

    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing> {
        Ok(self.standing(&mut *self.data()?, &self.key(entry.name()), place.sequence))
    }

    async fn amend(&self, entry: &Entry, _: Place, record: &str) -> Result<bool> {
        self.update(entry, |queued| queued.record = record.to_owned())
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        let is_kept = entry.is_kept();
        self.update(entry, |queued| {
            (queued.session, queued.holder) = (None, None);
            if !is_kept {
                queued.kept_until = None;
            }
        })
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        let (data, mut renewal) = (self.data()?, Renewal::new(roster.taken_at()));
        for (entry, _) in roster.placed() {
            if data.sequence_of(&self.key(entry.name()), entry.id()).is_none() {
                renewal.gone.push(entry.id());
            }
        }
        Ok(renewal)
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        let data = self.data()?;
        let entries = data.queues.get(&self.key(name)).into_iter().flat_map(|queue| &queue.entries);
        let stored = |(sequence, queued): (&u64, &Queued)| {
            let (key, record) = (queued.id.to_string(), queued.record.clone().into());
            let mut stored = Stored::new(key, queued.mode, *sequence, record);
            stored.kept = queued.kept_until.is_some();
            stored
        };
        Ok(entries.map(stored).collect())
    }

    async fn watch(&self, name: &str) -> Result<BoxFuture<'static, ()>> {
        let (changed, server) = (self.data()?.watch(self.key(name)), self.driver.server.clone());
        Ok(Box::pin(async move { drop(server.expiring(changed).await) }))
    }

    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool> {
        let (key, mut data) = (self.key(name), self.data()?);
        let found = find(&data, &key, stored).is_some();
        if found {
            data.update(&key, stored.sequence, |queued| {
                (queued.session, queued.kept_until) = (None, None)
            });
        }
        Ok(found)
    }

    async fn revoke(
        &self,
        name: &str,
        stored: &Stored,
        record: &str,
        ttl: Duration,
    ) -> Result<bool> {
        let (key, mut data) = (self.key(name), self.data()?);
        let Some(queued) = find(&data, &key, stored) else { return Ok(false) };
        let has_holder = queued.session.is_some();
        data.make_placeholder(&key, stored.sequence, record);
        if has_holder {
            self.driver.server.keep(&mut data, key.clone(), stored.sequence, ttl);
        }
        data.update(&key, stored.sequence, |queued| queued.session = None);
        Ok(true)
    }

    fn can_keep(&self) -> bool {
        true
    }

    async fn keep(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        let found = self.update(entry, |queued| queued.record = record.to_owned())?;
        let (key, duration) = (self.key(entry.name()), entry.keep_for().unwrap_or_default());
        self.driver.server.keep(&mut *self.data()?, key, place.sequence, duration);
        Ok(found)
    }

    async fn extend(&self, name: &str, stored: &Stored, duration: Duration) -> Result<bool> {
        let (key, mut data) = (self.key(name), self.data()?);
        let is_kept = find(&data, &key, stored).is_some_and(|queued| queued.kept_until.is_some());
        if is_kept {
            self.driver.server.keep(&mut data, key, stored.sequence, duration);
        }
        Ok(is_kept)
    }

    async fn names(&self, _prefix: &str) -> Result<Vec<String>> {
        let (data, root) = (self.data()?, self.key(""));
        Ok(data.queues.keys().filter_map(|key| Some(key.strip_prefix(&root)?.into())).collect())
    }

    async fn close(&self) -> Result<()> {
        if self.driver.client.state.lock().cut_at.is_some() {
            return Err(cut_off());
        }
        self.driver.server.lock().end_session(self.id);
        Ok(())
    }
}
