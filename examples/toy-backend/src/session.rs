//! The driver. Retries, deadlines, cancellation and when to renew are the engine's business.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use lock_core::{
    ErrorKind, Result, async_trait,
    driver::{
        Driver, Entry, EntryId, Place, Renewal, Roster, Session, Standing, Stored, Wake,
        util::{Reconnector, Timeouts, label},
    },
};

use crate::{
    config::Config,
    connection::Connection,
    error,
    protocol::{Action, Call, Row, is_blocked},
};

pub(crate) struct ToyDriver(pub(crate) Config);

#[async_trait]
impl Driver for ToyDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let Config { hosts, secret, settings } = &self.0;
        let session = ToySession {
            id: fastrand::u64(..),
            config: self.0.clone(),
            reconnector: Reconnector::new(hosts, Timeouts::new(settings, settings.ttl)),
        };
        session.call(Action::Open { ttl: settings.ttl, secret: secret.clone() }).await?;
        Ok(Arc::new(session))
    }
}

/// The server knows a session by its id, so it outlives a connection.
struct ToySession {
    id: u64,
    config: Config,
    reconnector: Reconnector<Connection>,
}

#[async_trait]
impl Session for ToySession {
    fn ttl(&self) -> Duration {
        self.config.settings.ttl
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        let id = entry.id().to_string();
        let join = Action::Join {
            key: self.config.key(entry.name()),
            id: id.clone(),
            mode: label::mode_code(entry.mode()),
            record: record.to_owned(),
        };
        let queue = self.call(join).await?;
        let own = queue.iter().find(|row| row.id == id).ok_or_else(error::malformed)?;
        Ok((Place::new(own.sequence), self.standing(entry, &queue).await?))
    }

    async fn check(&self, entry: &Entry, _place: Place) -> Result<Standing> {
        let queue = self.call(Action::Read { key: self.config.key(entry.name()) }).await?;
        self.standing(entry, &queue).await
    }

    async fn amend(&self, entry: &Entry, _place: Place, record: &str) -> Result<bool> {
        let amend = Action::Amend { id: entry.id().to_string(), record: record.to_owned() };
        Ok(!self.call(amend).await?.is_empty())
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        self.remove(entry.id().to_string(), None).await
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        let rows = self.call(Action::Renew).await?;
        let found: HashSet<_> = rows.iter().filter_map(|row| EntryId::parse(&row.id)).collect();
        // A join that landed after its request was given up would block the name.
        for &id in &found {
            if roster.is_stray(id) {
                self.remove(id.to_string(), None).await?;
            }
        }
        // The server's TTL runs from some moment after the call was sent, not from its reply.
        let mut renewal = Renewal::new(roster.taken_at());
        let placed = roster.placed().map(|(entry, _)| entry.id());
        renewal.gone = placed.filter(|id| !found.contains(id)).collect();
        Ok(renewal)
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        let queue = self.call(Action::Read { key: self.config.key(name) }).await?;
        let stored = |row: &Row| {
            Stored::new(row.id.clone(), row.mode(), row.sequence, row.record.clone().into())
        };
        Ok(queue.iter().map(stored).collect())
    }

    async fn revoke(&self, _: &str, stored: &Stored, record: &str, _: Duration) -> Result<bool> {
        let (id, old) = (stored.key.clone(), String::from_utf8_lossy(&stored.record).into_owned());
        Ok(!self.call(Action::Revoke { id, old, new: record.to_owned() }).await?.is_empty())
    }

    async fn evict(&self, _name: &str, stored: &Stored) -> Result<bool> {
        // Another record means that the entry has passed to another holder since it was read.
        let record = String::from_utf8_lossy(&stored.record).into_owned();
        self.remove(stored.key.clone(), Some(record)).await
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let rows = self.call(Action::List { prefix: self.config.key(prefix) }).await?;
        let root = self.config.key("");
        let names: BTreeSet<_> =
            rows.iter().filter_map(|row| row.key.strip_prefix(&root)).collect();
        Ok(names.into_iter().map(str::to_owned).collect())
    }

    async fn close(&self) -> Result<()> {
        match self.call(Action::Close).await {
            Err(error) if error.kind() != ErrorKind::Lost => Err(error),
            _ => Ok(()),
        }
    }
}

impl ToySession {
    /// Makes one attempt. If it goes unanswered, the next call gets a new connection.
    async fn call(&self, action: Action) -> Result<Vec<Row>> {
        // A renewal gives up on a silent connection while there is still time for another.
        let Timeouts { renewal, request, .. } = self.reconnector.timeouts();
        let limit = if matches!(action, Action::Renew) { renewal } else { request };
        let link = self.reconnector.get(Connection::open).await?;
        link.request(limit, link.send(Call { session: self.id, action })).await
    }

    async fn remove(&self, id: String, record: Option<String>) -> Result<bool> {
        Ok(!self.call(Action::Remove { id, record }).await?.is_empty())
    }

    async fn standing(&self, entry: &Entry, queue: &[Row]) -> Result<Standing> {
        let (key, id) = (self.config.key(entry.name()), entry.id().to_string());
        match is_blocked(queue, &id) {
            None => Ok(Standing::Gone),
            Some(false) => Ok(Standing::Granted),
            Some(true) => {
                // The server looks again when it gets this, so a release since `queue` is not missed.
                let wait = Call { session: self.id, action: Action::Wait { key, id } };
                let link = self.reconnector.get(Connection::open).await?;
                Ok(Standing::Blocked(Box::pin(async move {
                    // A connection that breaks is also a reason to look again.
                    let _ = link.send(wait).await;
                    Wake::Check
                })))
            }
        }
    }
}
