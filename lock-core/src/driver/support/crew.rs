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
    /// The task owns it, so that the jobs are dropped when the runtime shuts down.
    executor: Weak<Executor<'static>>,
    _task: AbortOnDropHandle<()>,
}

impl Crew {
    pub(crate) fn start() -> Result<Self> {
        let (runtime, owned) = (current_runtime()?, Arc::new(Executor::new()));
        let executor = Arc::downgrade(&owned);
        let task = runtime.spawn(async move {
            loop {
                owned.tick().await;
                consume_budget().await;
            }
        });
        Ok(Self(Arc::new(Inner { runtime, executor, _task: AbortOnDropHandle::new(task) })))
    }

    /// Jobs run in the order in which they become ready. Each must come to an end by itself.
    pub fn spawn(&self, job: impl Future<Output = ()> + Send + 'static) {
        if let Some(executor) = self.0.executor.upgrade() {
            let crew = self.clone();
            executor.spawn(job.map(|()| drop(crew))).detach();
        }
    }

    /// For a connection's job, which is dropped when its link is severed.
    pub fn spawn_until(&self, severed: &CancellationToken, job: impl Future + Send + 'static) {
        self.spawn(severed.clone().run_until_cancelled_owned(job).map(drop));
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.0.runtime
    }
}

pub(crate) fn current_runtime() -> Result<Handle> {
    Handle::try_current().map_err(|_| {
        let message = "a lock client needs a Tokio runtime; without one, use lock_any::blocking";
        Error::new(ErrorKind::Other, message)
    })
}
