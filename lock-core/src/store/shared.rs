//! What a session's names have in common.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    liveness::{OtherSessions, SessionId},
    namespace::{COUNTERS, Namespace, parse},
    stored_queue::{Line, StoredQueue},
    swap::View,
};
use crate::{
    api::Result,
    config::Settings,
    proto::{EntryId, Pause, ServerClock, Stored},
    system::HashMap,
};

/// Where versions rise but have grown too large, the counter starts here. That lasts until the
/// year 2190, and is above the versions of any store that was not within a factor of two of the limit.
const ABOVE_VERSIONS: u64 = 1 << 46;

pub(super) struct Shared {
    pub(super) namespace: Namespace,
    pub(super) session: SessionId,
    /// Such a session has no item in the store, and leaves dead entries where they are.
    pub(super) is_read_only: bool,
    pub(super) others: OtherSessions,
    /// The session's entries, from before their join until after their leave.
    ///
    /// Each has the sequence that its tokens are made from, to be written back if a queue shows a higher
    /// one. That happens when someone edits the object around a queue, as by adding a label, since the
    /// newest entries are numbered by its version. After an unanswered join, a higher sequence may be
    /// that of a late copy, and must stay.
    pub(super) entries: Mutex<HashMap<EntryId, Option<u64>>>,
    pub(super) has_joined: AtomicBool,
    opened: Instant,
    next_help: Mutex<Instant>,
}

impl Shared {
    pub(super) fn new(
        namespace: Namespace,
        clock: Option<Arc<ServerClock>>,
        settings: &Settings,
    ) -> Result<Self> {
        Ok(Self {
            session: SessionId::random()?,
            is_read_only: settings.read_only,
            others: OtherSessions::new(namespace.clone(), clock, settings.read_only),
            namespace,
            entries: Mutex::default(),
            has_joined: AtomicBool::new(false),
            opened: Instant::now(),
            next_help: Mutex::new(Instant::now()),
        })
    }

    /// The rest of an item is for the records in it to grow.
    pub(super) fn max_queue_size(&self) -> usize {
        self.namespace.store.max_value() / 8 * 7
    }

    /// Whether an entry is known to have nobody behind it.
    pub(super) fn is_abandoned(&self, session: SessionId, entry: EntryId) -> bool {
        if session != self.session {
            return self.others.is_over(session);
        }
        let entries = self.entries.lock();
        !entries.contains_key(&entry) && !entries.contains_key(&entry.of_placeholder())
    }

    /// The queue as it will be if its overdue sessions are dead, and how long it takes to be sure.
    pub(super) fn without_overdue(&self, view: &View) -> Option<(StoredQueue, Pause)> {
        let sessions = view.queue.lines.iter().filter_map(|line| line.session);
        let others = sessions.filter(|session| *session != self.session);
        let pause = others
            .filter_map(|session| self.others.overdue(session))
            .max_by_key(|pause| pause.until)?;
        let mut queue = view.queue.clone();
        queue.prune(view.now, |session, _| self.others.overdue(session).is_some());
        Some((queue, pause))
    }

    /// The entries that are alive by the store's clock.
    pub(super) fn alive(&self, view: &View) -> Vec<Stored> {
        let alive = self.without_overdue(view);
        let queue = alive.as_ref().map_or(&view.queue, |(queue, _)| queue);
        let lag = self.namespace.store.clock_lag();
        let stored = |line: &Line| {
            let stored = line.stored(view.now);
            Stored { keep_left: stored.keep_left.map(|left| left.saturating_sub(lag)), ..stored }
        };
        queue.lines.iter().map(stored).collect()
    }

    /// Whether it is time to look into an inbox, which a session does ten times a second at most.
    pub(super) fn may_help(&self) -> bool {
        let (now, mut next) = (Instant::now(), self.next_help.lock());
        let is_due = *next <= now;
        if is_due {
            *next = now + Duration::from_millis(fastrand::u64(100..200));
        }
        is_due
    }

    /// The slow polls of all names fall together, so that a store can send them as one request.
    pub(super) fn next_slow_poll(&self, period: Duration) -> Instant {
        let polls = self.opened.elapsed().div_duration_f64(period).floor();
        self.opened + period.mul_f64(polls + 1.0)
    }

    /// A number above all that were drawn before this call, for a store whose versions give none. If
    /// another call wins the race for the counter, its number is as good, so nobody starves here.
    pub(super) async fn draw_number(&self) -> Result<u64> {
        let (namespace, mut first) = (&self.namespace, None);
        let key = namespace.key(COUNTERS, "sequence");
        loop {
            let Some(item) = namespace.read(&key).await? else {
                namespace.write(&key, "counter", 0, None).await?;
                continue;
            };
            let last: u64 = parse(&key, &item, |body| body.trim().parse().ok())?;
            if last > *first.get_or_insert(last) {
                return Ok(last);
            }
            // The clock keeps numbers rising if the counter is lost.
            let by_clock = u64::try_from(item.now.as_micros() / 100).unwrap_or(u64::MAX);
            let start = if namespace.store.versions_rise() { ABOVE_VERSIONS } else { 0 };
            let number = last.saturating_add(1).max(by_clock.saturating_add(start));
            if namespace.write(&key, "counter", number, Some(&item.version)).await?.is_some() {
                return Ok(number);
            }
        }
    }
}
