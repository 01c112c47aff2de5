//! Changes a queue by compare-and-swap, and removes the dead from it.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};

use super::{
    inbox,
    pace::{POLL, after_conflicts, look_again},
    queue::{Op, Queue},
    records::{QUEUES, Records, parse},
    sessions::{Life, SessionId},
    shared::Shared,
    traits::Item,
};
use crate::{
    Error, ErrorKind, Result,
    driver::{rule, util::spawn},
    system::HashSet,
};

/// For this long, a client that loses a race tries again at once. If it paused, the winner would come
/// back before it, again and again. On a store that is slow or overloaded, the time is soon over.
const EAGER: Duration = Duration::from_millis(40);
/// A client that has lost race after race for this long asks the others for help.
const PATIENCE: Duration = Duration::from_millis(250);

/// A queue as it was in the store at some moment. The default is the guess that it does not exist.
#[derive(Clone, Debug, Default)]
pub(super) struct View {
    pub(super) version: Option<String>,
    pub(super) queue: Queue,
    /// The store's time, if the view comes from a read.
    pub(super) now: Duration,
}

impl View {
    pub(super) async fn read(records: &Records, key: &str) -> Result<Self> {
        records.read(key).await?.map_or(Ok(Self::default()), |item| Self::of(records, key, item))
    }

    pub(super) fn of(records: &Records, key: &str, item: Item) -> Result<Self> {
        let queue = parse(key, &item, |body| Queue::parse(body, item.written))?;
        Ok(Self::new(records, item.version, queue, item.now))
    }

    fn new(records: &Records, version: String, mut queue: Queue, now: Duration) -> Self {
        if let Some(number) = as_number(records, &version) {
            queue.number(number);
        }
        Self { version: Some(version), queue, now }
    }
}

/// The version, if sequences can be made from it. A token has room for 47 bits of one.
fn as_number(records: &Records, version: &str) -> Option<u64> {
    version.parse().ok().filter(|number| *number < 1 << 47 && records.store.versions_rise())
}

/// What a swap did.
pub(super) struct Changed {
    pub(super) view: View,
    /// For each operation, whether it found its entry.
    pub(super) found: Vec<Result<bool>>,
}

pub(super) struct StoredQueue {
    pub(super) shared: Arc<Shared>,
    pub(super) name: String,
    pub(super) key: String,
}

impl StoredQueue {
    pub(super) fn new(shared: Arc<Shared>, name: &str) -> Self {
        Self { key: shared.records.key(QUEUES, name), name: name.to_owned(), shared }
    }

    /// [`Self::change`], and then [`Self::reap`].
    pub(super) async fn change_and_reap(
        &self,
        guess: Option<View>,
        ops: &[Op],
        fence: bool,
        reap_all: bool,
    ) -> Result<(Changed, Option<Instant>)> {
        let Changed { view, mut found } = self.change(guess, ops, fence).await?;
        let (is_full, entries) = (found.iter().any(Result::is_err), view.queue.entries.len());
        let (view, next_expiry) = self.reap(view, reap_all || is_full).await?;
        if view.queue.entries.len() < entries
            || is_full && self.shared.without_overdue(&view).is_some()
        {
            for refused in found.iter_mut().filter(|found| found.is_err()) {
                *refused = Err(Error::unavailable("the queue was full of dead entries"));
            }
        }
        Ok((Changed { view, found }, next_expiry))
    }

    /// Applies `ops`, and returns the queue as it was at some moment during this call. The first
    /// attempt goes by `guess`, which saves a read if it is right.
    ///
    /// With `fence`, a queue that exists is written even if nothing changes, so that an earlier swap
    /// that is still on its way must fail.
    async fn change(&self, guess: Option<View>, ops: &[Op], fence: bool) -> Result<Changed> {
        let records = &self.shared.records;
        // Keeps are judged by the store's time, which only a read tells.
        let mut guess = guess.filter(|view| !view.queue.has_keeps());
        let (began, mut conflicts, mut posted, mut adopted) = (Instant::now(), 0, None, Vec::new());
        let mut pauses = 0;
        let only_joins = ops.iter().all(|op| matches!(op, Op::Join(_) | Op::Look));
        let changed = loop {
            let (started, is_guess) = (Instant::now(), guess.is_some());
            let view = match guess.take() {
                Some(view) => view,
                None => View::read(records, &self.key).await?,
            };
            let mut queue = view.queue.clone();
            self.shared.restore_sequences(&mut queue);
            let found = ops.iter().map(|op| self.apply(&mut queue, op, view.now)).collect();
            queue.prune(view.now, |session, entry| self.shared.is_abandoned(session, entry));
            let must_write = fence && view.version.is_some() && posted.is_none();
            if queue == view.queue && !queue.lacks_sequences() && !must_write {
                if is_guess {
                    continue;
                }
                break Changed { view, found };
            }

            if conflicts == 0 && joins_a_queue_in_use(&view, ops) && self.shared.may_help() {
                adopted = inbox::take(records, &self.name, only_joins).await?;
            }
            for op in &adopted {
                let _ = self.apply(&mut queue, op, view.now);
            }
            match self.swap(&view, queue).await? {
                // The write that makes a queue cannot number it from the counter. The next one does.
                Some(view) if view.queue.lacks_sequences() => guess = Some(view),
                Some(view) => break Changed { view, found },
                None if is_guess => {}
                None => {
                    conflicts += 1;
                    if conflicts > 1 && began.elapsed() > PATIENCE {
                        self.shared.put_joins_in_doubt(ops);
                        posted = inbox::post(records, &self.name, ops).await?.or(posted);
                    }
                    // Joins back off ever further. For anything else, others may be waiting.
                    let can_wait = only_joins && adopted.is_empty() && posted.is_none();
                    if began.elapsed() >= EAGER {
                        pauses += 1;
                        sleep(after_conflicts(
                            if can_wait { pauses } else { 0 },
                            started.elapsed(),
                        ))
                        .await;
                    }
                    // A lone holder may come and go faster than a read and a write follow each other.
                    // A join that guesses needs only to hit a moment when the name is free.
                    if only_joins && view.queue.entries.len() <= 1 {
                        guess = Some(View::default());
                    }
                }
            }
        };
        let Some(version) = posted else { return Ok(changed) };
        inbox::withdraw(records, &self.name, &version).await;
        // An entry that was not found has been removed by the helper.
        let helped =
            |(op, found): (&Op, _)| if matches!(op, Op::Remove(_)) { Ok(true) } else { found };
        Ok(Changed { found: ops.iter().zip(changed.found).map(helped).collect(), ..changed })
    }

    fn apply(&self, queue: &mut Queue, op: &Op, now: Duration) -> Result<bool> {
        let found = queue.apply(op, now);
        // The rest is room for the records of those who are in to grow.
        let most = self.shared.records.store.max_value() / 8 * 7;
        if matches!(op, Op::Join(_)) && !found && queue.size() > most {
            queue.entries.pop();
            let message = format!(
                "its {} entries are all that fit in one record of this store",
                queue.entries.len()
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        Ok(found)
    }

    /// Replaces `old` with `queue`, unless the store has something else by now.
    async fn swap(&self, old: &View, mut queue: Queue) -> Result<Option<View>> {
        let (records, expected) = (&self.shared.records, old.version.as_deref());
        if let Some(version) = expected
            && queue.entries.is_empty()
        {
            return Ok(records.delete(&self.key, version).await?.then(View::default));
        }
        // Drawn while the queue has the expected version, or else the write fails. So it is above
        // every number that the name has had.
        if queue.lacks_sequences() && expected.is_some_and(|old| as_number(records, old).is_none())
        {
            queue.number(self.shared.draw_number().await?);
        }
        let written = records.write(&self.key, &queue.summary(), &queue, expected).await?;
        let Some(version) = written else { return Ok(None) };
        if self.grants_another_session(&old.queue, &queue) {
            let (records, key) = (records.clone(), self.key.clone());
            spawn(async move { records.announce(&key).await });
        }
        Ok(Some(View::new(records, version, queue, Duration::ZERO)))
    }

    fn grants_another_session(&self, before: &Queue, after: &Queue) -> bool {
        let waited = before.with_grants().filter(|(queued, is_granted)| {
            !is_granted && queued.session != Some(self.shared.session)
        });
        let waited: HashSet<_> = waited.map(|(queued, _)| queued.id).collect();
        after.with_grants().any(|(queued, is_granted)| is_granted && waited.contains(&queued.id))
    }

    /// Removes what has expired, if it is in the way of this session's entries; with `all`, in any
    /// case. Returns the queue, and when something of that kind may expire next.
    async fn reap(&self, mut view: View, all: bool) -> Result<(View, Option<Instant>)> {
        let mut lives = self.check_sessions(&view.queue, all).await?;
        // Clients often die together, so the rest are checked at once.
        if !all && lives.iter().any(|life| !matches!(life, Life::Until(_))) {
            lives = self.check_sessions(&view.queue, true).await?;
        }
        // Sessions that have joined since are left to the next poll. If they were checked now, a far
        // client would never finish, since near ones come and go within its round trip.
        let has_dead = lives.iter().any(|life| matches!(life, Life::Over));
        if has_dead {
            view = self.change(Some(view), &[], false).await?.view;
        }
        if view.queue.has_keeps() && view.now.is_zero() {
            view = self.change(None, &[], false).await?.view;
        }
        let kept = view.queue.entries.iter().filter(|queued| queued.session.is_none());
        let of_keeps = kept
            .filter_map(|queued| queued.keep)
            .map(|keep| Instant::now() + look_again(keep.until.saturating_sub(view.now)));
        let of_newcomers = has_dead.then(|| Instant::now() + POLL);
        let next = lives.iter().filter_map(Life::until).chain(of_keeps).chain(of_newcomers).min();
        Ok((view, next))
    }

    async fn check_sessions(&self, queue: &Queue, all: bool) -> Result<Vec<Life>> {
        let Shared { records, others, .. } = &*self.shared;
        let sessions = self.other_sessions(queue, all);
        try_join_all(sessions.into_iter().map(|session| others.check(records, session))).await
    }

    /// The sessions of the entries that block this session's; or of all entries.
    fn other_sessions(&self, queue: &Queue, all: bool) -> HashSet<SessionId> {
        let own = Some(self.shared.session);
        let mut matters = vec![all; queue.entries.len()];
        let modes: Vec<_> = queue.entries.iter().map(|queued| queued.mode).collect();
        for (at, (queued, is_granted)) in queue.with_grants().enumerate() {
            if queued.session == own && !is_granted {
                matters[rule::blockers(&modes[..at], queued.mode).unwrap_or_default()].fill(true);
            }
        }
        let entries = queue.entries.iter().zip(matters);
        let others = entries.filter(|(queued, matters)| *matters && queued.session != own);
        others.filter_map(|(queued, _)| queued.session).collect()
    }
}

/// A client that does so may be one of those who keep another from winning a race.
fn joins_a_queue_in_use(view: &View, ops: &[Op]) -> bool {
    view.version.is_some() && ops.iter().any(|op| matches!(op, Op::Join(_)))
}
