//! How long something is safe. A session, its entries and their guards form a tree of leases: each
//! ends at its own deadline or with its parent, and the first cause latches.

use std::{future::poll_fn, iter, sync::Arc, task::Poll, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

use crate::Loss;

#[derive(Debug, Default)]
pub(crate) struct Lease {
    parent: Option<Arc<Lease>>,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// Moved by renewals.
    until: Option<Instant>,
    /// Never moved.
    cap: Option<Instant>,
    loss: Option<Loss>,
}

impl State {
    fn deadline(&self) -> Option<Instant> {
        self.until.into_iter().chain(self.cap).min()
    }
}

impl Lease {
    pub(crate) fn until(deadline: Instant) -> Arc<Self> {
        let state = State { until: Some(deadline), ..State::default() };
        Arc::new(Self { state: Mutex::new(state), ..Self::default() })
    }

    pub(crate) fn child(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { parent: Some(self.clone()), ..Self::default() })
    }

    /// Why the lease has ended, if it has.
    pub(crate) fn loss(&self) -> Option<Loss> {
        self.update(|_| ())
    }

    /// Ends the lease. Returns the earlier cause if it had ended already.
    pub(crate) fn end(&self, loss: Loss) -> Option<Loss> {
        self.update(|state| state.loss = Some(loss))
    }

    /// Moves a deadline forward. A lease that has run out stays ended.
    pub(crate) fn extend(&self, deadline: Instant) {
        self.update(|state| state.until = state.until.max(Some(deadline)));
    }

    /// Keeps the present deadline when the parent's moves on.
    pub(crate) fn fall_behind(&self) {
        let inherited = self.parent.as_ref().and_then(|parent| parent.deadline());
        self.update(|state| state.until = state.until.or(inherited));
    }

    /// Undoes [`Self::fall_behind`].
    pub(crate) fn catch_up(&self) {
        self.update(|state| state.until = None);
    }

    pub(crate) fn cap(&self, limit: Duration) {
        self.update(|state| state.cap = Instant::now().checked_add(limit));
    }

    pub(crate) fn remaining(&self) -> Duration {
        match (self.loss(), self.deadline()) {
            (None, Some(deadline)) => deadline.saturating_duration_since(Instant::now()),
            _ => Duration::ZERO,
        }
    }

    /// Waits for the end. It sets no timer, so it works on any executor, but it looks at the clock
    /// whenever it is polled. Whoever sets a deadline awaits [`Self::enforce`].
    pub(crate) async fn ended(&self) -> Loss {
        loop {
            if let Some(loss) = self.next_change().await {
                return loss;
            }
        }
    }

    /// Waits for the end, and brings it about at this lease's own deadline.
    pub(crate) async fn enforce(&self) -> Loss {
        loop {
            let change = self.next_change();
            let deadline = self.state.lock().deadline();
            let loss = match deadline {
                None => change.await,
                Some(deadline) => tokio::select! {
                    biased;
                    loss = change => loss,
                    () = sleep_until(deadline) => self.loss(),
                },
            };
            if let Some(loss) = loss {
                return loss;
            }
        }
    }

    /// Sees every change from the moment of this call, not only from the first poll.
    fn next_change(&self) -> impl Future<Output = Option<Loss>> {
        let mut changes: Vec<_> =
            self.lineage().map(|lease| Box::pin(lease.changed.notified())).collect();
        poll_fn(move |cx| match self.loss() {
            None if changes.iter_mut().all(|change| change.poll_unpin(cx).is_pending()) => {
                Poll::Pending
            }
            loss => Poll::Ready(loss),
        })
    }

    fn deadline(&self) -> Option<Instant> {
        self.lineage().filter_map(|lease| lease.state.lock().deadline()).min()
    }

    fn lineage(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |lease| lease.parent.as_deref())
    }

    /// Applies `change` if the lease is alive, and else returns why not. The clock is read under
    /// the mutex, so no renewal can revive a lease that anyone has seen expired.
    fn update(&self, change: impl FnOnce(&mut State)) -> Option<Loss> {
        let inherited = self.parent.as_ref().and_then(|parent| parent.loss());
        let mut state = self.state.lock();
        if state.loss.is_some() {
            return state.loss;
        }
        let deadline = state.deadline();
        let expired = deadline.is_some_and(|deadline| Instant::now() >= deadline);
        let loss = inherited.or(expired.then_some(Loss::Expired));
        match loss {
            Some(_) => state.loss = loss,
            None => change(&mut state),
        }
        let changed = state.loss.is_some() || state.deadline() != deadline;
        drop(state);
        // A root's deadline only moves forward, and that need not wake everything below it.
        if changed && (self.parent.is_some() || self.state.lock().loss.is_some()) {
            self.changed.notify_waiters();
        }
        loss
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn late_renewal_does_not_revive_a_lease() {
        let session = Lease::until(Instant::now() + SECOND);
        let guard = session.child();
        advance(SECOND).await;
        session.extend(Instant::now() + SECOND);
        assert_eq!(guard.end(Loss::Released), Some(Loss::Expired));
        assert_eq!(guard.remaining(), Duration::ZERO);
    }

    #[tokio::test(start_paused = true)]
    async fn entry_that_fell_behind_ends_while_its_session_goes_on() {
        let start = Instant::now();
        let session = Lease::until(start + SECOND);
        let (behind, recovered) = (session.child(), session.child());
        for _ in 0..2 {
            behind.fall_behind();
            recovered.fall_behind();
            session.extend(start + 5 * SECOND);
        }
        recovered.catch_up();
        assert_eq!(behind.enforce().await, Loss::Expired);
        assert_eq!(start.elapsed(), SECOND);
        assert_eq!(recovered.remaining(), 4 * SECOND);
    }
}
