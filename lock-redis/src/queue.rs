//! One name's queue: sends its operations to `protocol.lua`, and waits for the script's messages.

use std::{future::pending, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{StreamExt, future::join_all, stream::BoxStream};
use lock_core::{
    ErrorKind, Result,
    driver::{Change, Entry, EntryStatus, Op, Outcome, Position, Queue, util::Link},
};
use tokio::time::{Instant, sleep_until};

use crate::{
    connection::Connection,
    protocol::{self, Found, Grant, watch_id},
    read::read,
    session::RedisSession,
    wakeups::Mailbox,
};

/// How often a name is polled while nothing can be pushed.
const POLL: Duration = Duration::from_millis(200);

type SharedLink = Arc<Link<Connection>>;

pub(crate) struct RedisQueue {
    session: Arc<RedisSession>,
    name: Arc<str>,
    mailbox: Arc<Mailbox>,
    /// Where the messages for those who wait arrive.
    link: Option<SharedLink>,
    next_poll: Instant,
    watch: Option<BoxStream<'static, ()>>,
}

#[async_trait]
impl Queue for RedisQueue {
    async fn apply(&mut self, ops: &[Op]) -> Vec<Result<Outcome>> {
        if self.watch.is_none() && ops.iter().any(|op| matches!(op, Op::Watch)) {
            self.watch =
                Some(self.session.wakeups.watchers.subscribe(&watch_id(&self.name).to_string()));
        }
        let answers =
            join_all(ops.iter().map(|op| apply(&self.session, &self.name, &self.mailbox, op)))
                .await;
        let mut note_link = |(outcome, link): (_, Option<_>)| {
            // A link that has closed stays, so that all who waited on it are checked.
            if link.is_some() && self.link.as_ref().is_none_or(|old| !old.endpoint().is_closed()) {
                self.link = link;
            }
            outcome
        };
        answers.into_iter().map(|answer| answer.map(&mut note_link)).collect()
    }

    async fn changes(&mut self, waiting: &[Entry]) -> Change {
        loop {
            // Messages may have been lost with the connection.
            if self.link.take_if(|link| link.endpoint().is_closed()).is_some() {
                break;
            }
            if let Some(change) = self.read_messages(waiting) {
                return change;
            }
            let must_poll = self.link.as_ref().is_none_or(|link| link.polling_reason.is_some());
            let closed = async {
                if let Some(link) = &self.link {
                    link.endpoint().closed().await
                } else {
                    pending().await
                }
            };
            tokio::select! {
                biased;
                () = self.mailbox.changed.notified() => {}
                () = closed => {}
                Some(()) = async { self.watch.as_mut()?.next().await } => break,
                () = sleep_until(self.next_poll), if must_poll => {
                    self.next_poll = Instant::now() + POLL;
                    break;
                }
                // An expiry publishes nothing. One check moves the whole queue on.
                () = sleep_until(self.mailbox.alarm()), if self.link.is_some() => {
                    self.mailbox.set_alarm(POLL);
                    return Change::check_all(waiting.get(..1).unwrap_or_default());
                }
            }
        }
        Change::check_all(waiting)
    }
}

impl RedisQueue {
    pub(crate) fn new(session: Arc<RedisSession>, name: Arc<str>) -> Self {
        let now = Instant::now();
        Self {
            session,
            name,
            mailbox: Mailbox::new(now),
            link: None,
            next_poll: now + POLL,
            watch: None,
        }
    }

    fn read_messages(&self, waiting: &[Entry]) -> Option<Change> {
        let (mut ids, mut are_granted) = (Vec::new(), true);
        for (id, grant) in self.mailbox.take_messages() {
            if let Some(entry) = waiting.iter().find(|entry| entry.id == id) {
                are_granted &= grant.is_some_and(|grant| self.is_proof(entry, grant));
                self.session.wakeups.unregister(id);
                ids.push(id);
            }
        }
        (!ids.is_empty()).then_some(if are_granted {
            Change::Granted(ids)
        } else {
            Change::Check(ids)
        })
    }

    /// The script publishes as it hands the key on, so its message is as good as its reply. Only a
    /// check, though, has the replicas confirm the grant and minds the recovery wait.
    fn is_proof(&self, entry: &Entry, grant: Grant) -> bool {
        let RedisSession { config, masters, .. } = &*self.session;
        let is_safe = || {
            grant.is_safe
                && self.link.as_ref().is_some_and(|link| link.recovery.allows(grant.sequence))
                && masters.of(&self.name).is_ok_and(|node| node.master.check_majority().is_ok())
        };
        grant.sequence == entry.sequence()
            && config.replicas == 0
            && !config.has_recovery_wait()
            && (!config.has_gate() || is_safe())
    }
}

/// Also returns the link on which a message will come, if the operation waits for one.
async fn apply(
    session: &RedisSession,
    name: &Arc<str>,
    mailbox: &Arc<Mailbox>,
    op: &Op,
) -> Result<(Outcome, Option<SharedLink>)> {
    let outcome = match op {
        Op::Join(entry, _) | Op::Check(entry) => {
            return join_or_check(session, mailbox, entry, op).await;
        }
        Op::Watch => return Box::pin(watch(session, name, mailbox)).await,
        Op::Read => Outcome::Queue(Box::pin(read(session, name)).await?),
        Op::Update(entry, _) => {
            let (reply, _) = protocol::run(&session.masters, name, op).await?;
            Outcome::done_if(session.note_found(entry, Found::parse(&reply)?))
        }
        Op::Keep(..) | Op::Extend(..) => Box::pin(keep(session, name, op)).await?,
        Op::Leave(_) | Op::Detach(_) | Op::Revoke(..) | Op::Evict(_) => {
            if let Some(waiter) = op.entry().filter(|entry| !entry.is_granted) {
                session.wakeups.unregister(waiter.id);
            }
            let (reply, _) = protocol::run(&session.masters, name, op).await?;
            Outcome::done_if(protocol::number(&reply)? == 1)
        }
    };
    Ok((outcome, None))
}

async fn join_or_check(
    session: &RedisSession,
    mailbox: &Arc<Mailbox>,
    entry: &Entry,
    op: &Op,
) -> Result<(Outcome, Option<SharedLink>)> {
    if let (Op::Join(..), Some(duration)) = (op, entry.keep_for) {
        Box::pin(session.check_keep(&entry.name, duration)).await?;
    }
    // Before the request, since the message of a grant can overtake the reply.
    if !entry.is_granted {
        session.wakeups.register(entry.id, mailbox);
    }
    let (reply, link) = protocol::run(&session.masters, &entry.name, op).await?;
    let (sequence, status, link) = match Found::parse(&reply)?.of(entry) {
        Found::Waiting { sequence, look_again } => {
            mailbox.set_alarm(look_again);
            (sequence, EntryStatus::Waiting, Some(link))
        }
        Found::Held(grant) => {
            session.wakeups.unregister(entry.id);
            (grant.sequence, admit(session, entry, grant, &link).await?, None)
        }
        Found::Gone => {
            session.wakeups.unregister(entry.id);
            return Ok((Outcome::GONE, None));
        }
    };
    match op {
        Op::Join(..) => Ok((Outcome::Joined(Position::new(sequence), status), link)),
        _ => Ok((Outcome::Status(status), link)),
    }
}

/// Writes or extends a keep, and has the replicas confirm it.
async fn keep(session: &RedisSession, name: &Arc<str>, op: &Op) -> Result<Outcome> {
    if let Op::Extend(_, duration) = op {
        session.check_keep(name, *duration).await?;
    }
    let (reply, link) = protocol::run(&session.masters, name, op).await?;
    session.masters.of(name)?.master.confirm(&link, name).await?;
    Ok(Outcome::done_if(protocol::number(&reply)? == 1))
}

/// Whether a grant that the server has made may be used. If the script could not rule out a loss of data,
/// or an entry has expired without leaving, the client looks at the server itself. The grant may then have
/// to wait.
async fn admit(
    session: &RedisSession,
    entry: &Entry,
    grant: Grant,
    link: &Link<Connection>,
) -> Result<EntryStatus> {
    let RedisSession { config, masters, .. } = session;
    let master = &masters.of(&entry.name)?.master;
    if !entry.is_granted {
        master.check_majority()?;
        link.redial.note_use();
        if !grant.is_safe || !link.recovery.allows(grant.sequence) {
            let review =
                link.call(config.timeouts.request, link.review_grant(&entry.name, grant.sequence));
            let status =
                Box::pin(review).await.flatten().inspect_err(|_| masters.refresh_soon())?;
            if status != EntryStatus::Granted {
                return Ok(status);
            }
        }
    }
    if config.replicas > 0 {
        Box::pin(master.confirm(link, &entry.name)).await?;
    }
    Ok(EntryStatus::Granted)
}

/// Signs up for a message at the next change, and then reads the queue.
async fn watch(
    session: &RedisSession,
    name: &Arc<str>,
    mailbox: &Mailbox,
) -> Result<(Outcome, Option<SharedLink>)> {
    let link = match protocol::run(&session.masters, name, &Op::Watch).await {
        // Signing up is a write. A user who may only read polls.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => None,
        answer => {
            let (reply, link) = answer?;
            mailbox.set_alarm(Duration::from_millis(protocol::number(&reply)?));
            Some(link)
        }
    };
    Ok((Outcome::Queue(read(session, name).await?), link))
}
