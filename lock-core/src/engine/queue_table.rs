//! A client's local queues, one for each name in use. This is where their actions are carried out:
//! it owns the channels, leases and clock that the state machine knows nothing of.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, SetOnce, oneshot},
    time::Instant,
};

use super::queue::{Action, EntryKey, EntryKind, Event, LocalQueue, RequestId, busy};
use crate::{
    Error, ErrorKind, Loss, Result, Token, driver::util::shrink, lease::Lease, name,
    system::HashMap, telemetry,
};

/// The reply to a request that is granted.
pub(super) struct Grant {
    pub(super) request: RequestId,
    pub(super) entry: EntryKey,
    pub(super) token: Token,
    pub(super) lease: Arc<Lease>,
}

/// An entry that needs a task. Every method that changes a queue returns the new ones.
pub(super) struct NewEntry {
    pub(super) name: Arc<str>,
    pub(super) stored_name: Arc<str>,
    pub(super) key: EntryKey,
    pub(super) kind: EntryKind,
    pub(super) batch_delay: bool,
    pub(super) woken: Arc<Notify>,
}

pub(super) struct QueueTable {
    /// For the log.
    server: Arc<str>,
    max_waiters: usize,
    state: Mutex<State>,
    closing: SetOnce<()>,
    emptied: Notify,
}

#[derive(Default)]
struct State {
    names: HashMap<Arc<str>, Name>,
    grants: HashMap<RequestId, oneshot::Sender<Result<Grant>>>,
    confirmations: HashMap<RequestId, oneshot::Sender<Result<()>>>,
    /// How many placeholders are being removed.
    cleanups: usize,
    closed: Option<Error>,
}

struct Name {
    name: Arc<str>,
    stored_name: Arc<str>,
    queue: LocalQueue,
    tasks: BTreeMap<EntryKey, Task>,
}

/// The way to an entry's task.
#[derive(Default)]
struct Task {
    wake: Arc<Notify>,
    /// The entry's lease, once it is granted. Its guards' leases are children of it.
    lease: Option<Arc<Lease>>,
}

impl Name {
    fn new(name: Arc<str>) -> Self {
        let stored_name = name::escape(&name).into();
        Self { name, stored_name, queue: LocalQueue::default(), tasks: BTreeMap::new() }
    }

    fn lease(&self, key: EntryKey) -> Option<&Arc<Lease>> {
        self.tasks.get(&key)?.lease.as_ref()
    }

    /// Whether this client's own guards are enough to refuse a request, without asking the server.
    fn is_held_against(&self, kind: &EntryKind) -> bool {
        let is_held = |key| self.lease(key).is_some_and(|lease| lease.loss().is_none());
        self.queue.holders_in_the_way(kind.mode()).is_some_and(|keys| keys.into_iter().all(is_held))
    }
}

impl QueueTable {
    pub(super) fn new(server: Arc<str>, max_waiters: usize) -> Self {
        let (state, closing, emptied) = Default::default();
        Self { server, max_waiters, state, closing, emptied }
    }

    /// Adds a request, whose outcome goes to `reply`.
    pub(super) fn request(
        &self,
        name: &Arc<str>,
        request: RequestId,
        kind: EntryKind,
        may_wait: bool,
        reply: oneshot::Sender<Result<Grant>>,
    ) -> Result<Vec<NewEntry>> {
        let state = &mut *self.state.lock();
        if let Some(error) = &state.closed {
            return Err(error.clone());
        }
        if state.grants.len() >= self.max_waiters {
            let limit = self.max_waiters;
            let message = format!("{limit} requests already wait on this client (max_waiters)");
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        let known = state.names.entry(name.clone()).or_insert_with(|| Name::new(name.clone()));
        if !may_wait && known.is_held_against(&kind) {
            return Err(busy());
        }
        state.grants.insert(request, reply);
        Ok(self.apply(state, name, Event::Requested { request, kind, may_wait }))
    }

    /// Withdraws a request, which gets no reply after this. Also returns whether it was still
    /// waiting, rather than granted or about to be refused.
    pub(super) fn cancel(&self, name: &str, request: RequestId) -> (Vec<NewEntry>, bool) {
        let state = &mut *self.state.lock();
        state.grants.remove(&request);
        shrink(&mut state.grants);
        let was_waiting = state.names.get(name).is_some_and(|name| name.queue.is_waiting(request));
        (self.apply(state, name, Event::Cancelled(request)), was_waiting)
    }

    /// Takes back a grant whose guard has ended. `confirmation` hears the server's answer.
    ///
    /// Also returns whether the guard may have a placeholder, which the caller must then remove, and
    /// report with [`Self::cleaned_up`]. Deciding that under the mutex shows that no guard follows.
    pub(super) fn release(
        &self,
        name: &str,
        grant: &Grant,
        confirmation: Option<oneshot::Sender<Result<()>>>,
    ) -> (Vec<NewEntry>, bool) {
        let state = &mut *self.state.lock();
        let is_revoked = grant.lease.is_entry_revoked();
        state.cleanups += usize::from(is_revoked);
        let (request, entry, confirm) = (grant.request, grant.entry, confirmation.is_some());
        match confirmation {
            Some(sender) if state.names.contains_key(name) => {
                state.confirmations.insert(request, sender);
            }
            Some(sender) => drop(sender.send(Ok(()))),
            None => {}
        }
        (self.apply(state, name, Event::Released { request, entry, confirm }), is_revoked)
    }

    pub(super) fn cleaned_up(&self) {
        self.state.lock().cleanups -= 1;
        self.emptied.notify_one();
    }

    /// As [`Event::Granted`], with the lease that the entry's guards are to end with.
    pub(super) fn granted(
        &self,
        name: &str,
        entry: EntryKey,
        first_token: Token,
        lease: Arc<Lease>,
    ) -> Vec<NewEntry> {
        let state = &mut *self.state.lock();
        if let Some(task) = state.names.get_mut(name).and_then(|name| name.tasks.get_mut(&entry)) {
            task.lease = Some(lease);
        }
        self.apply(state, name, Event::Granted { entry, first_token })
    }

    pub(super) fn step(&self, name: &str, event: Event) -> Vec<NewEntry> {
        self.apply(&mut self.state.lock(), name, event)
    }

    pub(super) fn read<T>(&self, name: &str, read: impl FnOnce(&LocalQueue) -> T) -> Option<T> {
        self.state.lock().names.get(name).map(|name| read(&name.queue))
    }

    /// Ends every guard and fails every request, now and later. Returns the error that they get,
    /// which has the reason of the first call.
    pub(super) fn close(&self, reason: &str) -> Error {
        let state = &mut *self.state.lock();
        if let Some(error) = &state.closed {
            return error.clone();
        }
        let error = state.closed.insert(Error::new(ErrorKind::Closed, reason)).clone();
        let tasks = state.names.values().flat_map(|name| name.tasks.values());
        for lease in tasks.filter_map(|task| task.lease.as_ref()) {
            lease.end(Loss::Closed);
        }
        for name in state.names.keys().cloned().collect::<Vec<_>>() {
            self.apply(state, &name, Event::Closed(error.clone()));
        }
        let _ = self.closing.set(());
        error
    }

    /// Resolves with the error of [`Self::close`], once that has been called.
    pub(super) async fn closed(&self) -> Error {
        self.closing.wait().await;
        self.close("")
    }

    pub(super) fn is_empty(&self) -> bool {
        let state = self.state.lock();
        let has_callers = !state.grants.is_empty() || !state.confirmations.is_empty();
        state.names.is_empty() && !has_callers && state.cleanups == 0
    }

    /// After closing, waits until every entry has left.
    pub(super) async fn emptied(&self) {
        while !self.is_empty() {
            self.emptied.notified().await;
        }
    }

    /// Replies are sent under the mutex, so a request that is cancelled either finds its grant in
    /// its channel, or never gets one.
    fn apply(&self, state: &mut State, name: &str, event: Event) -> Vec<NewEntry> {
        let mut new_entries = Vec::new();
        let Some(known) = state.names.get_mut(name) else { return new_entries };
        if let Event::Left { entry, .. } = &event {
            known.tasks.remove(entry);
        }
        for action in known.queue.step(event, Instant::now()) {
            match action {
                Action::Start { entry: key, kind, batch_delay } => {
                    let woken = known.tasks.entry(key).or_default().wake.clone();
                    let (name, stored_name) = (known.name.clone(), known.stored_name.clone());
                    new_entries.push(NewEntry { name, stored_name, key, kind, batch_delay, woken });
                }
                Action::Wake(entry) => {
                    if let Some(task) = known.tasks.get(&entry) {
                        task.wake.notify_one();
                    }
                }
                Action::Grant { request, entry, token } => {
                    if let Some(Task { lease: Some(lease), .. }) = known.tasks.get(&entry) {
                        let grant = Grant { request, entry, token, lease: lease.child() };
                        reply(&mut state.grants, request, Ok(grant));
                    }
                }
                Action::Refuse { request, error } => reply(&mut state.grants, request, Err(error)),
                Action::Confirm { request, outcome } => {
                    reply(&mut state.confirmations, request, outcome);
                }
                Action::ReportLoss(loss) => telemetry::lost(&self.server, name, loss),
            }
        }
        if known.queue.is_unused() {
            state.names.remove(name);
            shrink(&mut state.names);
            if state.closed.is_some() {
                self.emptied.notify_one();
            }
        }
        new_entries
    }
}

fn reply<T>(senders: &mut HashMap<RequestId, oneshot::Sender<T>>, request: RequestId, value: T) {
    if let Some(sender) = senders.remove(&request) {
        let _ = sender.send(value);
    }
    shrink(senders);
}
