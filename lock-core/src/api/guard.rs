use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::join;
use tokio::time::Instant;

use crate::api::{FOREVER, Lease, Loss, Mode, Result, Token};

/// What gives up the lock behind a [`Guard`], for wrappers and mocks that make their own.
///
/// If the guard is dropped or has been lost, this value is only dropped, so its `Drop` must give
/// the lock up as well. `()` stands for a guard with nothing behind it.
#[async_trait]
pub trait Release: Send + Sync + 'static {
    /// Gives the lock up, and waits until that is confirmed. [`Guard::release`] calls it.
    async fn release(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Release for () {}

/// What stands behind [`Guard::and`].
struct Pair(Guard, Guard);

#[async_trait]
impl Release for Pair {
    async fn release(self: Box<Self>) -> Result<()> {
        let (first, second) = join(self.0.release(), self.1.release()).await;
        first.and(second)
    }
}

/// Ends a guard that [`Guard::new`] made. Dropping it leaves the guard as it is.
#[derive(Clone, Debug)]
pub struct Revoker(Arc<Lease>);

impl Revoker {
    /// Ends the guard with `loss`, unless it has ended already.
    pub fn end(&self, loss: Loss) {
        self.0.end(loss);
    }

    /// Gives the guard a deadline `time` from now, or moves that forward. At its deadline the guard ends
    /// as [`Expired`](Loss::Expired). Make the first call before anything waits for the guard's end.
    pub fn hold_for(&self, time: Duration) {
        self.0.extend(Instant::now(), Instant::now() + time.min(FOREVER));
    }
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
    pub(crate) next_token: Option<Token>,
    lease: Arc<Lease>,
    release: Option<Box<dyn Release>>,
}

impl Guard {
    /// Makes a guard for a mock; a wrapper uses [`child`](Self::child). It has no deadline: it is held until it is released or dropped, or
    /// until the [`Revoker`] ends it.
    ///
    /// ```
    /// # use lock_core::{Guard, Loss, Mode, Token};
    /// let (guard, revoker) = Guard::new("report", Mode::Exclusive, Token::try_from(7)?, ());
    /// assert!(guard.is_held());
    /// revoker.end(Loss::Expired);
    /// assert!(!guard.is_held());
    /// # Ok::<(), lock_core::Error>(())
    /// ```
    pub fn new(name: &str, mode: Mode, token: Token, release: impl Release) -> (Self, Revoker) {
        let lease = Arc::new(Lease::default());
        (Self::on_lease(name.into(), mode, token, lease.clone(), release), Revoker(lease))
    }

    pub(crate) fn on_lease(
        name: Arc<str>,
        mode: Mode,
        token: Token,
        lease: Arc<Lease>,
        release: impl Release,
    ) -> Self {
        Self { name, mode, token, next_token: None, lease, release: Some(Box::new(release)) }
    }

    /// Makes a guard for a wrapper. It has this guard's name, token and deadline, and ends when
    /// this one does. Releasing it runs `release`, and leaves this guard held.
    pub fn child(&self, mode: Mode, release: impl Release) -> Self {
        let (name, lease) = (self.name.clone(), self.lease.child());
        let mut child = Self::on_lease(name, mode, self.token, lease, release);
        child.next_token = self.next_token;
        child
    }

    /// One guard for two locks. It has this guard's name and token, ends when either does, and
    /// releases both.
    pub fn and(self, other: Self) -> Self {
        let (name, mode, token, next_token) =
            (self.name.clone(), self.mode, self.token, self.next_token);
        let lease = self.lease.child_with(&other.lease);
        let mut both = Self::on_lease(name, mode, token, lease, Pair(self, other));
        both.next_token = next_token;
        both
    }

    /// Takes back the request's [`keep_for`](crate::Request::with_keep_for), so that the name is free
    /// once this guard has been released. If the guard has been lost, the keep may stay.
    pub fn cancel_keep(&self) {
        self.lease.cancel_keep();
    }

    /// Changes the name that the guard reports, for a wrapper that renames requests.
    pub fn with_name(mut self, name: impl AsRef<str>) -> Self {
        self.name = name.as_ref().into();
        self
    }

    /// Undoes [`Self::cancel_keep`]. Returns false if the guard has ended.
    pub(crate) fn confirm_keep(&self) -> bool {
        self.lease.confirm_keep()
    }

    pub(crate) fn is_past_max_hold(&self) -> bool {
        self.lease.is_past_cap()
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

    /// On a client with two URLs, the token of the second backend. [`token`](Self::token) is the first's.
    pub fn next_token(&self) -> Option<Token> {
        self.next_token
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
    /// granted the lock. The future does not borrow the guard. It works on any executor, and
    /// keeps the deadline even while the client's own runtime is blocked.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub fn lost(&self) -> impl Future<Output = Loss> + Send + use<> {
        let lease = self.lease.clone();
        async move { lease.ended().await }
    }

    /// Runs `work` for as long as the lock is held. On loss it drops `work` and fails with
    /// [`Lost`](crate::ErrorKind::Lost), as it does if `work` only finished after the loss.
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
        Err(self.lease.error(loss, &self.name))
    }

    /// Releases the lock, and waits for the server to confirm it, unless the lock went straight to
    /// an unfair request of the same client.
    ///
    /// Fails with [`Lost`](crate::ErrorKind::Lost) if exclusion may have lapsed while the guard was in
    /// use, and for no other reason. If the server refuses, or does not answer within the request
    /// timeout, that is logged. An unanswered release goes on in the background. After a refusal the
    /// name may stay taken until the client is closed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future is the same as dropping the guard.
    pub async fn release(mut self) -> Result<()> {
        match (self.lease.end(Loss::Released), self.release.take()) {
            (Some(loss), _) => Err(self.lease.error(loss, &self.name)),
            (None, Some(release)) => release.release().await,
            (None, None) => Ok(()),
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // `release` is dropped after this, so the guard has ended before the lock moves on. Without it,
        // the guard has been released.
        if self.release.is_some() {
            self.lease.end(Loss::Released);
        }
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
