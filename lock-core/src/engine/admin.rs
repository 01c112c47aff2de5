//! Looking at locks, and changing other holders' entries.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{sleep, timeout};

use super::{
    client::{Client, Engine, RUNTIME_GONE},
    entry_task::panic_reason,
    queue_table::QueueTable,
    record::Record,
    session::OpenSession,
};
use crate::{
    Holder, Result, Status, Token,
    driver::{
        entry::Stored, rule, session::cannot_keep, timing::Backoff, util::executor::AbortOnDrop,
    },
    lease::FOREVER,
    name,
    request::validate_keep,
    url::Settings,
};

/// The pause of a watcher that was woken for nothing, such as by a waiter who joined.
const WATCH_PAUSE: Duration = Duration::from_millis(20);

impl Engine {
    /// See [`DistributedLock::inspect`](crate::DistributedLock::inspect).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn inspect(&self, name: &str) -> Result<Status> {
        name::validate(name)?;
        let stored_name = name::escape(name);
        let read = move |open: Arc<OpenSession>| {
            let name = stored_name.clone();
            async move { open.session.read(&name).await }
        };
        let queue = self.0.ask(read).await.map_err(|error| self.0.about(name, error))?;
        Ok(status_of(&queue, name, &self.0.queues))
    }

    /// See [`DistributedLock::next_status`](crate::DistributedLock::next_status).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn next_status(&self, name: &str, seen: Option<&Status>) -> Result<Status> {
        name::validate(name)?;
        let watcher = Arc::new(Watcher {
            name: name.to_owned(),
            seen: seen.cloned(),
            queues: self.0.queues.clone(),
        });
        let status = self.0.ask_until_answered(move |open| watcher.clone().next_status(open)).await;
        status.map_err(|error| self.0.about(name, error))
    }

    /// See [`LockAdmin::list`](crate::LockAdmin::list).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let stored_prefix = name::escape_prefix(prefix);
        let list = move |open: Arc<OpenSession>| {
            let prefix = stored_prefix.clone();
            async move { open.session.names(&prefix).await }
        };
        let stored = self.0.ask(list).await;
        let stored =
            stored.map_err(|error| error.context(format!("cannot list {}", self.0.server)))?;
        let mut names: Vec<String> =
            stored.iter().filter_map(|name| name::unescape(name)).collect();
        names.retain(|name| name.starts_with(prefix));
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// See [`LockAdmin::force_release`](crate::LockAdmin::force_release).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the holder may or may not have been removed.
    pub async fn force_release(&self, name: &str, token: Token) -> Result<bool> {
        name::validate(name)?;
        self.0.check_writable()?;
        // An attempt that went unanswered may be why the next one finds no holder.
        let (stored_name, in_doubt) = (name::escape(name), Arc::new(AtomicBool::new(false)));
        let revoke = move |open: Arc<OpenSession>| {
            let (name, in_doubt) = (stored_name.clone(), in_doubt.clone());
            async move {
                while let Some(holder) = find_holder(&open, &name, token).await?
                    && let Some(record) = Record::parse(&holder.record)
                {
                    if record.is_revoked {
                        return Ok(true);
                    }
                    let ttl = record.ttl.unwrap_or(open.ttl.max(Settings::default().ttl));
                    let placeholder = Record { is_revoked: true, ..record }.to_string();
                    in_doubt.store(true, Relaxed);
                    if open.session.revoke(&name, &holder, &placeholder, ttl.min(FOREVER)).await? {
                        return Ok(true);
                    }
                    in_doubt.store(false, Relaxed);
                }
                Ok(in_doubt.load(Relaxed))
            }
        };
        self.0.ask(revoke).await.map_err(|error| self.0.about(name, error))
    }

    /// See [`LockAdmin::extend`](crate::LockAdmin::extend).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the hold may or may not have been extended.
    pub async fn extend(&self, name: &str, token: Token, keep_for: Duration) -> Result<bool> {
        name::validate(name)?;
        validate_keep(name, keep_for)?;
        self.0.check_writable()?;
        let stored_name = name::escape(name);
        let extend = move |open: Arc<OpenSession>| {
            let name = stored_name.clone();
            async move {
                if !open.session.can_keep() {
                    return Err(cannot_keep());
                }
                while let Some(holder) = find_holder(&open, &name, token).await?
                    && holder.kept
                    && Record::parse(&holder.record).is_some_and(|record| !record.is_revoked)
                {
                    if open.session.extend(&name, &holder, keep_for).await? {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
        };
        self.0.ask(extend).await.map_err(|error| self.0.about(name, error))
    }

    /// See [`Session::missing_rights`](crate::driver::Session::missing_rights).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn missing_rights(&self) -> Result<Vec<String>> {
        self.0.ask(async |open: Arc<OpenSession>| open.session.missing_rights().await).await
    }
}

impl Client {
    /// As [`Self::ask_until_answered`], for at most the request timeout.
    async fn ask<T, F>(&self, call: impl Fn(Arc<OpenSession>) -> F + Send + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        self.started()?;
        let outcome = timeout(self.settings.request_timeout, self.ask_until_answered(call)).await;
        outcome.unwrap_or_else(|_| Err(self.sessions.no_answer()))
    }

    /// Repeats `call` until it is answered or the client is closed. It runs in a task, so that a
    /// caller who stops polling holds up nothing that the client's other requests need.
    async fn ask_until_answered<T, F>(
        &self,
        call: impl Fn(Arc<OpenSession>) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let (sessions, mut backoff) = (self.sessions.clone(), Backoff::new(self.settings.ttl));
        let attempts = async move {
            loop {
                let open = sessions.alive().await?;
                let attempt = call(open.clone());
                let outcome = tokio::select! {
                    biased;
                    outcome = attempt => sessions.observe(&open, outcome),
                    _ = open.lease.ended() => continue,
                };
                match outcome {
                    Err(error) if error.is_transient() => {}
                    outcome => return outcome,
                }
                backoff.pause().await;
            }
        };
        let executor = &self.started()?.executor;
        let run = async {
            let task = executor.spawn_task(attempts);
            let _abort = AbortOnDrop(task.abort_handle());
            task.await
        };
        tokio::select! {
            biased;
            error = self.queues.closed() => Err(error),
            joined = run => {
                joined.unwrap_or_else(|error| Err(match error.try_into_panic() {
                    Ok(panic) => self.queues.close(&panic_reason(&*panic)),
                    Err(_) => self.queues.close(RUNTIME_GONE),
                }))
            }
        }
    }
}

struct Watcher {
    name: String,
    seen: Option<Status>,
    queues: Arc<QueueTable>,
}

impl Watcher {
    async fn next_status(self: Arc<Self>, open: Arc<OpenSession>) -> Result<Status> {
        let stored_name = name::escape(&self.name);
        let read = async || {
            open.session
                .read(&stored_name)
                .await
                .map(|queue| status_of(&queue, &self.name, &self.queues))
        };
        let Some(seen) = &self.seen else { return read().await };
        let mut pause = Duration::ZERO;
        loop {
            // Set up before the read, so that no change can fall between the two.
            let changed = open.session.watch(&stored_name).await?;
            let status = read().await?;
            if !status.has_same_holders(seen) {
                return Ok(status);
            }
            sleep(pause).await;
            changed.await;
            pause = WATCH_PAUSE;
        }
    }
}

fn status_of(queue: &[Stored], name: &str, queues: &QueueTable) -> Status {
    let mut status = Status::default();
    for (stored, holds) in with_grants(queue) {
        let record = Record::parse(&stored.record);
        let followers = record.as_ref().and_then(|record| record.progress.followers);
        status.waiting += usize::from(followers.unwrap_or(0)) + usize::from(!holds);
        if !holds {
            continue;
        }
        let mut holder = Holder::new(stored.mode);
        if let Some(record) = record {
            holder.token = Token::first_of(stored.sequence).map(|first| {
                // This client knows of its own hand-overs before the server does.
                let may_hand_over = stored.mode == crate::Mode::Exclusive;
                let own =
                    may_hand_over.then(|| queues.read(name, |queue| queue.current_token(first))?);
                own.flatten().unwrap_or(first.at_turn(record.progress.turn))
            });
            holder.client = Some(record.client.to_owned());
            holder.metadata = record.metadata.map(str::to_owned);
            holder.since = record.since;
        }
        status.holders.push(holder);
    }
    status
}

/// The granted entry that has given out `token`.
async fn find_holder(open: &OpenSession, name: &str, token: Token) -> Result<Option<Stored>> {
    let carries_token = |stored: &Stored| {
        Token::first_of(stored.sequence) == Some(token.at_turn(0))
            && Record::parse(&stored.record)
                .is_some_and(|record| record.progress.may_hold(token.turn()))
    };
    let queue = open.session.read(name).await?;
    let holder = with_grants(&queue).find(|(stored, holds)| *holds && carries_token(stored));
    Ok(holder.map(|(stored, _)| stored.clone()))
}

fn with_grants(queue: &[Stored]) -> impl Iterator<Item = (&Stored, bool)> {
    queue.iter().zip(rule::grants(queue.iter().map(|stored| stored.mode)))
}
