//! Looking at locks, taking them away, and closing the client.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{Engine, RUNTIME_GONE, Shared};
use crate::{
    Holder, Result, Status, Token,
    driver::{Session, Stored, name, record::Record, rule, timing::Backoff},
};

impl Engine {
    /// See [`DistributedLock::inspect`](crate::DistributedLock::inspect).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn inspect(&self, name: &str) -> Result<Status> {
        name::validate(name)?;
        let shared = self.shared();
        let queue = shared
            .ask(name::escape(name), |session, name| async move { session.read(&name).await })
            .await;
        let mut status = Status::default();
        for (stored, holds) in with_grants(&queue.map_err(|error| shared.about(name, error))?) {
            let record = Record::parse(&stored.record);
            let followers = record.as_ref().and_then(|record| record.progress.followers);
            status.waiting += usize::from(followers.unwrap_or(0)) + usize::from(!holds);
            if !holds {
                continue;
            }
            let token =
                record.as_ref().zip(Token::first_of(stored.sequence)).map(|(record, first)| {
                    // This client knows of its own hand-overs before the server does.
                    let own = shared.with_line(name, |line| line.current_token(first)).flatten();
                    own.unwrap_or(first.at_turn(record.progress.turn))
                });
            status.holders.push(Holder {
                mode: stored.mode,
                token,
                client: record.as_ref().map(|record| record.client.to_owned()),
                metadata: record.and_then(|record| record.metadata).map(str::to_owned),
            });
        }
        Ok(status)
    }

    /// See [`LockAdmin::list`](crate::LockAdmin::list).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let shared = self.shared();
        let stored = shared
            .ask(name::escape_prefix(prefix), |session, prefix| async move {
                session.names(&prefix).await
            })
            .await;
        let stored =
            stored.map_err(|error| error.context(format!("cannot list {}", shared.server)))?;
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
        let evict = move |session: Arc<dyn Session>,
                          (name, in_doubt): (String, Arc<AtomicBool>)| async move {
            loop {
                let queue = session.read(&name).await?;
                let holder =
                    with_grants(&queue).find(|(stored, holds)| *holds && carries(stored, token));
                let Some((holder, _)) = holder else { return Ok(in_doubt.load(Relaxed)) };
                in_doubt.store(true, Relaxed);
                if session.evict(&name, holder).await? {
                    return Ok(true);
                }
                in_doubt.store(false, Relaxed);
            }
        };
        let shared = self.shared();
        shared
            .ask((name::escape(name), Arc::default()), evict)
            .await
            .map_err(|error| shared.about(name, error))
    }

    /// See [`LockAdmin::close`](crate::LockAdmin::close).
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, closing goes on without it.
    pub async fn close(&self) -> Result<()> {
        let shared = self.shared();
        shared.shut_down("the client was closed");
        shared.ensure_started()?;
        let mut closed = shared.closed.subscribe();
        let outcome = closed.wait_for(Option::is_some).await.ok().and_then(|closed| closed.clone());
        outcome.unwrap_or(Ok(())).map_err(|error| {
            error.context(format!("some entries on {} are left to expire", shared.server))
        })
    }
}

impl Shared {
    /// Repeats `call` until it is answered or the request timeout is over. It runs in a task, so
    /// that a caller who stops polling holds up nothing that the client's other requests need.
    async fn ask<A, T, F>(
        self: &Arc<Self>,
        argument: A,
        call: impl Fn(Arc<dyn Session>, A) -> F + Send + Sync + 'static,
    ) -> Result<T>
    where
        A: Clone + Send + Sync + 'static,
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let (runtime, shared) = (self.ensure_started()?.runtime(), self.clone());
        let attempts = async move {
            let mut backoff = Backoff::new(shared.settings.ttl);
            loop {
                shared.state.lock().closed.clone().map_or(Ok(()), Err)?;
                let live = shared.live().await?;
                match shared.observe(&live, call(live.session.clone(), argument.clone()).await) {
                    Err(error) if error.is_transient() => {}
                    outcome => return outcome,
                }
                backoff.pause().await;
            }
        };
        match timeout(
            self.settings.request_timeout,
            AbortOnDropHandle::new(runtime.spawn(attempts)),
        )
        .await
        {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(self.shut_down(RUNTIME_GONE)),
            Err(_) => Err(self.no_answer()),
        }
    }
}

fn with_grants(queue: &[Stored]) -> impl Iterator<Item = (&Stored, bool)> {
    queue.iter().zip(rule::grants(queue.iter().map(|stored| stored.mode)))
}

fn carries(stored: &Stored, token: Token) -> bool {
    Token::first_of(stored.sequence) == Some(token.at_turn(0))
        && Record::parse(&stored.record)
            .is_some_and(|record| record.progress.may_hold(token.turn()))
}
