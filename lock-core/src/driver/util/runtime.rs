//! The Tokio runtime on which a client's tasks run.

use std::{io, sync::mpsc, thread};

use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};

use crate::{Error, ErrorKind, Result};

pub(crate) struct ClientRuntime {
    handle: Handle,
    /// Dropping it ends the client's own thread.
    _stop: Option<oneshot::Sender<()>>,
}

impl ClientRuntime {
    /// The caller's runtime.
    pub(crate) fn current() -> Result<Self> {
        let handle = Handle::try_current().map_err(|_| {
            let message =
                "a lock client needs a Tokio runtime; without one, use lock_any::blocking";
            Error::new(ErrorKind::Other, message)
        })?;
        Ok(Self { handle, _stop: None })
    }

    /// A new runtime, on a thread that lasts as long as this value.
    pub(crate) fn on_own_thread() -> Result<Self> {
        let (started, outcome) = mpsc::channel();
        let (stop, stopped) = oneshot::channel::<()>();
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(stopped);
            }
            Err(error) => drop(started.send(Err(error))),
        };
        let spawned = thread::Builder::new().name("lock-any".to_owned()).spawn(run);
        match spawned.and_then(|_| outcome.recv().map_err(io::Error::other)?) {
            Ok(handle) => Ok(Self { handle, _stop: Some(stop) }),
            Err(error) => {
                let message = format!("cannot start the lock client's thread: {error}");
                Err(Error::new(ErrorKind::Other, message))
            }
        }
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }
}
