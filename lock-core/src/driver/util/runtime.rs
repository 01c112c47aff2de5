//! The Tokio runtime on which a client's tasks run.

use std::{
    io,
    sync::{Arc, Weak, mpsc},
    thread,
};

use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};

use crate::{Error, ErrorKind, Result, host::Process};

/// Further clients share these threads, since each costs several file descriptors.
const MAX_THREADS: usize = 8;

static THREADS: Mutex<Vec<Weak<OwnThread>>> = Mutex::new(Vec::new());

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

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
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
    let on_runtime = tokio::time::Instant::now().into_std();
    !(before..=std::time::Instant::now()).contains(&on_runtime)
}
