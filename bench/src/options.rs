//! The options come from the environment, since criterion owns the command line.

use std::{env, num::NonZero, time::Duration};

use crate::target::Target;

pub(crate) struct Options {
    /// The user's own servers; if there are none, the benchmark starts its own.
    pub(crate) urls: Vec<String>,
    /// A round-trip time to simulate.
    pub(crate) rtt: Option<Duration>,
    /// Every contender in every workload.
    pub(crate) full: bool,
    /// How often the contenders take turns.
    pub(crate) passes: usize,
}

impl Options {
    pub(crate) fn from_env() -> Result<Self, String> {
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.trim().is_empty());
        let urls: Vec<String> = variable("LOCK_BENCH_URLS")
            .unwrap_or_default()
            .split_whitespace()
            .map(Into::into)
            .collect();
        for url in &urls {
            Target::parse(url, lock_core::Options::new())
                .map_err(|error| format!("LOCK_BENCH_URLS: {error}"))?;
        }
        let rtt =
            variable("LOCK_BENCH_RTT").map(|rtt| humantime::parse_duration(rtt.trim())).transpose();
        let rtt = rtt.map_err(|error| format!("LOCK_BENCH_RTT: {error}"))?;
        let full = variable("LOCK_BENCH_FULL").is_some_and(|value| value != "0");
        let passes = variable("LOCK_BENCH_PASSES").map(|passes| passes.trim().parse()).transpose();
        let passes = passes.map_err(|error| format!("LOCK_BENCH_PASSES: {error}"))?;
        Ok(Self { urls, rtt, full, passes: passes.map_or(if full { 3 } else { 1 }, NonZero::get) })
    }
}
