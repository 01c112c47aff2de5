//! Sends operations that arrive together in one request. None is delayed for the sake of company: a
//! batch is what has piled up by the time that a lane is free and the crew gets to it.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::{Mutex, mpsc, oneshot};

use super::Crew;
use crate::{Error, Result};

type Reply<Out> = oneshot::Sender<Result<Out>>;
type Sender<Op, Out> =
    dyn Fn(Vec<Op>) -> BoxFuture<'static, Result<Vec<Result<Out>>>> + Send + Sync;

pub struct Batcher<Op, Out> {
    send: Arc<Sender<Op, Out>>,
    queue: mpsc::UnboundedSender<(Op, Reply<Out>)>,
    /// Each call that is under way has a clone.
    calls: Arc<()>,
    lanes: usize,
}

impl<Op: Send + 'static, Out: Send + 'static> Batcher<Op, Out> {
    /// Keeps up to `lanes` batches of up to `size` operations under way, until the batcher is
    /// dropped. With several lanes, an operation that finds nothing under way goes beside them.
    /// `send` returns one result per operation, in order.
    pub fn spawn<F>(
        crew: &Crew,
        lanes: usize,
        size: usize,
        send: impl Fn(Vec<Op>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Vec<Result<Out>>>> + Send + 'static,
    {
        let send: Arc<Sender<Op, Out>> = Arc::new(move |ops| {
            let panicked = |_| Err(Error::unavailable("the client crate panicked"));
            AssertUnwindSafe(send(ops))
                .catch_unwind()
                .map(move |sent| sent.unwrap_or_else(panicked))
                .boxed()
        });
        let (queue, queued) = mpsc::unbounded_channel::<(Op, Reply<Out>)>();
        for queued in std::iter::repeat_n(Arc::new(Mutex::new(queued)), lanes) {
            let (send, mut batch) = (send.clone(), Vec::new());
            crew.spawn(async move {
                while queued.lock().await.recv_many(&mut batch, size).await > 0 {
                    let (ops, replies) =
                        batch.drain(..).filter(|(_, reply)| !reply.is_closed()).unzip();
                    deliver(&*send, ops, replies).await;
                }
            });
        }
        Self { send, queue, calls: Arc::default(), lanes }
    }

    pub async fn call(&self, op: Op) -> Result<Out> {
        let call = self.calls.clone();
        let result = if self.lanes > 1 && Arc::strong_count(&call) == 2 {
            // This saves two switches between jobs.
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
            replies.into_iter().zip(results).for_each(|(to, result)| drop(to.send(result)))
        }
        Err(error) => replies.into_iter().for_each(|to| drop(to.send(Err(error.clone())))),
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

    /// Each answer is the size of its batch. An operation of 0 panics, and one of 1 hangs.
    fn batcher(lanes: usize) -> Batcher<u8, usize> {
        Batcher::spawn(&Crew::start().unwrap(), lanes, 4, async |ops: Vec<u8>| {
            assert!(!ops.contains(&0));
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
        for (lanes, expected) in [(1, [4, 4, 4, 4, 3, 3, 3]), (2, [1, 4, 4, 4, 4, 2, 2])] {
            let batcher = batcher(lanes);
            let sizes = join_all([2; 7].map(|op| batcher.call(op))).await;
            assert_eq!(sizes.into_iter().flatten().collect::<Vec<_>>(), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn batcher_outlives_a_panic_and_a_batch_that_nobody_waits_for() {
        for (batcher, second) in [1, 2].map(|lanes| (batcher(lanes), Duration::from_secs(1))) {
            assert!(batcher.call(0).await.is_err());
            assert!(timeout(second, batcher.call(1)).await.is_err());
            assert_eq!(timeout(second, batcher.call(2)).await.unwrap().unwrap(), 1);
        }
    }
}
