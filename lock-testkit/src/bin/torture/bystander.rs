//! Bursts of heavy use, on the workers' own clients but on other names.

use std::{process, sync::Arc, time::Duration};

use lock_any::{Mode, Request};
use nix::unistd::getppid;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout_at},
};

use crate::{
    TTL,
    history::now,
    worker::{TASKS, Worker, tell},
};

const PERIOD_MS: u64 = 15_000;
/// Whatever still waits after this long is cancelled.
const BURST: Duration = TTL;
/// Requests per worker and burst.
const PERMITS: u64 = 100;
const READERS: u64 = 200;
const NAMES: u64 = 200;

/// All workers of a run go by one clock, so that their bursts add up.
pub(crate) async fn run(worker: Arc<Worker>) {
    // Runs that go side by side have their bursts at different times.
    let phase = fastrand::Rng::with_seed(getppid().as_raw() as u64).u64(..3 * PERIOD_MS);
    loop {
        let clock = now().as_millis() as u64 + phase;
        sleep(Duration::from_millis(PERIOD_MS - clock % PERIOD_MS)).await;
        let end = Instant::now() + BURST;
        let (kind, tasks) = match clock / PERIOD_MS % 3 {
            0 => ("semaphore", crowd_a_semaphore(&worker, end)),
            1 => {
                let reader = |_| Request::new("readers").with_mode(Mode::Shared);
                ("readers", hold_until(&worker, (0..READERS).map(reader), end))
            }
            _ => {
                let name = |number| Request::new(format!("many-{}-{number}", process::id()));
                ("names", hold_until(&worker, (0..NAMES).map(name), end))
            }
        };
        tell(format!("burst {kind}"));
        let granted = tasks.join_all().await.into_iter().filter(|&granted| granted).count();
        tell(format!("bystanders {granted}"));
    }
}

/// These holds are reported, so the checker sees to the semaphore's limit too.
fn crowd_a_semaphore(worker: &Arc<Worker>, end: Instant) -> JoinSet<bool> {
    let mut tasks = JoinSet::new();
    for number in 0..PERMITS {
        let mode = if number == PERMITS / 10 { Mode::Shared } else { Mode::Permit { limit: 2 } };
        let (worker, request) = (worker.clone(), Request::new("semaphore").with_mode(mode));
        tasks.spawn(async move {
            let Ok(Some(guard)) = timeout_at(end, worker.acquire(request, None)).await else {
                return false;
            };
            worker.hold(TASKS + number, Duration::from_millis(10), guard, false).await;
            true
        });
    }
    tasks
}

fn hold_until(
    worker: &Arc<Worker>,
    requests: impl Iterator<Item = Request>,
    end: Instant,
) -> JoinSet<bool> {
    let mut tasks = JoinSet::new();
    for request in requests {
        let worker = worker.clone();
        tasks.spawn(async move {
            let guard = timeout_at(end, worker.acquire(request, None)).await.ok().flatten();
            sleep_until(end).await;
            guard.is_some()
        });
    }
    tasks
}
