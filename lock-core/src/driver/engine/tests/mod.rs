//! The engine alone, on paused time, against a faulty backend.

mod faulty;

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use self::faulty::{Faulty, Network, TTL};
use super::{Engine, MAX_IN_FLIGHT};
use crate::{
    ErrorKind, Fairness, Guard, Mode, Request, Token,
    driver::{Driver, Settings},
    memory::MemoryDriver,
};

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

async fn client(server: &MemoryDriver, seed: u64) -> (Engine, Arc<Mutex<Network>>) {
    let network = Network {
        random: Rng::with_seed(seed),
        latency: 2..3,
        losses: 0,
        down_until: Instant::now(),
    };
    let driver = Faulty { server: server.clone(), network: Arc::new(Mutex::new(network)) };
    let network = driver.network.clone();
    (Engine::connect(driver, "faulty".into(), Settings::default()).await.unwrap(), network)
}

async fn assert_nothing_is_left(server: &MemoryDriver, engine: &Engine) {
    assert_eq!(server.open().await.unwrap().names("").await.unwrap(), [""; 0]);
    assert!(engine.shared().state.lock().lines.is_empty());
    assert_eq!(engine.shared().waiters.load(Ordering::Relaxed), 0);
}

fn kinds() -> [Request; 6] {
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

/// Judges each grant against the guards that are out at that instant.
#[derive(Default)]
struct Referee {
    out: Vec<Arc<Guard>>,
    top: Option<Token>,
    top_exclusive: Option<Token>,
    grants: usize,
}

impl Referee {
    fn admit(&mut self, guard: Guard) -> Arc<Guard> {
        let (token, exclusive) = (Some(guard.token()), guard.mode() == Mode::Exclusive);
        let holders = || self.out.iter().filter(|other| other.is_held());
        assert!(
            holders().all(|other| !exclusive && other.mode() != Mode::Exclusive),
            "{guard:?} beside {:?}",
            self.out
        );
        assert!(
            holders().filter(|other| other.token() < guard.token()).count() < guard.mode().limit()
        );
        assert!(
            token > if exclusive { self.top } else { self.top_exclusive },
            "the token of {guard:?} is too low"
        );
        self.top = self.top.max(token);
        self.top_exclusive = self.top_exclusive.max(token.filter(|_| exclusive));
        self.grants += 1;
        self.out.push_mut(Arc::new(guard)).clone()
    }

    fn dismiss(&mut self, guard: Arc<Guard>) -> Guard {
        self.out.retain(|other| !Arc::ptr_eq(other, &guard));
        Arc::into_inner(guard).unwrap()
    }
}

async fn play(engine: Engine, referee: Arc<Mutex<Referee>>, mut random: Rng) {
    for _ in 0..12 {
        let mut request = kinds()[[0, 0, 0, 1, 1, 2, 3, 4, 5][random.usize(..9)]].clone();
        if random.u8(..5) == 0 {
            request = request.with_timeout(ms(random.u64(..2000)));
        }
        let patience = if random.u8(..4) == 0 { ms(random.u64(..200)) } else { TTL * 1000 };
        let guard = match timeout(patience, engine.acquire(request.clone())).await {
            Ok(Ok(guard)) => referee.lock().admit(guard),
            Ok(Err(error)) => {
                assert!(
                    request.timeout.is_some()
                        && matches!(error.kind(), ErrorKind::Busy | ErrorKind::Unavailable),
                    "{error}"
                );
                continue;
            }
            Err(_) => {
                assert!(patience < TTL, "{request:?} is stuck");
                continue;
            }
        };
        sleep(
            [ms(0), ms(0), ms(1), ms(30), ms(30), TTL * 2][random.usize(..6)].mul_f64(random.f64()),
        )
        .await;
        let guard = referee.lock().dismiss(guard);
        let _ = timeout(ms(random.u64(..20)), guard.release()).await;
    }
}

#[test]
fn seeded_interleavings_keep_the_contract() {
    for seed in 0..150 {
        println!("seed {seed}");
        fastrand::seed(seed);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        runtime.block_on(async {
            let (server, referee, mut random) =
                (MemoryDriver::default(), Arc::<Mutex<Referee>>::default(), Rng::with_seed(seed));
            let (mut clients, mut players) = (Vec::new(), JoinSet::new());
            for _ in 0..3 {
                let (engine, network) = client(&server, random.u64(..)).await;
                (network.lock().latency, network.lock().losses) =
                    (0..random.u64(1..40), random.u8(..10));
                (0..4).for_each(|_| {
                    drop(players.spawn(play(engine.clone(), referee.clone(), random.fork())))
                });
                clients.push((engine, network));
            }
            loop {
                match timeout(TTL.mul_f64(random.f64() * 2.0), players.join_next()).await {
                    Ok(Some(played)) => played.unwrap(),
                    Ok(None) => break,
                    Err(_) => {
                        clients[random.usize(..3)].1.lock().down_until =
                            Instant::now() + TTL.mul_f64(random.f64() * 2.0)
                    }
                }
            }
            clients.iter().for_each(|(_, network)| network.lock().losses = 0);
            sleep(TTL * 4).await;
            assert!(referee.lock().grants >= 20);
            for (engine, _) in &clients {
                assert_nothing_is_left(&server, engine).await;
            }
        });
    }
}

/// Every message takes 2 ms, so dropping at each millisecond drops at each await point: before and
/// after the join, while blocked, while the grant travels, and during the release.
#[tokio::test(start_paused = true)]
async fn future_dropped_at_every_await_point_leaves_nothing() {
    let server = MemoryDriver::default();
    let ((engine, _), (other, _)) = (client(&server, 0).await, client(&server, 0).await);
    for (request, at) in
        kinds().into_iter().flat_map(|request| (0..30).map(move |at| (request.clone(), at)))
    {
        let plain = Request::new("a");
        let holder = other.acquire(plain.clone()).await.unwrap();
        let cycle =
            async |request: &Request| engine.acquire(request.clone()).await?.release().await;
        let (_, _, next, released) = tokio::join!(
            timeout(ms(at), cycle(&request)),
            timeout(ms(at + 1), cycle(&request)),
            timeout(TTL / 10, cycle(&plain)),
            async { (sleep(ms(10)).await, holder.release().await).1 },
        );
        next.expect("the next waiter is stuck").and(released).unwrap();
        sleep(ms(20)).await;
        assert_nothing_is_left(&server, &engine).await;
    }
}

#[tokio::test(start_paused = true)]
async fn outage_of_a_third_of_the_ttl_is_survived_whenever_it_begins() {
    let (engine, network) = client(&MemoryDriver::default(), 0).await;
    let guard = engine.acquire(Request::new("a")).await.unwrap();
    for phase in 0..30 {
        sleep(TTL / 2 + ms(50 * phase)).await;
        network.lock().down_until = Instant::now() + TTL / 3;
    }
    guard.while_held(sleep(TTL * 2)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn cut_off_holder_is_told_a_tenth_of_the_ttl_before_the_next_grant() {
    let server = MemoryDriver::default();
    let ((engine, network), (other, _)) = (client(&server, 0).await, client(&server, 0).await);
    let guard = engine.acquire(Request::new("a")).await.unwrap();
    sleep(TTL).await;
    network.lock().down_until = Instant::now() + TTL * 5;
    let promised = Instant::now() + guard.valid_for();
    let told = tokio::spawn(futures_util::FutureExt::map(guard.lost(), |_| Instant::now()));
    let _next = other.acquire(Request::new("a")).await.unwrap();
    assert_eq!(told.await.unwrap(), promised);
    assert!((TTL / 10..TTL / 9).contains(&promised.elapsed()));
}

#[tokio::test(start_paused = true)]
async fn deadline_is_kept_when_the_server_hangs() {
    let (engine, network) = client(&MemoryDriver::default(), 0).await;
    network.lock().down_until = Instant::now() + TTL * 5;
    for (limit, took) in [(ms(1000), ms(1400)), (Duration::ZERO, ms(5000))] {
        let start = Instant::now();
        let error = engine.acquire(Request::new("a").with_timeout(limit)).await.unwrap_err();
        assert_eq!((error.kind(), start.elapsed()), (ErrorKind::Unavailable, took));
    }
}

#[tokio::test(start_paused = true)]
async fn crowd_that_cannot_wait_is_refused_in_a_few_round_trips() {
    let server = MemoryDriver::default();
    let ((engine, _), (other, _)) = (client(&server, 0).await, client(&server, 0).await);
    let _holder = other.acquire(Request::new("a")).await.unwrap();
    for request in kinds() {
        let (start, request) = (Instant::now(), request.with_timeout(Duration::ZERO));
        let refusals = join_all((0..5000).map(|_| engine.acquire(request.clone()))).await;
        assert!(refusals.into_iter().all(|refusal| refusal.unwrap_err().kind() == ErrorKind::Busy));
        assert!(start.elapsed() < ms(50), "{request:?} took {:?}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn fair_crowd_shares_few_entries() {
    let (engine, _) = client(&MemoryDriver::default(), 0).await;
    let take = async || {
        let guard = engine.acquire(Request::new("a")).await.unwrap();
        sleep(ms(1)).await;
        u64::from(guard.token()) >> 8
    };
    let mut sequences = join_all((0..2000).map(|_| take())).await;
    sequences.dedup();
    assert!(sequences.len() < 20, "{} entries", sequences.len());
}

#[tokio::test(start_paused = true)]
async fn crowd_moves_up_to_the_server_only_while_half_the_window_is_free() {
    for (early, on_the_server) in [(1, 256), (128, 256), (129, 129), (200, 200)] {
        let server = MemoryDriver::default();
        let ((engine, _), (other, _)) = (client(&server, 0).await, client(&server, 0).await);
        let holder = other.acquire(Request::new("a")).await.unwrap();
        let mut waiters = JoinSet::new();
        // The second wave arrives while the first is on its way to the server.
        for wave in [early, 1000] {
            let engine = engine.clone();
            waiters.spawn(async move {
                let take = async || drop(engine.acquire(Request::new("a")).await.unwrap());
                tokio::task::unconstrained(join_all((0..wave).map(|_| take()))).await;
            });
            sleep(ms(1)).await;
        }
        sleep(ms(100)).await;
        assert_eq!(other.inspect("a").await.unwrap().waiting(), on_the_server);
        drop(holder);
        waiters.join_all().await;
    }
}

#[tokio::test(start_paused = true)]
async fn burst_on_many_names_has_few_entries_at_a_time() {
    let (engine, _) = client(&MemoryDriver::default(), 0).await;
    let live = engine.shared().live().await.unwrap();
    let mut burst = JoinSet::new();
    for (engine, name) in (0..5000).map(|n| (engine.clone(), n.to_string())) {
        burst.spawn(async move { engine.acquire(Request::new(&name)).await?.release().await });
    }
    while let Some(done) = burst.join_next().await {
        done.unwrap().unwrap();
        let entries = live.register.lock().len();
        assert!(entries <= 3 * MAX_IN_FLIGHT, "{entries} entries");
    }
}

#[tokio::test(start_paused = true)]
async fn unfair_entry_serves_at_most_256_grants() {
    let server = MemoryDriver::default();
    let (engine, _) = client(&server, 0).await;
    let take = async || u64::from(engine.acquire(kinds()[1].clone()).await.unwrap().token());
    let mut tokens = join_all((0..300).map(|_| take())).await;
    tokens.sort_unstable();
    assert_eq!((tokens[255] - tokens[0], tokens[256] & 0xff), (255, 0));
    sleep(ms(10)).await;
    assert_nothing_is_left(&server, &engine).await;
}
