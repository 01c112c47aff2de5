//! The memory backend behind a [`Link`], with sessions that expire.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::{TTL, network::Link};
use crate::{
    Error, ErrorKind, Result,
    driver::{Driver, Entry, Place, Renewal, Roster, Session, Standing, Stored},
    memory::MemoryDriver,
};

#[derive(Clone)]
pub(super) struct QueueDriver {
    pub(super) server: MemoryDriver,
    pub(super) link: Link,
    /// How much faster the server counts a session's TTL than the client does.
    pub(super) clock_rate: f64,
    /// A renewal proves only the one that was sent so many renewals before it.
    pub(super) proof_lag: usize,
}

impl QueueDriver {
    fn next_expiry(&self) -> Instant {
        Instant::now() + TTL.div_f64(self.clock_rate)
    }
}

#[async_trait]
impl Driver for QueueDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let sent = Instant::now();
        let open = async {
            let inner = self.server.another().open().await?;
            let session = Arc::new_cyclic(|own| QueueSession {
                own: own.clone(),
                driver: self.clone(),
                inner,
                expiry: Mutex::new(self.next_expiry()),
                unproven: Mutex::new(vec![sent; self.proof_lag].into()),
                joined: Mutex::default(),
            });
            tokio::spawn(session.clone().expire());
            Ok(session as _)
        };
        self.link.round_trip("open", open).await
    }
}

struct QueueSession {
    own: Weak<Self>,
    driver: QueueDriver,
    inner: Arc<dyn Session>,
    expiry: Mutex<Instant>,
    /// When the last renewals were sent.
    unproven: Mutex<VecDeque<Instant>>,
    joined: Mutex<Vec<Entry>>,
}

impl QueueSession {
    async fn expire(self: Arc<Self>) {
        while self.is_alive() {
            let expiry = *self.expiry.lock();
            sleep_until(expiry).await;
        }
        self.inner.close().await.unwrap();
    }

    fn is_alive(&self) -> bool {
        Instant::now() < *self.expiry.lock()
    }

    async fn call<T>(&self, request: &str, serve: impl Future<Output = Result<T>>) -> Result<T> {
        let serve = async {
            if self.is_alive() {
                return serve.await;
            }
            self.driver.link.log.reach("expired session");
            Err(Error::new(ErrorKind::Lost, "expired"))
        };
        self.driver.link.round_trip(request, serve).await
    }

    async fn add_to_queue(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        self.joined.lock().push(entry.clone());
        self.inner.join(entry, record).await
    }

    async fn sequence_of(&self, entry: &Entry) -> Option<u64> {
        let (queue, id) = (self.inner.read(entry.name()).await.unwrap(), entry.id().to_string());
        queue.iter().find(|stored| stored.key == id).map(|stored| stored.sequence)
    }

    async fn join_late(self: Arc<Self>, entry: Entry, record: String, delay: Duration) {
        sleep(delay).await;
        if self.is_alive() && self.sequence_of(&entry).await.is_none() {
            self.driver.link.log.reach("late join");
            self.add_to_queue(&entry, &record).await.unwrap();
        }
    }

    /// A notification takes its time too, and outlasts an outage in the socket's buffer.
    fn notification<T: Send + 'static>(
        &self,
        sent: BoxFuture<'static, T>,
    ) -> BoxFuture<'static, T> {
        let link = self.driver.link.clone();
        Box::pin(async move {
            let news = sent.await;
            while link.carry_to_client().await.is_err() {}
            news
        })
    }

    fn delayed(&self, standing: Standing) -> Standing {
        match standing {
            Standing::Blocked(woken) => Standing::Blocked(self.notification(woken)),
            _ => standing,
        }
    }

    /// Extends the session, removes the entries that joined late, and reports the missing ones.
    async fn serve_renewal(&self, roster: &Roster) -> Result<Renewal> {
        *self.expiry.lock() = self.driver.next_expiry();
        let finished: Vec<Entry> =
            self.joined.lock().extract_if(.., |entry| roster.is_stray(entry.id())).collect();
        // As in a real driver, only an entry whose join went unanswered is looked for.
        for entry in finished.iter().filter(|entry| entry.in_doubt()) {
            self.inner.leave(entry).await?;
        }
        let mut renewal = Renewal::new(roster.taken_at());
        for (entry, place) in roster.placed() {
            if self.sequence_of(entry).await != Some(place.sequence) {
                renewal.gone.push(entry.id());
            }
        }
        Ok(renewal)
    }
}

fn about(verb: &str, entry: &Entry) -> String {
    format!("{verb} {} {}", entry.name(), entry.id())
}

#[async_trait]
impl Session for QueueSession {
    fn ttl(&self) -> Duration {
        TTL
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        let joined = self.call(&about("join", entry), self.add_to_queue(entry, record)).await;
        if joined.is_err()
            && let Some(delay) = self.driver.link.late_delivery()
        {
            let session = self.own.upgrade().unwrap();
            tokio::spawn(session.join_late(entry.clone(), record.to_owned(), delay));
        }
        joined.map(|(place, standing)| (place, self.delayed(standing)))
    }

    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing> {
        let standing = self.call(&about("check", entry), self.inner.check(entry, place)).await?;
        Ok(self.delayed(standing))
    }

    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        self.call(&about("amend", entry), self.inner.amend(entry, place, record)).await
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        self.call(&about("leave", entry), self.inner.leave(entry)).await
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        let mut renewal = self.call("renew", self.serve_renewal(roster)).await?;
        let mut unproven = self.unproven.lock();
        unproven.push_back(renewal.proven);
        renewal.proven = unproven.pop_front().unwrap();
        Ok(renewal)
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        self.call(&format!("read {name}"), self.inner.read(name)).await
    }

    async fn watch(&self, name: &str) -> Result<BoxFuture<'static, ()>> {
        Ok(self.notification(self.call(&format!("watch {name}"), self.inner.watch(name)).await?))
    }

    fn can_keep(&self) -> bool {
        true
    }

    async fn keep(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        self.call(&about("keep", entry), self.inner.keep(entry, place, record)).await
    }

    async fn extend(&self, name: &str, stored: &Stored, duration: Duration) -> Result<bool> {
        let request = format!("extend {name} {}", stored.key);
        self.call(&request, self.inner.extend(name, stored, duration)).await
    }

    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool> {
        self.call(&format!("evict {name} {}", stored.key), self.inner.evict(name, stored)).await
    }

    async fn revoke(
        &self,
        name: &str,
        stored: &Stored,
        record: &str,
        ttl: Duration,
    ) -> Result<bool> {
        let revoke = self.inner.revoke(name, stored, record, ttl.div_f64(self.driver.clock_rate));
        self.call(&format!("revoke {name} {}", stored.key), revoke).await
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        self.call("names", self.inner.names(prefix)).await
    }

    async fn close(&self) -> Result<()> {
        self.call("close", self.inner.close()).await
    }
}
