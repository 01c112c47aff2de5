//! Limits how many calls are under way to one server.
//!
//! Too few leave a slow link idle. Too many queue up before the renewals. So while the window is what
//! holds calls back, it grows with each that is answered in good time, and shrinks with each that is not.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::Instant,
};

pub(super) const SMALLEST: usize = 128;
const LARGEST: usize = 1024;

pub(super) struct Window {
    free: Semaphore,
    size: AtomicUsize,
    /// How long a call may take. It is a small part of what a renewal can afford.
    budget: Duration,
}

/// Allows one call, until it is dropped.
pub(super) struct Permit<'a> {
    window: &'a Window,
    permit: Option<SemaphorePermit<'a>>,
    /// When the call began, if it had to wait.
    waited_until: Option<Instant>,
}

impl Window {
    pub(super) fn new(ttl: Duration) -> Self {
        let budget = (ttl / 100).min(Duration::from_millis(100));
        Self { free: Semaphore::new(SMALLEST), size: AtomicUsize::new(SMALLEST), budget }
    }

    pub(super) async fn acquire(&self) -> Permit<'_> {
        match self.free.try_acquire() {
            Ok(permit) => Permit { window: self, permit: Some(permit), waited_until: None },
            Err(_) => {
                let permit = self.free.acquire().await.ok();
                Permit { window: self, permit, waited_until: Some(Instant::now()) }
            }
        }
    }

    pub(super) fn available(&self) -> usize {
        self.free.available_permits()
    }

    fn resize(&self, step: isize) -> bool {
        let resized = |size: usize| {
            size.checked_add_signed(step).filter(|size| (SMALLEST..=LARGEST).contains(size))
        };
        self.size.fetch_update(Relaxed, Relaxed, resized).is_ok()
    }
}

impl Permit<'_> {
    /// Covers this many further calls, if the window has them free.
    pub(super) fn add(&mut self, calls: usize) {
        let more = self.window.free.try_acquire_many(u32::try_from(calls).unwrap_or(u32::MAX));
        if let (Some(permit), Ok(more)) = (&mut self.permit, more) {
            permit.merge(more);
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        let (window, Some(since)) = (self.window, self.waited_until) else { return };
        if since.elapsed() < window.budget {
            if window.resize(1) {
                window.free.add_permits(1);
            }
        } else if let Some(permit) = self.permit.as_mut().and_then(|permit| permit.split(1))
            && window.resize(-1)
        {
            permit.forget();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn window_grows_on_a_link_that_keeps_up_and_shrinks_on_one_that_does_not() {
        let window = Window::new(Duration::from_secs(10));
        for (millis, size) in [(6, LARGEST), (200, SMALLEST)] {
            let call = async |_| {
                let _permit = window.acquire().await;
                sleep(Duration::from_millis(millis)).await;
            };
            join_all((0..4000).map(call)).await;
            assert_eq!((window.size.load(Relaxed), window.free.available_permits()), (size, size));
        }
    }
}
