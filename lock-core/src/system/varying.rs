//! What differs from one run to the next: ids, the order of hash maps and of wake-ups, the wall clock
//! and the timer thread. The unit tests build `simulated.rs` in place of this file, so that a run
//! replays from its seed. For the same reason, every `select!` in this crate is `biased`.

use std::time::{Instant, SystemTime};

pub(crate) use foldhash::{HashMap, HashSet};
pub(crate) use futures_timer::Delay;
/// It is not from a seeded generator, which a forked process would share with its parent.
pub(crate) use getrandom::u64 as random_id;
pub(crate) use tokio::sync::watch;

pub(crate) fn wall_clock() -> SystemTime {
    SystemTime::now()
}

/// The wall clock, moving with Tokio's. So a schedule follows a test's paused time.
pub(crate) fn runtime_wall_clock() -> SystemTime {
    let (on_runtime, real) = (tokio::time::Instant::now().into_std(), Instant::now());
    wall_clock() + on_runtime.duration_since(real) - real.duration_since(on_runtime)
}
