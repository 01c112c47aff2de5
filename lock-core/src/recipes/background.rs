//! The task of a recipe that goes on for as long as its program does.

use std::{convert::Infallible, panic::resume_unwind, time::Duration};

use tokio::{runtime::Handle, sync::mpsc, task::JoinSet, time::sleep};

use crate::api::{Error, ErrorKind, Result};

/// Before a request that has failed is made again, or work that has ended is started again.
pub(super) const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A task that hands out items until it fails. Dropping this stops it.
#[derive(Debug)]
pub(super) struct Background<T> {
    pub(super) items: mpsc::UnboundedReceiver<T>,
    task: JoinSet<Result<Infallible>>,
}

impl<T> Background<T> {
    pub(super) fn spawn<F>(task: impl FnOnce(mpsc::UnboundedSender<T>) -> F) -> Result<Self>
    where
        F: Future<Output = Result<Infallible>> + Send + 'static,
    {
        let runtime = Handle::try_current().map_err(|e| Error::from_cause(ErrorKind::Other, e))?;
        let ((sender, items), mut tasks) = (mpsc::unbounded_channel(), JoinSet::new());
        tasks.spawn_on(task(sender), &runtime);
        Ok(Self { items, task: tasks })
    }

    pub(super) async fn next(&mut self) -> Result<T> {
        if let Some(item) = self.items.recv().await {
            return Ok(item);
        }
        let ended = || Error::new(ErrorKind::Closed, "its background task has ended");
        Err(next_failure(&mut self.task).await.unwrap_or_else(ended))
    }
}

/// Passes on an error that waiting will not cure. After any other, such as from a server that is full,
/// it logs and pauses.
pub(super) async fn pause_or_fail(error: Error) -> Result<()> {
    use ErrorKind::{Lost, Other, Overloaded, Unavailable};
    if !matches!(error.kind(), Unavailable | Lost | Overloaded | Other) {
        return Err(error);
    }
    tracing::warn!(%error, "trying again");
    sleep(RETRY_PAUSE).await;
    Ok(())
}

/// The error of the next task that fails. It passes a panic on, and passes over tasks that were aborted.
pub(super) async fn next_failure(tasks: &mut JoinSet<Result<Infallible>>) -> Option<Error> {
    loop {
        match tasks.join_next().await? {
            Ok(Err(error)) => return Some(error),
            Err(ended) if ended.is_panic() => resume_unwind(ended.into_panic()),
            Err(_) => {}
        }
    }
}
