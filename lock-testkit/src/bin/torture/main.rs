//! Runs worker processes against real servers while faults are injected, and checks the history.

mod check;
mod history;
mod nemesis;
mod supervisor;
mod worker;

use std::{process::ExitCode, time::Duration};

use clap::{Parser, ValueEnum};
use lock_testkit::{Backend, Setup};

/// The shortest that a stock etcd grants, so that faults of a few seconds outlast it.
const TTL: Duration = Duration::from_secs(2);

/// Tortures a lock, and exits with 1 if it broke the contract.
#[derive(Parser)]
struct Arguments {
    #[arg(long, required_unless_present = "worker")]
    backend: Option<Target>,
    /// Fixes the workers' programs and the schedule of faults, though not the timing.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, default_value = "1m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Breaks the lock on purpose, to test the checker. The run ends at the first violation.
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
    /// One server, without persistence.
    Redis,
    /// Three members.
    Etcd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Defect {
    /// Signals loss one TTL late.
    LateLoss,
    /// Releases whoever holds the name.
    NoOwnerCheck,
    /// Gives out a client's previous token again.
    ReusedTokens,
}

fn main() -> ExitCode {
    let Arguments { backend, seed, duration, broken, worker } = Arguments::parse();
    let setup = match (worker, backend) {
        (Some(url), _) => worker::run(&url, seed, broken),
        (_, Some(Target::Zk)) => Setup::new(Backend::ZooKeeper).members(3),
        (_, Some(Target::Etcd)) => {
            Setup::new(Backend::Etcd).members(3).config("--auto-compaction-retention=1m")
        }
        (_, Some(Target::Redis) | None) => Setup::new(Backend::Redis),
    };
    let report = supervisor::run(setup.start(), seed, duration, broken);
    print!("{report}");
    if report.violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
