//! What can happen to a process without its clock showing it: a `fork`, and a suspend of its host.

use std::time::Duration;

/// Tells the process that made it from a child of that process.
#[derive(Clone, Debug, Default)]
pub struct Process(forkguard::Guard);

impl Process {
    /// Whether the caller is a forked child. It then has none of the client's threads, shares its
    /// connections with the parent, and may find any mutex locked for ever.
    pub fn is_forked(&self) -> bool {
        self.0.clone().detected_fork()
    }
}

/// Measures the time for which the host is suspended. `Instant` leaves that out, and servers do not.
#[derive(Clone, Copy, Default)]
pub(crate) struct SleepMeter(i64);

impl SleepMeter {
    pub(crate) fn start() -> Self {
        Self(micros_asleep())
    }

    /// The time asleep since the start, or since the last call that found any.
    pub(crate) fn take(&mut self) -> Option<Duration> {
        let total = micros_asleep();
        // The two clocks are not read at the same moment.
        let slept = u64::try_from(total - self.0).ok().filter(|micros| *micros >= 1000)?;
        self.0 = total;
        Some(Duration::from_micros(slept))
    }
}

#[cfg(all(any(target_os = "linux", target_os = "android"), not(test)))]
fn micros_asleep() -> i64 {
    use nix::{
        sys::time::TimeValLike,
        time::{ClockId, clock_gettime},
    };

    let read = |clock| clock_gettime(clock).map_or(0, |time| time.num_microseconds());
    // In this order, a pause between the two cannot pass for sleep.
    let with_sleep = read(ClockId::CLOCK_BOOTTIME);
    with_sleep - read(ClockId::CLOCK_MONOTONIC)
}

#[cfg(not(any(target_os = "linux", target_os = "android", test)))]
fn micros_asleep() -> i64 {
    0
}

#[cfg(test)]
use super::micros_asleep;
