//! The task that takes one entry from join to leave. It outlives the callers, which is what makes
//! every request cancel-safe.

use std::{any::Any, fmt::Write, panic::AssertUnwindSafe, pin::pin, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, pending},
};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until, timeout},
};

use super::{
    cleanup::{self, Leftover},
    queue::{Amendment, EntryKind, Event, NextStep, Solo},
    queue_table::{Grant, NewEntry, QueueTable},
    record::Record,
    session::{CallLimits, OpenSession},
    session_manager::SessionManager,
    window::Room,
};
use crate::{
    Error, ErrorKind, Loss, Result, Token,
    driver::{
        entry::{Entry, Place, Standing, Wake},
        session::cannot_keep,
        timing::Backoff,
        util::executor::Executor,
    },
    name,
    system::wall_clock,
};

/// How long a new fair entry waits for more requests, if an earlier one is still blocked.
const BATCH_DELAY: Duration = Duration::from_millis(1);
/// A record has the time at which it was written. After a wait longer than this, that is too far
/// from the grant, and the record is written again.
const LONG_WAIT: Duration = Duration::from_millis(50);
/// A hold shorter than this is not worth that write.
const BRIEF_HOLD: Duration = Duration::from_millis(5);

/// Starts entry tasks, and gives them what they work with.
pub(super) struct EntryTasks {
    pub(super) queues: Arc<QueueTable>,
    pub(super) sessions: Arc<SessionManager>,
    pub(super) executor: Executor,
    /// This process, for the records.
    pub(super) client: Arc<str>,
}

impl EntryTasks {
    pub(super) fn start(self: &Arc<Self>, entries: Vec<NewEntry>) {
        for new in entries {
            self.executor.spawn_in_backlog(EntryTask { tasks: self.clone(), new }.run());
        }
    }

    /// Takes back a grant whose guard has ended. After a forced release, that frees the name.
    pub(super) fn release(
        self: &Arc<Self>,
        name: &str,
        grant: &Grant,
        confirmation: Option<oneshot::Sender<Result<()>>>,
    ) {
        let (new_entries, is_revoked) = self.queues.release(name, grant, confirmation);
        self.start(new_entries);
        if is_revoked {
            let (tasks, name, sequence) =
                (self.clone(), name::escape(name), grant.token.sequence());
            self.executor.spawn_in_backlog(async move {
                tasks.remove_placeholder(&name, sequence).await;
                tasks.queues.cleaned_up();
            });
        }
    }

    /// After a TTL it has gone by itself.
    async fn remove_placeholder(&self, stored_name: &str, sequence: u64) {
        let ttl = self.sessions.ttl();
        let remove =
            cleanup::remove(&self.sessions, (stored_name, sequence), Leftover::Placeholder, ttl);
        let _ = Box::pin(timeout(ttl, remove)).await;
    }
}

/// The reason for closing a client whose driver has panicked. Its state is unknown after that.
pub(super) fn panic_reason(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    format!("the client was closed because its driver panicked: {text}")
}

struct EntryTask {
    tasks: Arc<EntryTasks>,
    new: NewEntry,
}

impl EntryTask {
    async fn run(self) {
        let outcome = match AssertUnwindSafe(self.join_and_leave()).catch_unwind().await {
            Ok(outcome) => outcome,
            Err(panic) => Err(self.tasks.queues.close(&panic_reason(&*panic))),
        };
        self.tell(Event::Left { entry: self.new.key, outcome });
    }

    async fn join_and_leave(&self) -> Result<()> {
        if self.new.batch_delay {
            let _ = timeout(BATCH_DELAY, self.new.woken.notified()).await;
        }
        let Some(open) = self.session().await else { return Ok(()) };
        let limits = open.limits(&self.new.stored_name);
        let Some(admitted) = self.while_wanted(limits.admission.enter()).await else {
            return Ok(());
        };
        self.tell(Event::Sending(self.new.key));
        let Some(first_record) = self.amendment() else { return Ok(()) };

        let keep_for = self.solo().and_then(|solo| solo.keep_for);
        let entry = open.add_entry(self.new.stored_name.clone(), self.new.kind.mode(), keep_for);
        let on_server = OnServer { task: self, open: &open, limits: &limits, entry: &entry };
        let loss = tokio::select! {
            biased;
            loss = entry.lease().enforce() => {
                // A join may have been cut short just now.
                if entry.place().is_none() {
                    entry.set_in_doubt();
                }
                loss
            }
            loss = on_server.serve(admitted, first_record) => loss,
        };
        // The guard ends before the entry leaves, and so before anyone else can be granted.
        entry.lease().end(loss);
        // A guard that is released from here on removes the placeholder itself.
        let is_guard_out = loss == Loss::Revoked
            && self.amendment().is_some_and(|amendment| amendment.held_since.is_some());
        self.tell(Event::Ended { entry: self.new.key, loss });
        let outcome = tokio::select! {
            biased;
            () = open.lease.enforced() => Err(Error::unavailable("the session ended; the entry expires with it")),
            outcome = on_server.leave() => outcome,
        };
        open.remove_entry(&entry);
        let Some(Place { sequence, .. }) = entry.place() else { return outcome };
        let (name, ttl, is_alive) = (&*self.new.stored_name, open.ttl, open.is_alive());
        // The next session may not be able to start while this one is still around.
        drop(open);
        let has_vanished = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Lost);
        if keep_for.is_some() && !entry.is_kept() && !is_alive {
            Box::pin(cleanup::remove(&self.tasks.sessions, (name, sequence), Leftover::Keep, ttl))
                .await;
        } else if has_vanished && !is_guard_out {
            self.tasks.remove_placeholder(name, sequence).await;
        }
        outcome
    }

    /// Waits for a session. If there is none that can serve the entry, its requests fail.
    async fn session(&self) -> Option<Arc<OpenSession>> {
        let is_kept = self.solo().is_some_and(|solo| solo.keep_for.is_some());
        let error = match self.while_wanted(self.tasks.sessions.alive()).await? {
            Ok(open) if is_kept && !open.session.can_keep() => cannot_keep(),
            Ok(open) => return Some(open),
            Err(error) => error,
        };
        self.tell(Event::Failed { entry: self.new.key, error });
        None
    }

    /// Awaits `future`, unless the entry's requests all go first.
    async fn while_wanted<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let mut future = pin!(future);
        loop {
            tokio::select! {
                biased;
                output = &mut future => return Some(output),
                () = self.new.woken.notified() => {}
            }
            if self.next_step() == NextStep::Leave {
                return None;
            }
        }
    }

    fn solo(&self) -> Option<&Solo> {
        if let EntryKind::Solo(solo) = &self.new.kind { Some(solo) } else { None }
    }

    fn record(&self, amendment: Amendment, ttl: Duration) -> String {
        let metadata = self.solo().and_then(|solo| solo.metadata.as_deref());
        let age = amendment.held_since.map_or(Duration::ZERO, |since| since.elapsed());
        let since = wall_clock().checked_sub(age);
        let (progress, client, ttl) = (amendment.progress, &*self.tasks.client, Some(ttl));
        let mut text = String::with_capacity(96);
        let _ = write!(
            text,
            "{}",
            Record { progress, client, since, ttl, is_revoked: false, metadata }
        );
        text
    }

    fn next_step(&self) -> NextStep {
        let step = self.tasks.queues.read(&self.new.name, |queue| queue.next_step(self.new.key));
        step.unwrap_or(NextStep::Leave)
    }

    fn amendment(&self) -> Option<Amendment> {
        self.tasks.queues.read(&self.new.name, |queue| queue.amendment(self.new.key))?
    }

    fn tell(&self, event: Event) {
        self.tasks.start(self.tasks.queues.step(&self.new.name, event));
    }
}

/// What the task knows of its entry on the server.
enum Known {
    /// The entry has yet to join, or must be checked.
    Unchecked,
    Blocked(BoxFuture<'static, Wake>),
    /// The entry holds the lock. At `amend_at`, its record is to get the time of the grant.
    Granted {
        amend_at: Option<Instant>,
    },
    Gone,
}

/// A task whose entry belongs to a session.
struct OnServer<'a> {
    task: &'a EntryTask,
    open: &'a OpenSession,
    limits: &'a CallLimits,
    entry: &'a Entry,
}

impl OnServer<'_> {
    /// Keeps the server and the local queue in step, until the entry is unwanted or gone.
    async fn serve(&self, admitted: Room<'_>, first_record: Amendment) -> Loss {
        let mut admitted = Some(admitted);
        let (sent, mut backoff) = (Instant::now(), Backoff::new(self.open.ttl));
        let mut known = Known::Unchecked;
        loop {
            let standing = match (self.task.next_step(), self.entry.place(), &known) {
                (_, _, Known::Gone) => return Loss::Revoked,
                (NextStep::Leave, ..) => return Loss::Released,
                (_, None, _) => self.join(first_record).await.map(Some),
                (_, Some(place), Known::Unchecked) => self.check(place).await.map(Some),
                (NextStep::Amend(amendment), Some(place), _) => {
                    self.amend(place, amendment, &mut known).await
                }
                (NextStep::Wait, Some(place), _) => self.wait(place, &mut known).await,
            };
            // A slow answer to the first call is no wait: a second write would be just as slow.
            let is_first_call = admitted.take().is_some();
            let waited = if is_first_call { Duration::ZERO } else { sent.elapsed() };
            let outcome = match standing {
                Ok(Some(standing)) => self.learn(standing, waited, &mut known).await,
                other => other.map(drop),
            };
            match outcome {
                Ok(()) => backoff = Backoff::new(self.open.ttl),
                Err(error) => self.recover(error, &mut backoff).await,
            }
        }
    }

    async fn join(&self, first_record: Amendment) -> Result<Standing> {
        let record = self.task.record(first_record, self.open.ttl);
        let joined = self.call(self.open.session.join(self.entry, &record)).await;
        let (place, standing) = joined.inspect_err(|_| self.entry.set_in_doubt())?;
        self.entry.set_place(place);
        Ok(standing)
    }

    async fn check(&self, place: Place) -> Result<Standing> {
        self.call(self.open.session.check(self.entry, place)).await
    }

    async fn amend(
        &self,
        place: Place,
        amendment: Amendment,
        known: &mut Known,
    ) -> Result<Option<Standing>> {
        let record = self.task.record(amendment, self.open.ttl);
        let standing = match self.call(self.open.session.amend(self.entry, place, &record)).await {
            Ok(true) => None,
            Ok(false) => Some(Standing::Gone),
            // A full server takes no writes, but can still show that the entry exists.
            Err(error) if error.kind() == ErrorKind::Overloaded => {
                *known = Known::Unchecked;
                Some(self.check(place).await?)
            }
            Err(error) => return Err(error),
        };
        if !matches!(standing, Some(Standing::Gone)) {
            self.task.tell(Event::Amended { entry: self.task.new.key, amendment });
        }
        Ok(standing)
    }

    /// Waits for news from the local queue or the server.
    async fn wait(&self, place: Place, known: &mut Known) -> Result<Option<Standing>> {
        let news = async {
            match known {
                Known::Blocked(woken) => Some(woken.await),
                Known::Granted { amend_at: Some(at) } => {
                    Box::pin(sleep_until(*at)).map(|()| None).await
                }
                _ => pending().await,
            }
        };
        let wake = tokio::select! {
            biased;
            wake = news => wake,
            () = self.task.new.woken.notified() => return Ok(None),
        };
        let Some(wake) = wake else {
            *known = Known::Granted { amend_at: None };
            let Some(amendment) = self.task.amendment() else { return Ok(None) };
            return Box::pin(self.amend(place, amendment, known)).await;
        };
        *known = Known::Unchecked;
        Ok((wake == Wake::Granted).then_some(Standing::Granted))
    }

    /// Passes on what the server said of an entry that has `waited` for it.
    async fn learn(&self, standing: Standing, waited: Duration, known: &mut Known) -> Result<()> {
        *known = match standing {
            Standing::Gone => Known::Gone,
            Standing::Blocked(woken) => {
                self.task.tell(Event::Blocked(self.task.new.key));
                Known::Blocked(woken)
            }
            Standing::Paused(pause) => {
                let look_again = sleep_until(self.task.tasks.sessions.note_pause(&pause));
                Known::Blocked(look_again.map(|()| Wake::Check).boxed())
            }
            Standing::Granted if self.entry.is_granted() => Known::Granted { amend_at: None },
            Standing::Granted if self.entry.keep_for().is_some() => Box::pin(self.keep()).await?,
            Standing::Granted => {
                self.grant()?;
                let amend_at = (waited > LONG_WAIT).then(|| Instant::now() + BRIEF_HOLD);
                Known::Granted { amend_at }
            }
        };
        Ok(())
    }

    /// Makes the hold outlive the session, and only then gives out its guard.
    async fn keep(&self) -> Result<Known> {
        let (Some(place), Some(amendment)) = (self.entry.place(), self.task.amendment()) else {
            return Ok(Known::Unchecked);
        };
        let record = self.task.record(amendment, self.open.ttl);
        if !self.call(self.open.session.keep(self.entry, place, &record)).await? {
            return Ok(Known::Gone);
        }
        self.grant()?;
        Ok(Known::Granted { amend_at: None })
    }

    fn grant(&self) -> Result<()> {
        let token = self.entry.place().and_then(|place| Token::first_of(place.sequence));
        let token = token.ok_or_else(|| {
            Error::new(ErrorKind::Other, "the server's sequence is too large for a token")
        })?;
        let (EntryTask { tasks, new }, lease) = (self.task, self.entry.lease());
        if let Some(max_hold) = self.task.solo().and_then(|solo| solo.max_hold) {
            lease.cap(max_hold);
        }
        self.entry.set_granted();
        tasks.start(tasks.queues.granted(&new.name, new.key, token, lease.clone()));
        Ok(())
    }

    /// Pauses before the next attempt. An error that no attempt will cure fails the entry's waiting
    /// requests first; a holder keeps its lock whatever goes wrong with those behind it.
    async fn recover(&self, error: Error, backoff: &mut Backoff) {
        if !error.is_transient() {
            self.task.tell(Event::Failed { entry: self.task.new.key, error });
            if self.task.next_step() == NextStep::Leave {
                return;
            }
        }
        backoff.pause().await;
    }

    async fn leave(&self) -> Result<()> {
        if self.entry.place().is_none() && !self.entry.in_doubt() {
            return Ok(());
        }
        let mut backoff = Backoff::new(self.open.ttl);
        let mut may_have_left = false;
        loop {
            match self.call(self.open.session.leave(self.entry)).await {
                Ok(removed) if removed || may_have_left => return Ok(()),
                Ok(_) => return Err(Loss::Revoked.error(&self.task.new.name)),
                Err(error) if error.is_transient() => may_have_left = true,
                Err(error) => {
                    if self.entry.place().is_some() {
                        self.task.tasks.sessions.note_refused_leave(&error);
                    }
                    return Err(error);
                }
            }
            backoff.pause().await;
        }
    }

    async fn call<T>(&self, call: BoxFuture<'_, Result<T>>) -> Result<T> {
        let _room = self.limits.in_flight.enter().await;
        self.task.tasks.sessions.observe(self.open, call.await)
    }
}
