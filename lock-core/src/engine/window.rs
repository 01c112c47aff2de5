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

/// Room for one call, until it is dropped.
pub(super) struct Room<'a> {
    window: &'a Window,
    permit: Option<SemaphorePermit<'a>>,
    /// Since when, if the call had to wait for it.
    contested_since: Option<Instant>,
}

impl Window {
    pub(super) fn new(ttl: Duration) -> Self {
        let budget = (ttl / 100).min(Duration::from_millis(100));
        Self { free: Semaphore::new(SMALLEST), size: AtomicUsize::new(SMALLEST), budget }
    }

    pub(super) async fn enter(&self) -> Room<'_> {
        match self.free.try_acquire() {
            Ok(permit) => Room { window: self, permit: Some(permit), contested_since: None },
            Err(_) => {
                let permit = self.free.acquire().await.ok();
                Room { window: self, permit, contested_since: Some(Instant::now()) }
            }
        }
    }

    fn resize(&self, step: isize) -> bool {
        let resized = |size: usize| {
            size.checked_add_signed(step).filter(|size| (SMALLEST..=LARGEST).contains(size))
        };
        self.size.fetch_update(Relaxed, Relaxed, resized).is_ok()
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        let (window, Some(since)) = (self.window, self.contested_since) else { return };
        if since.elapsed() < window.budget {
            if window.resize(1) {
                window.free.add_permits(1);
            }
        } else if let Some(permit) = self.permit.take()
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
                let _room = window.enter().await;
                sleep(Duration::from_millis(millis)).await;
            };
            join_all((0..4000).map(call)).await;
            assert_eq!((window.size.load(Relaxed), window.free.available_permits()), (size, size));
        }
    }
}
