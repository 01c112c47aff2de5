//! Stands in for `varying.rs`. Chance comes from `fastrand`'s generator for the thread, which each
//! run seeds, and time from Tokio's paused clock.

use std::{
    cell::Cell,
    hash::BuildHasher,
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use foldhash::fast::FixedState;
use tokio::time::{Instant, Sleep, sleep};

#[path = "watch.rs"]
pub(crate) mod watch;

pub(crate) type HashMap<K, V> = std::collections::HashMap<K, V, SeededState>;
pub(crate) type HashSet<T> = std::collections::HashSet<T, SeededState>;

#[derive(Clone)]
pub(crate) struct SeededState(FixedState);

impl Default for SeededState {
    fn default() -> Self {
        Self(FixedState::with_seed(fastrand::u64(..)))
    }
}

impl BuildHasher for SeededState {
    type Hasher = <FixedState as BuildHasher>::Hasher;

    fn build_hasher(&self) -> Self::Hasher {
        self.0.build_hasher()
    }
}

thread_local! {
    static STARTED: Cell<Instant> = Cell::new(Instant::now());
    static ASLEEP: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Begins a run on this thread.
pub(crate) fn restart(seed: u64) {
    fastrand::seed(seed);
    STARTED.set(Instant::now());
}

/// The time since [`restart`].
pub(crate) fn elapsed() -> Duration {
    STARTED.get().elapsed()
}

/// Has the host wake up after this long, while Tokio's clock stood still.
pub(crate) fn suspend(time: Duration) {
    ASLEEP.set(ASLEEP.get() + time);
}

pub(crate) fn micros_asleep() -> i64 {
    ASLEEP.get().as_micros() as i64
}

pub(crate) fn random_id() -> Result<u64, getrandom::Error> {
    Ok(fastrand::u64(..))
}

pub(crate) fn wall_clock() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000) + elapsed()
}

pub(crate) use wall_clock as runtime_wall_clock;

pub(crate) struct Delay(Pin<Box<Sleep>>);

impl Delay {
    pub(crate) fn new(duration: Duration) -> Self {
        Self(Box::pin(sleep(duration)))
    }
}

impl Future for Delay {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(cx)
    }
}

/// Makes a property test quick, and the same in every run.
pub(crate) fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    let (cases, failure_persistence) = (2000, None);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence, ..Default::default() }
}
