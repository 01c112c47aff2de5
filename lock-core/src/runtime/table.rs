//! A client's names, each with its state machine. This is where their actions are carried out.

use std::{mem, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, SetOnce, oneshot},
    time::Instant,
};

use super::telemetry;
use crate::{
    api::{Error, ErrorKind, Lease, Result, Token, name},
    proto::{
        Entry, EntryId,
        queue::{Action, EntryKind, Event, Leftover, LocalQueue, RequestId},
    },
    system::{HashMap, shrink},
};

/// The reply to a request that is granted.
pub(super) struct Grant {
    pub(super) request: RequestId,
    pub(super) entry: EntryId,
    pub(super) token: Token,
    pub(super) lease: Arc<Lease>,
}

/// Work for the client's own thread.
pub(super) enum Job {
    /// Start the task of a name. The other two are its escaped name, and what wakes it.
    Start(Arc<str>, Arc<str>, Arc<Notify>),
    Wake(Arc<Notify>),
    /// With the escaped name and the sequence. [`Table::leftover_removed`] must follow.
    Remove(Leftover, Arc<str>, u64),
}

pub(super) struct Table {
    /// For the log.
    server: Arc<str>,
    max_waiters: usize,
    state: Mutex<State>,
    has_jobs: Notify,
    closing: SetOnce<()>,
    emptied: Notify,
}

#[derive(Default)]
struct State {
    names: HashMap<Arc<str>, (LocalQueue, Arc<Notify>)>,
    grants: HashMap<RequestId, oneshot::Sender<Result<Grant>>>,
    confirmations: HashMap<RequestId, oneshot::Sender<Result<()>>>,
    jobs: Vec<Job>,
    /// The names that are in use, and the leftovers that are being removed.
    unfinished: usize,
    /// The last refusal to remove an entry, and when it was.
    refused_leave: Option<(Error, Instant)>,
    closed: Option<Error>,
}

impl Table {
    pub(super) fn new(server: Arc<str>, max_waiters: usize) -> Self {
        let (state, has_jobs, closing, emptied) = Default::default();
        Self { server, max_waiters, state, has_jobs, closing, emptied }
    }

    /// Adds a request, and returns where its outcome will arrive.
    pub(super) fn request(
        &self,
        name: &Arc<str>,
        request: RequestId,
        kind: EntryKind,
        may_wait: bool,
    ) -> Result<oneshot::Receiver<Result<Grant>>> {
        self.with_state(|state| {
            if let Some(error) = &state.closed {
                return Err(error.clone());
            }
            if state.grants.len() >= self.max_waiters {
                let limit = self.max_waiters;
                let message = format!("{limit} requests already wait on this client (max_waiters)");
                return Err(Error::new(ErrorKind::Overloaded, message));
            }
            let (sender, reply) = oneshot::channel();
            state.grants.insert(request, sender);
            state.names.entry(name.clone()).or_insert_with(|| {
                let (escaped, wake) =
                    (Arc::<str>::from(name::escape(name)), Arc::<Notify>::default());
                state.jobs.push(Job::Start(name.clone(), escaped.clone(), wake.clone()));
                (LocalQueue::new(escaped, Instant::now()), wake)
            });
            self.step_and_wake(state, name, Event::Requested { request, kind, may_wait });
            Ok(reply)
        })
    }

    /// Withdraws a request, which gets no reply after this. Returns whether it was still waiting,
    /// rather than granted or about to be refused.
    pub(super) fn cancel(&self, name: &str, request: RequestId) -> bool {
        self.with_state(|state| {
            state.grants.remove(&request);
            shrink(&mut state.grants);
            let was_waiting =
                state.names.get(name).is_some_and(|(queue, _)| queue.is_waiting(request));
            self.step_and_wake(state, name, Event::Cancelled(request));
            was_waiting
        })
    }

    /// Takes back a grant whose guard has ended. `confirmation` hears the server's answer.
    pub(super) fn release(
        &self,
        name: &str,
        grant: &Grant,
        confirmation: Option<oneshot::Sender<Result<()>>>,
    ) {
        let (request, entry, confirm) = (grant.request, grant.entry, confirmation.is_some());
        self.with_state(|state| {
            // The placeholder of a forced release stays until now, when no guard of the entry is in use.
            if grant.lease.is_entry_revoked() {
                self.step_and_wake(state, name, Event::Lost(entry));
                let escaped = name::escape(name).into();
                state.jobs.push(Job::Remove(
                    Leftover::Placeholder,
                    escaped,
                    grant.token.sequence(),
                ));
                state.unfinished += 1;
            }
            match confirmation {
                Some(sender) if state.names.contains_key(name) => {
                    state.confirmations.insert(request, sender);
                }
                Some(sender) => drop(sender.send(Ok(()))),
                None => {}
            }
            self.step_and_wake(state, name, Event::Released { request, entry, confirm });
        });
    }

    /// Gives the name's state machine an event, from outside its task.
    pub(super) fn send(&self, name: &str, event: Event) {
        self.with_state(|state| self.step_and_wake(state, name, event));
    }

    /// Reads or changes the name's state machine, and does not wake its task.
    pub(super) fn with_queue<T>(
        &self,
        name: &str,
        f: impl FnOnce(&mut LocalQueue) -> T,
    ) -> Option<T> {
        self.with_state(|state| self.change(state, name, f))
    }

    /// Forgets the name if nothing is left to do for it. Its task must then end.
    pub(super) fn remove_if_finished(&self, name: &str) -> bool {
        let names = &mut self.state.lock().names;
        let is_finished = names.get(name).is_none_or(|(queue, _)| queue.is_finished());
        if is_finished {
            names.remove(name);
            shrink(names);
        }
        is_finished
    }

    /// The entries of all names, for a renewal.
    pub(super) fn live_entries(&self) -> Vec<Entry> {
        self.state.lock().names.values().flat_map(|(queue, _)| queue.live_entries()).collect()
    }

    /// Waits for jobs, and takes them.
    pub(super) async fn next_jobs(&self) -> Vec<Job> {
        self.has_jobs.notified().await;
        mem::take(&mut self.state.lock().jobs)
    }

    pub(super) fn leftover_removed(&self) {
        self.with_state(|state| state.unfinished -= 1);
    }

    /// Ends every guard and fails every request, now and later. Returns the error that they get,
    /// which has the reason of the first call.
    pub(super) fn close(&self, reason: &str) -> Error {
        self.with_state(|state| {
            if let Some(error) = &state.closed {
                return error.clone();
            }
            let error = state.closed.insert(Error::new(ErrorKind::Closed, reason)).clone();
            for name in state.names.keys().cloned().collect::<Vec<_>>() {
                self.step_and_wake(state, &name, Event::Closed(error.clone()));
            }
            let _ = self.closing.set(());
            error
        })
    }

    /// Resolves with the error of [`Self::close`], once that has been called.
    pub(super) async fn closed(&self) -> Error {
        self.closing.wait().await;
        self.close("")
    }

    pub(super) fn is_empty(&self) -> bool {
        let state = self.state.lock();
        state.unfinished == 0 && state.grants.is_empty() && state.confirmations.is_empty()
    }

    /// After closing, waits until every entry has left.
    pub(super) async fn emptied(&self) {
        while !self.is_empty() {
            self.emptied.notified().await;
        }
    }

    pub(super) fn refused_leave(&self) -> Option<(Error, Instant)> {
        self.state.lock().refused_leave.clone()
    }

    /// Runs `f` under the mutex, and then wakes those who wait for what it has done.
    fn with_state<T>(&self, f: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let had_jobs = !state.jobs.is_empty();
        let output = f(&mut state);
        let has_first_job = !had_jobs && !state.jobs.is_empty();
        let is_emptied = state.closed.is_some() && state.unfinished == 0;
        drop(state);
        if has_first_job {
            self.has_jobs.notify_one();
        }
        if is_emptied {
            self.emptied.notify_one();
        }
        output
    }

    fn step_and_wake(&self, state: &mut State, name: &str, event: Event) {
        let is_rescheduled = self.change(state, name, |queue| {
            let before = queue.next_send();
            queue.step(event, Instant::now());
            queue.next_send() != before
        });
        if let (Some(true), Some((_, wake))) = (is_rescheduled, state.names.get(name)) {
            state.jobs.push(Job::Wake(wake.clone()));
        }
    }

    /// Replies are sent under the mutex, so a request that is cancelled either finds its grant in
    /// its channel, or never gets one.
    fn change<T>(
        &self,
        state: &mut State,
        name: &str,
        f: impl FnOnce(&mut LocalQueue) -> T,
    ) -> Option<T> {
        let (queue, _) = state.names.get_mut(name)?;
        state.unfinished -= usize::from(queue.is_in_use());
        let output = f(queue);
        state.unfinished += usize::from(queue.is_in_use());
        for action in queue.take_actions() {
            match action {
                Action::Grant { request, entry, token, lease } => {
                    reply(&mut state.grants, request, Ok(Grant { request, entry, token, lease }));
                }
                Action::Refuse { request, error } => reply(&mut state.grants, request, Err(error)),
                Action::Confirm { request, outcome } => {
                    reply(&mut state.confirmations, request, outcome)
                }
                Action::Remove(leftover, sequence) => {
                    state.jobs.push(Job::Remove(leftover, name::escape(name).into(), sequence));
                    state.unfinished += 1;
                }
                Action::ReportLoss(loss) => telemetry::lost(&self.server, name, loss),
                Action::ReportRefusedLeave(error) => {
                    state.refused_leave = Some((error, Instant::now()))
                }
            }
        }
        Some(output)
    }
}

fn reply<T>(senders: &mut HashMap<RequestId, oneshot::Sender<T>>, request: RequestId, value: T) {
    if let Some(sender) = senders.remove(&request) {
        let _ = sender.send(value);
    }
    shrink(senders);
}
