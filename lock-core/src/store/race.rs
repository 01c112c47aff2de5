//! What a client does when others write a queue at the same time.
//!
//! It tries again, with growing pauses. But if near clients write more often than once in a far
//! client's round trip, the far one's swap never succeeds. It then posts its joins and leaves to the
//! name's inbox, and one of the others applies them for it. They are stored as a queue, in which a line
//! without a session is a leave. Any other change it must make itself, so it asks the others to pause.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{
    edit::only_joins,
    namespace::{INBOXES, parse},
    pace::POLL,
    shared::Shared,
    stored_queue::{Line, StoredQueue},
    swap::View,
};
use crate::{
    api::{Mode, Result},
    proto::{EntryId, Op, this_client},
};

/// For this long, a client that loses a race tries again at once. If it paused, the winner would come
/// back before it, again and again. On a store that is slow or overloaded, the time is soon over.
const EAGER: Duration = Duration::from_millis(40);
/// A client that has lost race after race for this long asks the others for help.
const PATIENCE: Duration = Duration::from_millis(250);
/// A client whose attempts take less than this soon wins by chance. It waits four times as long, which
/// leaves the inbox free for those who need it.
const NEAR: Duration = Duration::from_millis(20);
/// Where joins are appended, help is seldom needed. Of a long queue, only about this many then look.
const HELPERS: usize = 10;
/// A leave of this id asks for a pause. No entry has it, so it does no harm to a client that applies it.
const PAUSE: EntryId = EntryId(0);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_POLL: Duration = Duration::from_millis(25);

/// The attempts to write one batch of operations.
pub(super) struct Race<'a> {
    shared: &'a Shared,
    name: &'a str,
    ops: &'a [Op],
    began: Instant,
    conflicts: u32,
    pauses: u32,
    /// The version of the inbox, once this client has posted to it.
    posted: Option<String>,
    /// What another client had posted.
    adopted: Vec<Line>,
}

impl<'a> Race<'a> {
    pub(super) fn new(shared: &'a Shared, name: &'a str, ops: &'a [Op]) -> Self {
        let (conflicts, pauses, posted, adopted) = Default::default();
        Self { shared, name, ops, began: Instant::now(), conflicts, pauses, posted, adopted }
    }

    pub(super) fn has_asked_for_help(&self) -> bool {
        self.posted.is_some()
    }

    pub(super) fn has_adopted(&self) -> bool {
        !self.adopted.is_empty()
    }

    /// Adds to `queue` what a far client has posted. Only a client that joins a queue in use looks,
    /// since it may be one of those who keep another from winning.
    pub(super) async fn help_others(&mut self, view: &View, queue: &mut StoredQueue) -> Result<()> {
        let joins = self.ops.iter().any(|op| matches!(op, Op::Join(..)));
        let is_picked = self.shared.namespace.store.editor().is_none()
            || fastrand::usize(..queue.lines.len().max(1)) < HELPERS;
        if self.conflicts == 0
            && joins
            && view.version.is_some()
            && is_picked
            && self.shared.may_help()
        {
            self.adopted = self.empty_inbox().await?;
        }
        for line in &self.adopted {
            match line.session {
                Some(_) => drop(queue.join(line.clone(), self.shared.max_queue_size())),
                None => drop(queue.leave(line.id, false)),
            }
        }
        Ok(())
    }

    /// Pauses after an attempt that began at `started`, and returns a guess for the next.
    pub(super) async fn after_conflict(
        &mut self,
        view: &View,
        started: Instant,
    ) -> Result<Option<View>> {
        self.conflicts += 1;
        let patience = if started.elapsed() < NEAR { PATIENCE * 4 } else { PATIENCE };
        if self.conflicts > 1 && self.began.elapsed() > patience {
            self.posted = self.post().await?.or(self.posted.take());
        }
        if self.began.elapsed() >= EAGER {
            self.pauses += 1;
            // Joins back off ever further. For anything else, others may be waiting.
            let can_wait = only_joins(self.ops) && !self.has_adopted() && self.posted.is_none();
            let (attempt, doublings) =
                (started.elapsed(), if can_wait { self.pauses.min(8) } else { 0 });
            // Slow attempts are the sign of a store that the racers overload, so they pause for longer.
            let longest = (attempt * 16).clamp(POLL, Duration::from_secs(1));
            sleep((attempt * (1 << doublings)).min(longest).mul_f64(fastrand::f64())).await;
        }
        // A lone holder may come and go faster than a read and a write follow each other. A join that
        // guesses needs only to hit a moment when the name is free.
        Ok((only_joins(self.ops) && view.queue.lines.len() <= 1).then(View::default))
    }

    /// Returns whether it has asked for help.
    pub(super) async fn finish(self) -> bool {
        let Some(version) = &self.posted else { return false };
        // An inbox that stays behind grows too old to be followed, and is swept.
        let _ = self.shared.namespace.delete(&self.inbox(), version).await;
        true
    }

    fn inbox(&self) -> String {
        self.shared.namespace.key(INBOXES, self.name)
    }

    /// Returns the inbox's version, unless the inbox is in use.
    async fn post(&self) -> Result<Option<String>> {
        let leave = |id| Line::new(id, Mode::Exclusive, None, "");
        let lines = self.ops.iter().filter_map(|op| match op {
            Op::Check(_) | Op::Read | Op::Watch => None,
            Op::Join(entry, record) => {
                Some(Line::new(entry.id, entry.mode, Some(self.shared.session), record))
            }
            Op::Leave(entry) => Some(leave(entry.id)),
            _ => Some(leave(PAUSE)),
        });
        let mut posted = StoredQueue { lines: lines.collect() };
        // The client only wants to remove dead entries.
        if posted.lines.is_empty() {
            posted.lines.push(leave(PAUSE));
        }
        self.shared.namespace.write(&self.inbox(), &this_client(), posted, None).await
    }

    /// Returns what the inbox had. If that asks for a pause, a client that only joins waits it out
    /// first, and any other leaves the inbox alone.
    async fn empty_inbox(&self) -> Result<Vec<Line>> {
        let (namespace, key) = (&self.shared.namespace, self.inbox());
        // A bound on the reads, in case the store's clock has stepped back.
        for _ in 0..LONGEST_PAUSE.as_millis() / PAUSE_POLL.as_millis() {
            let Some(item) = namespace.read(&key).await? else { break };
            let posted = parse(&key, &item, |body| StoredQueue::parse(body, item.written));
            let (lines, age) =
                (posted.unwrap_or_default().lines, item.now.saturating_sub(item.written));
            if age >= LONGEST_PAUSE || lines.iter().all(|line| line.id != PAUSE) {
                let is_ours = namespace.delete(&key, &item.version).await?;
                return Ok(if is_ours && age < namespace.timeouts.ttl {
                    lines
                } else {
                    Vec::new()
                });
            }
            if !only_joins(self.ops) {
                break;
            }
            sleep(PAUSE_POLL).await;
        }
        Ok(Vec::new())
    }
}
