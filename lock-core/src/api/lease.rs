//! How long something is safe. A session, its entries and their guards form a tree of leases: each
//! ends at its own deadline or with its parent, and the first cause latches.

use std::{fmt, future::poll_fn, iter, sync::Arc, task::Poll, time::Duration};

use futures_util::{FutureExt, future::Shared};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use crate::{
    api::{Error, Loss},
    system::{Delay, Process, SleepMeter},
};

/// Stands in for longer durations, which could overflow an `Instant` inside Tokio's timer.
pub(crate) const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

type Extension = dyn Fn() -> Option<Instant> + Send + Sync;

#[derive(Default)]
pub(crate) struct Lease {
    parent: Option<Arc<Lease>>,
    /// For a guard that stands for two.
    second_parent: Option<Arc<Lease>>,
    /// Asked for a later deadline just before the lease would expire.
    last_extension: Option<Box<Extension>>,
    process: Process,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// Moved by renewals.
    until: Option<Instant>,
    /// The maximum hold, which never moves.
    cap: Option<Instant>,
    /// Runs while there is a deadline.
    sleep: SleepMeter,
    /// When a suspend was last noticed, and the time asleep that no renewal is known to come after.
    slept: Option<(Instant, Duration)>,
    loss: Option<Loss>,
    /// Why the last attempt to move the deadline failed.
    failure: Option<Box<Error>>,
    /// Whether the hold is to outlast this lease.
    kept: bool,
    /// A timer that needs no runtime, and when it fires. All who wait for this deadline share it.
    timer: Option<(Instant, Shared<Delay>)>,
}

impl State {
    fn deadline(&self) -> Option<Instant> {
        self.until.into_iter().chain(self.cap).min()
    }

    /// Brings the deadlines forward by the time for which the host was suspended.
    fn count_sleep(&mut self) {
        let Some(slept) = self.deadline().and_then(|_| self.sleep.take()) else { return };
        self.until = self.until.map(|until| earlier_by(until, slept));
        self.cap = self.cap.map(|cap| earlier_by(cap, slept));
        let before = self.slept.map_or(Duration::ZERO, |(_, before)| before);
        self.slept = Some((Instant::now(), before + slept));
    }

    fn is_overdue(&self) -> bool {
        self.deadline().is_some_and(|deadline| Instant::now() >= deadline)
    }
}

fn earlier_by(instant: Instant, time: Duration) -> Instant {
    instant.checked_sub(time).unwrap_or_else(Instant::now)
}

impl Lease {
    /// `sleep` must have been started before the instant from which `deadline` counts.
    pub(crate) fn until(
        deadline: Instant,
        sleep: SleepMeter,
        last_extension: impl Fn() -> Option<Instant> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State { until: Some(deadline), sleep, ..State::default() }),
            last_extension: Some(Box::new(last_extension)),
            ..Self::default()
        })
    }

    pub(crate) fn child(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self {
            parent: Some(self.clone()),
            process: self.process.clone(),
            ..Self::default()
        })
    }

    /// A lease that ends with either.
    pub(crate) fn child_with(self: &Arc<Self>, other: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self {
            parent: Some(self.clone()),
            second_parent: Some(other.clone()),
            process: self.process.clone(),
            ..Self::default()
        })
    }

    /// Why the lease has ended, if it has.
    pub(crate) fn loss(&self) -> Option<Loss> {
        self.update(|_| ())
    }

    /// Ends the lease. Returns the earlier cause if it had ended already.
    pub(crate) fn end(&self, loss: Loss) -> Option<Loss> {
        self.update(|state| state.loss = Some(loss))
    }

    /// Moves the deadline forward to one that counts from `proven`. A lease that has run out stays ended.
    pub(crate) fn extend(&self, proven: Instant, deadline: Instant) {
        self.update(|state| {
            state.slept.take_if(|(noticed, _)| *noticed < proven);
            let deadline = state.slept.map_or(deadline, |(_, slept)| earlier_by(deadline, slept));
            state.until = state.until.max(Some(deadline));
        });
    }

    /// Whether the lease above this one has ended because its entry vanished from the server.
    pub(crate) fn is_entry_revoked(&self) -> bool {
        self.parent.as_ref().is_some_and(|entry| entry.loss() == Some(Loss::Revoked))
    }

    /// Notes why a renewal failed, or that none has. It stays as it is once the lease has ended.
    pub(crate) fn set_failure(&self, failure: Option<&Error>) {
        self.update(|state| state.failure = failure.cloned().map(Box::new));
    }

    /// The error for a guard on `name` that has ended with `loss`.
    pub(crate) fn error(&self, loss: Loss, name: &str) -> Error {
        let error = loss.error(name);
        if let Err(forked) = self.process.check() {
            return Error::new(error.kind(), format!("lock {name:?} is not held: {forked}"));
        }
        match self.lineage().find_map(|lease| lease.state.lock().failure.clone()) {
            Some(failure) if loss == Loss::Expired && !self.is_past_cap() => {
                Error::new(error.kind(), format!("{error} (last failure: {failure})"))
            }
            _ => error,
        }
    }

    /// Keeps the present deadline when the parent's moves on.
    pub(crate) fn pin_deadline(&self) {
        let alive = self.parent.as_ref().filter(|parent| parent.loss().is_none());
        let inherited = alive.and_then(|parent| parent.deadline());
        self.update(|state| state.until = state.until.or(inherited));
    }

    /// Undoes [`Self::pin_deadline`].
    pub(crate) fn unpin_deadline(&self) {
        self.update(|state| (state.until, state.failure) = (None, None));
    }

    /// Ends the lease `limit` after `now` at the latest, and returns that instant.
    pub(crate) fn cap(&self, now: Instant, limit: Duration) -> Instant {
        let cap = now + limit.min(FOREVER);
        self.update(|state| state.cap = Some(cap));
        cap
    }

    /// Whether the cap of this lease, or of one above it, has passed.
    pub(crate) fn is_past_cap(&self) -> bool {
        let mut caps = self.lineage().filter_map(|lease| lease.state.lock().cap);
        caps.any(|cap| Instant::now() >= cap)
    }

    /// Has a guard's hold outlast it, here and up to its entry. Returns false if the guard
    /// has ended: the entry may be leaving by then, so it is too late.
    pub(crate) fn confirm_keep(&self) -> bool {
        let mut below_session = self.lineage().filter(|lease| lease.parent.is_some());
        below_session.all(|lease| lease.update(|state| state.kept = true).is_none())
    }

    /// Takes [`Self::confirm_keep`] back, for every entry above that has not begun to leave.
    pub(crate) fn cancel_keep(&self) {
        for lease in self.lineage() {
            lease.update(|state| state.kept = false);
        }
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.state.lock().kept
    }

    pub(crate) fn remaining(&self) -> Duration {
        if self.loss().is_some() {
            return Duration::ZERO;
        }
        self.deadline().map_or(FOREVER, |at| at.saturating_duration_since(Instant::now()))
    }

    /// Waits for the end, on any executor. It needs no help from the client's tasks, which may be
    /// on a runtime that is blocked.
    pub(crate) async fn ended(&self) -> Loss {
        if self.process.is_forked() {
            return Loss::Closed;
        }
        loop {
            let loss = tokio::select! {
                biased;
                loss = self.next_change() => loss,
                () = self.deadline_nears() => None,
            };
            if let Some(loss) = loss {
                return loss;
            }
        }
    }

    /// Waits for the end of a root lease, and brings that about at its deadline, on Tokio's timer.
    pub(crate) async fn expire_on_time(&self) {
        while self.loss().is_none() {
            let _ =
                timeout_at(self.deadline().unwrap_or_else(Instant::now), self.root_ended()).await;
        }
    }

    /// Waits for the end of a root lease on which another task runs [`Self::expire_on_time`]. It needs no timer.
    pub(crate) async fn root_ended(&self) {
        loop {
            let changed = self.changed.notified();
            if self.loss().is_some() {
                return;
            }
            changed.await;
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

    /// Resolves no later than the deadline, from a timer thread.
    async fn deadline_nears(&self) {
        let deadlines = self.lineage().filter_map(|l| Some((l.state.lock().deadline()?, l)));
        let Some((deadline, owner)) = deadlines.min_by_key(|(deadline, _)| *deadline) else {
            return std::future::pending().await;
        };
        owner.timer(deadline).await;
    }

    fn timer(&self, deadline: Instant) -> Shared<Delay> {
        let mut state = self.state.lock();
        match &state.timer {
            Some((at, timer)) if *at <= deadline && timer.peek().is_none() => timer.clone(),
            _ => {
                let timer = Delay::new(deadline.saturating_duration_since(Instant::now())).shared();
                state.timer = Some((deadline, timer.clone()));
                timer
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.lineage().filter_map(|lease| lease.state.lock().deadline()).min()
    }

    /// This lease, and all above it.
    fn lineage(&self) -> impl Iterator<Item = &Self> {
        let mut branches = Vec::new();
        iter::successors(Some(self), move |lease| {
            branches.extend(lease.second_parent.as_deref());
            lease.parent.as_deref().or_else(|| branches.pop())
        })
    }

    /// Applies `change` if the lease is alive, and else returns why not. The clock is read under
    /// the mutex, so no renewal can revive a lease that anyone has seen expired.
    fn update(&self, change: impl FnOnce(&mut State)) -> Option<Loss> {
        if self.process.is_forked() {
            return Some(Loss::Closed);
        }
        let inherited =
            self.parent.iter().chain(&self.second_parent).find_map(|parent| parent.loss());
        let mut state = self.state.lock();
        if state.loss.is_some() {
            return state.loss;
        }
        let deadline = state.deadline();
        state.count_sleep();
        let loss = inherited.or_else(|| self.has_expired(&mut state).then_some(Loss::Expired));
        match loss {
            Some(_) => state.loss = loss,
            None => change(&mut state),
        }
        if deadline.is_none() && state.deadline().is_some() {
            state.sleep = SleepMeter::start();
        }
        // A renewal of the root need not wake everything below it.
        let is_renewal = self.parent.is_none() && state.deadline() > deadline;
        let moved = state.deadline() != deadline && !is_renewal;
        let ended = state.loss.is_some();
        drop(state);
        if moved || ended {
            self.changed.notify_waiters();
        }
        loss
    }

    fn has_expired(&self, state: &mut State) -> bool {
        if !state.is_overdue() {
            return false;
        }
        if let Some(extension) = &self.last_extension {
            state.until = state.until.max(extension());
        }
        state.is_overdue()
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("loss", &self.loss()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn late_renewal_does_not_revive_a_lease() {
        let session = Lease::until(Instant::now() + SECOND, SleepMeter::start(), || None);
        let guard = session.child();
        advance(SECOND).await;
        session.extend(Instant::now(), Instant::now() + SECOND);
        assert_eq!(guard.end(Loss::Released), Some(Loss::Expired));
        assert_eq!(guard.remaining(), Duration::ZERO);
    }

    #[tokio::test(start_paused = true)]
    async fn time_asleep_counts_against_every_proof_from_before_it() {
        let start = Instant::now();
        let session = Lease::until(start + 9 * SECOND, SleepMeter::start(), || None);
        let (guard, capped) = (session.child(), session.child());
        capped.cap(start, 2 * SECOND);
        advance(SECOND).await;
        crate::system::suspend(3 * SECOND);
        assert_eq!((guard.remaining(), capped.loss()), (5 * SECOND, Some(Loss::Expired)));
        // The reply to a renewal that was sent just before.
        session.extend(start + SECOND, start + 10 * SECOND);
        assert_eq!(guard.remaining(), 6 * SECOND);
        advance(SECOND).await;
        session.extend(start + 2 * SECOND, start + 11 * SECOND);
        assert_eq!(guard.remaining(), 9 * SECOND);
        crate::system::suspend(9 * SECOND);
        assert_eq!(guard.loss(), Some(Loss::Expired));
    }

    #[tokio::test(start_paused = true)]
    async fn entry_that_fell_behind_ends_while_its_session_goes_on() {
        let start = Instant::now();
        let session = Lease::until(start + SECOND, SleepMeter::start(), || None);
        let (behind, recovered) = (session.child(), session.child());
        for _ in 0..2 {
            behind.pin_deadline();
            recovered.pin_deadline();
            session.extend(start, start + 5 * SECOND);
        }
        recovered.unpin_deadline();
        assert_eq!(behind.ended().await, Loss::Expired);
        assert_eq!(start.elapsed(), SECOND);
        assert_eq!(recovered.remaining(), 4 * SECOND);
    }
}
