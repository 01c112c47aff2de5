//! When a client that waits reads the queue again: at a signal, at a hint, or by the clock.

use std::{future::pending, sync::Arc};

use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use tokio::time::{Instant, sleep_until};

use super::{
    pace::{POLL, Pace, QUICK_POLL, RARE_POLL, SIGNAL_POLL},
    shared::Shared,
    shortcuts::SignalWait,
    stored_queue::StoredQueue,
};
use crate::{api::Mode, proto::rule};

/// A client that is further back does not poll at each hint, or every write would wake the whole queue.
const NEAR: usize = 2;
/// In a longer queue that moves, only those near the front ask for hints. Each costs the store work.
const SHORT_QUEUE: usize = 10;
/// A permit may wait for any of many entries. With more than this, it polls.
const MOST_SIGNALS: usize = 8;

pub(super) struct Poller {
    shared: Arc<Shared>,
    key: String,
    pace: Pace,
    /// `None` until the queue has been seen.
    plan: Option<Plan>,
    hints: Option<BoxStream<'static, ()>>,
    /// The other sessions' entries of which one must leave before this session's next grant.
    blockers: Vec<u64>,
    signal: Signal,
}

#[derive(Clone, Copy)]
struct Plan {
    /// Hints before this instant cause no poll.
    earliest: Instant,
    latest: Instant,
    /// Replaces `latest` while a signal can be counted on.
    latest_with_signal: Instant,
}

enum Signal {
    /// The blockers are new.
    Unasked,
    Awaited {
        wait: SignalWait,
        is_first: bool,
    },
    /// It was not raised at this instant. If the blockers are still there, it may be raised later.
    Missing(Instant),
}

impl Poller {
    pub(super) fn new(shared: Arc<Shared>, key: String) -> Self {
        let (pace, plan, hints, blockers) = Default::default();
        Self { shared, key, pace, plan, hints, blockers, signal: Signal::Unasked }
    }

    /// Called before a request, which will see the changes that have been hinted at so far.
    pub(super) fn skip_hints(&mut self) {
        while self.hints.as_mut().and_then(|hints| hints.next().now_or_never()?).is_some() {}
    }

    /// Plans the next poll from what the last request has shown. `next_expiry` is that of a session or keep.
    pub(super) fn plan(
        &mut self,
        queue: &StoredQueue,
        is_watched: bool,
        next_expiry: Option<Instant>,
    ) {
        let (now, shared) = (Instant::now(), self.shared.clone());
        let store = &shared.namespace.store;
        let is_own = |at: &usize| queue.lines[*at].session == Some(shared.session);
        let all_waiting = queue.with_grants().enumerate().filter(|(_, (_, holds))| !holds);
        let waiting: Vec<_> = all_waiting.map(|(at, _)| at).filter(is_own).collect();
        // How many entries must leave before an entry's turn.
        let distance = |at: usize| at.saturating_sub(queue.lines[at].mode.limit()) + 1;
        let nearest = waiting.iter().map(|at| (queue.lines[*at].id, distance(*at)));
        let nearest = nearest.min_by_key(|(_, distance)| *distance);
        self.pace.observe(nearest, now);
        let is_within = |most: usize| nearest.is_some_and(|(_, distance)| distance <= most);

        let blockers = match store.signals() {
            // A watcher must also see the changes that lower no signal.
            Some(_) if !is_watched => self.blockers_of(queue, &waiting),
            _ => Vec::new(),
        };
        if blockers != self.blockers {
            (self.blockers, self.signal) = (blockers, Signal::Unasked);
        }

        let is_near = is_watched || is_within(NEAR);
        let hints_are_cheap =
            queue.lines.len() <= SHORT_QUEUE || is_within(2 * NEAR) || self.pace.is_still(now);
        if is_near || nearest.is_some() && hints_are_cheap && store.hints_are_complete() {
            self.hints.get_or_insert_with(|| store.hints(&self.key).fuse().boxed());
        } else {
            self.hints = None;
        }

        let is_quick = self.pace.expects_turn(now) && !self.blockers.is_empty();
        let slowest = if is_quick { QUICK_POLL } else { POLL };
        let paced = match self.pace.pause(now, slowest) {
            pause if pause == slowest => shared.next_slow_poll(slowest),
            pause => now + pause,
        };
        let is_told = self.hints.is_some() && store.hints_are_complete();
        let by_expiry = |time: Instant| next_expiry.map_or(time, |expiry| expiry.min(time));
        let latest = by_expiry(if is_told { now + RARE_POLL } else { paced });
        self.plan = Some(Plan {
            earliest: if is_near { now } else { paced.min(latest) },
            latest,
            latest_with_signal: by_expiry(shared.next_slow_poll(SIGNAL_POLL)),
        });
    }

    /// `waiting` are the positions of this session's entries that wait.
    fn blockers_of(&self, queue: &StoredQueue, waiting: &[usize]) -> Vec<u64> {
        let modes: Vec<_> = queue.lines.iter().map(|line| line.mode).collect();
        let Some(&first) = waiting.first() else { return Vec::new() };
        // Only a permit can be overtaken, by an entry with a higher limit.
        let mode = modes[first];
        if matches!(mode, Mode::Permit { .. }) && waiting.iter().any(|at| modes[*at] != mode) {
            return Vec::new();
        }
        let blockers =
            rule::blockers(&modes[..first], mode).filter(|all| all.len() <= MOST_SIGNALS);
        let lines = queue.lines[blockers.unwrap_or_default()].iter();
        let others = lines.filter(|line| line.session.is_some_and(|id| id != self.shared.session));
        others.map(|line| line.id.0).collect()
    }

    /// Resolves when it is time to poll.
    ///
    /// # Cancel safety
    ///
    /// No hint or signal is lost.
    pub(super) async fn next_poll(&mut self) {
        let Some(Plan { earliest, mut latest, latest_with_signal }) = self.plan else {
            return pending().await;
        };
        self.ask_for_signal();
        if matches!(&self.signal, Signal::Awaited { wait, .. } if wait.prompt_from <= latest) {
            latest = latest_with_signal;
        }
        let signal = async {
            let Signal::Awaited { wait, is_first } = &mut self.signal else { return None };
            wait.lowered.as_mut().await;
            Some(*is_first)
        };
        let hint = async {
            if earliest > Instant::now() {
                sleep_until(earliest).await;
            }
            self.hints.as_mut()?.next().await
        };
        tokio::select! {
            biased;
            Some(is_first) = signal => {
                self.signal = Signal::Missing(Instant::now());
                // A leave whose first attempt failed has lowered its signal all the same, and will land in a moment.
                if is_first {
                    self.pace.hurry(Instant::now());
                }
            }
            () = sleep_until(latest) => {}
            Some(()) = hint => {}
        }
    }

    fn ask_for_signal(&mut self) {
        let is_first = matches!(self.signal, Signal::Unasked);
        let is_due = matches!(self.signal, Signal::Missing(since) if since.elapsed() >= RARE_POLL);
        if let Some(signals) = self.shared.namespace.store.signals()
            && !self.blockers.is_empty()
            && (is_first || is_due)
        {
            self.signal = Signal::Awaited { wait: signals.wait(&self.blockers), is_first };
        }
    }
}
