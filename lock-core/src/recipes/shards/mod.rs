//! Shards that are spread over whoever is alive.

mod plan;
mod replica;

use std::{pin::Pin, sync::Arc};

use futures_util::{StreamExt, stream::FuturesUnordered};

use self::replica::Replica;
use super::background::Background;
use crate::api::{DistributedLock, Error, Guard, Result, Token, name};

/// A replica's claims must fit in the metadata of one hold.
const MAX_COUNT: u32 = 8192;

/// Spreads the shards `0..count` evenly over the replicas that run it, and moves only those that it must
/// when one joins, leaves or dies. Each shard has a lock, so it has at most one worker.
///
/// ```no_run
/// # use lock_core::{MemoryLock, Shards, Token};
/// # async fn consume(_: u32, _: Token) {}
/// # #[tokio::main] async fn main() -> lock_core::Result<()> {
/// # let locks = MemoryLock::new();
/// Shards::new(locks, "partitions", 16).run(|shard, token| consume(shard, token)).await
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Shards {
    locks: Arc<dyn DistributedLock>,
    name: Arc<str>,
    count: u32,
}

impl Shards {
    /// `count` is from 1 to 8,192, and must be the same on every replica. It does no I/O.
    pub fn new(locks: impl DistributedLock, name: impl AsRef<str>, count: u32) -> Self {
        Self { locks: Arc::new(locks), name: name.as_ref().into(), count }
    }

    /// Calls `work` for each shard that this replica gets, with its fencing token. The future is dropped
    /// when the shard moves or its lock is lost, before the next worker starts. If it returns, it is
    /// called again after a second. All of them run within this call's own task.
    ///
    /// It rides out outages. It returns only with an error that waiting cannot cure, such as
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the replicas that are running have another count.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the workers, and then hands their shards over.
    pub async fn run<F, Fut>(&self, mut work: F) -> Result<()>
    where
        F: FnMut(u32, Token) -> Fut,
        Fut: Future<Output = ()>,
    {
        let mut assignments = self.start()?;
        let mut workers = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                assigned = assignments.next() => {
                    let (shard, guard) = assigned?;
                    if guard.is_held() {
                        workers.push(work_under(work(shard, guard.token()), guard));
                    }
                }
                Some(()) = workers.next() => {}
            }
        }
    }

    /// The first half of [`run`](Self::run), for workers that are no futures, such as threads. This replica
    /// takes part, in a task on the current Tokio runtime, until the result is dropped.
    pub fn start(&self) -> Result<Assignments> {
        name::validate(&self.name)?;
        name::validate(&self.name_of(self.count))?;
        if !(1..=MAX_COUNT).contains(&self.count) {
            let Self { name, count, .. } = self;
            let message =
                format!("shards {name:?}: the count is {count}; it must be from 1 to {MAX_COUNT}");
            return Err(Error::invalid(message));
        }
        Background::spawn(|sender| Replica::new(self.clone(), sender).run()).map(Assignments)
    }

    fn name_of(&self, shard: u32) -> String {
        format!("{}#shard={shard}", self.name)
    }
}

/// The fields are dropped in order, so the work ends before its lock is released.
struct Worker<F> {
    work: Pin<Box<F>>,
    guard: Guard,
}

fn work_under(work: impl Future<Output = ()>, guard: Guard) -> impl Future<Output = ()> {
    let mut worker = Worker { work: Box::pin(work), guard };
    async move {
        let Worker { work, guard } = &mut worker;
        let _ = guard.while_held(work).await;
        drop(worker);
    }
}

/// The shards that this replica gets, from [`Shards::start`].
#[derive(Debug)]
pub struct Assignments(Background<(u32, Guard)>);

impl Assignments {
    /// Waits for the next shard. Its guard ends when the worker is to stop. Drop it once the worker has
    /// stopped: unless the lock was lost, the next worker waits for that.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<(u32, Guard)> {
        self.0.next().await
    }
}
