//! Work that runs once for each key.

mod attempt;
mod records;
mod run;

use std::{fmt::Display, sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};

#[cfg(feature = "cron")]
pub(super) use self::attempt::Report;
pub(super) use self::records::Records;
pub use self::{
    attempt::Attempt,
    run::{Run, RunOutcome},
};
use crate::api::{
    DistributedLock, Error, ErrorKind, FOREVER, GRACE, Guard, Request, Result, Token,
};

pub(super) const DEFAULT_RETENTION: Duration = Duration::from_hours(30 * 24);

/// Runs work once for each key, however many processes ask, and remembers how it ended.
///
/// Runs of one name never overlap, whatever their keys: each holds the lock of that name.
///
/// ```
/// # use lock_core::{MemoryLock, Once, Ran};
/// # #[tokio::main] async fn main() -> lock_core::Result<()> {
/// let migrations = Once::new(MemoryLock::new(), "migrations");
/// let migrate = |_token| async { std::io::Result::Ok(()) };
/// assert!(matches!(migrations.run("v42", migrate).await?, Ran::Here(Ok(()))));
///
/// let again = migrations.run("v42", migrate).await?;
/// assert!(matches!(again, Ran::Earlier(_)) && again.is_success());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Once {
    pub(super) locks: Arc<dyn DistributedLock>,
    pub(super) name: Arc<str>,
    pub(super) retries: u32,
    retention: Duration,
    timeout: Option<Duration>,
    metadata: Option<Arc<str>>,
}

/// What came of [`Once::run`].
#[derive(Debug)]
#[must_use = "the work may have failed"]
pub enum Ran<T, E> {
    /// The work ran in this call, and gave this.
    Here(Result<T, E>),
    /// Nothing ran, since the key has had its last attempt.
    Earlier(Run),
}

impl<T, E> Ran<T, E> {
    /// Whether the work has succeeded, here or earlier.
    pub fn is_success(&self) -> bool {
        match self {
            Self::Here(output) => output.is_ok(),
            Self::Earlier(run) => run.outcome() == RunOutcome::Succeeded,
        }
    }
}

/// What came of [`Once::begin`].
#[derive(Debug)]
pub enum Begun {
    /// The caller is to run the work.
    Here(Box<Attempt>),
    /// The key has had its last attempt.
    Earlier(Run),
}

impl Once {
    /// The runs of the lock `name`. It does no I/O.
    pub fn new(locks: impl DistributedLock, name: impl AsRef<str>) -> Self {
        let (locks, name) = (Arc::new(locks), name.as_ref().into());
        Self {
            locks,
            name,
            retries: 0,
            retention: DEFAULT_RETENTION,
            timeout: None,
            metadata: None,
        }
    }

    /// Allows this many further attempts at a key whose last one failed or was interrupted. The
    /// default is none. Each call makes at most one attempt.
    pub fn with_retries(mut self, retries: u32) -> Self {
        self.retries = retries;
        self
    }

    /// Sets for how long a run is remembered: 30 days by default, and at most 366. After that its key
    /// can run again.
    pub fn with_retention(mut self, retention: Duration) -> Self {
        self.retention = retention;
        self
    }

    /// Gives up with [`Busy`](ErrorKind::Busy) if another run is still going after `timeout`; see
    /// [`Request::with_timeout`].
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Sets the text that [`inspect`](DistributedLock::inspect) shows, in place of the key.
    pub fn with_metadata(mut self, metadata: impl AsRef<str>) -> Self {
        self.metadata = Some(metadata.as_ref().into());
        self
    }

    /// Runs `work` with the fencing token, unless `key` has run. While another caller runs it, this
    /// waits, and then tells how that ended.
    ///
    /// If the lock is lost, `work` is dropped, the run counts as interrupted, and the result is
    /// [`Lost`](ErrorKind::Lost).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops `work`. If that had started, the run counts as interrupted.
    pub async fn run<F, Fut, T, E>(&self, key: impl AsRef<str>, work: F) -> Result<Ran<T, E>>
    where
        F: FnOnce(Token) -> Fut,
        Fut: Future<Output = Result<T, E>>,
        E: Display,
    {
        let attempt = match self.begin(key.as_ref()).await? {
            Begun::Here(attempt) => attempt,
            Begun::Earlier(run) => return Ok(Ran::Earlier(run)),
        };
        let guard = attempt.guard();
        let output = guard.while_held(async { work(guard.token()).await }).await?;
        let failure = output.as_ref().err().map(E::to_string);
        attempt.finish_with(failure).await?;
        Ok(Ran::Here(output))
    }

    /// The first half of [`run`](Self::run), for work that is no future, such as a command.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future uses up no attempt, unless the client is cut off just as the start is recorded.
    pub async fn begin(&self, key: &str) -> Result<Begun> {
        let (records, start) =
            (Records::new(&self.locks, &self.name, key, self.retention)?, Instant::now());
        loop {
            let last = match self.timeout {
                None => records.read().await?,
                Some(Duration::ZERO) => records.try_read().await?,
                Some(limit) => {
                    let left = limit.saturating_sub(start.elapsed()).min(FOREVER);
                    let silence = || {
                        Error::unavailable(format!(
                            "lock {:?}: the server did not answer in time",
                            self.name
                        ))
                    };
                    timeout(left + GRACE, records.read()).await.map_err(|_| silence())??
                }
            };
            if let Some(run) = last.filter(|run| run.is_final(self.retries)) {
                return Ok(Begun::Earlier(run));
            }
            let mut request = self.request(key);
            if let Some(timeout) = self.timeout {
                request = request.with_timeout(timeout.saturating_sub(start.elapsed()));
            }
            let waits = request.timeout() != Some(Duration::ZERO);
            // The key may be over while other keys are still ahead in the lock's queue.
            let guard = tokio::select! {
                biased;
                guard = self.locks.acquire(request) => guard?,
                run = records.until_final(self.retries), if waits => return run.map(Begun::Earlier),
            };
            match self.begin_under(guard, &records, 0).await {
                Err(error) if error.kind() == ErrorKind::Lost => {}
                begun => return begun,
            }
        }
    }

    /// Every attempt that is remembered, oldest first.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn runs(&self) -> Result<Vec<Run>> {
        records::all_runs(&*self.locks, &self.name).await
    }

    /// Whether a name from [`list`](crate::LockAdmin::list) only holds the records of runs.
    pub fn is_record(name: &str) -> bool {
        name.contains(records::INFIX)
    }

    pub(super) fn request(&self, key: &str) -> Request {
        Request::new(&self.name).with_metadata(self.metadata.as_deref().unwrap_or(key))
    }

    /// `guard` holds the name. A start is recorded under that lock before any work is done, so what is read
    /// here includes every attempt that has run, unless its retention is over. The caller knows of `earlier` ones.
    pub(super) async fn begin_under(
        &self,
        guard: Guard,
        records: &Records,
        earlier: u32,
    ) -> Result<Begun> {
        let number = match guard.while_held(records.read_under_lock()).await?? {
            Some(run) if run.is_last(self.retries) => {
                let _ = guard.release().await;
                return Ok(Begun::Earlier(run));
            }
            last => last.map_or(0, |run| run.attempt()).max(earlier).saturating_add(1),
        };
        Ok(Begun::Here(Box::new(Attempt::begin(guard, records.clone(), number).await?)))
    }
}
