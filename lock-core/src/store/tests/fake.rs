//! A store in memory, behind a scripted network.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    Error, ErrorKind, Result,
    driver::Settings,
    engine::Engine,
    store::{Item, Store, StoreDriver},
};

pub(super) const TTL: Duration = Duration::from_secs(10);

pub(super) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(super) struct Data {
    pub(super) items: BTreeMap<String, Item>,
    versions_rise: bool,
    /// The step in which its clock moves.
    tick: Duration,
    writes: u64,
    started: Instant,
    pub(super) max_value: usize,
    pub(super) refuses_deletes: bool,
}

pub(super) type Server = Arc<Mutex<Data>>;

impl Data {
    pub(super) fn start(versions_rise: bool, tick: Duration) -> Server {
        let (items, started) = (BTreeMap::new(), Instant::now() - ms(5000));
        Arc::new(Mutex::new(Self {
            items,
            versions_rise,
            tick,
            writes: 0,
            started,
            max_value: 1 << 18,
            refuses_deletes: false,
        }))
    }

    /// The keys, but for the counter, which stays.
    pub(super) fn keys(&self) -> Vec<String> {
        self.items.keys().filter(|key| !key.contains("/counters/")).cloned().collect()
    }

    fn now(&self) -> Duration {
        self.tick * self.started.elapsed().div_duration_f64(self.tick) as u32
    }

    fn read(&self, key: &str) -> Option<Item> {
        self.items.get(key).map(|item| Item { now: self.now(), ..item.clone() })
    }

    /// Without a value, it deletes.
    fn swap(&mut self, key: &str, value: Option<&str>, expected: Option<&str>) -> Option<String> {
        if self.items.get(key).map(|item| &*item.version) != expected {
            return None;
        }
        self.writes += 1;
        let version = match value {
            Some(value) if !self.versions_rise => value.to_owned(),
            _ => self.writes.to_string(),
        };
        let item =
            |value: &str| Item::new(value.into(), version.clone(), self.now() + self.tick, ms(0));
        match value.map(item) {
            Some(item) => self.items.insert(key.to_owned(), item),
            None => self.items.remove(key),
        };
        Some(version)
    }
}

pub(super) struct Network {
    pub(super) random: Rng,
    /// One way, in milliseconds.
    pub(super) latency: Range<u64>,
    /// Of a hundred messages.
    pub(super) losses: u8,
    pub(super) down_until: Instant,
    /// Whether a write that was lost arrives after all, much later.
    pub(super) delivers_late: bool,
    pub(super) requests: usize,
    /// The rare things that have happened.
    pub(super) seen: BTreeSet<&'static str>,
}

#[derive(Clone)]
pub(super) struct Fake {
    server: Server,
    pub(super) network: Arc<Mutex<Network>>,
}

impl Fake {
    /// A client, and its link.
    pub(super) async fn connect(server: &Server, seed: u64) -> (Engine, Arc<Mutex<Network>>) {
        let network = Arc::new(Mutex::new(Network {
            random: Rng::with_seed(seed),
            latency: 1..2,
            losses: 0,
            down_until: Instant::now(),
            delivers_late: false,
            requests: 0,
            seen: BTreeSet::new(),
        }));
        let (store, settings) =
            (Self { server: server.clone(), network: network.clone() }, Settings::default());
        let driver = StoreDriver::new(&settings, move || store.clone());
        (Engine::connect(driver, "fake".into(), settings).await.unwrap(), network)
    }

    /// Carries one message, or fails after a while.
    async fn carry(&self) -> Result<()> {
        let (latency, is_lost) = {
            let Network { random, latency, losses, down_until, .. } = &mut *self.network.lock();
            (
                random.u64(latency.clone()),
                random.u8(..100) < *losses || Instant::now() < *down_until,
            )
        };
        sleep(if is_lost { TTL / 20 } else { ms(latency) }).await;
        if is_lost { Err(Error::unavailable("lost")) } else { Ok(()) }
    }

    async fn ask<T>(&self, request: impl FnOnce(&mut Data) -> T) -> Result<T> {
        self.network.lock().requests += 1;
        self.carry().await?;
        let reply = request(&mut self.server.lock());
        self.carry().await.map(|()| reply)
    }

    async fn swap(
        &self,
        key: &str,
        value: Option<&str>,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        let mut has_arrived = false;
        let swap = |data: &mut Data| {
            has_arrived = true;
            data.swap(key, value, expected)
        };
        let outcome = self.ask(swap).await;
        if key.contains("/inbox/") && value.is_some() {
            self.network.lock().seen.insert("call for help");
        }
        if !has_arrived && self.network.lock().delivers_late {
            let (this, key) = (self.clone(), key.to_owned());
            let (value, expected) = (value.map(str::to_owned), expected.map(str::to_owned));
            let delay = TTL.mul_f64(self.network.lock().random.f64().powi(3) * 3.0);
            tokio::spawn(async move {
                sleep(delay).await;
                if this.server.lock().swap(&key, value.as_deref(), expected.as_deref()).is_some() {
                    let kind = if expected.is_some() { "late swap" } else { "late create" };
                    this.network.lock().seen.insert(kind);
                }
            });
        }
        outcome
    }
}

#[async_trait]
impl Store for Fake {
    async fn read(&self, key: &str) -> Result<Option<Item>> {
        self.ask(|data| data.read(key)).await
    }

    async fn write(
        &self,
        key: &str,
        value: &str,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        assert!(value.bytes().all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)));
        assert!(value.len() <= self.max_value());
        self.swap(key, Some(value), expected).await
    }

    async fn delete(&self, key: &str, expected: &str) -> Result<bool> {
        if self.server.lock().refuses_deletes {
            return Err(Error::new(ErrorKind::PermissionDenied, "refused"));
        }
        Ok(self.swap(key, None, Some(expected)).await?.is_some())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Item)>> {
        self.ask(|data| {
            let keys = data.items.keys().filter(|key| key.starts_with(prefix));
            keys.map(|key| (key.clone(), data.read(key).unwrap())).collect()
        })
        .await
    }

    fn versions_rise(&self) -> bool {
        self.server.lock().versions_rise
    }

    fn max_value(&self) -> usize {
        self.server.lock().max_value
    }
}
