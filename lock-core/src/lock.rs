use std::{collections::BTreeSet, fmt::Debug, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::join_all;

use crate::{ErrorKind, Guard, Mode, Request, Result, Status, Token, driver::name};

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
    /// Dropping the future at any point gives up its place in the queue, or the lock if that had
    /// just been granted. Nothing stays behind on the server.
    async fn acquire(&self, request: Request) -> Result<Guard>;

    /// Asks the server who holds `name`. The answer may be out of date by the time it arrives.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    async fn inspect(&self, name: &str) -> Result<Status>;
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
    /// The holder learns of it at its next renewal, and until then believes that it holds the
    /// lock: only the fencing token protects the resource meanwhile.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the holder may or may not have been removed.
    async fn force_release(&self, name: &str, token: Token) -> Result<bool>;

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
        }

        #[async_trait]
        impl<T: LockAdmin + ?Sized> LockAdmin for $pointer<T> {
            async fn list(&self, prefix: &str) -> Result<Vec<String>> {
                (**self).list(prefix).await
            }

            async fn force_release(&self, name: &str, token: Token) -> Result<bool> {
                (**self).force_release(name, token).await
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
        let names: BTreeSet<&str> = names.iter().copied().collect();
        names.iter().try_for_each(|name| name::validate(name))?;
        loop {
            let mut guards = Vec::with_capacity(names.len());
            for name in &names {
                match self.lock(name).await {
                    Ok(guard) => guards.push(guard),
                    Err(error) => {
                        join_all(guards.into_iter().map(Guard::release)).await;
                        return Err(error);
                    }
                }
            }
            // An early name may have been lost during the wait for a later one.
            if guards.iter().all(Guard::is_held) {
                return Ok(guards);
            }
        }
    }

    /// Locks `name`, runs `work` with the fencing token, and releases the lock.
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
    async fn with_lock<F, Fut>(&self, name: &str, work: F) -> Result<Fut::Output>
    where
        F: FnOnce(Token) -> Fut + Send,
        Fut: Future + Send,
        Fut::Output: Send,
    {
        let guard = self.lock(name).await?;
        let output = guard.while_held(work(guard.token())).await?;
        match guard.release().await {
            Err(error) if error.kind() == ErrorKind::Lost => Err(error),
            _ => Ok(output),
        }
    }
}

impl<T: DistributedLock + ?Sized> DistributedLockExt for T {}
