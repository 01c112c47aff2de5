//! Sends operations that arrive together in one request. An operation that arrives alone is not
//! delayed: batches form only while earlier requests are under way.

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::sync::{mpsc, oneshot};

use crate::{Error, Result};

type Job<Op, Out> = (Op, oneshot::Sender<Result<Out>>);

pub struct Batcher<Op, Out> {
    jobs: mpsc::UnboundedSender<Job<Op, Out>>,
}

impl<Op: Send + 'static, Out: Send + 'static> Batcher<Op, Out> {
    /// Keeps up to `lanes` calls of `send` under way, each with up to `size` operations, until the
    /// batcher is dropped. `send` returns one result per operation, in order.
    pub fn spawn<F>(lanes: usize, size: usize, send: impl Fn(Vec<Op>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Vec<Result<Out>>>> + Send,
    {
        let (jobs, mut queue) = mpsc::unbounded_channel::<Job<Op, Out>>();
        tokio::spawn(async move {
            let mut under_way = FuturesUnordered::new();
            let mut batch = Vec::new();
            loop {
                tokio::select! {
                    biased;
                    Some(()) = under_way.next() => {}
                    count = queue.recv_many(&mut batch, size), if under_way.len() < lanes => {
                        if count == 0 {
                            return;
                        }
                        let wanted = batch.drain(..).filter(|(_, reply)| !reply.is_closed());
                        let (ops, replies): (Vec<_>, Vec<_>) = wanted.unzip();
                        if !ops.is_empty() {
                            under_way.push(distribute(send(ops), replies));
                        }
                    }
                }
            }
        });
        Self { jobs }
    }

    pub async fn call(&self, op: Op) -> Result<Out> {
        let (reply, replied) = oneshot::channel();
        let _ = self.jobs.send((op, reply));
        replied
            .await
            .unwrap_or_else(|_| Err(Error::unavailable("the server's reply was cut short")))
    }
}

async fn distribute<Out>(
    results: impl Future<Output = Result<Vec<Result<Out>>>>,
    replies: Vec<oneshot::Sender<Result<Out>>>,
) {
    match results.await {
        Ok(results) => {
            replies.into_iter().zip(results).for_each(|(to, result)| drop(to.send(result)))
        }
        Err(error) => replies.into_iter().for_each(|to| drop(to.send(Err(error.clone())))),
    }
}
