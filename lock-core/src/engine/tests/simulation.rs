//! Seeded runs of random requests from three clients, over links that delay, lose and fail.

use std::collections::BTreeSet;

use fastrand::Rng;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    faulty::TTL,
    players::{Checker, for_each_seed, play},
    setup::{assert_nothing_is_left, client, ms},
};
use crate::memory::MemoryDriver;

const MAX_LATENCY: u64 = 40;

/// Returns what happened in the run.
async fn run(seed: u64) -> BTreeSet<String> {
    let (server, mut random) = (MemoryDriver::default(), Rng::with_seed(seed));
    let (checker, mut clients, mut players) =
        (Checker::new(ms(MAX_LATENCY)), Vec::new(), JoinSet::new());
    for _ in 0..3 {
        let (engine, network) = client(&server, random.u64(..)).await;
        network.lock().latency = 0..random.u64(1..MAX_LATENCY);
        network.lock().losses = random.u8(..10);
        for _ in 0..4 {
            players.spawn(play(engine.clone(), checker.clone(), random.fork()));
        }
        clients.push((engine, network));
    }
    loop {
        match timeout(TTL.mul_f64(random.f64() * 2.0), players.join_next()).await {
            Ok(Some(played)) => played.unwrap(),
            Ok(None) => break,
            Err(_) => {
                let outage = TTL.mul_f64(random.f64() * 2.0);
                clients[random.usize(..3)].1.lock().down_until = Instant::now() + outage;
            }
        }
    }
    for (_, network) in &clients {
        network.lock().losses = 0;
    }
    sleep(TTL * 4).await;
    assert!(checker.lock().grants >= 20);
    let mut seen = std::mem::take(&mut checker.lock().seen);
    for (engine, network) in &clients {
        assert_nothing_is_left(&server, engine).await;
        seen.extend(network.lock().seen.iter().map(ToString::to_string));
    }
    seen
}

#[test]
fn seeded_interleavings_keep_the_contract() {
    let all = [
        "exclusive",
        "expired session",
        "late join",
        "lost guard",
        "permit of 2",
        "shared",
        "unfair",
    ];
    assert_eq!(for_each_seed(run), all);
}
