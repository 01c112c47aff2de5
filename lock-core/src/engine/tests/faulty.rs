//! The memory backend behind a scripted network, with sessions that expire.

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    Error, ErrorKind, Result,
    driver::{Driver, Entry, Place, Renewal, Roster, Session, Standing, Stored},
    memory::MemoryDriver,
};

pub(super) const TTL: Duration = Duration::from_secs(10);

/// One client's link to the server.
pub(super) struct Network {
    pub(super) random: Rng,
    /// One way, in milliseconds.
    pub(super) latency: Range<u64>,
    /// Of a hundred messages.
    pub(super) losses: u8,
    pub(super) down_until: Instant,
    pub(super) messages: usize,
    /// The rare things that have happened.
    pub(super) seen: BTreeSet<&'static str>,
}

#[derive(Clone)]
pub(super) struct Faulty {
    pub(super) server: MemoryDriver,
    pub(super) network: Arc<Mutex<Network>>,
}

impl Faulty {
    /// Carries one message, or fails after a timeout.
    async fn carry(&self) -> Result<()> {
        let (latency, lost) = {
            let Network { random, latency, losses, down_until, messages, .. } =
                &mut *self.network.lock();
            *messages += 1;
            (
                random.u64(latency.clone()),
                random.u8(..100) < *losses || Instant::now() < *down_until,
            )
        };
        sleep(if lost { TTL / 20 } else { Duration::from_millis(latency) }).await;
        if lost { Err(Error::unavailable("lost")) } else { Ok(()) }
    }
}

#[async_trait]
impl Driver for Faulty {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        self.carry().await?;
        let (inner, expiry) =
            (self.server.another().open().await?, Mutex::new(Instant::now() + TTL));
        let session = Arc::new_cyclic(|own| FaultySession {
            own: own.clone(),
            link: self.clone(),
            inner,
            expiry,
            joined: Mutex::default(),
        });
        tokio::spawn(session.clone().expire());
        self.carry().await?;
        Ok(session)
    }
}

struct FaultySession {
    own: Weak<Self>,
    link: Faulty,
    inner: Arc<dyn Session>,
    expiry: Mutex<Instant>,
    joined: Mutex<Vec<Entry>>,
}

impl FaultySession {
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

    async fn round_trip<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        self.link.carry().await?;
        let reply = if self.is_alive() {
            request.await
        } else {
            self.link.network.lock().seen.insert("expired session");
            Err(Error::new(ErrorKind::Lost, "expired"))
        };
        self.link.carry().await.and(reply)
    }

    async fn land(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        self.joined.lock().push(entry.clone());
        self.inner.join(entry, record).await
    }

    /// A wake-up takes its time too, and outlasts an outage in the socket's buffer.
    fn delayed(&self, standing: Standing) -> Standing {
        let Standing::Blocked(woken) = standing else { return standing };
        let link = self.link.clone();
        Standing::Blocked(Box::pin(async move {
            let wake = woken.await;
            while link.carry().await.is_err() {}
            wake
        }))
    }
}

#[async_trait]
impl Session for FaultySession {
    fn ttl(&self) -> Duration {
        TTL
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        let joined = self.round_trip(self.land(entry, record)).await;
        if joined.is_err() {
            // A copy of the request is still on its way.
            let (session, entry, record) =
                (self.own.upgrade().unwrap(), entry.clone(), record.to_owned());
            let delay = TTL.mul_f64(self.link.network.lock().random.f64());
            tokio::spawn(async move {
                sleep(delay).await;
                let exists = session
                    .inner
                    .read(entry.name())
                    .await
                    .unwrap()
                    .iter()
                    .any(|s| s.key == entry.id().to_string());
                if session.is_alive() && !exists {
                    session.link.network.lock().seen.insert("late join");
                    session.land(&entry, &record).await.unwrap();
                }
            });
        }
        joined.map(|(place, standing)| (place, self.delayed(standing)))
    }

    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing> {
        self.round_trip(self.inner.check(entry, place)).await.map(|standing| self.delayed(standing))
    }

    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        self.round_trip(self.inner.amend(entry, place, record)).await
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        self.round_trip(self.inner.leave(entry)).await
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        self.round_trip(async {
            *self.expiry.lock() = Instant::now() + TTL;
            let strays: Vec<Entry> =
                self.joined.lock().extract_if(.., |entry| roster.is_stray(entry.id())).collect();
            // As in a real driver, only an entry that the engine has marked is looked for.
            for stray in strays.iter().filter(|entry| entry.in_doubt()) {
                self.inner.leave(stray).await?;
            }
            self.inner.renew(roster).await
        })
        .await
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        self.round_trip(self.inner.read(name)).await
    }

    fn can_keep(&self) -> bool {
        true
    }

    async fn keep(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        self.round_trip(self.inner.keep(entry, place, record)).await
    }

    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool> {
        self.round_trip(self.inner.evict(name, stored)).await
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        self.round_trip(self.inner.names(prefix)).await
    }

    async fn close(&self) -> Result<()> {
        self.round_trip(self.inner.close()).await
    }
}
