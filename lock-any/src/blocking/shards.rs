use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Arc,
    thread,
};

use lock_core::{Error, ErrorKind, Result};
use tokio::sync::{SetOnce, mpsc};

use super::{background::Background, client::Client, guard::Guard};

/// Shards that are spread over whoever is alive: see [`crate::Shards`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Shards {
    shards: crate::Shards,
    background: Arc<Background>,
    stopped: Arc<SetOnce<()>>,
}

impl Shards {
    /// See [`crate::Shards::new`].
    pub fn new(client: Client, name: impl AsRef<str>, count: u32) -> Self {
        Self {
            shards: crate::Shards::new(client.locks, name, count),
            background: client.background,
            stopped: Arc::default(),
        }
    }

    /// See [`crate::Shards::run`]. Each worker has a thread. It gets the shard's guard, and must return once
    /// that is no longer held; a shard that moves waits for that.
    ///
    /// It goes on until [`stop`](Self::stop). If a worker panics, this stops the others, and
    /// panics too.
    pub fn run(&self, work: impl Fn(u32, &Guard) + Sync) -> Result<()> {
        let (shards, (report_panic, panics)) = (self.shards.clone(), mpsc::unbounded_channel());
        let assignments = self.background.run(async move { shards.start() })?;
        // Leaving the closure drops the assignments, which ends the guards of the workers.
        thread::scope(|scope| {
            let mut inputs = (assignments, panics);
            loop {
                let stopped = self.stopped.clone();
                let next = self.background.run(async move {
                    let next = tokio::select! {
                        biased;
                        Some(panic) = inputs.1.recv() => Err(panic),
                        _ = stopped.wait() => return Ok(None),
                        assigned = inputs.0.next() => Ok(assigned?),
                    };
                    Ok(Some((next, inputs)))
                })?;
                let Some((next, rest)) = next else { return Ok(()) };
                inputs = rest;
                let (shard, guard) = next.unwrap_or_else(|panic| resume_unwind(panic));
                let (guard, work, report_panic) =
                    (Guard::new(guard, &self.background), &work, &report_panic);
                let worker = move || {
                    if guard.is_held()
                        && let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(shard, &guard)))
                    {
                        let _ = report_panic.send(panic);
                    }
                };
                let spawned = thread::Builder::new()
                    .name(format!("shard {shard}"))
                    .spawn_scoped(scope, worker);
                spawned.map_err(|error| Error::from_cause(ErrorKind::Other, error))?;
            }
        })
    }

    /// Ends the guards of the workers, and has `run` return once they have, on these shards and their clones.
    /// Call it from another thread, and close the client only after that: closing would free the shards under
    /// the workers.
    pub fn stop(&self) {
        let _ = self.stopped.set(());
    }
}
