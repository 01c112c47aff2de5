use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use crate::{Error, ErrorKind, Mode, Result, Token, lease::Lease};

/// Why a guard ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Loss {
    /// No renewal was confirmed in time, or the request's maximum hold ran out.
    Expired,
    /// The entry vanished from the server: a forced release, or lost data.
    Revoked,
    /// The client was closed, or its runtime has shut down.
    Closed,
    /// The guard was released or dropped.
    Released,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Expired => "its lease expired",
            Self::Revoked => "it was removed from the server",
            Self::Closed => "its client was closed",
            Self::Released => "it was released",
        })
    }
}

impl Loss {
    pub(crate) fn error(self, name: &str) -> Error {
        let message =
            format!("lock {name:?} was lost: {self}; someone else may have held it since");
        Error::new(ErrorKind::Lost, message)
    }
}

/// What stands behind a guard. Dropping it gives the lock up without waiting.
pub(crate) trait Claim: Send + Sync {
    fn release(self: Box<Self>) -> BoxFuture<'static, Result<()>>;
}

/// A held lock. The client renews it in the background until it is released or dropped.
///
/// Dropping a guard releases the lock without waiting, and never blocks or panics. Prefer
/// [`release`](Self::release), which tells whether the lock was held to the end, and which is done
/// before the process exits.
#[must_use = "dropping a guard releases the lock"]
pub struct Guard {
    name: Arc<str>,
    mode: Mode,
    token: Token,
    lease: Arc<Lease>,
    claim: Option<Box<dyn Claim>>,
}

impl Guard {
    pub(crate) fn new(
        name: Arc<str>,
        mode: Mode,
        token: Token,
        lease: Arc<Lease>,
        claim: impl Claim + 'static,
    ) -> Self {
        Self { name, mode, token, lease, claim: Some(Box::new(claim)) }
    }

    /// A guard that shares this one's token and ends when it does.
    pub(crate) fn nested(&self, mode: Mode, claim: impl Claim + 'static) -> Self {
        Self::new(self.name.clone(), mode, self.token, self.lease.child(), claim)
    }

    /// The name that is locked.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The mode that was asked for.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The fencing token of this grant.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Whether the lock is still held. It reads the clock and does no I/O; once false, it stays so.
    pub fn is_held(&self) -> bool {
        self.lease.loss().is_none()
    }

    /// How long the lock is safe if no further renewal succeeds; zero once it is lost.
    pub fn valid_for(&self) -> Duration {
        self.lease.remaining()
    }

    /// Resolves when the guard ends. If the client is cut off, that is before anyone else can be
    /// granted the lock. The future does not borrow the guard.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub fn lost(&self) -> impl Future<Output = Loss> + Send + use<> {
        let lease = self.lease.clone();
        async move { lease.ended().await }
    }

    /// Runs `work` for as long as the lock is held. On loss it drops `work` and fails with
    /// [`Lost`](ErrorKind::Lost), as it does if `work` only finished after the loss.
    ///
    /// ```
    /// # use lock_core::{DistributedLockExt, MemoryLock};
    /// # #[tokio::main] async fn main() -> lock_core::Result<()> {
    /// # let locks = MemoryLock::new();
    /// let guard = locks.lock("report").await?;
    /// let rows = guard.while_held(async { 42 }).await?;
    /// assert_eq!(rows, 42);
    /// # guard.release().await }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops `work`; the lock stays held.
    pub async fn while_held<F: Future>(&self, work: F) -> Result<F::Output> {
        let loss = tokio::select! {
            biased;
            loss = self.lease.ended() => loss,
            output = work => match self.lease.loss() {
                None => return Ok(output),
                Some(loss) => loss,
            },
        };
        Err(loss.error(&self.name))
    }

    /// Releases the lock, and waits for the server to confirm it, unless the lock went straight to
    /// an unfair request of the same client.
    ///
    /// Fails with [`Lost`](ErrorKind::Lost) if exclusion may have lapsed while the guard was in
    /// use. Fails with [`Unavailable`](ErrorKind::Unavailable) if the server does not answer within
    /// the request timeout; the release then goes on in the background.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is the same as dropping the guard.
    pub async fn release(mut self) -> Result<()> {
        match (self.lease.end(Loss::Released), self.claim.take()) {
            (Some(loss), _) => Err(loss.error(&self.name)),
            (None, Some(claim)) => claim.release().await,
            (None, None) => Ok(()),
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // The claim is dropped after this, so the guard has ended before the lock moves on.
        self.lease.end(Loss::Released);
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard")
            .field("name", &self.name)
            .field("mode", &self.mode)
            .field("token", &self.token)
            .field("held", &self.is_held())
            .finish()
    }
}
