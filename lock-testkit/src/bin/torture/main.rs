//! Runs worker processes against real servers while faults are injected, and checks the history.

mod bystander;
mod check;
mod data_loss;
mod history;
mod nemesis;
mod redis;
mod supervisor;
mod worker;

use std::{process::ExitCode, time::Duration};

use clap::{Parser, ValueEnum};
use lock_testkit::{Backend, Setup};

use crate::supervisor::Length;

/// The shortest that a stock etcd grants, so that faults of a few seconds outlast it.
const TTL: Duration = Duration::from_secs(2);

/// Tortures a lock, and exits with 1 if it broke the contract.
#[derive(Parser)]
struct Arguments {
    #[arg(long, required_unless_present = "worker")]
    backend: Option<Target>,
    /// Fixes the random choices, though not the timing on which the faults also depend.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, default_value = "1m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Runs until this many faults have been injected. A thousand take about 15 minutes.
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    faults: Option<usize>,
    /// Gives the workers `allow_data_loss=true`. Expect violations.
    #[arg(long)]
    allow_data_loss: bool,
    /// Breaks the lock on purpose, to test the checker. The run ends once the defect is caught.
    #[arg(long)]
    broken: Option<Defect>,
    /// Runs as a worker on this URL.
    #[arg(long, hide = true)]
    worker: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Target {
    /// Three members.
    Zk,
    /// One server, which restarts empty or from an old snapshot.
    Redis,
    /// A Redis master, two replicas and three Sentinels, without persistence.
    Sentinel,
    /// Three Redis masters with a replica each, without persistence.
    Cluster,
    /// Three members.
    Etcd,
    Postgres,
    /// PostgreSQL behind PgBouncer in transaction mode.
    Pgbouncer,
    /// MariaDB, or the MySQL in `LOCK_TEST_MYSQL_SERVER`.
    Mysql,
    /// It has no server and no link, so only its workers are stopped and killed.
    Sqlite,
    /// One API server and its etcd.
    K8s,
}

impl Target {
    fn setup(self) -> Setup {
        match self {
            Self::Zk => Setup::new(Backend::ZooKeeper).members(3),
            Self::Redis => Setup::new(Backend::Redis),
            Self::Sentinel => Setup::new(Backend::RedisSentinel)
                .replicas(redis::SENTINEL_REPLICAS)
                .config("sentinel down-after-milliseconds main 1000")
                .config("sentinel failover-timeout main 5000"),
            Self::Cluster => Setup::new(Backend::RedisCluster)
                .replicas(1)
                .config("cluster-node-timeout 1500")
                .config("cluster-replica-validity-factor 0")
                .config("cluster-require-full-coverage no"),
            // With quick elections, leases live through a frozen leader, and are there for it to
            // revoke when it goes on.
            Self::Etcd => Setup::new(Backend::Etcd).members(3).config("--election-timeout=500"),
            Self::Postgres => Setup::new(Backend::Postgres).uptime(Duration::ZERO),
            Self::Pgbouncer => Setup::new(Backend::PgBouncer).uptime(Duration::ZERO),
            Self::Mysql => Setup::new(Backend::MySql).uptime(Duration::ZERO),
            Self::Sqlite => Setup::new(Backend::Sqlite),
            Self::K8s => Setup::new(Backend::Kubernetes),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Defect {
    /// Signals loss one TTL late.
    LateLoss,
    /// Releases whoever holds the name. It needs the backend `redis`.
    NoOwnerCheck,
    /// Gives out a client's previous token again.
    ReusedTokens,
}

impl Defect {
    /// The violation that shows it, whatever others it causes on the way.
    fn symptom(self) -> &'static str {
        match self {
            Self::LateLoss | Self::NoOwnerCheck => "overlap",
            Self::ReusedTokens => "token order",
        }
    }
}

/// All that the clients' URLs set.
fn settings() -> String {
    format!("ttl={}ms", TTL.as_millis())
}

fn main() -> ExitCode {
    let Arguments { backend, seed, duration, faults, allow_data_loss, broken, worker } =
        Arguments::parse();
    if let Some(url) = worker {
        worker::run(&url, seed, broken);
    }
    let target = backend.expect("only a worker may lack a backend");
    let settings = settings() + if allow_data_loss { "&allow_data_loss=true" } else { "" };
    let length = faults.map_or(Length::Time(duration), Length::Faults);
    let report = supervisor::run(&target.setup().start(), &settings, seed, length, broken);
    print!("{report}");
    if report.violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
