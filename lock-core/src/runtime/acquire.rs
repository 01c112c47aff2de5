//! The caller's side of a request: waiting, giving up, and the guard.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout, timeout_at},
};
use tracing::Instrument;

use super::{
    client::{Client, Engine},
    names::Grant,
    telemetry::Counted,
};
use crate::{
    api::{
        DistributedLock, Error, ErrorKind, FOREVER, Fairness, GRACE, Guard, LockAdmin, Loss,
        Release, Request, Result, Status,
    },
    proto::queue::{EntryKind, Event, RequestId, Terms, busy},
};

#[async_trait]
impl DistributedLock for Engine {
    async fn acquire(&self, request: Request) -> Result<Guard> {
        request.validate()?;
        self.0.check_writable()?;
        let span = tracing::debug_span!("acquire", name = ?request.name, mode = %request.mode);
        let (start, waiter) =
            (Instant::now(), Counted::new("lock_waiters", request.label.as_ref()));
        let grant = wait(&self.0, &request).instrument(span.clone()).await;
        let grant = grant.map_err(|error| self.0.about(&request.name, explain(&self.0, error)));
        let since = Instant::now();
        let Request { name, mode, label, .. } = request;
        let guard = grant.map(|grant| {
            let (token, lease) = (grant.token, grant.lease.clone());
            let (client, holder) = (self.0.clone(), Counted::new("lock_holders", label.as_ref()));
            let hold = Hold { client, holder, name: name.clone(), grant: Some(grant), since };
            Guard::on_lease(name, mode, token, lease, hold)
        });
        span.in_scope(|| waiter.waited(since - start, guard.as_ref().map(Guard::token)));
        guard
    }

    async fn inspect(&self, name: &str) -> Result<Status> {
        self.0.inspect(name).await
    }

    async fn next_status(&self, name: &str, seen: Option<&Status>) -> Result<Status> {
        self.0.next_status(name, seen).await
    }

    fn as_admin(&self) -> Option<&dyn LockAdmin> {
        Some(self)
    }
}

async fn wait(client: &Client, request: &Request) -> Result<Grant> {
    client.started()?;
    if request.keep_for.is_some() {
        client.sessions.check_can_keep()?;
    }
    let mut waiting = Waiting {
        client,
        request,
        id: client.next_request.fetch_add(1, Relaxed),
        may_wait: request.timeout != Some(Duration::ZERO),
        reply: None,
    };
    let Some(limit) = request.timeout else { return waiting.grant().await };
    let grace = if limit.is_zero() {
        client.settings.request_timeout
    } else if let Ok(outcome) = timeout(limit.min(FOREVER), waiting.grant()).await {
        return outcome;
    } else {
        waiting.time_out();
        GRACE
    };
    let answers = client.sessions.answers();
    let mut give_up = Instant::now() + grace;
    let latest = if limit.is_zero() { give_up + client.settings.ttl * 2 } else { give_up };
    loop {
        if let Ok(outcome) = timeout_at(give_up, waiting.grant()).await {
            return outcome;
        }
        // A single attempt outlasts a pause. Otherwise a short-lived client would never get through.
        match client.sessions.paused_until().map(|until| latest.min(until + grace)) {
            Some(later) if later > give_up => give_up = later,
            _ => break,
        }
    }
    // If a blocker is known, the withdrawal is still under way. The lock then counts as busy,
    // provided that the server answers other requests.
    let blocker_is_known = !waiting.cancel();
    let still_answers = client.sessions.answers() > answers;
    Err(if blocker_is_known && still_answers { busy() } else { client.sessions.no_answer() })
}

/// A name that looks busy may be free by now, if the server has been refusing requests.
fn explain(client: &Client, error: Error) -> Error {
    match client.sessions.last_failure().filter(|_| error.kind() == ErrorKind::Busy) {
        Some(failure) => Error::new(ErrorKind::Busy, format!("{error} (last failure: {failure})")),
        None => error,
    }
}

fn entry_kind(request: &Request, default_fairness: Fairness) -> EntryKind {
    let Request { mode, max_hold, keep_for, leaves_unconfirmed_keep, .. } = *request;
    let terms = Terms {
        mode,
        metadata: request.metadata.clone(),
        max_hold,
        keep_for,
        leaves_unconfirmed_keep,
    };
    if terms != Terms::default() {
        return EntryKind::Dedicated(terms);
    }
    let unfair = request.fairness.unwrap_or(default_fairness) == Fairness::Unfair;
    if unfair && request.timeout != Some(Duration::ZERO) {
        EntryKind::Unfair
    } else {
        EntryKind::Fair
    }
}

/// A request in its local queue. All cancellation is in its `Drop`.
struct Waiting<'a> {
    client: &'a Client,
    request: &'a Request,
    id: RequestId,
    may_wait: bool,
    /// Present from when the request enters the queue until its reply has been read.
    reply: Option<oneshot::Receiver<Result<Grant>>>,
}

impl Waiting<'_> {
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
            let grant = outcome.unwrap_or_else(|_| Err(self.client.sessions.no_answer()))?;
            if self.accept(&grant) {
                return Ok(grant);
            }
            // The grant ended before this task ran. The caller never saw it, so ask again, unless
            // that would only end the same way.
            self.give_back(&grant);
            if let Some(max_hold) = self.request.max_hold.filter(|_| grant.lease.is_past_cap()) {
                let message =
                    format!("its max_hold of {max_hold:?} was over before it could be used");
                return Err(Error::new(ErrorKind::Lost, message));
            }
        }
    }

    /// Whether the grant still holds. From then on, its hold is kept if the request asks for that.
    fn accept(&self, grant: &Grant) -> bool {
        match self.request.keep_for {
            Some(_) => grant.lease.confirm_keep(),
            None => grant.lease.loss().is_none(),
        }
    }

    fn enter(&self) -> Result<oneshot::Receiver<Result<Grant>>> {
        let kind = entry_kind(self.request, self.client.settings.fairness);
        self.client.table.request(&self.request.name, self.id, kind, self.may_wait)
    }

    fn time_out(&mut self) {
        self.may_wait = false;
        self.client.table.send(&self.request.name, Event::TimedOut(self.id));
    }

    /// Returns whether the request was still waiting, rather than refused or granted.
    fn cancel(&mut self) -> bool {
        let Some(mut reply) = self.reply.take() else { return false };
        let was_waiting = self.client.table.cancel(&self.request.name, self.id);
        if let Ok(Ok(grant)) = reply.try_recv() {
            self.give_back(&grant);
        }
        was_waiting
    }

    fn give_back(&self, grant: &Grant) {
        grant.lease.end(Loss::Released);
        self.client.table.release(&self.request.name, grant, None);
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// What stands behind a guard. It keeps the client open.
struct Hold {
    client: Arc<Client>,
    holder: Counted,
    name: Arc<str>,
    grant: Option<Grant>,
    since: Instant,
}

impl Hold {
    fn give_back(&mut self, confirmation: Option<oneshot::Sender<Result<()>>>) {
        if let Some(grant) = self.grant.take()
            && !self.client.process.is_forked()
        {
            self.client.table.release(&self.name, &grant, confirmation);
            self.holder.held(&self.name, grant.token, self.since.elapsed());
        }
    }
}

#[async_trait]
impl Release for Hold {
    async fn release(mut self: Box<Self>) -> Result<()> {
        let (confirmation, mut confirmed) = oneshot::channel();
        self.give_back(Some(confirmation));
        let client = &self.client;
        let confirm = async {
            if let Ok(outcome) = confirmed.try_recv() {
                return outcome;
            }
            client.started()?;
            match timeout(client.settings.request_timeout, confirmed).await {
                Ok(Ok(outcome)) => outcome,
                _ => Err(client.sessions.no_answer()),
            }
        };
        match confirm.await {
            Err(error) if error.kind() == ErrorKind::Lost => Err(Loss::Revoked.error(&self.name)),
            // The work was done under the lock. An error would have the caller do it again.
            Err(error) => {
                let (server, name) = (&*client.server, &*self.name);
                tracing::warn!(server, ?name, %error, "the release is unconfirmed");
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.give_back(None);
    }
}
