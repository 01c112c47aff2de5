//! What is measured, and in which order.

use std::time::Duration;

use lock_core::{Fairness, driver::support::Scheme};
use lock_testkit::{Backend, Setup};

use crate::{
    contenders::Contender,
    harness::Harness,
    options::Options,
    stage::Stage,
    workload::{Shape, Workload},
};

const FAIR: Contender = Contender::Ours(Fairness::Fair);
const UNFAIR: Contender = Contender::Ours(Fairness::Unfair);
const HOT: Shape = Shape::Hot(Duration::ZERO);

const fn workload(label: &'static str, clients: usize, tasks: usize, shape: Shape) -> Workload {
    Workload { label, clients, tasks, shape }
}

const COMPARISON: [Workload; 7] = [
    workload("uncontended", 1, 1, Shape::Apart),
    workload("64 distinct names", 1, 64, Shape::Apart),
    workload("flash sale 1x101", 1, 101, Shape::Sale),
    workload("hot 8x1", 8, 1, HOT),
    workload("hot 4x16", 4, 16, HOT),
    workload("hot 4x16, 1 ms held", 4, 16, Shape::Hot(Duration::from_millis(1))),
    workload("crowd 10x100", 10, 100, Shape::Sale),
];
const IDLE: Workload = workload("100 idle waiters", 1, 101, Shape::Idle);
const SCALE: [Workload; 2] = [
    workload("crowd 1x5000", 1, 5000, Shape::Sale),
    workload("crowd 1x50000", 1, 50_000, Shape::Sale),
];
const SALES: [Workload; 2] =
    [workload("101 buyers", 1, 101, Shape::Sale), workload("400 buyers", 1, 400, Shape::Sale)];

pub(crate) fn run(harness: &mut Harness, options: &Options) {
    let passes = options.passes;
    if !options.urls.is_empty() {
        return options.urls.iter().for_each(|url| {
            compare(harness, &Stage::users(url, options.rtt), passes, options.full)
        });
    }
    let stage = |label, scheme, setup| Stage::own(label, scheme, setup, options.rtt);
    let argue = |harness: &mut Harness, stage: &Stage, contenders: &[Contender]| {
        for (pass, sale) in (0..passes).flat_map(|pass| SALES.map(|sale| (pass, sale))) {
            contenders.iter().for_each(|&contender| {
                harness.measure("argument", pass, stage, sale, contender, &warm_up(stage))
            });
        }
    };

    let redis = stage("redis", Scheme::Redis, Setup::new(Backend::Redis));
    compare(harness, &redis, passes, options.full);
    argue(harness, &redis, &[Contender::RedisSpin, FAIR, UNFAIR]);
    drop(redis);
    compare(harness, &stage("etcd", Scheme::Etcd, Setup::new(Backend::Etcd)), passes, options.full);

    let [session_each, one_session] =
        [true, false].map(|session_per_buyer| Contender::ZkFair { session_per_buyer });
    for (members, label, unlimited) in [(1, "zk", "zk, no limit"), (3, "zk x3", "zk x3, no limit")]
    {
        let setup = Setup::new(Backend::ZooKeeper).members(members);
        let limited = stage(label, Scheme::ZooKeeper, setup.clone());
        if members == 1 {
            compare(harness, &limited, passes, options.full);
        }
        argue(harness, &limited, &[one_session, Contender::ZkUnfair, FAIR, UNFAIR, session_each]);
        drop(limited);
        argue(
            harness,
            &stage(unlimited, Scheme::ZooKeeper, setup.config("maxClientCnxns=0")),
            &[session_each],
        );
    }
}

fn peers(stage: &Stage) -> Vec<Contender> {
    match stage.scheme {
        _ if !stage.takes_peers => Vec::new(),
        Scheme::ZooKeeper => vec![Contender::ZkClientLock],
        Scheme::Etcd => vec![Contender::EtcdLockRpc],
        // Its default, and what serves it best when many wait.
        _ => [200, 10]
            .map(|millis| Contender::Rslock { retry: Duration::from_millis(millis) })
            .into(),
    }
}

fn warm_up(stage: &Stage) -> Vec<Contender> {
    if stage.scheme == Scheme::ZooKeeper { [vec![FAIR], peers(stage)].concat() } else { Vec::new() }
}

fn compare(harness: &mut Harness, stage: &Stage, passes: usize, full: bool) {
    let (peers, warm_up) = (peers(stage), warm_up(stage));
    for pass in 0..passes {
        let mut measure = |group, workload, contenders: &[Contender]| {
            contenders.iter().for_each(|&contender| {
                harness.measure(group, pass, stage, workload, contender, &warm_up)
            });
        };
        for workload in COMPARISON {
            let floor =
                (workload.shape == Shape::Apart && stage.takes_peers).then_some(Contender::Floor);
            measure(
                "comparison",
                workload,
                &[&peers[..], &[FAIR, UNFAIR], floor.as_slice()].concat(),
            );
        }
        SCALE.into_iter().for_each(|workload| measure("comparison", workload, &[FAIR]));
        if pass == 0 {
            let spin = (stage.scheme == Scheme::Redis && stage.takes_peers)
                .then_some(Contender::RedisSpin);
            measure(
                "idle",
                IDLE,
                &[&[FAIR][..], spin.as_slice(), if full { &peers } else { &[] }].concat(),
            );
        }
    }
}
