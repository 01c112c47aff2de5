//! The task of one name. It carries operations from the name's state machine to the driver, and the
//! answers back. It outlives the callers, which is what makes every request cancel-safe.

use std::{future::pending, panic::AssertUnwindSafe, pin::pin, sync::Arc};

use futures_util::FutureExt;
use tokio::{
    sync::Notify,
    task::coop::consume_budget,
    time::{Instant, sleep_until},
};

use super::{
    admin::remove_leftover, client::panic_reason, session::OpenSession,
    session_manager::SessionManager, table::Job,
};
use crate::{
    backend::Queue,
    net::spawn,
    proto::{
        EntryStatus, Outcome,
        queue::{Event, LocalQueue},
    },
};

/// Starts and wakes the names' tasks, for ever.
///
/// Callers could do that themselves, but from another thread each spawn or wake-up is a system call.
/// This way a burst costs one, and its names reach the driver together.
pub(super) async fn run_jobs(sessions: Arc<SessionManager>) {
    loop {
        for job in sessions.table.next_jobs().await {
            match job {
                Job::Start(name, escaped, woken) => {
                    spawn(NameTask { sessions: sessions.clone(), name, escaped, woken }.run());
                }
                Job::Wake(woken) => woken.notify_one(),
                Job::Remove(leftover, name, sequence) => {
                    spawn(remove_leftover(sessions.clone(), leftover, name, sequence));
                }
            }
            // A burst of new names must not delay a renewal.
            consume_budget().await;
        }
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
                () = open.info.lease.enforced() => self.step(Event::SessionEnded),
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
            self.send_batch(open, &mut *handle).await;
        }
    }

    /// Sends the operations that are due, if any.
    async fn send_batch(&self, open: &OpenSession, handle: &mut dyn Queue) {
        let next_send = self.with_queue(|queue| queue.next_send()).flatten();
        if next_send.is_none_or(|at| at > Instant::now()) {
            return;
        }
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
