//! Sends operations that arrive together in one request. None is delayed for the sake of company: a
//! batch is what has piled up by the time that a lane is free and the crew gets to it.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc, oneshot};

use super::Crew;
use crate::{Error, Result};

type Reply<Out> = oneshot::Sender<Result<Out>>;

pub struct Batcher<Op, Out>(mpsc::UnboundedSender<(Op, Reply<Out>)>);

impl<Op: Send + 'static, Out: Send + 'static> Batcher<Op, Out> {
    /// Keeps up to `lanes` calls of `send` under way, each with up to `size` operations, until the
    /// batcher is dropped. `send` returns one result per operation, in order.
    pub fn spawn<F>(
        crew: &Crew,
        lanes: usize,
        size: usize,
        send: impl Fn(Vec<Op>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Vec<Result<Out>>>> + Send + 'static,
    {
        let (calls, queue) = mpsc::unbounded_channel::<(Op, Reply<Out>)>();
        let shared = Arc::new((Mutex::new(queue), send));
        for shared in std::iter::repeat_n(shared, lanes) {
            crew.spawn(async move {
                let ((queue, send), mut batch) = (&*shared, Vec::new());
                while queue.lock().await.recv_many(&mut batch, size).await > 0 {
                    let (ops, replies): (Vec<_>, Vec<_>) =
                        batch.drain(..).filter(|(_, reply)| !reply.is_closed()).unzip();
                    if !ops.is_empty() {
                        distribute(send(ops).await, replies);
                    }
                }
            });
        }
        Self(calls)
    }

    pub async fn call(&self, op: Op) -> Result<Out> {
        let (reply, replied) = oneshot::channel();
        let _ = self.0.send((op, reply));
        replied
            .await
            .unwrap_or_else(|_| Err(Error::unavailable("the server's reply was cut short")))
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
