//! Sends operations that arrive together in one request. None is held back to fill one: a
//! batch is what has piled up by the time that another may be sent.

use std::{iter, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::{Mutex, mpsc, oneshot};

use super::tasks::spawn;
use crate::api::{Error, Result};

/// Smaller batches cost more than their overlap saves.
const LEAST_SHARE: usize = 16;

type Reply<Out> = oneshot::Sender<Result<Out>>;
type Sender<Op, Out> =
    dyn Fn(Vec<Op>) -> BoxFuture<'static, Result<Vec<Result<Out>>>> + Send + Sync;

/// Collects concurrent operations into batches.
pub struct Batcher<Op, Out> {
    send: Arc<Sender<Op, Out>>,
    queue: mpsc::UnboundedSender<(Op, Reply<Out>)>,
    /// Each call that is under way has a clone.
    calls: Arc<()>,
    max_in_flight: usize,
}

impl<Op: Send + 'static, Out: Send + 'static> Batcher<Op, Out> {
    /// Keeps up to `max_in_flight` batches of up to `size` operations under way, until the batcher
    /// is dropped. `send` returns one result per operation, in order.
    pub fn spawn<F>(
        max_in_flight: usize,
        size: usize,
        send: impl Fn(Vec<Op>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Vec<Result<Out>>>> + Send + 'static,
    {
        let send: Arc<Sender<Op, Out>> = Arc::new(move |ops| send(ops).boxed());
        let (queue, queued) = mpsc::unbounded_channel::<(Op, Reply<Out>)>();
        let calls = Arc::new(());
        for queued in iter::repeat_n(Arc::new(Mutex::new(queued)), max_in_flight) {
            let (send, calls, mut batch) = (send.clone(), Arc::downgrade(&calls), Vec::new());
            spawn(async move {
                loop {
                    let mut receiver = queued.lock().await;
                    let Some(first) = receiver.recv().await else { return };
                    // An even share, so that the server works on one batch while the client works on another.
                    let share = (calls.strong_count() / max_in_flight).max(LEAST_SHARE).min(size);
                    batch.push(first);
                    batch.extend(
                        iter::from_fn(|| receiver.try_recv().ok()).take(share.saturating_sub(1)),
                    );
                    drop(receiver);
                    let (ops, replies) =
                        batch.drain(..).filter(|(_, reply)| !reply.is_closed()).unzip();
                    deliver(&*send, ops, replies).await;
                }
            });
        }
        Self { send, queue, calls, max_in_flight }
    }

    /// Sends `op` with the next batch, and returns its result. If the future is dropped, `op` may
    /// still be sent.
    pub async fn call(&self, op: Op) -> Result<Out> {
        let call = self.calls.clone();
        let result = if self.max_in_flight > 1 && Arc::strong_count(&call) == 2 {
            // Nothing else is under way. Sending from here saves two switches between tasks.
            (self.send)(vec![op]).await?.pop()
        } else {
            let (reply, replied) = oneshot::channel();
            let _ = self.queue.send((op, reply));
            replied.await.ok()
        };
        result.unwrap_or_else(|| Err(Error::unavailable("the server's reply was cut short")))
    }
}

/// Gives up once no caller is left, since a request may be what keeps an abandoned session alive.
async fn deliver<Op, Out>(send: &Sender<Op, Out>, ops: Vec<Op>, mut replies: Vec<Reply<Out>>) {
    let abandoned = async {
        for reply in &mut replies {
            reply.closed().await;
        }
    };
    let results = tokio::select! {
        biased;
        () = abandoned => return,
        results = send(ops) => results,
    };
    match results {
        Ok(results) => {
            for (reply, result) in replies.into_iter().zip(results) {
                let _ = reply.send(result);
            }
        }
        Err(error) => {
            for reply in replies {
                let _ = reply.send(Err(error.clone()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::{
        task::yield_now,
        time::{Duration, sleep, timeout},
    };

    use super::*;

    /// Each answer is the size of its batch. An operation of 1 hangs.
    fn batcher(max_in_flight: usize) -> Batcher<u8, usize> {
        Batcher::spawn(max_in_flight, 4, async |ops: Vec<u8>| {
            if ops.contains(&1) {
                sleep(Duration::MAX).await
            } else {
                yield_now().await
            }
            Ok(vec![Ok(ops.len()); ops.len()])
        })
    }

    #[tokio::test]
    async fn operations_that_arrive_together_are_sent_together() {
        for (in_flight, expected) in [(1, [4, 4, 4, 4, 3, 3, 3]), (2, [1, 4, 4, 4, 4, 2, 2])] {
            let batcher = batcher(in_flight);
            let sizes = join_all([2; 7].map(|op| batcher.call(op))).await;
            assert_eq!(sizes.into_iter().flatten().collect::<Vec<_>>(), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn batcher_outlives_a_batch_that_nobody_waits_for() {
        for (batcher, second) in
            [1, 2].map(|in_flight| (batcher(in_flight), Duration::from_secs(1)))
        {
            assert!(timeout(second, batcher.call(1)).await.is_err());
            assert_eq!(timeout(second, batcher.call(2)).await.unwrap().unwrap(), 1);
        }
    }
}
