//! What a session's names have in common.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    pace::POLL,
    queue::{Op, Queue, Queued},
    records::{COUNTERS, Records, parse},
    sessions::{OtherSessions, SessionId},
    swap::View,
};
use crate::{
    Result,
    driver::{Entry, EntryId, Pause, util::shrink},
    system::HashMap,
};

/// Where versions rise but have grown too large, the counter starts here. That leaves room until the
/// year 2190, and is above the versions of any store that was not within a factor of two of the limit.
const ABOVE_VERSIONS: u64 = 1 << 46;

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
}

impl Shared {
    pub(super) fn new(records: Records, session: SessionId, others: OtherSessions) -> Self {
        let (entries, doubts) = Default::default();
        let opened = Instant::now();
        let next_help = Mutex::new(opened);
        Self { records, session, others, entries, doubts, opened, next_help }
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

    /// Gives this session's entries the sequences back that their tokens were made from.
    pub(super) fn restore_sequences(&self, queue: &mut Queue) {
        let entries = self.entries.lock();
        for queued in queue.entries.iter_mut().filter(|queued| queued.session == Some(self.session))
        {
            if let Some(entry) =
                entries.get(&queued.id).filter(|entry| is_renumbered(entry, queued))
            {
                queued.sequence = entry.place().map(|place| place.sequence);
            }
        }
    }

    /// Notes that another client may make the joins among `ops`, at any later time.
    pub(super) fn put_joins_in_doubt(&self, ops: &[Op]) {
        let entries = self.entries.lock();
        for op in ops {
            if let Op::Join(queued) = op {
                entries.get(&queued.id).inspect(|entry| entry.set_in_doubt());
            }
        }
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

    /// A number above all that were drawn before this call, for a store whose versions give none. If
    /// another call wins the race for the counter, its number is as good, so nobody starves here.
    pub(super) async fn draw_number(&self) -> Result<u64> {
        let (records, mut first) = (&self.records, None);
        let key = records.key(COUNTERS, "sequence");
        loop {
            let Some(item) = records.read(&key).await? else {
                records.write(&key, "counter", 0, None).await?;
                continue;
            };
            let last: u64 = parse(&key, &item, |body| body.trim().parse().ok())?;
            if last > *first.get_or_insert(last) {
                return Ok(last);
            }
            // The clock keeps numbers rising if the counter is lost.
            let by_clock = u64::try_from(item.now.as_micros() / 100).unwrap_or(u64::MAX);
            let start = if records.store.versions_rise() { ABOVE_VERSIONS } else { 0 };
            let number = last.saturating_add(1).max(by_clock.saturating_add(start));
            if records.write(&key, "counter", number, Some(&item.version)).await?.is_some() {
                return Ok(number);
            }
        }
    }
}

/// Whether `queued` is `entry` with a sequence that is too high. The newest entries are numbered by
/// their record's version, which also rises when someone else edits the object around the record, as
/// by adding a label. An entry that is in doubt may instead have been brought back by a late write.
pub(super) fn is_renumbered(entry: &Entry, queued: &Queued) -> bool {
    !entry.in_doubt() && entry.place().is_some_and(|place| queued.sequence > Some(place.sequence))
}
