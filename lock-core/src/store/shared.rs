//! What a session's names have in common.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    pace::{POLL, after_conflicts},
    queue::Queue,
    records::{COUNTERS, Records, parse},
    sessions::{OtherSessions, SessionId},
    swap::View,
};
use crate::{
    Result,
    driver::{Entry, EntryId, Pause, util::shrink},
    system::HashMap,
};

pub(super) struct Shared {
    pub(super) records: Records,
    pub(super) session: SessionId,
    pub(super) others: OtherSessions,
    /// The session's entries, from before their join until after their leave.
    pub(super) entries: Mutex<HashMap<EntryId, Entry>>,
    /// The names on which an entry may turn up after it has left, and until when to look for it.
    doubts: Mutex<HashMap<String, Instant>>,
    opened: Instant,
    next_help: Mutex<Instant>,
    /// So that the session's names do not race each other for the counter.
    counter: tokio::sync::Mutex<()>,
}

impl Shared {
    pub(super) fn new(records: Records, session: SessionId, others: OtherSessions) -> Self {
        let (entries, doubts, counter) = Default::default();
        let opened = Instant::now();
        let next_help = Mutex::new(opened);
        Self { records, session, others, entries, doubts, opened, next_help, counter }
    }

    /// Whether an entry is known to have nobody behind it.
    pub(super) fn is_abandoned(&self, session: SessionId, entry: EntryId) -> bool {
        if session == self.session {
            let entries = self.entries.lock();
            let stands_for_a_guard =
                entries.get(&entry.of_placeholder()).is_some_and(Entry::is_granted);
            !entries.contains_key(&entry) && !stands_for_a_guard
        } else {
            self.others.is_over(session)
        }
    }

    /// The queue as it will be if its overdue sessions are dead, and how long it takes to be sure.
    pub(super) fn without_overdue(&self, view: &View) -> Option<(Queue, Pause)> {
        let sessions = view.queue.entries.iter().filter_map(|queued| queued.session);
        let pauses = sessions.filter_map(|session| self.others.overdue(session));
        let pause = pauses.max_by_key(|pause| pause.until)?;
        let mut queue = view.queue.clone();
        queue.prune(view.now, |session, _| self.others.overdue(session).is_some());
        Some((queue, pause))
    }

    pub(super) fn doubt(&self, name: &str) {
        self.doubts.lock().insert(name.to_owned(), Instant::now() + self.records.timeouts.ttl * 2);
    }

    pub(super) fn doubted_names(&self) -> Vec<String> {
        self.doubts.lock().keys().cloned().collect()
    }

    /// Ends the doubt, if its time was over when the name was cleared of abandoned entries.
    pub(super) fn cleared(&self, name: &str, at: Instant) {
        let mut doubts = self.doubts.lock();
        if doubts.get(name).is_some_and(|until| *until <= at) {
            doubts.remove(name);
            shrink(&mut doubts);
        }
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
    pub(super) fn next_slow_poll(&self) -> Instant {
        let polls = self.opened.elapsed().div_duration_f64(POLL).floor();
        self.opened + POLL.mul_f64(polls + 1.0)
    }

    /// A number above all that were drawn before, for a store whose versions do not rise.
    pub(super) async fn draw_number(&self) -> Result<u64> {
        let (_turn, records) = (self.counter.lock().await, &self.records);
        let (key, mut conflicts) = (records.key(COUNTERS, "sequence"), 0);
        loop {
            let started = Instant::now();
            let Some(item) = records.read(&key).await? else {
                records.write(&key, "counter", 0, None).await?;
                continue;
            };
            let last: u64 = parse(&key, &item, |body| body.trim().parse().ok())?;
            // The clock keeps numbers rising if the counter is lost.
            let by_clock = u64::try_from(item.now.as_micros() / 100).unwrap_or(u64::MAX);
            let number = last.saturating_add(1).max(by_clock);
            if records.write(&key, "counter", number, Some(&item.version)).await?.is_some() {
                return Ok(number);
            }
            conflicts += 1;
            sleep(after_conflicts(conflicts, started.elapsed())).await;
        }
    }
}
