//! The thread that runs a blocking client.

use std::{
    cell::RefCell,
    io, mem,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use futures_util::{Stream, StreamExt};
use lock_core::{
    Error, ErrorKind, LockAdmin, Result,
    driver::{LockUrl, Process},
};
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};

use crate::{Client, Config};

/// Dropping it closes the client, and waits for that: the process may be about to exit.
#[derive(Debug)]
pub(super) struct Background {
    pub(super) client: Client,
    runtime: Handle,
    process: Process,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Background {
    pub(super) fn start(config: &Config, lazily: bool) -> Result<Arc<Self>> {
        let (mut config, (started, outcome), (stop, stopped)) =
            (config.clone(), mpsc::channel(), oneshot::channel());
        config.urls_mut().for_each(LockUrl::stay_on_runtime);
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                runtime.block_on(async {
                    let client =
                        if lazily { config.connect_lazy() } else { config.connect().await };
                    let _ = started.send(client.clone().map(|client| (client, Handle::current())));
                    if let Ok(client) = client {
                        let _ = stopped.await;
                        let _ = client.close().await;
                    }
                });
                // Dropping it would wait for a name lookup that hangs.
                runtime.shutdown_background();
            }
            Err(error) => drop(started.send(Err(no_thread(error)))),
        };
        let thread =
            thread::Builder::new().name("lock-any".to_owned()).spawn(run).map_err(no_thread)?;
        let (client, runtime) = outcome.recv().unwrap_or_else(|_| Err(thread_ended()))?;
        Ok(Arc::new(Self {
            client,
            runtime,
            process: Process::default(),
            running: Some((stop, thread)),
        }))
    }

    /// Waits on a plain channel: `block_on` would panic inside another runtime.
    pub(super) fn run<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.process.check()?;
        let (reply, replied) = mpsc::channel();
        self.runtime.spawn(async move { drop(reply.send(call.await)) });
        replied.recv().unwrap_or_else(|_| Err(thread_ended()))
    }

    /// Runs `job` without waiting, but has the calling thread wait for it when that ends. A client
    /// in a `static` is never dropped, so nothing else would hold the process up.
    pub(super) fn finish_before_exit(&self, job: impl Future + Send + 'static) {
        let unfinished = UNFINISHED.try_with(|unfinished| unfinished.sender.borrow().clone());
        self.runtime.spawn(async move {
            job.await;
            drop(unfinished);
        });
    }

    pub(super) fn iterate<S>(
        self: &Arc<Self>,
        stream: S,
    ) -> impl Iterator<Item = S::Item> + Send + use<S>
    where
        S: Stream<Item: Send> + Send + Unpin + 'static,
    {
        let (background, mut stream) = (self.clone(), Some(stream));
        std::iter::from_fn(move || {
            let next = stream.take()?.into_future();
            let (item, rest) = background.run(async { Ok(next.await) }).ok()?;
            stream = item.is_some().then_some(rest);
            item
        })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if self.process.is_forked() {
            // The thread is the parent's.
            mem::forget(self.running.take());
        } else if let Some((stop, thread)) = self.running.take() {
            drop::<oneshot::Sender<()>>(stop);
            let _ = thread.join();
        }
    }
}

thread_local! {
    static UNFINISHED: Unfinished = {
        let (sender, receiver) = mpsc::channel();
        Unfinished { sender: RefCell::new(Some(sender)), receiver, process: Process::default() }
    };
}

/// Each job has a clone of the sender, so the channel closes when the last is done.
struct Unfinished {
    sender: RefCell<Option<mpsc::Sender<()>>>,
    receiver: mpsc::Receiver<()>,
    process: Process,
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        if !self.process.is_forked() {
            self.sender.take();
            let _ = self.receiver.recv();
        }
    }
}

fn no_thread(error: io::Error) -> Error {
    Error::new(ErrorKind::Other, format!("cannot start the lock client's thread: {error}"))
}

fn thread_ended() -> Error {
    Error::new(ErrorKind::Closed, "the lock client's thread has ended")
}
