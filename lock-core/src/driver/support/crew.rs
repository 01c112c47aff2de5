//! One Tokio task that runs a client's many small jobs.
//!
//! A request passes from its caller to a courier, a batch and a connection, and its reply comes
//! back the same way. With a task for each, Tokio would wake a second thread on every trip, which
//! takes longer than the jobs do.

use std::sync::{Arc, Weak};

use async_executor::Executor;
use futures_util::FutureExt;
use tokio::{runtime::Handle, task::coop::consume_budget};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{Error, ErrorKind, Result};

/// Clones are the same crew. It ends once they have been dropped and its jobs are done, or else
/// with its runtime.
#[derive(Clone)]
pub struct Crew(Arc<Inner>);

struct Inner {
    runtime: Handle,
    /// The task owns them, so that the jobs are dropped when the runtime shuts down.
    queues: Weak<Queues>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Queues {
    /// These go first, so that no renewal waits behind a burst of requests.
    connections: Executor<'static>,
    others: Executor<'static>,
}

impl Crew {
    pub(crate) fn start() -> Result<Self> {
        let (runtime, owned) = (current_runtime()?, Arc::<Queues>::default());
        let queues = Arc::downgrade(&owned);
        let task = runtime.spawn(async move {
            loop {
                if !owned.connections.try_tick() && !owned.others.try_tick() {
                    tokio::select! {
                        biased;
                        () = owned.connections.tick() => {}
                        () = owned.others.tick() => {}
                    }
                }
                consume_budget().await;
            }
        });
        Ok(Self(Arc::new(Inner { runtime, queues, _task: AbortOnDropHandle::new(task) })))
    }

    /// Jobs run in the order in which they become ready. Each must come to an end by itself.
    pub(crate) fn spawn(&self, job: impl Future + Send + 'static) {
        if let Some(queues) = self.0.queues.upgrade() {
            queues.others.spawn(self.stay_for(job)).detach();
        }
    }

    /// Runs a connection's job ahead of the others, and drops it when its link is severed.
    pub fn serve(&self, severed: &CancellationToken, job: impl Future + Send + 'static) {
        if let Some(queues) = self.0.queues.upgrade() {
            let job = severed.clone().run_until_cancelled_owned(job);
            queues.connections.spawn(self.stay_for(job)).detach();
        }
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.0.runtime
    }

    fn stay_for<F: Future>(&self, job: F) -> impl Future<Output = ()> + use<F> {
        let crew = self.clone();
        job.map(|_| drop(crew))
    }
}

pub(crate) fn current_runtime() -> Result<Handle> {
    Handle::try_current().map_err(|_| {
        let message = "a lock client needs a Tokio runtime; without one, use lock_any::blocking";
        Error::new(ErrorKind::Other, message)
    })
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::{runtime::Runtime, sync::mpsc, task::yield_now};

    use super::*;

    #[tokio::test]
    async fn connection_runs_ahead_of_a_burst() {
        let (crew, (ran, mut order)) = (Crew::start().unwrap(), mpsc::unbounded_channel());
        for ran in std::iter::repeat_n(ran.clone(), 1000) {
            crew.spawn(async move { ran.send("courier") });
        }
        crew.serve(&CancellationToken::new(), async move { ran.send("connection") });
        assert_eq!(order.recv().await, Some("connection"));
    }

    #[tokio::test]
    async fn task_ends_after_the_last_handle_and_the_last_job() {
        let (crew, severed) = (Crew::start().unwrap(), CancellationToken::new());
        let tasks = || Handle::current().metrics().num_alive_tasks();
        crew.serve(&severed, pending::<()>());
        drop(crew);
        yield_now().await;
        assert_eq!(tasks(), 1);
        severed.cancel();
        yield_now().await;
        assert_eq!(tasks(), 0);
    }

    #[test]
    fn jobs_are_dropped_with_the_runtime() {
        let (runtime, dropped) = (Runtime::new().unwrap(), CancellationToken::new());
        let (crew, guard) =
            (runtime.block_on(async { Crew::start() }).unwrap(), dropped.clone().drop_guard());
        crew.spawn(pending().map(|()| drop(guard)));
        drop(runtime);
        assert!(dropped.is_cancelled());
    }
}
