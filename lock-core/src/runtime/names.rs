//! A client's names. Each has a state machine in the [`Table`], and a [`NameTask`] that carries its
//! operations to the driver and the answers back.
//!
//! The task outlives the callers, which is what makes every request cancel-safe.

use std::{future::pending, mem, panic::AssertUnwindSafe, pin::pin, sync::Arc};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, SetOnce, oneshot},
    task::coop::consume_budget,
    time::{Instant, sleep_until},
};

use super::{
    admin::remove_leftover, client::panic_reason, session::OpenSession,
    session_manager::SessionManager, telemetry,
};
use crate::{
    api::{Error, ErrorKind, Lease, Result, Token, name},
    backend::Queue,
    net::spawn,
    proto::{
        Entry, EntryId, EntryStatus, Outcome,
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

/// Work for [`run_jobs`].
enum Job {
    Start { name: Arc<str>, escaped: Arc<str>, woken: Arc<Notify> },
    Wake(Arc<Notify>),
    Remove { leftover: Leftover, escaped: Arc<str>, sequence: u64 },
}

impl Job {
    fn remove(leftover: Leftover, name: &str, sequence: u64) -> Self {
        Self::Remove { leftover, escaped: name::escape(name).into(), sequence }
    }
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
            let event = Event::Requested { request, kind, may_wait };
            if state.names.contains_key(name) {
                self.step_and_wake(state, name, event);
                return Ok(reply);
            }
            let (now, escaped) = (Instant::now(), Arc::<str>::from(name::escape(name)));
            let woken = Arc::<Notify>::default();
            state
                .names
                .insert(name.clone(), (LocalQueue::new(escaped.clone(), now), woken.clone()));
            state.jobs.push(Job::Start { name: name.clone(), escaped, woken });
            self.change(state, name, |queue| queue.step(event, now));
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
                state.jobs.push(Job::remove(Leftover::Placeholder, name, grant.token.sequence()));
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
    fn remove_if_finished(&self, name: &str) -> bool {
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

    /// Gives the state machine an event, and wakes its task if that changes when a batch is due.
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

    /// Runs `f` on the name's state machine, and carries out the actions that result.
    ///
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
                    state.jobs.push(Job::remove(leftover, name, sequence));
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

/// Starts and wakes the names' tasks, for ever.
///
/// Callers could do that themselves, but from another thread each spawn or wake-up is a system call.
/// This way a burst costs one, and its names reach the driver together.
pub(super) async fn run_jobs(sessions: Arc<SessionManager>) {
    let mut jobs = Vec::new();
    loop {
        sessions.table.has_jobs.notified().await;
        mem::swap(&mut jobs, &mut sessions.table.state.lock().jobs);
        for job in jobs.drain(..) {
            let sessions = sessions.clone();
            match job {
                Job::Start { name, escaped, woken } => {
                    spawn(NameTask { sessions, name, escaped, woken }.run());
                }
                Job::Wake(woken) => woken.notify_one(),
                Job::Remove { leftover, escaped, sequence } => spawn(async move {
                    remove_leftover(&sessions, leftover, escaped, sequence).await;
                    sessions.table.with_state(|state| state.unfinished -= 1);
                }),
            }
            // A burst of new names must not delay a renewal.
            consume_budget().await;
        }
        jobs.shrink_to(16);
    }
}

struct NameTask {
    sessions: Arc<SessionManager>,
    name: Arc<str>,
    escaped: Arc<str>,
    /// Notified when a caller has changed the time of the next batch.
    woken: Arc<Notify>,
}

impl NameTask {
    /// Serves the name on one session after another. When a session's lease ends, so do its entries.
    async fn run(self) {
        while !self.sessions.table.remove_if_finished(&self.name) {
            let open = match self.unless_finished(self.sessions.alive()).await {
                Some(Ok(open)) => open,
                Some(Err(error)) => {
                    self.step(Event::NoSession(error));
                    continue;
                }
                None => continue,
            };
            tokio::select! {
                biased;
                () = open.info.lease.root_ended() => self.step(Event::SessionEnded),
                served = AssertUnwindSafe(self.serve(&open)).catch_unwind() => {
                    if let Err(panic) = served {
                        self.sessions.table.close(&panic_reason(&*panic));
                        self.step(Event::SessionEnded);
                    }
                }
            }
        }
    }

    /// Keeps the server and the state machine in step, until nothing is left to do.
    async fn serve(&self, open: &OpenSession) {
        let mut handle = open.session.clone().queue(self.escaped.clone());
        // A burst of new names goes to the server a few at a time. Otherwise every renewal would have
        // to cover them all, and releases would wait until the last had joined.
        let limits = open.limits(&self.escaped);
        let Some(admission) = self.unless_finished(limits.admission.acquire()).await else {
            return;
        };
        self.send_batch(open, &mut *handle).await;
        drop(admission);
        loop {
            let read =
                |queue: &mut LocalQueue| (queue.next_send(), queue.waiting(), queue.is_finished());
            let Some((next_send, waiting, is_finished)) = self.with_queue(read) else { return };
            let news = async {
                if !waiting.is_empty() {
                    return Some(handle.changes(&waiting).await);
                }
                handle.idle().await;
                if is_finished { None } else { pending().await }
            };
            // The driver's news comes first, so that a stream of batches cannot hide a grant.
            tokio::select! {
                biased;
                change = news => match change {
                    Some(change) => self.step(Event::Changed(change)),
                    None => return,
                },
                () = until(next_send) => {}
                () = self.woken.notified() => {}
            }
            let next_send = self.with_queue(|queue| queue.next_send()).flatten();
            if next_send.is_some_and(|at| at <= Instant::now()) {
                self.send_batch(open, &mut *handle).await;
            }
        }
    }

    /// Sends the operations that are due, if any.
    async fn send_batch(&self, open: &OpenSession, handle: &mut dyn Queue) {
        let limits = open.limits(&self.escaped);
        let mut permit = limits.in_flight.acquire().await;
        let limit = 1 + limits.in_flight.available();
        let ops = self.with_queue(|queue| queue.next_batch(&open.info, limit, Instant::now()));
        let Some(ops) = ops.filter(|ops| !ops.is_empty()) else { return };
        permit.add(ops.len() - 1);
        let outcomes = handle.apply(&ops).await;
        for outcome in &outcomes {
            self.sessions.observe(open, outcome);
            if let Ok(Outcome::Joined(_, status) | Outcome::Status(status)) = outcome
                && let EntryStatus::Paused(pause) = status
            {
                self.sessions.note_pause(pause);
            }
        }
        self.step(Event::Answered(ops, outcomes));
    }

    /// Awaits `future`, unless the name's requests all go first.
    async fn unless_finished<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let mut future = pin!(future);
        loop {
            tokio::select! {
                biased;
                output = &mut future => return Some(output),
                () = self.woken.notified() => {}
            }
            if self.with_queue(|queue| queue.is_finished())? {
                return None;
            }
        }
    }

    fn step(&self, event: Event) {
        self.with_queue(|queue| queue.step(event, Instant::now()));
    }

    fn with_queue<T>(&self, f: impl FnOnce(&mut LocalQueue) -> T) -> Option<T> {
        self.sessions.table.with_queue(&self.name, f)
    }
}

/// Tokio's timer would round an instant that has just passed up to the next millisecond.
async fn until(instant: Option<Instant>) {
    match instant {
        Some(instant) if instant <= Instant::now() => {}
        Some(instant) => Box::pin(sleep_until(instant)).await,
        None => pending().await,
    }
}
