//! Looking at locks, and changing other holders' entries.

use std::{
    iter,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::{sleep, timeout};

use super::{
    client::{Client, Engine, RUNTIME_GONE},
    names::Table,
    session::OpenSession,
    session_manager::SessionManager,
    steps::{allow_steps, end_steps, is_kept},
};
use crate::{
    api::{
        Error, ErrorKind, FOREVER, Holder, LockAdmin, Mode, Result, Status, Token, Waiter, name,
        validate_keep,
    },
    backend::Queue,
    config::Settings,
    net::AbortOnDrop,
    proto::{Op, Outcome, Record, Stored, queue::Leftover, rule},
    system::wall_clock,
};

/// The pause of a watcher that was woken for nothing, such as by a waiter who joined.
const WATCH_PAUSE: Duration = Duration::from_millis(20);

#[async_trait]
impl LockAdmin for Engine {
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let stored_prefix = name::escape_prefix(prefix);
        let list = move |open: Arc<OpenSession>| {
            let prefix = stored_prefix.clone();
            async move { open.session.names(&prefix).await }
        };
        let stored = self.0.call(list).await;
        let stored =
            stored.map_err(|error| error.context(format!("cannot list {}", self.0.server)))?;
        let mut names: Vec<String> =
            stored.iter().filter_map(|name| name::unescape(name)).collect();
        names.retain(|name| name.starts_with(prefix));
        names.sort();
        names.dedup();
        Ok(names)
    }

    async fn force_release(&self, name: &str, token: Token) -> Result<bool> {
        self.0.check_writable()?;
        let no_further_steps = match is_kept(self, name, token).await? {
            true => end_steps(self, name, token).await?,
            false => None,
        };
        let was_held = self.0.revoke(name, token).await?;
        allow_steps(no_further_steps).await;
        Ok(was_held)
    }

    async fn extend(&self, name: &str, token: Token, keep_for: Duration) -> Result<bool> {
        validate_keep(name, keep_for)?;
        self.0.check_writable()?;
        self.0.sessions.check_can_keep()?;
        let extend = move |mut handle: Handle| async move {
            while let Some(holder) = handle.find_holder(token).await?
                && holder.keep_left.is_some()
                && !is_placeholder(&holder)
            {
                if handle.change(Op::Extend(holder, keep_for)).await? {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        self.0.ask(name, extend).await
    }

    async fn close(&self) -> Result<()> {
        self.0.close().await
    }
}

impl Engine {
    /// See [`Session::missing_rights`](crate::driver::Session::missing_rights).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn missing_rights(&self) -> Result<Vec<String>> {
        self.0.call(async |open: Arc<OpenSession>| open.session.missing_rights().await).await
    }
}

impl Client {
    pub(super) async fn inspect(&self, name: &str) -> Result<Status> {
        let queue = self.ask(name, async |mut handle| handle.read(Op::Read).await).await?;
        Ok(status_of(&queue, name, &self.table))
    }

    pub(super) async fn next_status(&self, name: &str, seen: Option<&Status>) -> Result<Status> {
        name::validate(name)?;
        let watcher = (self.table.clone(), Arc::<str>::from(name), seen.cloned());
        let watch = move |open: Arc<OpenSession>| {
            let (table, name, seen) = watcher.clone();
            async move {
                let mut handle = Handle::new(open, name::escape(&name).into());
                let (op, mut pause) =
                    (if seen.is_some() { Op::Watch } else { Op::Read }, Duration::ZERO);
                loop {
                    let status = status_of(&handle.read(op.clone()).await?, &name, &table);
                    if seen.as_ref().is_none_or(|seen| !status.has_same_holders(seen)) {
                        return Ok(status);
                    }
                    sleep(pause).await;
                    handle.queue.changes(&[]).await;
                    pause = WATCH_PAUSE;
                }
            }
        };
        self.call_until_answered(watch).await.map_err(|error| self.about(name, error))
    }

    async fn revoke(&self, name: &str, token: Token) -> Result<bool> {
        // An attempt that went unanswered may be why the next one finds no holder.
        let is_unanswered = Arc::new(AtomicBool::new(false));
        let revoke = move |mut handle: Handle| {
            let is_unanswered = is_unanswered.clone();
            async move {
                while let Some(holder) = handle.find_holder(token).await?
                    && let Some(record) = Record::parse(&holder.record)
                {
                    if record.is_revoked {
                        return Ok(true);
                    }
                    let ttl =
                        record.ttl.unwrap_or(handle.open.info.ttl.max(Settings::default().ttl));
                    let placeholder = Record { is_revoked: true, ..record }.to_text();
                    is_unanswered.store(true, Relaxed);
                    if handle.change(Op::Revoke(holder, placeholder, ttl.min(FOREVER))).await? {
                        return Ok(true);
                    }
                    is_unanswered.store(false, Relaxed);
                }
                Ok(is_unanswered.load(Relaxed))
            }
        };
        self.ask(name, revoke).await
    }

    /// As [`Self::call`], on the queue of `name`.
    async fn ask<T, F>(&self, name: &str, ask: impl Fn(Handle) -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        name::validate(name)?;
        let escaped = Arc::<str>::from(name::escape(name));
        let outcome = self.call(move |open| ask(Handle::new(open, escaped.clone()))).await;
        outcome.map_err(|error| self.about(name, error))
    }

    /// As [`Self::call_until_answered`], for at most the request timeout.
    async fn call<T, F>(&self, call: impl Fn(Arc<OpenSession>) -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        self.started()?;
        let outcome = timeout(self.settings.request_timeout, self.call_until_answered(call)).await;
        outcome.unwrap_or_else(|_| Err(self.sessions.no_answer()))
    }

    /// Repeats `call` until it is answered or the client is closed. It runs in a task, so that a
    /// caller who stops polling holds up nothing that the client's other requests need.
    async fn call_until_answered<T, F>(
        &self,
        call: impl Fn(Arc<OpenSession>) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let sessions = self.sessions.clone();
        let task = self.started()?.spawn(async move { sessions.call(call).await });
        let _abort = AbortOnDrop(task.abort_handle());
        tokio::select! {
            biased;
            error = self.table.closed() => Err(error),
            joined = task => joined.ok().flatten().unwrap_or_else(|| Err(self.table.close(RUNTIME_GONE))),
        }
    }
}

/// A name's queue, for operations on any client's entries.
struct Handle {
    open: Arc<OpenSession>,
    name: Arc<str>,
    queue: Box<dyn Queue>,
}

impl Handle {
    fn new(open: Arc<OpenSession>, name: Arc<str>) -> Self {
        Self { queue: open.session.clone().queue(name.clone()), open, name }
    }

    async fn apply(&mut self, op: Op) -> Result<Option<Outcome>> {
        let limits = self.open.limits(&self.name);
        let _permit = limits.in_flight.acquire().await;
        self.queue.apply(&[op]).await.pop().transpose()
    }

    async fn read(&mut self, op: Op) -> Result<Vec<Stored>> {
        match self.apply(op).await? {
            Some(Outcome::Queue(queue)) => Ok(queue),
            _ => {
                Err(Error::new(ErrorKind::Other, "the driver has answered a read without a queue"))
            }
        }
    }

    /// Returns false if the entry has changed since it was read.
    async fn change(&mut self, op: Op) -> Result<bool> {
        Ok(matches!(self.apply(op).await?, Some(Outcome::Done)))
    }

    /// The granted entry that has given out `token`.
    async fn find_holder(&mut self, token: Token) -> Result<Option<Stored>> {
        let carries_token = |stored: &Stored| {
            Token::first_of(stored.sequence) == Some(token.at_turn(0))
                && Record::parse(&stored.record)
                    .is_some_and(|record| record.progress.may_hold(token.turn()))
        };
        let queue = self.read(Op::Read).await?;
        let holder = with_grants(&queue).find(|(stored, holds)| *holds && carries_token(stored));
        Ok(holder.map(|(stored, _)| stored.clone()))
    }
}

/// Removes what the entry with `sequence` has left in the queue of the escaped `name`.
pub(super) async fn remove_leftover(
    sessions: &SessionManager,
    leftover: Leftover,
    name: Arc<str>,
    sequence: u64,
) {
    let is_meant = |stored: &Stored| {
        stored.sequence == sequence && (leftover == Leftover::Keep || is_placeholder(stored))
    };
    let remove = |open| {
        let mut handle = Handle::new(open, name.clone());
        async move {
            while let Some(stored) = handle.read(Op::Read).await?.into_iter().find(is_meant)
                && !handle.change(Op::Evict(stored)).await?
            {}
            Ok(())
        }
    };
    // After a TTL a placeholder has gone by itself.
    let limit = if leftover == Leftover::Keep { FOREVER } else { sessions.ttl() };
    let _ = timeout(limit, sessions.call(remove)).await;
}

fn is_placeholder(stored: &Stored) -> bool {
    Record::parse(&stored.record).is_some_and(|record| record.is_revoked)
}

fn status_of(queue: &[Stored], name: &str, table: &Table) -> Status {
    let mut status = Status::default();
    for (stored, holds) in with_grants(queue) {
        let (mut holder, record) = (Holder::new(stored.mode), Record::parse(&stored.record));
        if let Some(record) = &record {
            holder.client = Some(record.client.to_owned());
            holder.metadata = record.metadata.map(str::to_owned);
            holder.since = record.since;
        }
        let followers = record.as_ref().and_then(|record| record.progress.followers);
        let waiting = usize::from(followers.unwrap_or(0)) + usize::from(!holds);
        status.waiters.extend(iter::repeat_n(Waiter(holder.clone()), waiting));
        if !holds {
            continue;
        }
        if let Some(record) = record {
            holder.token = Token::first_of(stored.sequence).map(|first| {
                // This client knows of its local hand-overs before the server does.
                let may_hand_over = stored.mode == Mode::Exclusive;
                let own = may_hand_over
                    .then(|| table.with_queue(name, |queue| queue.current_token(first))?);
                own.flatten().unwrap_or(first.at_turn(record.progress.turn))
            });
        }
        // A placeholder is stored as a keep, but is none.
        if let Some(left) = stored.keep_left.filter(|_| !is_placeholder(stored)) {
            holder = holder.with_keep(wall_clock() + left.min(FOREVER), !stored.is_detached);
        }
        status.holders.push(holder);
    }
    status.waiting = status.waiters.len();
    status
}

fn with_grants(queue: &[Stored]) -> impl Iterator<Item = (&Stored, bool)> {
    queue.iter().zip(rule::grants(queue.iter().map(|stored| stored.mode)))
}
