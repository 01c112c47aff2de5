//! A client's Tokio tasks, and the runtime on which they run.

use std::{
    any::Any,
    future::poll_fn,
    io,
    panic::AssertUnwindSafe,
    sync::{Arc, Weak, mpsc},
    task::Poll,
    thread,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
    task::{AbortHandle, JoinHandle},
};

use crate::{
    api::{Error, ErrorKind, Result},
    system::Process,
};

/// Further clients share these threads, since each costs several file descriptors.
const MAX_THREADS: usize = 8;

static THREADS: Mutex<Vec<Weak<OwnThread>>> = Mutex::new(Vec::new());

tokio::task_local! {
    /// That of the client to which the running task belongs.
    static SPAWNER: Arc<Spawner>;
}

/// As `tokio::spawn`, for a task of the calling client. If it panics, the client is closed. It must come
/// to an end once its session has been dropped.
pub fn spawn(job: impl Future<Output = ()> + Send + 'static) {
    match SPAWNER.try_with(Arc::clone) {
        Ok(spawner) => drop(spawner.spawn(job)),
        Err(_) => drop(tokio::spawn(job)),
    }
}

type OnPanic = dyn Fn(&(dyn Any + Send)) + Send + Sync;

/// Starts a client's tasks. Each of them keeps the client's thread running.
pub(crate) struct Spawner {
    pub(crate) runtime: ClientRuntime,
    pub(crate) on_panic: Box<OnPanic>,
}

impl Spawner {
    /// The task's output is `None` after a panic.
    pub(crate) fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        let (this, process) = (self.clone(), Process::default());
        let mut job = AssertUnwindSafe(Box::pin(job)).catch_unwind();
        let task = poll_fn(move |cx| {
            // A forked child that goes on running the parent's runtime must not use its connections.
            if process.is_forked() {
                return Poll::Pending;
            }
            job.poll_unpin(cx).map(|output| output.map_err(|panic| (this.on_panic)(&*panic)).ok())
        });
        self.runtime.handle.spawn(SPAWNER.scope(self.clone(), task))
    }
}

/// Ends a task when it is dropped.
pub(crate) struct AbortOnDrop(pub(crate) AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) struct ClientRuntime {
    handle: Handle,
    _thread: Option<Arc<OwnThread>>,
}

/// A thread with a runtime, on which the application has no tasks.
struct OwnThread {
    handle: Handle,
    process: Process,
    /// Dropping it ends the thread.
    _stop: oneshot::Sender<()>,
}

impl ClientRuntime {
    /// The caller's runtime.
    pub(crate) fn current() -> Result<Self> {
        let handle = Handle::try_current().map_err(|_| {
            let message =
                "a lock client needs a Tokio runtime; without one, use lock_any::blocking";
            Error::new(ErrorKind::Other, message)
        })?;
        Ok(Self { handle, _thread: None })
    }

    /// A runtime on a thread that only clients use. It lasts as long as they do.
    pub(crate) fn on_own_thread() -> Result<Self> {
        let mut threads = THREADS.lock();
        threads.retain(|thread| thread.upgrade().is_some_and(|thread| !thread.process.is_forked()));
        let least_used = threads.iter().min_by_key(|thread| thread.strong_count());
        let thread = match least_used.and_then(Weak::upgrade) {
            Some(thread) if threads.len() >= MAX_THREADS => thread,
            _ => {
                let thread = Arc::new(OwnThread::start().map_err(|error| {
                    let message = format!("cannot start the lock client's thread: {error}");
                    Error::new(ErrorKind::Other, message)
                })?);
                threads.push(Arc::downgrade(&thread));
                thread
            }
        };
        Ok(Self { handle: thread.handle.clone(), _thread: Some(thread) })
    }
}

impl OwnThread {
    fn start() -> io::Result<Self> {
        let (started, outcome) = mpsc::channel();
        let (stop, stopped) = oneshot::channel::<()>();
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(stopped);
            }
            Err(error) => drop(started.send(Err(error))),
        };
        thread::Builder::new().name("lock-any".to_owned()).spawn(run)?;
        let handle = outcome.recv().map_err(io::Error::other)??;
        Ok(Self { handle, process: Process::default(), _stop: stop })
    }
}

/// Whether the caller's runtime has a clock of its own, as in a test on Tokio's paused time.
pub(crate) fn is_time_simulated() -> bool {
    let before = std::time::Instant::now();
    let on_runtime = tokio::time::Instant::now();
    let after = std::time::Instant::now();
    // A paused clock may show the true time by chance, but it does not move on with it.
    while std::time::Instant::now() <= after {
        std::hint::spin_loop();
    }
    !(before..=after).contains(&on_runtime.into_std()) || tokio::time::Instant::now() == on_runtime
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn paused_clock_is_noticed_also_as_the_true_time_passes_it() {
        assert!(!is_time_simulated());
        tokio::time::pause();
        for _ in 0..200 {
            let ahead = std::time::Instant::now() + Duration::from_micros(50);
            tokio::time::advance(ahead - tokio::time::Instant::now().into_std()).await;
            while std::time::Instant::now() < ahead + Duration::from_micros(10) {
                assert!(is_time_simulated());
            }
        }
    }
}
