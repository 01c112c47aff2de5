//! Changes a queue by compare-and-swap, and removes dead entries from it.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::{
    edit::{self, only_leaves},
    liveness::{Life, SessionId},
    namespace::{Namespace, QUEUES, parse},
    pace::{POLL, look_again},
    race::Race,
    shared::Shared,
    shortcuts::{Edit, Edited, Editor},
    stored_queue::StoredQueue,
    traits::Item,
};
use crate::{
    api::{Error, Result},
    net::spawn,
    proto::{Op, rule},
    system::HashSet,
};

/// A queue as it was in the store at some moment. The default is the guess that it does not exist.
#[derive(Clone, Debug, Default)]
pub(super) struct View {
    pub(super) version: Option<String>,
    /// The text that the queue was read from, or written as.
    value: String,
    pub(super) queue: StoredQueue,
    /// The store's time, if the view comes from a read.
    pub(super) now: Duration,
}

impl View {
    pub(super) async fn read(namespace: &Namespace, key: &str) -> Result<Self> {
        namespace
            .read(key)
            .await?
            .map_or(Ok(Self::default()), |item| Self::of(namespace, key, item))
    }

    pub(super) fn of(namespace: &Namespace, key: &str, item: Item) -> Result<Self> {
        let queue = parse(key, &item, |body| StoredQueue::parse(body, item.written))?;
        Ok(Self { now: item.now, ..Self::new(namespace, item.version, item.value, queue) })
    }

    fn new(namespace: &Namespace, version: String, value: String, mut queue: StoredQueue) -> Self {
        if let Some(number) = as_number(namespace, &version) {
            queue.number(number);
        }
        Self { version: Some(version), value, queue, now: Duration::ZERO }
    }
}

/// The version, if sequences can be made from it. A token has 47 bits for one.
fn as_number(namespace: &Namespace, version: &str) -> Option<u64> {
    version.parse().ok().filter(|number| *number < 1 << 47 && namespace.store.versions_rise())
}

/// What a swap did.
pub(super) struct Swapped {
    pub(super) view: View,
    /// For each operation, whether it found its entry.
    pub(super) found: Vec<Result<bool>>,
    /// Whether other clients were asked to apply the operations too.
    pub(super) was_helped: bool,
    /// When a session or keep that matters may expire.
    pub(super) next_expiry: Option<Instant>,
}

pub(super) struct Swapper {
    shared: Arc<Shared>,
    name: String,
    pub(super) key: String,
}

impl Swapper {
    pub(super) fn new(shared: Arc<Shared>, name: &str) -> Self {
        Self { key: shared.namespace.key(QUEUES, name), name: name.to_owned(), shared }
    }

    /// Applies `ops`, and removes the dead entries that are in their way. The first attempt goes by
    /// `guess`, which saves a read if it is right.
    pub(super) async fn run(&self, guess: Option<View>, ops: &[Op]) -> Result<Swapped> {
        let Swapped { view, mut found, was_helped, .. } = self.change(guess, ops).await?;
        let (is_full, lines) = (found.iter().any(Result::is_err), view.queue.lines.len());
        let is_read = ops.iter().any(|op| matches!(op, Op::Read | Op::Watch));
        let (view, next_expiry) = self.reap(view, is_read || is_full).await?;
        if view.queue.lines.len() < lines || is_full && self.shared.without_overdue(&view).is_some()
        {
            for refused in found.iter_mut().filter(|found| found.is_err()) {
                *refused = Err(Error::unavailable("the queue was full of dead entries"));
            }
        }
        Ok(Swapped { view, found, was_helped, next_expiry })
    }

    /// Reads, applies `ops` and writes, until no other client has come in between.
    async fn change(&self, guess: Option<View>, ops: &[Op]) -> Result<Swapped> {
        let (shared, mut race) = (&*self.shared, Race::new(&self.shared, &self.name, ops));
        // Keeps are judged by the store's time, which only a read tells.
        let mut guess = guess.filter(|view| !view.queue.has_keeps());
        // The write of an unanswered join may still be on its way. So the queue is written even if nothing
        // changes, and the new version makes that write fail. A late insert or append can land all the
        // same, and the engine repeats its leave for that.
        let mut entries = ops.iter().filter_map(Op::entry);
        let must_fence = entries.any(|entry| entry.has_unanswered_join && entry.position.is_none());
        let (view, found) = loop {
            let (started, is_guess) = (Instant::now(), guess.is_some());
            let view = match guess.take() {
                Some(view) => view,
                None => View::read(&shared.namespace, &self.key).await?,
            };
            let (mut queue, found) = self.apply(&view, ops);
            let must_write = queue != view.queue
                || queue.lacks_sequences()
                || must_fence && view.version.is_some() && !race.has_asked_for_help();
            if !must_write || shared.is_read_only {
                // Without a write, only a read can show that the guess is right.
                if is_guess {
                    continue;
                }
                break (View { queue, ..view }, found);
            }
            race.help_others(&view, &mut queue).await?;
            // An edit ignores lines that were appended since, so it could repeat one that came through the inbox.
            let may_edit = !must_fence && !race.has_adopted() && !race.has_asked_for_help();
            let edit = if may_edit { self.plan_edit(&view, &queue, ops)? } else { None };
            let written = match edit {
                Some((editor, edit)) => self.edit(editor, edit, &view, queue).await?,
                None => self.swap(&view, queue, only_leaves(ops)).await?,
            };
            match written {
                // The write that makes a queue cannot number it from the counter. The next one does.
                Some(view) if view.queue.lacks_sequences() => guess = Some(view),
                Some(view) => break (view, found),
                // The guess was wrong, which is no race. The next attempt reads.
                None if is_guess => {}
                None => guess = race.after_conflict(&view, started).await?,
            }
        };
        Ok(Swapped { view, found, was_helped: race.finish().await, next_expiry: None })
    }

    /// The queue after `ops`, without the entries that are known to be dead; and whether each operation
    /// found its entry.
    fn apply(&self, view: &View, ops: &[Op]) -> (StoredQueue, Vec<Result<bool>>) {
        let (shared, mut queue) = (&*self.shared, view.queue.clone());
        // Somebody else's edit of the item may have raised the sequences of this session's entries.
        let own = shared.entries.lock();
        for line in &mut queue.lines {
            if let (Some(stored), Some(Some(known))) = (line.sequence, own.get(&line.id)) {
                line.sequence = Some(stored.min(*known));
            }
        }
        drop(own);
        let apply = |op| queue.apply(op, shared.session, view.now, shared.max_queue_size());
        let found = ops.iter().map(apply).collect();
        queue.prune(view.now, |session, entry| shared.is_abandoned(session, entry));
        (queue, found)
    }

    /// The [`Edit`] that has the server make `queue` of `old`, so that no other client's join is in its way.
    /// An edit costs a read, so it is only for a queue that other sessions are in.
    fn plan_edit(
        &self,
        old: &View,
        queue: &StoredQueue,
        ops: &[Op],
    ) -> Result<Option<(&dyn Editor, Edit)>> {
        let (namespace, own) = (&self.shared.namespace, Some(self.shared.session));
        let is_numbered =
            old.version.as_ref().is_some_and(|old| as_number(namespace, old).is_some());
        let has_rivals = old.queue.lines.iter().any(|line| line.session != own);
        let Some(editor) = namespace.store.editor().filter(|_| is_numbered && has_rivals) else {
            return Ok(None);
        };
        let edit =
            edit::between((&old.value, &old.queue), queue, ops, self.shared.max_queue_size())?;
        // A holder that leaves or updates its record needs no news of the others.
        let is_holder_op =
            |op: &Op| matches!(op, Op::Leave(entry) | Op::Update(entry, _) if entry.is_granted);
        let waits = old.queue.with_grants().any(|(line, holds)| line.session == own && !holds);
        let reads_back = waits || ops.is_empty() || !ops.iter().all(is_holder_op);
        Ok(edit.map(|edit| (editor, Edit { reads_back, ..edit })))
    }

    /// Sends the edit that makes `queue` of `old`. Returns `None` if it no longer applies.
    async fn edit(
        &self,
        editor: &dyn Editor,
        edit: Edit,
        old: &View,
        queue: StoredQueue,
    ) -> Result<Option<View>> {
        let namespace = &self.shared.namespace;
        let guess = (!edit.reads_back).then(|| edit.apply(&old.value, 0).unwrap_or_default());
        let Edited { is_applied, item } = namespace.call(editor.edit(&self.key, edit)).await?;
        if !is_applied {
            return Ok(None);
        }
        Ok(Some(match (guess, item) {
            // Lines may have been appended. The guess keeps the old version, so no swap can overwrite them.
            (Some(value), _) => {
                View { version: old.version.clone(), value, queue, now: Duration::ZERO }
            }
            (None, Some(item)) => View::of(namespace, &self.key, item)?,
            (None, None) => View::default(),
        }))
    }

    /// Replaces `old` with `queue`, unless the store has something else by now.
    async fn swap(
        &self,
        old: &View,
        mut queue: StoredQueue,
        is_lazy: bool,
    ) -> Result<Option<View>> {
        let (namespace, expected) = (&self.shared.namespace, old.version.as_deref());
        if let Some(version) = expected
            && queue.lines.is_empty()
        {
            let delete = match namespace.store.editor().filter(|_| is_lazy) {
                Some(editor) => editor.delete_lazily(&self.key, version),
                None => namespace.store.delete(&self.key, version),
            };
            return Ok(namespace.call(delete).await?.then(View::default));
        }
        // Where versions give no sequences, a counter does. The write succeeds only if the queue has not
        // changed since before the number was drawn, so the number is above all that the name has had.
        if queue.lacks_sequences()
            && expected.is_some_and(|old| as_number(namespace, old).is_none())
        {
            queue.number(self.shared.draw_number().await?);
        }
        let value = queue.to_value()?;
        let written = namespace.write_value(&self.key, &value, expected).await?;
        let Some(version) = written else { return Ok(None) };
        if self.grants_another_session(&old.queue, &queue) {
            let (namespace, key) = (namespace.clone(), self.key.clone());
            spawn(async move { namespace.announce(&key).await });
        }
        Ok(Some(View::new(namespace, version, value, queue)))
    }

    fn grants_another_session(&self, before: &StoredQueue, after: &StoredQueue) -> bool {
        let own = Some(self.shared.session);
        let waited =
            before.with_grants().filter(|(line, is_granted)| !is_granted && line.session != own);
        let waited: HashSet<_> = waited.map(|(line, _)| line.id).collect();
        after.with_grants().any(|(line, is_granted)| is_granted && waited.contains(&line.id))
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
        // A queue that is read back after an edit may show expired lines that the edit had not seen.
        let is_abandoned = |session, entry| self.shared.is_abandoned(session, entry);
        if has_dead || view.queue.lines.iter().any(|line| line.is_dead(view.now, is_abandoned)) {
            view = self.change(Some(view), &[]).await?.view;
        }
        if view.queue.has_keeps() && view.now.is_zero() {
            view = self.change(None, &[]).await?.view;
        }
        let kept = view.queue.lines.iter().filter(|line| line.session.is_none());
        let of_keeps = kept
            .filter_map(|line| line.keep)
            .map(|keep| Instant::now() + look_again(keep.until.saturating_sub(view.now)));
        let of_newcomers = has_dead.then(|| Instant::now() + POLL);
        let next = lives.iter().filter_map(Life::until).chain(of_keeps).chain(of_newcomers).min();
        Ok((view, next))
    }

    /// Checks the sessions of the entries that block this session's; or of all entries.
    async fn check_sessions(&self, queue: &StoredQueue, all: bool) -> Result<Vec<Life>> {
        let own = Some(self.shared.session);
        let mut matters = vec![all; queue.lines.len()];
        let modes: Vec<_> = queue.lines.iter().map(|line| line.mode).collect();
        for (at, (line, is_granted)) in queue.with_grants().enumerate() {
            if line.session == own && !is_granted {
                matters[rule::blockers(&modes[..at], line.mode).unwrap_or_default()].fill(true);
            }
        }
        let lines = queue.lines.iter().zip(matters);
        let others = lines.filter(|(line, matters)| *matters && line.session != own);
        let sessions: HashSet<SessionId> = others.filter_map(|(line, _)| line.session).collect();
        try_join_all(sessions.into_iter().map(|session| self.shared.others.check(session))).await
    }
}
