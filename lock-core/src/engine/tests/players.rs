//! Tasks that make random requests in a simulation, and the checker that judges their grants.

use std::{collections::BTreeSet, env, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::{
    runtime::Builder,
    time::{Instant, sleep, timeout},
};

use super::{
    faulty::TTL,
    setup::{kinds, ms},
};
use crate::{ErrorKind, Guard, Mode, Request, Token, engine::Engine};

const KEEP: Duration = ms(500);

/// Judges each grant against the guards that are out at that instant.
#[derive(Default)]
pub(crate) struct Checker {
    /// How long before its guard arrives a keep may have begun on the server.
    keep_lead: Duration,
    out: Vec<Arc<Guard>>,
    /// The modes of kept holds, and until when they must last.
    kept: Vec<(Mode, Instant)>,
    top: Option<Token>,
    top_exclusive: Option<Token>,
    pub(crate) grants: usize,
    /// What has happened, to show that the runs are not idle.
    pub(crate) seen: BTreeSet<String>,
}

impl Checker {
    pub(crate) fn new(keep_lead: Duration) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self { keep_lead, ..Self::default() }))
    }

    fn admit(&mut self, guard: Guard, request: &Request) -> Arc<Guard> {
        let (token, exclusive) = (Some(guard.token()), guard.mode() == Mode::Exclusive);
        let conflicts = |other: Mode| exclusive || other == Mode::Exclusive;
        let holders = || self.out.iter().filter(|other| other.is_held());
        assert!(!holders().any(|other| conflicts(other.mode())), "{guard:?} beside {:?}", self.out);
        assert!(
            holders().filter(|other| other.token() < guard.token()).count() < guard.mode().limit()
        );
        let rival = if exclusive { self.top } else { self.top_exclusive };
        assert!(token > rival, "the token of {guard:?} is too low");
        self.kept.retain(|(_, until)| Instant::now() < *until);
        assert!(
            !self.kept.iter().any(|(mode, _)| conflicts(*mode)),
            "{guard:?} beside a kept hold"
        );

        let until = |keep_for| Instant::now() + keep_for - self.keep_lead;
        self.kept.extend(request.keep_for.map(|keep_for| (guard.mode(), until(keep_for))));
        self.top = self.top.max(token);
        self.top_exclusive = self.top_exclusive.max(token.filter(|_| exclusive));
        self.grants += 1;
        self.seen
            .insert(request.fairness.map_or(guard.mode().to_string(), |_| "unfair".to_owned()));
        self.out.push_mut(Arc::new(guard)).clone()
    }

    fn dismiss(&mut self, guard: Arc<Guard>) -> Guard {
        if guard.valid_for().is_zero() {
            self.seen.insert("lost guard".to_owned());
        }
        self.out.retain(|other| !Arc::ptr_eq(other, &guard));
        Arc::into_inner(guard).unwrap()
    }
}

fn random_request(random: &mut Rng) -> Request {
    let mut request = kinds()[[0, 0, 0, 1, 1, 2, 3, 4, 5][random.usize(..9)]].clone();
    if random.u8(..5) == 0 {
        request = request.with_timeout(ms(random.u64(..2000)));
    }
    if random.u8(..12) == 0 {
        request = request.with_keep_for(KEEP);
    }
    request
}

pub(crate) async fn play(engine: Engine, checker: Arc<Mutex<Checker>>, mut random: Rng) {
    for _ in 0..12 {
        let request = random_request(&mut random);
        let drop_after = if random.u8(..4) == 0 { ms(random.u64(..200)) } else { TTL * 1000 };
        let guard = match timeout(drop_after, engine.acquire(request.clone())).await {
            Ok(Ok(guard)) => checker.lock().admit(guard, &request),
            Ok(Err(error)) => {
                let timed_out = matches!(error.kind(), ErrorKind::Busy | ErrorKind::Unavailable);
                assert!(request.timeout.is_some() && timed_out, "{error}");
                continue;
            }
            Err(_) => {
                assert!(drop_after < TTL, "{request:?} is stuck");
                continue;
            }
        };
        let hold = [ms(0), ms(0), ms(1), ms(30), ms(30), TTL * 2][random.usize(..6)];
        sleep(hold.mul_f64(random.f64())).await;
        let guard = checker.lock().dismiss(guard);
        let _ = timeout(ms(random.u64(..20)), guard.release()).await;
    }
}

/// Runs each seed on paused time, and returns what happened in any of the runs.
pub(crate) fn for_each_seed(run: impl AsyncFn(u64) -> BTreeSet<String>) -> Vec<String> {
    let seeds = env::var("LOCK_TEST_SEEDS").map_or(150, |count| count.parse().unwrap());
    let mut seen = BTreeSet::new();
    for seed in 0..seeds {
        println!("seed {seed}");
        fastrand::seed(seed);
        let runtime =
            Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        seen.extend(runtime.block_on(run(seed)));
    }
    Vec::from_iter(seen)
}
