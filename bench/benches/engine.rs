//! What one lock and its release cost in the engine alone, on `memory://`. It is a program of its own,
//! since counting allocations would slow the other benchmarks down.

use std::{alloc::System, future::poll_fn, pin::pin, time::Instant};

use lock_core::{DistributedLockExt, MemoryLock};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const CYCLES: u32 = 200_000;

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let cycles = async {
        let locks = MemoryLock::new();
        for _ in 0..CYCLES {
            locks.lock("billing").await.unwrap().release().await.unwrap();
        }
    };
    let (region, start, mut wake_ups) = (Region::new(ALLOCATOR), Instant::now(), 0);
    let mut cycles = pin!(cycles);
    runtime.block_on(poll_fn(|cx| {
        wake_ups += 1;
        cycles.as_mut().poll(cx)
    }));
    let (time, used) = (start.elapsed() / CYCLES, region.change());
    let [allocations, bytes, wake_ups] =
        [used.allocations + used.reallocations, used.bytes_allocated, wake_ups]
            .map(|total| total as f64 / f64::from(CYCLES));
    println!(
        "A cycle on memory:// takes {time:.1?}, {allocations:.0} allocations of {bytes:.0} bytes, and \
         {wake_ups:.0} wake-ups of its caller."
    );
}
