use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::faulty::{Faulty, Network};
use crate::{
    Fairness, Mode, Request,
    driver::{Driver, Settings},
    engine::Engine,
    memory::MemoryDriver,
};

pub(super) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(super) async fn client(server: &MemoryDriver, seed: u64) -> (Engine, Arc<Mutex<Network>>) {
    let network = Network {
        random: Rng::with_seed(seed),
        latency: 2..3,
        losses: 0,
        down_until: Instant::now(),
        messages: 0,
        seen: Default::default(),
    };
    let driver = Faulty { server: server.clone(), network: Arc::new(Mutex::new(network)) };
    let network = driver.network.clone();
    (Engine::connect(driver, "faulty".into(), Settings::default()).await.unwrap(), network)
}

pub(super) async fn assert_nothing_is_left(server: &MemoryDriver, engine: &Engine) {
    assert_eq!(server.another().open().await.unwrap().names("").await.unwrap(), [""; 0]);
    assert!(engine.0.queues.is_empty());
}

pub(super) fn kinds() -> [Request; 6] {
    let plain = || Request::new("a");
    [
        plain(),
        plain().with_fairness(Fairness::Unfair),
        plain().with_mode(Mode::Shared),
        plain().with_mode(Mode::Permit { limit: 2 }),
        plain().with_max_hold(ms(20)),
        plain().with_timeout(Duration::ZERO),
    ]
}
