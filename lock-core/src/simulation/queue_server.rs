//! The memory backend behind a [`Link`], with sessions that expire.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, sleep_until},
};

use super::{TTL, network::Link};
use crate::{
    api::{Error, ErrorKind, Result},
    backend::{Driver, Queue, Session},
    memory::MemoryDriver,
    proto::{Change, Entry, EntryId, Op, Outcome, Renewal},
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
            let session = Arc::new(QueueSession {
                driver: self.clone(),
                inner,
                expiry: Mutex::new(self.next_expiry()),
                unproven: Mutex::new(vec![sent; self.proof_lag].into()),
            });
            tokio::spawn(session.clone().expire());
            Ok(session as _)
        };
        self.link.round_trip("open", open).await
    }

    fn can_keep(&self) -> bool {
        true
    }
}

struct QueueSession {
    driver: QueueDriver,
    inner: Arc<dyn Session>,
    expiry: Mutex<Instant>,
    /// When the last renewals were sent.
    unproven: Mutex<VecDeque<Instant>>,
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

    async fn apply(&self, name: &Arc<str>, op: Op) -> Outcome {
        self.inner.clone().queue(name.clone()).apply(&[op]).await.remove(0).unwrap()
    }

    async fn sequence_of(&self, entry: &Entry) -> Option<u64> {
        let Outcome::Queue(queue) = self.apply(&entry.name, Op::Read).await else { panic!() };
        queue.iter().find(|stored| stored.key == entry.id.to_string()).map(|stored| stored.sequence)
    }

    async fn join_late(self: Arc<Self>, entry: Entry, record: String, delay: Duration) {
        sleep(delay).await;
        if self.is_alive() && self.sequence_of(&entry).await.is_none() {
            self.driver.link.log.reach("late join");
            self.apply(&entry.name.clone(), Op::Join(entry, record)).await;
        }
    }

    /// Extends the session, and reports the missing entries.
    async fn serve_renewal(&self, entries: &[Entry]) -> Result<Vec<EntryId>> {
        *self.expiry.lock() = self.driver.next_expiry();
        let mut gone = Vec::new();
        for entry in entries.iter().filter(|entry| entry.position.is_some()) {
            if self.sequence_of(entry).await != Some(entry.sequence()) {
                gone.push(entry.id);
            }
        }
        Ok(gone)
    }
}

#[async_trait]
impl Session for QueueSession {
    fn ttl(&self) -> Duration {
        TTL
    }

    fn queue(self: Arc<Self>, name: Arc<str>) -> Box<dyn Queue> {
        let inner = self.inner.clone().queue(name.clone());
        Box::new(RemoteQueue { session: self, name, inner, news: None })
    }

    async fn renew(&self, entries: &[Entry]) -> Result<Renewal> {
        let sent = Instant::now();
        let gone = self.call("renew", self.serve_renewal(entries)).await?;
        let mut unproven = self.unproven.lock();
        unproven.push_back(sent);
        Ok(Renewal { proven: unproven.pop_front(), gone, ..Renewal::default() })
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        self.call("names", self.inner.names(prefix)).await
    }

    async fn close(&self) -> Result<()> {
        self.call("close", self.inner.close()).await
    }
}

struct RemoteQueue {
    session: Arc<QueueSession>,
    name: Arc<str>,
    inner: Box<dyn Queue>,
    /// A notification that is on its way.
    news: Option<(Change, JoinHandle<()>)>,
}

#[async_trait]
impl Queue for RemoteQueue {
    async fn apply(&mut self, ops: &[Op]) -> Vec<Result<Outcome>> {
        let (session, mut ops) = (&self.session, ops.to_vec());
        let mut request = self.name.to_string();
        for op in &mut ops {
            let verb = format!("{op:?}").split('(').next().unwrap().to_lowercase();
            request += &format!(" {verb} {}", op.entry().map_or(EntryId(0), |entry| entry.id));
            if let Op::Revoke(_, _, ttl) = op {
                *ttl = ttl.div_f64(session.driver.clock_rate);
            }
        }
        let outcomes = session.call(&request, async { Ok(self.inner.apply(&ops).await) }).await;
        outcomes.unwrap_or_else(|error| {
            for op in &ops {
                if let (Op::Join(entry, record), Some(delay)) =
                    (op, session.driver.link.late_delivery())
                {
                    tokio::spawn(session.clone().join_late(entry.clone(), record.clone(), delay));
                }
            }
            vec![Err(error); ops.len()]
        })
    }

    /// A notification takes its time too, and outlasts an outage in the socket's buffer.
    async fn changes(&mut self, waiting: &[Entry]) -> Change {
        if self.news.is_none() {
            let (change, link) =
                (self.inner.changes(waiting).await, self.session.driver.link.clone());
            let delivery =
                tokio::spawn(async move { while link.carry_to_client().await.is_err() {} });
            self.news = Some((change, delivery));
        }
        (&mut self.news.as_mut().unwrap().1).await.unwrap();
        self.news.take().unwrap().0
    }
}
