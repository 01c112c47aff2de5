//! The engine's simulation, with this protocol in place of the memory backend.

use std::collections::BTreeSet;

use fastrand::Rng;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::fake::{Data, Fake, TTL, ms};
use crate::engine::tests::players::{Checker, for_each_seed, play};

const MAX_LATENCY: u64 = 40;

/// Returns what happened in the run.
async fn run(seed: u64) -> BTreeSet<String> {
    let mut random = Rng::with_seed(seed);
    let server = Data::start(random.bool(), if random.bool() { ms(1) } else { ms(1000) });
    // After a keep is written, its queue is read, and perhaps the sessions that are in it.
    let checker = Checker::new(ms(MAX_LATENCY * 9));
    let (mut clients, mut players) = (Vec::new(), JoinSet::new());
    for _ in 0..3 {
        let (engine, network) = Fake::connect(&server, random.u64(..)).await;
        network.lock().latency = 0..random.u64(1..MAX_LATENCY);
        network.lock().delivers_late = true;
        network.lock().losses = random.u8(..8);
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
    sleep(TTL * 10).await;
    assert!(checker.lock().grants >= 20);
    let mut seen = std::mem::take(&mut checker.lock().seen);
    let keys = server.lock().keys();
    assert!(keys.len() == 3 && keys.iter().all(|key| key.contains("/sessions/")), "{keys:?}");
    for (engine, network) in &clients {
        engine.close().await.unwrap();
        seen.extend(network.lock().seen.iter().map(ToString::to_string));
    }
    assert_eq!(server.lock().keys(), [""; 0]);
    seen
}

#[test]
fn seeded_interleavings_on_a_store_keep_the_contract() {
    let all = [
        "call for help",
        "exclusive",
        "late create",
        "late swap",
        "lost guard",
        "permit of 2",
        "shared",
        "unfair",
    ];
    assert_eq!(for_each_seed(run), all);
}
