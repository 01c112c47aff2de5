use std::{fmt::Debug, ops::Deref, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{Stream, StreamExt, stream};
use tokio::time::sleep;

use super::acquire_all::acquire_all;
use crate::api::{Error, ErrorKind, Guard, Mode, Request, Result, Status, Token};

/// How often a name is looked at where nothing tells of its changes.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A source of named locks: the trait that libraries are written against.
///
/// The everyday methods, such as `lock` and `try_lock`, are on [`DistributedLockExt`].
#[async_trait]
pub trait DistributedLock: Debug + Send + Sync + 'static {
    /// Waits until `request` is granted.
    ///
    /// Without a timeout it waits through outages. With one it fails with
    /// [`Busy`](ErrorKind::Busy) if the server showed a blocker and still answers, and else with
    /// [`Unavailable`](ErrorKind::Unavailable).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future at any point gives up its position in the queue, or the lock if that had
    /// just been granted. Nothing stays behind on the server.
    async fn acquire(&self, request: Request) -> Result<Guard>;

    /// Asks the server who holds `name`. The answer may be out of date by the time it arrives.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    async fn inspect(&self, name: &str) -> Result<Status>;

    /// Waits until `name` has other holders than in `seen`, through any outage, and returns its
    /// status. Without `seen` it returns the first status that it gets.
    ///
    /// This is what [`watch`](DistributedLockExt::watch) calls. The default polls
    /// [`inspect`](Self::inspect) twice a second, so a wrapper should forward it.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    async fn next_status(&self, name: &str, seen: Option<&Status>) -> Result<Status> {
        loop {
            match self.inspect(name).await {
                Ok(status) if seen.is_some_and(|seen| status.has_same_holders(seen)) => {}
                Err(error) if error.kind() == ErrorKind::Unavailable => {}
                outcome => return outcome,
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// The same lock as a [`LockAdmin`], if it is one. [`Prefixed`](crate::Prefixed) and
    /// [`Once::runs`](crate::Once::runs) need it, so a wrapper should forward it.
    fn as_admin(&self) -> Option<&dyn LockAdmin> {
        None
    }
}

/// What the application that made a client may do with it, and a library should not.
#[async_trait]
pub trait LockAdmin: DistributedLock {
    /// The names that start with `prefix` and are held or waited for, sorted.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    async fn list(&self, prefix: &str) -> Result<Vec<String>>;

    /// Takes `name` away from the holder of `token`, and says whether there was one.
    ///
    /// The holder's guard is lost at its next renewal. The name stays taken until that guard has been
    /// dropped, or for the holder's TTL, and this does not wait for either. A kept hold whose holder
    /// has left goes at once.
    ///
    /// For a kept hold, this first ends every `lockctl run --token` under it, and waits for that as for
    /// a lock. So a program cannot release the hold that it runs under.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the holder may or may not have been removed.
    async fn force_release(&self, name: &str, token: Token) -> Result<bool>;

    /// Makes a hold that was taken [with `keep_for`](Request::with_keep_for) last for at least
    /// `keep_for` from now; it never shortens one. Returns false unless `token` is such a hold, and
    /// its keep has not run out.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the hold may or may not have been extended.
    async fn extend(&self, name: &str, _token: Token, _keep_for: Duration) -> Result<bool> {
        Err(Error::new(
            ErrorKind::Unsupported,
            format!("lock {name:?}: {self:?} cannot extend a hold"),
        ))
    }

    /// Fails all waiters with [`Closed`](ErrorKind::Closed), ends all guards, and waits up to the
    /// request timeout for the server to confirm. It closes the client's clones too.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, closing goes on without it.
    async fn close(&self) -> Result<()>;
}

macro_rules! forward_through {
    ($pointer:ident) => {
        #[async_trait]
        impl<T: DistributedLock + ?Sized> DistributedLock for $pointer<T> {
            async fn acquire(&self, request: Request) -> Result<Guard> {
                (**self).acquire(request).await
            }

            async fn inspect(&self, name: &str) -> Result<Status> {
                (**self).inspect(name).await
            }

            async fn next_status(&self, name: &str, seen: Option<&Status>) -> Result<Status> {
                (**self).next_status(name, seen).await
            }

            fn as_admin(&self) -> Option<&dyn LockAdmin> {
                (**self).as_admin()
            }
        }

        #[async_trait]
        impl<T: LockAdmin + ?Sized> LockAdmin for $pointer<T> {
            async fn list(&self, prefix: &str) -> Result<Vec<String>> {
                (**self).list(prefix).await
            }

            async fn force_release(&self, name: &str, token: Token) -> Result<bool> {
                (**self).force_release(name, token).await
            }

            async fn extend(&self, name: &str, token: Token, keep_for: Duration) -> Result<bool> {
                (**self).extend(name, token, keep_for).await
            }

            async fn close(&self) -> Result<()> {
                (**self).close().await
            }
        }
    };
}

forward_through!(Arc);
forward_through!(Box);

/// The everyday ways to call [`DistributedLock::acquire`]. Every lock has them.
#[async_trait]
pub trait DistributedLockExt: DistributedLock {
    /// Waits for `name`, exclusively and for as long as it takes.
    ///
    /// # Cancel safety
    ///
    /// As [`DistributedLock::acquire`]: nothing stays behind.
    async fn lock(&self, name: &str) -> Result<Guard> {
        self.acquire(Request::new(name)).await
    }

    /// Takes `name` if that needs no waiting. `None` means that someone else has it; a server that
    /// does not answer is an error.
    ///
    /// ```
    /// # use lock_core::{DistributedLockExt, MemoryLock};
    /// # #[tokio::main] async fn main() -> lock_core::Result<()> {
    /// # let locks = MemoryLock::new();
    /// let first = locks.try_lock("backup").await?;
    /// assert!(first.is_some());
    /// assert!(locks.try_lock("backup").await?.is_none());
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// As [`DistributedLock::acquire`]: nothing stays behind.
    async fn try_lock(&self, name: &str) -> Result<Option<Guard>> {
        match self.lock_timeout(name, Duration::ZERO).await {
            Err(error) if error.kind() == ErrorKind::Busy => Ok(None),
            result => result.map(Some),
        }
    }

    /// Waits for `name` for at most `timeout`; see [`Request::with_timeout`].
    ///
    /// # Cancel safety
    ///
    /// As [`DistributedLock::acquire`]: nothing stays behind.
    async fn lock_timeout(&self, name: &str, timeout: Duration) -> Result<Guard> {
        self.acquire(Request::new(name).with_timeout(timeout)).await
    }

    /// Waits for `name` as a reader. Readers hold together, and queue behind a waiting writer.
    ///
    /// # Cancel safety
    ///
    /// As [`DistributedLock::acquire`]: nothing stays behind.
    async fn lock_shared(&self, name: &str) -> Result<Guard> {
        self.acquire(Request::new(name).with_mode(Mode::Shared)).await
    }

    /// Waits for one of `limit` permits of the semaphore `name`.
    ///
    /// # Cancel safety
    ///
    /// As [`DistributedLock::acquire`]: nothing stays behind.
    async fn permit(&self, name: &str, limit: u32) -> Result<Guard> {
        self.acquire(Request::new(name).with_mode(Mode::Permit { limit })).await
    }

    /// Waits for all of `names`, and returns one guard per distinct name, sorted by name. Every
    /// caller takes them in that order, so two calls cannot deadlock.
    ///
    /// ```
    /// # use lock_core::{DistributedLockExt, MemoryLock};
    /// # #[tokio::main] async fn main() -> lock_core::Result<()> {
    /// # let locks = MemoryLock::new();
    /// let guards = locks.lock_all(&["account/7", "account/3", "account/7"]).await?;
    /// assert_eq!(guards.len(), 2);
    /// assert_eq!(guards[0].name(), "account/3");
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// When the future fails or is dropped, the names that it had taken are released.
    async fn lock_all(&self, names: &[&str]) -> Result<Vec<Guard>> {
        self.acquire_all(names.iter().map(Request::new).collect(), None).await
    }

    /// As [`lock_all`](Self::lock_all), for requests of any mode, with one `timeout` for them all.
    /// Requests for one name become one, with the strictest mode, the longest keep and the shortest
    /// limits. Each keep and maximum hold counts from the grant of its own name.
    ///
    /// # Cancel safety
    ///
    /// When the future fails or is dropped, the names that it had taken are released, and not kept.
    async fn acquire_all(
        &self,
        requests: Vec<Request>,
        timeout: Option<Duration>,
    ) -> Result<Vec<Guard>> {
        acquire_all(|request| self.acquire(request), requests, timeout).await
    }

    /// The status of `name`, and then its status after each change of holder. A slow reader may miss
    /// states in between, but always gets the latest. Watching joins no queue.
    ///
    /// The stream waits through outages. It ends after an error, such as [`Closed`](ErrorKind::Closed).
    ///
    /// ```
    /// # use futures_util::StreamExt;
    /// # use lock_core::{DistributedLockExt, MemoryLock};
    /// # #[tokio::main] async fn main() -> lock_core::Result<()> {
    /// # let locks = MemoryLock::new();
    /// let mut changes = locks.watch("deploy");
    /// assert!(changes.next().await.unwrap()?.holders().is_empty());
    /// let _guard = locks.lock("deploy").await?;
    /// assert_eq!(changes.next().await.unwrap()?.holders().len(), 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping a call to `next` loses nothing, and a stream that is dropped costs nothing more.
    fn watch<'a>(
        &'a self,
        name: &str,
    ) -> impl Stream<Item = Result<Status>> + Send + Unpin + use<'a, Self> {
        watch_name(self, name)
    }

    /// Takes a lock, runs `work` with the fencing token, and releases the lock. `request` is a name, or a
    /// [`Request`] with a timeout or other terms.
    ///
    /// If the lock is lost, `work` is dropped and the result is [`Lost`](ErrorKind::Lost). Work
    /// that finished under the lock is a success, even if the release gets no answer.
    ///
    /// ```
    /// # use lock_core::{DistributedLockExt, MemoryLock};
    /// # #[tokio::main] async fn main() -> lock_core::Result<()> {
    /// # let locks = MemoryLock::new();
    /// let note = locks.with_lock("stock", |token| async move { format!("sold at {token}") }).await?;
    /// # assert!(note.starts_with("sold")); Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops `work`, and then releases the lock.
    async fn with_lock<F, Fut>(
        &self,
        request: impl Into<Request> + Send,
        work: F,
    ) -> Result<Fut::Output>
    where
        F: FnOnce(Token) -> Fut + Send,
        Fut: Future + Send,
        Fut::Output: Send,
    {
        let guard = self.acquire(request.into()).await?;
        let output = guard.while_held(work(guard.token())).await?;
        match guard.release().await {
            Err(error) if error.kind() == ErrorKind::Lost => Err(error),
            _ => Ok(output),
        }
    }
}

impl<T: DistributedLock + ?Sized> DistributedLockExt for T {}

/// [`DistributedLockExt::watch`], on a lock that is borrowed or owned.
pub(crate) fn watch_name<P>(
    locks: P,
    name: &str,
) -> impl Stream<Item = Result<Status>> + Send + Unpin + use<P>
where
    P: Deref<Target: DistributedLock> + Send,
{
    let next = |state: Option<(P, String, Option<Status>)>| async move {
        let (locks, name, seen) = state?;
        let status = locks.next_status(&name, seen.as_ref()).await;
        let state = status.clone().ok().map(|status| (locks, name, Some(status)));
        Some((status, state))
    };
    Box::pin(stream::unfold(Some((locks, name.to_owned(), None)), next).fuse())
}
