//! Sends operations that arrive together in one request. None is delayed for the sake of company: a
//! batch is what has piled up by the time that a lane is free and the crew gets to it.

use std::sync::Arc;

use futures_util::future::BoxFuture;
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
}

impl<Op: Send + 'static, Out: Send + 'static> Batcher<Op, Out> {
    /// Keeps up to `lanes` batches of up to `size` operations under way, until the batcher is
    /// dropped. `send` returns one result per operation, in order.
    pub fn spawn<F>(
        crew: &Crew,
        lanes: usize,
        size: usize,
        send: impl Fn(Vec<Op>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Vec<Result<Out>>>> + Send + 'static,
    {
        let send: Arc<Sender<Op, Out>> = Arc::new(move |ops| Box::pin(send(ops)));
        let (queue, queued) = mpsc::unbounded_channel::<(Op, Reply<Out>)>();
        for queued in std::iter::repeat_n(Arc::new(Mutex::new(queued)), lanes) {
            let (send, mut batch) = (send.clone(), Vec::new());
            crew.spawn(async move {
                while queued.lock().await.recv_many(&mut batch, size).await > 0 {
                    let (ops, replies): (Vec<_>, Vec<_>) =
                        batch.drain(..).filter(|(_, reply)| !reply.is_closed()).unzip();
                    if !ops.is_empty() {
                        distribute(send(ops).await, replies);
                    }
                }
            });
        }
        Self { send, queue, calls: Arc::default() }
    }

    pub async fn call(&self, op: Op) -> Result<Out> {
        let call = self.calls.clone();
        let result = if Arc::strong_count(&call) == 2 {
            // The only call needs no lane, which saves two switches between jobs.
            (self.send)(vec![op]).await?.pop()
        } else {
            let (reply, replied) = oneshot::channel();
            let _ = self.queue.send((op, reply));
            replied.await.ok()
        };
        result.unwrap_or_else(|| Err(Error::unavailable("the server's reply was cut short")))
    }
}

fn distribute<Out>(results: Result<Vec<Result<Out>>>, replies: Vec<Reply<Out>>) {
    match results {
        Ok(results) => {
            replies.into_iter().zip(results).for_each(|(to, result)| drop(to.send(result)))
        }
        Err(error) => replies.into_iter().for_each(|to| drop(to.send(Err(error.clone())))),
    }
}
