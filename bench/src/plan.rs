//! What is measured, and in which order.

use std::{env, time::Duration};

use lock_core::Fairness;
use lock_testkit::{Backend, Setup};

use crate::{
    contenders::Contender,
    harness::Harness,
    options::Options,
    stage::Stage,
    target::Scheme,
    workload::{Shape, Workload},
};

const FAIR: Contender = Contender::Ours(Fairness::Fair);
const UNFAIR: Contender = Contender::Ours(Fairness::Unfair);
const HOT: Shape = Shape::Hot(Duration::ZERO);

const fn workload(label: &'static str, clients: usize, tasks: usize, shape: Shape) -> Workload {
    Workload { label, clients, tasks, shape }
}

const UNCONTENDED: [Workload; 4] = [
    workload("one name", 1, 1, Shape::Apart),
    workload("64 names", 1, 64, Shape::Apart),
    workload("new names 1x1", 1, 1, Shape::Fresh),
    workload("new names 1x64", 1, 64, Shape::Fresh),
];
/// The proxy rounds each direction up, which makes this about 6 ms.
const SLOW_LINK: Duration = Duration::from_millis(4);
const FAR: [Workload; 2] = [
    workload("one name, 6 ms", 1, 1, Shape::Apart),
    workload("512 names, 6 ms", 1, 512, Shape::Apart),
];
const CONTENDED: [Workload; 5] = [
    workload("flash sale 1x101", 1, 101, Shape::Sale),
    workload("hot 8x1", 8, 1, HOT),
    workload("hot 4x16", 4, 16, HOT),
    workload("hot 4x16, 1 ms held", 4, 16, Shape::Hot(Duration::from_millis(1))),
    workload("crowd 10x100", 10, 100, Shape::Sale),
];
const IDLE: Workload = workload("100 idle waiters", 1, 101, Shape::Idle);
const HAND_OVER: Workload = workload("20 pairs of clients", 40, 1, Shape::HandOver);
const SCALE: [Workload; 2] = [
    workload("crowd 1x5000", 1, 5000, Shape::Sale),
    workload("crowd 1x50000", 1, 50_000, Shape::Sale),
];
const READERS: [Workload; 2] = [
    workload("readers 1x500", 1, 500, Shape::Together),
    workload("readers 1x5000", 1, 5000, Shape::Together),
];
const FLEETS: [Workload; 2] = [
    workload("hot 30x1", 30, 1, Shape::Sustained),
    workload("hot 500x1", 500, 1, Shape::Sustained),
];
/// Within the limits of one record.
const STORE_READERS: [Workload; 2] = [
    workload("readers 1x100", 1, 100, Shape::Together),
    workload("readers 1x1000", 1, 1000, Shape::Together),
];
const STORE_FLEETS: [Workload; 2] = [FLEETS[0], workload("hot 100x1", 100, 1, Shape::Sustained)];
const SALES: [Workload; 2] =
    [workload("101 buyers", 1, 101, Shape::Sale), workload("400 buyers", 1, 400, Shape::Sale)];
const SALE_OF_MANY: Workload = workload("101 clients", 101, 1, Shape::Sale);

struct Plan<'a> {
    harness: &'a mut Harness,
    options: &'a Options,
}

pub(crate) fn run(harness: &mut Harness, options: &Options) {
    let mut plan = Plan { harness, options };
    for url in &options.urls {
        plan.compare(&Stage::users(url, options.rtt));
    }
    if options.urls.is_empty() {
        plan.redis_and_etcd();
        plan.zookeeper();
        plan.stores();
    }
}

impl Plan<'_> {
    fn redis_and_etcd(&mut self) {
        for (label, scheme, backend) in
            [("redis", Scheme::Redis, Backend::Redis), ("etcd", Scheme::Etcd, Backend::Etcd)]
        {
            let stage = self.stage(label, scheme, Setup::new(backend));
            self.compare(&stage);
            self.scale(&stage);
            if scheme == Scheme::Redis {
                self.measure("argument", &stage, &SALES, &[Contender::RedisSpin, FAIR, UNFAIR]);
                self.measure("argument", &stage, &[SALE_OF_MANY], &[Contender::RedisSpin, FAIR]);
            }
            drop(stage);
            self.compare_from_afar(label, scheme, Setup::new(backend));
        }
    }

    fn zookeeper(&mut self) {
        let [session_each, one_session] =
            [true, false].map(|session_per_buyer| Contender::ZkFair { session_per_buyer });
        for (members, label, unlimited) in
            [(1, "zk", "zk, no limit"), (3, "zk x3", "zk x3, no limit")]
        {
            let setup = Setup::new(Backend::ZooKeeper).members(members);
            let limited = self.stage(label, Scheme::ZooKeeper, setup.clone());
            if members == 1 {
                self.compare(&limited);
            }
            self.measure(
                "argument",
                &limited,
                &SALES,
                &[one_session, Contender::ZkUnfair, FAIR, UNFAIR, session_each],
            );
            drop(limited);
            let unlimited =
                self.stage(unlimited, Scheme::ZooKeeper, setup.config("maxClientCnxns=0"));
            self.measure("argument", &unlimited, &SALES, &[session_each]);
            self.measure("argument", &unlimited, &[SALE_OF_MANY], &[one_session, FAIR]);
            if members == 1 {
                self.scale(&unlimited);
            }
        }
        self.compare_from_afar("zk", Scheme::ZooKeeper, Setup::new(Backend::ZooKeeper));
    }

    fn stores(&mut self) {
        for (label, scheme, backend) in [
            ("postgres", Scheme::Postgres, Backend::Postgres),
            ("mysql", Scheme::MySql, Backend::MySql),
            ("sqlite", Scheme::Sqlite, Backend::Sqlite),
            ("k8s", Scheme::Kubernetes, Backend::Kubernetes),
        ] {
            if scheme == Scheme::Kubernetes && env::var_os("LOCK_TEST_KUBE_APISERVER").is_none() {
                eprintln!(
                    "Kubernetes is left out; to measure it, set LOCK_TEST_KUBE_APISERVER to a kube-apiserver."
                );
                continue;
            }
            let stage = self.stage(label, scheme, Setup::new(backend));
            self.compare(&stage);
            self.scale(&stage);
        }
        let pooled = self.stage("pgbouncer", Scheme::Postgres, Setup::new(Backend::PgBouncer));
        self.measure("hand-over", &pooled, &[HAND_OVER], &[FAIR]);
    }

    fn stage(&self, label: &str, scheme: Scheme, setup: Setup) -> Stage {
        Stage::own(label, scheme, setup, self.options.rtt)
    }

    /// The contenders take turns, so that a slow spell of the machine hits them alike.
    fn measure(
        &mut self,
        group: &'static str,
        stage: &Stage,
        workloads: &[Workload],
        contenders: &[Contender],
    ) {
        let warm_up = if stage.scheme == Scheme::ZooKeeper {
            [vec![FAIR], peers(stage)].concat()
        } else {
            Vec::new()
        };
        let passes = if group == "idle" { 1 } else { self.options.passes };
        for &workload in workloads {
            for pass in 0..passes {
                for &contender in contenders {
                    self.harness.measure(group, pass, stage, workload, contender, &warm_up);
                }
            }
        }
    }

    fn compare(&mut self, stage: &Stage) {
        let peers = peers(stage);
        self.measure("uncontended", stage, &UNCONTENDED, &uncontended(stage));
        self.measure("contended", stage, &CONTENDED, &[&peers[..], &[FAIR, UNFAIR]].concat());
        let spin =
            (stage.scheme == Scheme::Redis && stage.takes_peers).then_some(Contender::RedisSpin);
        let idle_peers = if self.options.full { &peers[..] } else { &[] };
        self.measure("idle", stage, &[IDLE], &[&[FAIR][..], spin.as_slice(), idle_peers].concat());
        self.measure("hand-over", stage, &[HAND_OVER], &[FAIR]);
    }

    fn compare_from_afar(&mut self, label: &str, scheme: Scheme, setup: Setup) {
        let stage = Stage::own(label, scheme, setup, Some(SLOW_LINK));
        self.measure("uncontended", &stage, &FAR, &uncontended(&stage));
    }

    /// Whether the cost of a grant grows with the number of waiters, readers or clients.
    fn scale(&mut self, stage: &Stage) {
        let (readers, fleets) =
            if stage.scheme.is_store() { (STORE_READERS, STORE_FLEETS) } else { (READERS, FLEETS) };
        self.measure("scale", stage, &SCALE, &[FAIR]);
        self.measure("scale", stage, &readers, &[Contender::OursShared]);
        self.measure("scale", stage, &fleets, &[FAIR]);
    }
}

fn peers(stage: &Stage) -> Vec<Contender> {
    match stage.scheme {
        _ if !stage.takes_peers => Vec::new(),
        Scheme::ZooKeeper => vec![Contender::ZkClientLock],
        Scheme::Etcd => vec![Contender::EtcdLockRpc],
        Scheme::Postgres | Scheme::MySql | Scheme::Sqlite => vec![Contender::DatabaseLock],
        // Its default, and what serves it best when many wait.
        Scheme::Redis => [200, 10]
            .map(|millis| Contender::Rslock { retry: Duration::from_millis(millis) })
            .into(),
        Scheme::Kubernetes | Scheme::Other => Vec::new(),
    }
}

/// Without rivals, neither fairness nor a retry delay makes a difference.
fn uncontended(stage: &Stage) -> Vec<Contender> {
    let peer = peers(stage).first().copied();
    let dropped = (peer == Some(Contender::ZkClientLock)).then_some(Contender::OursDropped);
    [peer, Some(FAIR), dropped, stage.takes_peers.then_some(Contender::Floor)]
        .into_iter()
        .flatten()
        .collect()
}
