//! A simulated server, and the clients that connect to it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    runtime::Builder,
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    TTL, ms,
    network::{Link, Log},
    queue_server::QueueDriver,
    store::{Data, FakeStore},
};
use crate::{
    api::{DistributedLock, Guard, Request, Result},
    backend::Driver,
    config::Settings,
    memory::MemoryDriver,
    runtime::Engine,
    store::StoreDriver,
    system,
};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    /// A server with queues and sessions. See [`QueueDriver::proof_lag`].
    Queues { proof_lag: usize },
    /// A store whose clock moves in steps of `tick`.
    Store { versions_rise: bool, tick: Duration },
    /// A store with edits and signals.
    Database,
}

impl Kind {
    pub(crate) const QUEUES: Self = Self::Queues { proof_lag: 0 };
    pub(crate) const STORE: Self = Self::Store { versions_rise: true, tick: ms(1) };
    /// Each protocol at its best, and at its worst.
    pub(super) const ALL: [Self; 5] = [
        Self::QUEUES,
        Self::Queues { proof_lag: 2 },
        Self::STORE,
        Self::Store { versions_rise: false, tick: ms(1000) },
        Self::Database,
    ];
}

#[derive(Clone, Debug)]
pub(crate) struct Client(pub(crate) Engine);

wrap_engine!(Client);

impl Client {
    /// Makes `request` in a task, and gives it the time to reach the server.
    pub(super) async fn queue(&self, request: Request) -> JoinHandle<Result<Guard>> {
        let client = self.clone();
        let task = tokio::spawn(async move { client.acquire(request).await });
        sleep(ms(50)).await;
        task
    }
}

enum Server {
    Queues { server: MemoryDriver, proof_lag: usize },
    Store(Arc<Mutex<Data>>),
}

pub(crate) struct World {
    pub(super) kind: Kind,
    pub(crate) log: Log,
    server: Server,
    pub(super) clock_rate: f64,
    clients: AtomicUsize,
}

impl World {
    /// It needs a runtime whose time is paused.
    pub(crate) fn new(kind: Kind) -> Self {
        Self::with_seed(kind, 0)
    }

    pub(super) fn with_seed(kind: Kind, seed: u64) -> Self {
        system::restart(seed);
        let server = match kind {
            Kind::Queues { proof_lag } => {
                Server::Queues { server: MemoryDriver::default(), proof_lag }
            }
            Kind::Store { versions_rise, tick } => {
                Server::Store(Arc::new(Mutex::new(Data::new(versions_rise, tick))))
            }
            Kind::Database => {
                let mut data = Data::new(true, ms(1));
                data.has_shortcuts = true;
                Server::Store(Arc::new(Mutex::new(data)))
            }
        };
        Self { kind, log: Log::default(), server, clock_rate: 1.0, clients: AtomicUsize::new(0) }
    }

    /// Makes the server's clock run faster than the clients' by this factor, before any connects.
    pub(super) fn set_clock_rate(&mut self, rate: f64) {
        self.clock_rate = rate;
        if let Server::Store(data) = &self.server {
            data.lock().clock_rate = rate;
        }
    }

    /// A new client, and its link. A message takes 2 ms to a server with queues, and 1 ms to a store.
    pub(crate) async fn connect(&self) -> (Client, Link) {
        let latency = if self.is_store() { 1 } else { 2 };
        let link = Link::new(self.clients.fetch_add(1, Relaxed), latency, self.log.clone());
        let (name, settings) = ("simulation".to_owned(), Settings::default());
        let engine = match &self.server {
            Server::Queues { server, proof_lag } => {
                let (server, link, clock_rate) = (server.clone(), link.clone(), self.clock_rate);
                let driver = QueueDriver { server, link, clock_rate, proof_lag: *proof_lag };
                Engine::connect(driver, name, settings).await
            }
            Server::Store(data) => {
                let store =
                    FakeStore { data: data.clone(), link: link.clone(), lowering: Arc::default() };
                let driver = StoreDriver::new(&settings, move || store.clone());
                Engine::connect(driver, name, settings).await
            }
        };
        (Client(engine.unwrap()), link)
    }

    pub(crate) async fn client(&self) -> Client {
        self.connect().await.0
    }

    pub(super) fn is_store(&self) -> bool {
        matches!(self.server, Server::Store(_))
    }

    pub(crate) fn store(&self) -> MutexGuard<'_, Data> {
        match &self.server {
            Server::Store(data) => data.lock(),
            Server::Queues { .. } => panic!("this server is no store"),
        }
    }

    /// How long after an expiry the next in line may be granted: a few messages, and on a store the
    /// rounding of two timestamps and a poll.
    pub(super) fn expiry_granularity(&self) -> Duration {
        match self.kind {
            Kind::Queues { .. } => ms(20),
            Kind::Store { tick, .. } => ms(220) + tick * 2,
            Kind::Database => ms(222),
        }
    }

    /// What the server has of locks, without the help of a client, which would clean up.
    pub(crate) async fn stored_names(&self) -> Vec<String> {
        match &self.server {
            Server::Queues { server, .. } => {
                server.another().open().await.unwrap().names("").await.unwrap()
            }
            Server::Store(data) => {
                data.lock().keys().into_iter().filter(|key| !key.contains("/sessions/")).collect()
            }
        }
    }

    pub(crate) async fn assert_nothing_is_left(&self, client: &Client) {
        assert_eq!(self.stored_names().await, [""; 0], "the server has entries left");
        assert!(client.0.has_no_queues(), "the client has entries left");
    }
}

/// Runs `test` on a runtime of its own, with paused time.
pub(super) fn simulate<T>(test: impl Future<Output = T>) -> T {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async { timeout(TTL * 1000, test).await.expect("the test hangs") })
}

pub(super) fn on_each_server(test: impl AsyncFn(&World)) {
    for kind in Kind::ALL {
        println!("on {kind:?}");
        simulate(async { test(&World::new(kind)).await });
    }
}
