//! Cron on a fleet.

mod schedule;
mod scheduler;

use std::{
    fmt::Display,
    time::{Duration, SystemTime},
};

pub use self::schedule::Schedule;
use super::{
    background::Background,
    once::{Attempt, Once, Run},
};
use crate::api::{DistributedLock, Result, Token};

/// Runs work at scheduled times. Every replica runs the same `Job`, and each time runs on one of them.
/// **Needs the feature `cron`.**
///
/// Runs never overlap: a time that comes while the last run is still going is recorded as skipped.
/// Times that passed while no replica was up are not made up for.
///
/// ```no_run
/// # use lock_core::{Job, MemoryLock};
/// # #[tokio::main] async fn main() -> lock_core::Result<()> {
/// # let locks = MemoryLock::new();
/// Job::new(locks, "backup", "0 2 * * *".parse()?)
///     .with_retries(1)
///     .run(|fire| async move { std::fs::write("last-backup", fire.token().to_string()) })
///     .await
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Job {
    once: Once,
    schedule: Schedule,
    retention: Option<Duration>,
    /// How far this replica's clock is ahead.
    #[cfg(test)]
    pub(crate) skew: Duration,
}

/// One attempt at a scheduled time.
/// **Needs the feature `cron`.**
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fire {
    time: SystemTime,
    attempt: u32,
    token: Token,
    next_token: Option<Token>,
}

impl Fire {
    /// The scheduled time, which is the same for every attempt and on every host.
    pub fn time(&self) -> SystemTime {
        self.time
    }

    /// 1 for the first attempt.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The fencing token.
    pub fn token(&self) -> Token {
        self.token
    }

    /// See [`Guard::next_token`](crate::Guard::next_token).
    pub fn next_token(&self) -> Option<Token> {
        self.next_token
    }
}

/// What a job's work may give: a `Result`, or `()` if it cannot fail.
/// **Needs the feature `cron`.**
pub trait JobOutput {
    /// The message to record, if the work has failed.
    fn failure(self) -> Option<String>;
}

impl JobOutput for () {
    fn failure(self) -> Option<String> {
        None
    }
}

impl<T, E: Display> JobOutput for Result<T, E> {
    fn failure(self) -> Option<String> {
        self.err().map(|error| error.to_string())
    }
}

impl Job {
    /// The job whose runs hold the lock `name`. It does no I/O.
    pub fn new(locks: impl DistributedLock, name: impl AsRef<str>, schedule: Schedule) -> Self {
        Self {
            once: Once::new(locks, name),
            schedule,
            retention: None,
            #[cfg(test)]
            skew: Duration::ZERO,
        }
    }

    /// Allows this many further attempts at a time whose last one failed or was interrupted, each after a
    /// second, on any replica. The default is none.
    pub fn with_retries(mut self, retries: u32) -> Self {
        self.once = self.once.with_retries(retries);
        self
    }

    /// Sets for how long a run is remembered, which must be over twice the difference between the
    /// replicas' clocks. The default is 1,500 periods, from ten minutes to 30 days.
    pub fn with_retention(mut self, retention: Duration) -> Self {
        self.retention = Some(retention);
        self
    }

    /// Calls `work` for each attempt that falls to this replica, for ever. If the lock is lost, the work
    /// is dropped, and counts as interrupted.
    ///
    /// It rides out outages. It returns only with an error that waiting cannot cure, such as a closed
    /// client, missing rights, or a server that cannot be trusted to remember a run.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the work that is under way, which then counts as interrupted.
    pub async fn run<F, Fut>(&self, mut work: F) -> Result<()>
    where
        F: FnMut(Fire) -> Fut,
        Fut: Future<Output: JobOutput>,
    {
        let mut fires = self.start()?;
        loop {
            let (fire, attempt) = fires.next().await?;
            let work = async { work(fire).await.failure() };
            if let Ok(failure) = attempt.guard().while_held(work).await {
                let _ = attempt.finish_with(failure).await;
            }
        }
    }

    /// The first half of [`run`](Self::run), for work that is no future, such as a command. It follows
    /// the schedule in a task on the current Tokio runtime, until the result is dropped.
    pub fn start(&self) -> Result<Fires> {
        Background::spawn(|sender| self.clone().follow_schedule(sender)).map(Fires)
    }

    /// See [`Once::runs`].
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn runs(&self) -> Result<Vec<Run>> {
        self.once.runs().await
    }
}

/// The attempts that fall to this replica, from [`Job::start`].
/// **Needs the feature `cron`.**
#[derive(Debug)]
pub struct Fires(Background<(Fire, Attempt)>);

impl Fires {
    /// Waits for the next attempt, which the caller must [finish](Attempt::finish).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<(Fire, Attempt)> {
        self.0.next().await
    }
}

impl Drop for Fires {
    fn drop(&mut self) {
        self.0.items.close();
        while let Ok((_, attempt)) = self.0.items.try_recv() {
            drop(attempt.withdraw());
        }
    }
}
