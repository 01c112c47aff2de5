//! The caller's side of a request: waiting, giving up, and the guard.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};
use tracing::Instrument;

use super::{
    Engine, Shared,
    line::{Grant, Line},
    slot::{Terms, Ticket, busy},
};
use crate::{
    Error, ErrorKind, Fairness, Guard, Loss, Mode, Request, Result, driver::telemetry, guard::Claim,
};

/// How long after its timeout a request waits for the server to say that the lock is taken.
const GRACE: Duration = Duration::from_millis(400);

impl Engine {
    /// See [`DistributedLock::acquire`](crate::DistributedLock::acquire).
    ///
    /// # Cancel safety
    ///
    /// Nothing stays behind.
    pub async fn acquire(&self, request: Request) -> Result<Guard> {
        request.validate()?;
        let shared = self.shared();
        let span = tracing::debug_span!("acquire", name = ?request.name, mode = %request.mode);
        let start = Instant::now();
        let grant = self.wait(&request).instrument(span.clone()).await;
        let grant = grant.map_err(|error| shared.about(&request.name, error));
        let since = Instant::now();
        let Request { name, mode, .. } = request;
        let guard = grant.map(|grant| {
            let (token, lease) = (grant.token, grant.lease.clone());
            let hold = Hold { engine: self.clone(), name: name.clone(), grant: Some(grant), since };
            Guard::new(name, mode, token, lease, hold)
        });
        span.in_scope(|| telemetry::waited(since - start, guard.as_ref().map(Guard::token)));
        guard
    }

    async fn wait(&self, request: &Request) -> Result<Grant> {
        let shared = &**self.shared();
        self.shared().ensure_started()?;
        let mut waiting = Waiting::new(self.shared(), request)?;
        let Some(limit) = request.timeout else { return waiting.grant().await };
        let grace = if limit.is_zero() {
            shared.settings.request_timeout
        } else if let Ok(outcome) = timeout(limit, waiting.grant()).await {
            return outcome;
        } else {
            waiting.lose_patience();
            GRACE
        };
        let answers = shared.answers.load(Ordering::Relaxed);
        if let Ok(outcome) = timeout(grace, waiting.grant()).await {
            return outcome;
        }
        // The withdrawal is still under way, but the server may well answer other requests.
        let still_answers = shared.answers.load(Ordering::Relaxed) > answers;
        Err(if waiting.cancel() || !still_answers { shared.no_answer() } else { busy() })
    }
}

fn terms(request: &Request, default: Fairness) -> Terms {
    let Request { mode, metadata, max_hold, .. } = request;
    let unfair = request.fairness.unwrap_or(default) == Fairness::Unfair;
    if *mode != Mode::Exclusive || metadata.is_some() || max_hold.is_some() {
        Terms::Solo { mode: *mode, metadata: metadata.clone(), max_hold: *max_hold }
    } else if unfair && request.timeout != Some(Duration::ZERO) {
        Terms::Unfair
    } else {
        Terms::Fair
    }
}

/// A request in its line. All cancellation is in its `Drop`.
struct Waiting<'a> {
    shared: &'a Arc<Shared>,
    request: &'a Request,
    ticket: Ticket,
    impatient: bool,
    /// Present from when the request enters the line until its reply has been read.
    reply: Option<oneshot::Receiver<Result<Grant>>>,
}

impl<'a> Waiting<'a> {
    fn new(shared: &'a Arc<Shared>, request: &'a Request) -> Result<Self> {
        let ticket = shared.tickets.fetch_add(1, Ordering::Relaxed);
        let impatient = request.timeout == Some(Duration::ZERO);
        let others = shared.waiters.fetch_add(1, Ordering::Relaxed);
        let waiting = Self { shared, request, ticket, impatient, reply: None };
        let limit = shared.settings.max_waiters;
        if others >= limit {
            let message = format!("{limit} requests already wait on this client (max_waiters)");
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        Ok(waiting)
    }

    async fn grant(&mut self) -> Result<Grant> {
        loop {
            let reply = match &mut self.reply {
                Some(reply) => reply,
                None => {
                    let reply = self.enter()?;
                    self.reply.insert(reply)
                }
            };
            let outcome = reply.await;
            self.reply = None;
            let grant = outcome.unwrap_or_else(|_| Err(self.shared.no_answer()))?;
            // Asking again would not help a maximum hold that is over so soon.
            if grant.lease.loss().is_none() || self.request.max_hold.is_some() {
                return Ok(grant);
            }
            // The grant ended before this task ran. The caller never saw it, so ask again.
            self.give_back(&grant);
        }
    }

    fn enter(&self) -> Result<oneshot::Receiver<Result<Grant>>> {
        let (sender, reply) = oneshot::channel();
        let name = &self.request.name;
        let mut state = self.shared.state.lock();
        state.closed.clone().map_or(Ok(()), Err)?;
        let line = state.lines.entry(name.clone()).or_insert_with(|| Line::new(name.clone()));
        line.push(self.ticket, terms(self.request, self.shared.settings.fairness), sender);
        if self.impatient {
            line.lose_patience(self.ticket);
        }
        let orders = line.admit();
        drop(state);
        self.shared.dispatch(orders);
        Ok(reply)
    }

    fn lose_patience(&mut self) {
        self.impatient = true;
        self.shared.advance(&self.request.name, |line| line.lose_patience(self.ticket));
    }

    /// Returns whether the request was still waiting, rather than refused or granted.
    fn cancel(&mut self) -> bool {
        let Some(mut reply) = self.reply.take() else { return false };
        let waited = self.shared.with_line(&self.request.name, |line| line.cancel(self.ticket));
        if let Ok(Ok(grant)) = reply.try_recv() {
            self.give_back(&grant);
        }
        waited == Some(true)
    }

    fn give_back(&self, grant: &Grant) {
        grant.lease.end(Loss::Released);
        self.shared.with_line(&self.request.name, |line| line.release(grant, None));
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.cancel();
        self.shared.waiters.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The claim behind a guard. It keeps the client open.
struct Hold {
    engine: Engine,
    name: Arc<str>,
    grant: Option<Grant>,
    since: Instant,
}

impl Hold {
    fn give_back(&mut self, confirm: Option<oneshot::Sender<Result<()>>>) {
        if let Some(grant) = self.grant.take() {
            self.engine.shared().with_line(&self.name, |line| line.release(&grant, confirm));
            telemetry::held(&self.name, grant.token, self.since.elapsed());
        }
    }
}

impl Claim for Hold {
    fn release(mut self: Box<Self>) -> BoxFuture<'static, Result<()>> {
        let (confirm, mut confirmed) = oneshot::channel();
        self.give_back(Some(confirm));
        Box::pin(async move {
            let shared = self.engine.shared();
            let outcome = match confirmed.try_recv() {
                Err(oneshot::error::TryRecvError::Closed) => Ok(()),
                Err(oneshot::error::TryRecvError::Empty) => {
                    shared.ensure_started()?;
                    let outcome = timeout(shared.settings.request_timeout, confirmed).await;
                    outcome.ok().and_then(Result::ok).unwrap_or_else(|| Err(shared.no_answer()))
                }
                Ok(outcome) => outcome,
            };
            outcome.map_err(|error| match error.kind() {
                ErrorKind::Lost => error,
                _ => shared.about(&self.name, error.context("the release is unconfirmed")),
            })
        })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.give_back(None);
    }
}
