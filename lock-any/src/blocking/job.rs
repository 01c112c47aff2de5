use std::{sync::Arc, time::Duration};

use lock_core::{Fire, JobOutput, Result, Run, Schedule};
use tokio::sync::SetOnce;

use super::{background::Background, client::Client, guard::Guard, once::guard_of};

/// Cron on a fleet: see [`crate::Job`].
/// **Needs the feature `cron`.**
#[derive(Clone, Debug)]
#[must_use]
pub struct Job {
    job: crate::Job,
    background: Arc<Background>,
    stopped: Arc<SetOnce<()>>,
}

impl Job {
    /// The job whose runs hold the lock `name`. It does no I/O.
    pub fn new(client: Client, name: impl AsRef<str>, schedule: Schedule) -> Self {
        Self {
            job: crate::Job::new(client.locks, name, schedule),
            background: client.background,
            stopped: Arc::default(),
        }
    }

    /// See [`crate::Job::with_retries`].
    pub fn with_retries(self, retries: u32) -> Self {
        Self { job: self.job.with_retries(retries), ..self }
    }

    /// See [`crate::Job::with_retention`].
    pub fn with_retention(self, retention: Duration) -> Self {
        Self { job: self.job.with_retention(retention), ..self }
    }

    /// See [`crate::Job::run`]. Blocking work cannot be interrupted, so it gets the guard, and must return
    /// once that is no longer held. It goes on until [`stop`](Self::stop).
    pub fn run<T: JobOutput>(&self, mut work: impl FnMut(Fire, &Guard) -> T) -> Result<()> {
        let job = self.job.clone();
        let mut fires = self.background.run(async move { job.start() })?;
        loop {
            let stopped = self.stopped.clone();
            let next = self.background.run(async move {
                tokio::select! {
                    biased;
                    _ = stopped.wait() => Ok(None),
                    next = fires.next() => Ok(Some((next?, fires))),
                }
            })?;
            let Some(((fire, attempt), rest)) = next else { return Ok(()) };
            fires = rest;
            if attempt.guard().is_held() {
                let failure = work(fire, &guard_of(&attempt, &self.background)).failure();
                let _ = self.background.run(attempt.finish_with(failure));
            }
        }
    }

    /// See [`crate::Job::runs`].
    pub fn runs(&self) -> Result<Vec<Run>> {
        let job = self.job.clone();
        self.background.run(async move { job.runs().await })
    }

    /// Has `run` return, on this job and its clones, once the work that is under way has ended. Call it from
    /// another thread, and close the client only after that: closing would free the lock under the work.
    pub fn stop(&self) {
        let _ = self.stopped.set(());
    }
}
