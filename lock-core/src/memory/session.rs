//! The driver for a [`Server`].

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{StreamExt, stream::BoxStream};
use parking_lot::MutexGuard;
use tokio::time::Instant;

use super::server::{Client, ClientState, Data, Queued, Server};
use crate::{
    api::{Error, ErrorKind, Result},
    backend::{Backend, Driver, Queue, Session},
    config::{LockUrl, Settings},
    proto::{Change, Entry, EntryStatus, Op, Outcome, Position, Renewal},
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
    pub(super) server: Arc<Server>,
    pub(super) client: Arc<Client>,
    settings: Settings,
    /// In the simulation, a holder must find out by itself what has become of its entry.
    is_remote: bool,
}

impl MemoryDriver {
    pub(super) fn new(server: Arc<Server>, settings: Settings) -> Self {
        Self { server, client: Arc::default(), settings, is_remote: false }
    }
}

#[async_trait]
impl Driver for MemoryDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let (mut data, mut client) = (self.server.lock(), self.client.lock());
        if client.cut_at.is_some() {
            return Err(cut_off());
        }
        let id = data.next_number();
        *client = ClientState { ttl: self.settings.ttl, session: Some(id), cut_at: None };
        Ok(Arc::new(MemorySession { id, driver: self.clone() }))
    }

    fn can_keep(&self) -> bool {
        true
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
        match *self.driver.client.lock() {
            ClientState { cut_at: Some(_), .. } => Err(cut_off()),
            ClientState { session, .. } if session == Some(self.id) => Ok(data),
            _ => Err(Error::new(ErrorKind::Lost, "the session has expired")),
        }
    }
}

impl Drop for MemorySession {
    fn drop(&mut self) {
        let (mut data, mut client) = (self.driver.server.lock(), self.driver.client.lock());
        client.session.take_if(|session| *session == self.id);
        // Behind a broken link, the server waits for the TTL.
        if client.cut_at.is_none() {
            data.end_session(self.id);
        }
    }
}

#[async_trait]
impl Session for MemorySession {
    fn ttl(&self) -> Duration {
        self.driver.settings.ttl
    }

    fn queue(self: Arc<Self>, name: Arc<str>) -> Box<dyn Queue> {
        Box::new(MemoryQueue { key: self.key(&name), session: self, changes: None })
    }

    async fn renew(&self, entries: &[Entry]) -> Result<Renewal> {
        let data = self.data()?;
        let joined = entries.iter().filter(|entry| entry.position.is_some());
        let gone =
            joined.filter(|entry| data.sequence_of(&self.key(&entry.name), entry.id).is_none());
        Ok(Renewal { gone: gone.map(|entry| entry.id).collect(), ..Renewal::default() })
    }

    async fn names(&self, _prefix: &str) -> Result<Vec<String>> {
        let (data, root) = (self.data()?, self.key(""));
        Ok(data.queues.keys().filter_map(|key| Some(key.strip_prefix(&root)?.into())).collect())
    }

    async fn close(&self) -> Result<()> {
        if self.driver.client.lock().cut_at.is_some() {
            return Err(cut_off());
        }
        self.driver.server.lock().end_session(self.id);
        Ok(())
    }

    fn proven(&self) -> Option<Instant> {
        let client = self.driver.client.lock();
        (client.session == Some(self.id)).then(|| client.cut_at.unwrap_or_else(Instant::now))
    }
}

struct MemoryQueue {
    session: Arc<MemorySession>,
    key: String,
    /// Present once something has waited.
    changes: Option<BoxStream<'static, ()>>,
}

#[async_trait]
impl Queue for MemoryQueue {
    async fn apply(&mut self, ops: &[Op]) -> Vec<Result<Outcome>> {
        let session = self.session.clone();
        ops.iter().map(|op| Ok(self.apply_one(&mut *session.data()?, op))).collect()
    }

    async fn changes(&mut self, waiting: &[Entry]) -> Change {
        let server = &self.session.driver.server;
        loop {
            let change = match self.session.data().as_ref().map(|data| data.queues.get(&self.key)) {
                _ if waiting.is_empty() => None,
                Ok(Some(queue)) => queue.order.change(waiting),
                _ => Some(Change::check_all(waiting)),
            };
            if let Some(change) = change {
                return change;
            }
            if let Some(changes) = &mut self.changes {
                server.expiring(changes.next()).await;
            }
            if waiting.is_empty() {
                return Change::check_all(waiting);
            }
        }
    }
}

impl MemoryQueue {
    fn apply_one(&mut self, data: &mut Data, op: &Op) -> Outcome {
        let key = &*self.key;
        let found = match op {
            Op::Revoke(stored, ..) | Op::Evict(stored) | Op::Extend(stored, _) => {
                data.find(key, stored)
            }
            _ => op.entry().and_then(|entry| data.sequence_of(key, entry.id)),
        };
        let outcome = match (op, found) {
            (Op::Join(entry, record), _) => {
                let lease = (!self.session.driver.is_remote).then(|| entry.lease.clone());
                let (id, mode, record, session) =
                    (entry.id, entry.mode, record.clone(), Some(self.session.id));
                let queued = Queued { id, mode, record, session, kept_until: None, lease };
                let sequence = found.unwrap_or_else(|| data.push(key, queued));
                Outcome::Joined(Position::new(sequence), data.status(key, sequence))
            }
            (Op::Check(entry), Some(_)) => Outcome::Status(data.status(key, entry.sequence())),
            (Op::Read | Op::Watch, _) => Outcome::Queue(data.read(key)),
            (_, Some(sequence)) => Outcome::done_if(data.change(key, sequence, op)),
            (_, None) => Outcome::GONE,
        };
        if matches!(op, Op::Watch) || matches!(outcome, Outcome::Joined(_, EntryStatus::Waiting)) {
            self.changes.get_or_insert_with(|| data.changes.subscribe(key));
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl MemoryDriver {
        /// The driver of another client of the same server.
        pub(crate) fn another(&self) -> Self {
            Self { is_remote: true, ..Self::new(self.server.clone(), self.settings.clone()) }
        }
    }
}
