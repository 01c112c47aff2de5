use std::{mem, sync::Arc, time::Duration};

use lock_core::{Loss, Mode, Result, Token};

use super::background::Background;

/// A held lock: see [`crate::Guard`].
///
/// Dropping it releases the lock in the background. The thread that dropped it waits for the server
/// only when it ends, so a return from `main` leaves nothing taken.
#[derive(Debug)]
#[must_use = "dropping a guard releases the lock"]
pub struct Guard {
    guard: crate::Guard,
    background: Arc<Background>,
}

impl Guard {
    pub(super) fn new(guard: crate::Guard, background: &Arc<Background>) -> Self {
        Self { guard, background: background.clone() }
    }

    /// The name that is locked.
    pub fn name(&self) -> &str {
        self.guard.name()
    }

    /// The mode that was asked for.
    pub fn mode(&self) -> Mode {
        self.guard.mode()
    }

    /// The fencing token of this grant.
    pub fn token(&self) -> Token {
        self.guard.token()
    }

    /// See [`crate::Guard::next_token`].
    pub fn next_token(&self) -> Option<Token> {
        self.guard.next_token()
    }

    /// Whether the lock is still held. It does no I/O, so a loop may call it often.
    pub fn is_held(&self) -> bool {
        self.guard.is_held()
    }

    /// How long the lock is safe if no further renewal succeeds.
    pub fn valid_for(&self) -> Duration {
        self.guard.valid_for()
    }

    /// Blocks until the lock is lost.
    pub fn lost(&self) -> Loss {
        let lost = self.guard.lost();
        self.background.run(async { Ok(lost.await) }).unwrap_or(Loss::Closed)
    }

    /// See [`crate::Guard::release`].
    pub fn release(mut self) -> Result<()> {
        let release = self.take().release();
        self.background.run(release)
    }

    /// Takes the real guard, and leaves one that ends with it.
    fn take(&mut self) -> crate::Guard {
        let stand_in = self.guard.child(self.mode(), ());
        mem::replace(&mut self.guard, stand_in)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.guard.is_held() {
            let release = self.take().release();
            self.background.finish_before_exit(release);
        }
    }
}
