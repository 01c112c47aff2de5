use std::{pin::pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock};

use crate::{
    api::{
        DistributedLock, Error, ErrorKind, Guard, LockAdmin, Mode, Release, Request, Result, Status,
    },
    system::{HashMap, shrink},
};

/// Makes a lock reentrant: guards taken through one `Owner`, or its clones, do not conflict.
///
/// The lock is released with the last of them. Re-entry keeps the token, and also the first
/// request's metadata and maximum hold. Asking for more than is held, such as exclusive on top of
/// shared, fails with [`Deadlock`](ErrorKind::Deadlock).
///
/// Everything that uses an `Owner` is inside together, so make one per job, not one per process.
///
/// ```
/// # use lock_core::{DistributedLockExt, MemoryLock, Owner};
/// # #[tokio::main] async fn main() -> lock_core::Result<()> {
/// let owner = Owner::new(MemoryLock::new());
/// let outer = owner.lock("ledger").await?;
/// let inner = owner.lock("ledger").await?;
/// assert_eq!(inner.token(), outer.token());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Owner {
    client: Arc<dyn DistributedLock>,
    table: Arc<Table>,
}

#[derive(Debug, Default)]
struct Table {
    /// The guards really held. Their references are only counted, made and dropped under the mutex.
    held: Mutex<HashMap<Arc<str>, Arc<Guard>>>,
    entered: Notify,
    /// Read-locked by every attempt that cannot wait, until its grant has been adopted.
    attempts: RwLock<()>,
}

impl Owner {
    /// A new owner that holds nothing.
    pub fn new(client: impl DistributedLock) -> Self {
        Self { client: Arc::new(client), table: Arc::default() }
    }

    /// Enters the owner's hold on the request's name, if it has one.
    fn reenter(&self, request: &Request) -> Option<Result<Guard>> {
        let held = self.table.held.lock();
        let guard = held.get(request.name()).filter(|guard| guard.is_held())?;
        Some(self.enter_again(guard, request))
    }

    /// A hold that exists cannot be given a keep.
    fn enter_again(&self, guard: &Arc<Guard>, request: &Request) -> Result<Guard> {
        if request.keep_for().is_some() {
            let message = format!(
                "lock {:?}: this owner holds it already, and only a first request can have keep_for",
                request.name()
            );
            return Err(Error::new(ErrorKind::Deadlock, message));
        }
        self.share(guard, request)
    }

    async fn ask(&self, request: &Request) -> Result<Guard> {
        let waits = request.timeout() != Some(Duration::ZERO);
        let attempt = if waits { None } else { Some(self.table.attempts.read().await) };
        let error = match self.client.acquire(request.clone()).await {
            Ok(granted) => return self.adopt(request, granted),
            Err(error) => error,
        };
        drop(attempt);
        if !waits && error.kind() == ErrorKind::Busy {
            // What was in the way may have been another attempt of this owner.
            drop(self.table.attempts.write().await);
        }
        self.reenter(request).unwrap_or(Err(error))
    }

    /// Makes `granted` the owner's hold, unless another of its tasks was quicker.
    fn adopt(&self, request: &Request, granted: Guard) -> Result<Guard> {
        let mut held = self.table.held.lock();
        if let Some(guard) = held.get(request.name()).filter(|guard| guard.is_held()) {
            return self.share(guard, request);
        }
        // It is found again by its name, which a wrapper below may have changed.
        let granted = Arc::new(granted.with_name(request.name()));
        let guard = held.entry(request.name().into()).insert_entry(granted);
        self.table.entered.notify_waiters();
        self.share(guard.get(), request)
    }

    fn share(&self, guard: &Arc<Guard>, request: &Request) -> Result<Guard> {
        let (name, held, asked) = (request.name(), guard.mode(), request.mode());
        if !covers(held, asked) {
            let message = format!(
                "lock {name:?}: this owner holds it as {held}, so a request for {asked} would wait \
                 for itself; release it first"
            );
            return Err(Error::new(ErrorKind::Deadlock, message));
        }
        Ok(guard.child(asked, Share { guard: Some(guard.clone()), table: self.table.clone() }))
    }
}

/// Whether holding as `held` gives everything that `asked` promises.
fn covers(held: Mode, asked: Mode) -> bool {
    held == Mode::Exclusive || (asked != Mode::Exclusive && held.limit() <= asked.limit())
}

#[async_trait]
impl DistributedLock for Owner {
    async fn acquire(&self, request: Request) -> Result<Guard> {
        request.validate()?;
        // Tasks of one owner that ask together all queue; the first grant lets the others in.
        let mut own = pin!(self.ask(&request));
        loop {
            let entered = self.table.entered.notified();
            if let Some(result) = self.reenter(&request) {
                return result;
            }
            tokio::select! {
                biased;
                () = entered => {}
                result = &mut own => return result,
            }
        }
    }

    async fn inspect(&self, name: &str) -> Result<Status> {
        self.client.inspect(name).await
    }

    async fn next_status(&self, name: &str, seen: Option<&Status>) -> Result<Status> {
        self.client.next_status(name, seen).await
    }

    fn as_admin(&self) -> Option<&dyn LockAdmin> {
        self.client.as_admin()
    }
}

/// One of an owner's references to the guard that it really holds.
struct Share {
    guard: Option<Arc<Guard>>,
    table: Arc<Table>,
}

impl Share {
    /// The real guard, if this was the last reference to it.
    fn take_last(&mut self) -> Option<Guard> {
        let guard = self.guard.take()?;
        let mut held = self.table.held.lock();
        let listed = held.get(guard.name()).is_some_and(|newest| Arc::ptr_eq(newest, &guard));
        if listed && Arc::strong_count(&guard) == 2 {
            held.remove(guard.name());
            shrink(&mut held);
        }
        Arc::into_inner(guard)
    }
}

#[async_trait]
impl Release for Share {
    async fn release(mut self: Box<Self>) -> Result<()> {
        match self.take_last() {
            Some(guard) => guard.release().await,
            None => Ok(()),
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.take_last();
    }
}
