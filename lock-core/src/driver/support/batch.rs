//! Sends operations that arrive together in one request. An operation that arrives alone is not
//! delayed: batches form only while earlier requests are under way.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::{Error, Result};

type Job<Op, Out> = (Op, oneshot::Sender<Result<Out>>);
type Sender<Op, Out> =
    dyn Fn(Vec<Op>) -> BoxFuture<'static, Result<Vec<Result<Out>>>> + Send + Sync;

pub struct Batcher<Op, Out> {
    send: Arc<Sender<Op, Out>>,
    lanes: Arc<Semaphore>,
    jobs: mpsc::UnboundedSender<Job<Op, Out>>,
}

impl<Op: Send + 'static, Out: Send + 'static> Batcher<Op, Out> {
    /// Keeps up to `lanes` calls of `send` under way, each with up to `size` operations, until the
    /// batcher is dropped. `send` returns one result per operation, in order.
    pub fn spawn<F>(
        lanes: usize,
        size: usize,
        send: impl Fn(Vec<Op>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Vec<Result<Out>>>> + Send + 'static,
    {
        let (jobs, mut queue) = mpsc::unbounded_channel::<Job<Op, Out>>();
        let batcher = Self {
            send: Arc::new(move |ops| Box::pin(send(ops))),
            lanes: Arc::new(Semaphore::new(lanes)),
            jobs,
        };
        let (send, lanes) = (batcher.send.clone(), batcher.lanes.clone());
        tokio::spawn(async move {
            while let Some(first) = queue.recv().await {
                let lane = lanes.clone().acquire_owned().await;
                let batch = [first]
                    .into_iter()
                    .chain(std::iter::from_fn(|| queue.try_recv().ok()))
                    .take(size);
                let (ops, replies): (Vec<_>, Vec<_>) =
                    batch.filter(|(_, reply)| !reply.is_closed()).unzip();
                if !ops.is_empty() {
                    let results = send(ops);
                    tokio::spawn(async move {
                        distribute(results.await, replies);
                        drop(lane);
                    });
                }
            }
        });
        batcher
    }

    pub async fn call(&self, op: Op) -> Result<Out> {
        let result = match self.lanes.try_acquire() {
            // Sent from the caller's own task, which saves two switches between tasks.
            Ok(_lane) => (self.send)(vec![op]).await?.pop(),
            Err(_) => {
                let (reply, replied) = oneshot::channel();
                let _ = self.jobs.send((op, reply));
                replied.await.ok()
            }
        };
        result.unwrap_or_else(|| Err(Error::unavailable("the server's reply was cut short")))
    }
}

fn distribute<Out>(results: Result<Vec<Result<Out>>>, replies: Vec<oneshot::Sender<Result<Out>>>) {
    match results {
        Ok(results) => {
            replies.into_iter().zip(results).for_each(|(to, result)| drop(to.send(result)))
        }
        Err(error) => replies.into_iter().for_each(|to| drop(to.send(Err(error.clone())))),
    }
}
