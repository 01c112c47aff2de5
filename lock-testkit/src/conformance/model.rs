//! Runs a seeded program of requests, releases and cancellations beside a model of the queue. After
//! each step, the guards that are out and the server's count of waiters must become the model's.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{FutureExt, future::BoxFuture};
use lock_core::{DistributedLock, Fairness, Guard, Mode, Request, Result};

use crate::{
    Client,
    wait::{eventually, started},
};

const MODES: [Mode; 5] = [
    Mode::Shared,
    Mode::Shared,
    Mode::Permit { limit: 1 },
    Mode::Permit { limit: 2 },
    Mode::Permit { limit: 3 },
];

#[derive(Clone, Debug)]
struct Position {
    mode: Mode,
    /// Set for the one position that a client's unfair requests share.
    unfair_client: Option<usize>,
    requests: Vec<usize>,
}

#[derive(Clone, Debug, Default)]
struct Model(Vec<Position>);

impl Model {
    fn holders(&self) -> BTreeSet<usize> {
        let holds = |at: usize| {
            let is_below_limit = match self.0[at].mode {
                Mode::Shared => true,
                Mode::Permit { limit } => at < limit as usize,
                _ => at == 0,
            };
            is_below_limit && self.0[..at].iter().all(|ahead| ahead.mode != Mode::Exclusive)
        };
        (0..self.0.len()).filter(|at| holds(*at)).map(|at| self.0[at].requests[0]).collect()
    }

    fn push(&mut self, request: usize, mode: Mode, unfair_client: Option<usize>) {
        match self
            .0
            .iter_mut()
            .find(|p| unfair_client.is_some() && p.unfair_client == unfair_client)
        {
            Some(shared) => shared.requests.push(request),
            None => self.0.push(Position { mode, unfair_client, requests: vec![request] }),
        }
    }

    /// What may follow: an unfair holder either passes the lock on or goes to the back.
    fn without(&self, request: usize) -> Vec<Self> {
        let mut next = self.clone();
        next.0.iter_mut().for_each(|position| position.requests.retain(|other| *other != request));
        next.0.retain(|position| !position.requests.is_empty());
        let mut outcomes = vec![next.clone()];
        if self.0[0].requests.len() > 1 && self.0[0].requests[0] == request {
            next.0.rotate_left(1);
            outcomes.push(next);
        }
        outcomes
    }
}

#[derive(Default)]
struct Real {
    waiting: BTreeMap<usize, BoxFuture<'static, Result<Guard>>>,
    held: BTreeMap<usize, Guard>,
    /// The greatest token so far, and the greatest of an exclusive grant.
    tokens: (u64, u64),
}

impl Real {
    fn collect_grants(&mut self) {
        self.waiting.retain(|request, acquire| {
            let Some(guard) = acquire.now_or_never().map(Result::unwrap) else { return true };
            let (token, exclusive) = (u64::from(guard.token()), guard.mode() == Mode::Exclusive);
            assert!(token > if exclusive { self.tokens.0 } else { self.tokens.1 }, "a token fell");
            self.tokens = (self.tokens.0.max(token), if exclusive { token } else { self.tokens.1 });
            self.held.insert(*request, guard);
            false
        });
    }
}

pub(super) async fn run(clients: &[Client], seed: u64, steps: usize) {
    let (mut random, name) = (fastrand::Rng::with_seed(seed), format!("program-{seed}"));
    let (mut model, mut real) = (Model::default(), Real::default());
    for step in 0..steps {
        let client = random.usize(..clients.len());
        let mut outcomes = if random.usize(..12) >= real.waiting.len() + real.held.len() {
            let (mode, unfair, burst) = match random.u8(..6) {
                0 => (Mode::Exclusive, false, random.usize(1..4)),
                1 => (Mode::Exclusive, true, random.usize(1..4)),
                _ => (MODES[random.usize(..MODES.len())], false, 1),
            };
            let fairness = if unfair { Fairness::Unfair } else { Fairness::Fair };
            for request in (0..burst).map(|part| step * 4 + part) {
                let asked = Request::new(&name).with_mode(mode).with_fairness(fairness);
                real.waiting.insert(request, started(&clients[client], asked));
                model.push(request, mode, unfair.then_some(client));
            }
            vec![model.clone()]
        } else if let Some(request) =
            random.choice(real.waiting.keys().copied()).filter(|_| random.u8(..3) == 0)
        {
            real.waiting.remove(&request);
            model.without(request)
        } else {
            let request = random.choice(real.held.keys().copied()).unwrap();
            let guard = real.held.remove(&request).unwrap();
            if random.bool() {
                guard.release().await.unwrap();
            }
            model.without(request)
        };
        let what = format!("step {step} of seed {seed} leads to one of {outcomes:?}");
        eventually(&what, async || {
            let status = clients[client].inspect(&name).await.unwrap();
            real.collect_grants();
            let held: BTreeSet<usize> = real.held.keys().copied().collect();
            outcomes.retain(|outcome| held.is_subset(&outcome.holders()));
            assert!(!outcomes.is_empty(), "{held:?} hold, but {what}");
            let sequence = |token: lock_core::Token| u64::from(token) >> 8;
            let on_server: BTreeSet<_> =
                status.holders().iter().filter_map(|h| h.token().map(sequence)).collect();
            model = outcomes[0].clone();
            held == model.holders()
                && on_server == real.held.values().map(|guard| sequence(guard.token())).collect()
                && status.waiting() == model.0.len() - held.len()
        })
        .await;
    }
}
