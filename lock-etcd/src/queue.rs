//! One name's queue: sends its operations, and has a [`Follower`] tell when a waiter's turn has come.

use std::sync::Arc;

use async_trait::async_trait;
use etcd_client::WatchOptions;
use futures_util::future::join_all;
use lock_core::{
    Result,
    driver::{Change, Entry, EntryStatus, Op, Outcome, Position, Queue, util::Link},
};

use crate::{
    connection::Connection,
    follower::Follower,
    keep,
    keys::Numbers,
    protocol::{self, Joined},
    revoke::revoke,
    session::EtcdSession,
    watches::Watch,
};

/// With more entries than this on a name, they share a mirror of its queue, and do not each read it.
const FEW_ENTRIES: usize = 4;

pub(crate) struct EtcdQueue {
    session: Arc<EtcdSession>,
    prefix: String,
    numbers: Numbers,
    follower: Option<Follower>,
    /// That of [`Op::Watch`].
    watch: Option<(Watch, Arc<Link<Connection>>)>,
}

/// What the request of one operation has brought.
enum Sent {
    Answered(Outcome),
    Watching(Outcome, Watch, Arc<Link<Connection>>),
    /// The entry's status is still to be found.
    Joined(Joined),
    /// A waiter's check, which the follower answers.
    Checking,
}

#[async_trait]
impl Queue for EtcdQueue {
    async fn apply(&mut self, ops: &[Op]) -> Vec<Result<Outcome>> {
        let (session, prefix) = (&*self.session, &*self.prefix);
        for op in ops {
            if let Op::Join(entry, _) = op {
                let id = (entry.id, entry.mode, entry.keep_for.is_some());
                session
                    .keys
                    .lock()
                    .assign(id, (prefix, &mut self.numbers), || session.leases.take_slot());
            }
        }
        let sees_joins = self.follower.as_ref().is_some_and(Follower::sees_joins);
        let reads_queue = !sees_joins && self.numbers.in_use() <= FEW_ENTRIES;
        let mut sent = join_all(ops.iter().map(|op| send(session, prefix, op, reads_queue))).await;
        leave_out_deleted(ops, &mut sent);
        let mut outcomes = Vec::with_capacity(ops.len());
        for (op, sent) in ops.iter().zip(sent) {
            self.update_keys(op, sent.is_ok());
            outcomes.push(async { self.finish(op, sent?).await }.await);
        }
        outcomes
    }

    async fn changes(&mut self, waiting: &[Entry]) -> Change {
        if let Some((watch, link)) = &mut self.watch {
            tokio::select! {
                _ = watch.next() => {}
                () = link.endpoint().closed() => {}
            }
        } else if let Some(follower) = &mut self.follower {
            let endpoint = follower.link.endpoint().clone();
            tokio::select! {
                biased;
                () = endpoint.closed() => {}
                change = follower.changes(waiting) => match change {
                    Ok(change) => return change,
                    Err(_) => endpoint.close(),
                },
            }
        }
        Change::check_all(waiting)
    }

    async fn idle(&mut self) {
        if let Some(follower) = &mut self.follower {
            follower.idle().await;
        }
    }
}

impl EtcdQueue {
    pub(crate) fn new(session: Arc<EtcdSession>, name: &str) -> Self {
        let (numbers, follower, watch) = Default::default();
        Self { prefix: session.config.prefix(name), session, numbers, follower, watch }
    }

    /// An entry keeps its key for as long as the engine may send another leave for it.
    fn update_keys(&mut self, op: &Op, is_answered: bool) {
        let keys = &mut self.session.keys.lock();
        if !is_answered {
            keys.start_new_series();
        } else if let Op::Leave(entry) | Op::Detach(entry) = op
            && !entry.has_unanswered_join
            && let Some(slot) = keys.give_back(entry.id, &mut self.numbers)
        {
            self.session.leases.give_back(slot);
        }
    }

    async fn finish(&mut self, op: &Op, sent: Sent) -> Result<Outcome> {
        let (joined, entry) = match (sent, op.entry()) {
            (Sent::Answered(outcome), _) => return Ok(outcome),
            (Sent::Watching(outcome, watch, link), _) => {
                self.watch = Some((watch, link));
                return Ok(outcome);
            }
            (Sent::Joined(joined), Some(entry)) => (Some(joined), entry),
            (Sent::Checking, Some(entry)) => (None, entry),
            (_, None) => return Ok(Outcome::GONE),
        };
        let (link, limit) =
            (self.session.server.link().await?, self.session.server.timeouts().request);
        self.follower.take_if(|follower| !Arc::ptr_eq(&follower.link, &link));
        let follower =
            self.follower.get_or_insert_with(|| Follower::new(link.clone(), self.prefix.clone()));
        let Some(Joined { sequence, queue, .. }) = joined else {
            return link
                .request(limit, follower.status(entry.sequence()))
                .await
                .map(Outcome::Status);
        };
        let status = follower.joined((sequence, entry.mode), queue, self.numbers.in_use() == 1);
        Ok(Outcome::Joined(Position::new(sequence), link.request(limit, status).await?))
    }
}

/// A join's read of the queue may still show an entry that a leave of the same batch has deleted since.
/// Without it, the join may be granted at once.
fn leave_out_deleted(ops: &[Op], sent: &mut [Result<Sent>]) {
    let deleted = ops.iter().zip(&*sent).filter_map(|answered| match answered {
        (Op::Leave(entry), Ok(Sent::Answered(Outcome::Done))) => Some(entry.position?.sequence),
        _ => None,
    });
    let deleted: Vec<_> = deleted.collect();
    for sent in sent {
        if let Ok(Sent::Joined(Joined { queue: Some(queue), .. })) = sent {
            queue.keys.retain(|key| !deleted.contains(&key.create_revision().unsigned_abs()));
        }
    }
}

async fn send(session: &EtcdSession, prefix: &str, op: &Op, reads_queue: bool) -> Result<Sent> {
    let assigned = op.entry().and_then(|entry| session.keys.lock().of(entry.id).cloned());
    let key = assigned.as_ref().map_or("", |assigned| &assigned.key);
    match (op, &assigned) {
        (Op::Join(entry, record), Some(assigned)) => {
            return session
                .create(entry, assigned, (prefix, record), reads_queue)
                .await
                .map(Sent::Joined);
        }
        (Op::Check(entry), _) if !entry.is_granted => return Ok(Sent::Checking),
        (Op::Leave(entry), Some(_)) if entry.keep_for.is_none() => {
            return Ok(Sent::Answered(Outcome::done_if(
                session.leaves.call(key.to_owned()).await?,
            )));
        }
        (_, None) if op.entry().is_some() => return Ok(Sent::Answered(Outcome::GONE)),
        _ => {}
    }
    let request = async |link: Arc<Link<Connection>>| {
        let (kv, root) = (link.kv(), &*session.config.root);
        let is_found = match op {
            Op::Read => {
                return Ok(Sent::Answered(Outcome::Queue(
                    protocol::read(kv, link.leases(), prefix).await?,
                )));
            }
            Op::Watch => {
                let watch =
                    link.watches.watch(prefix.into(), WatchOptions::new().with_prefix()).await;
                return Ok(Sent::Watching(
                    Outcome::Queue(protocol::read(kv, link.leases(), prefix).await?),
                    watch,
                    link,
                ));
            }
            // A mirror lags a little, and a holder needs word from now.
            Op::Check(entry) | Op::Join(entry, _) => {
                let (_, gone) =
                    protocol::find_gone(kv, root, &[(key.to_owned(), entry.sequence())]).await?;
                let status = if gone.is_empty() { EntryStatus::Granted } else { EntryStatus::Gone };
                return Ok(Sent::Answered(Outcome::Status(status)));
            }
            Op::Update(entry, record) => {
                session.history.note_write(&link);
                protocol::update(kv, key, entry.sequence(), record).await
            }
            Op::Leave(_) => protocol::leave_with_keep(kv, link.leases(), key).await,
            Op::Detach(_) => protocol::detach(kv, key).await,
            Op::Keep(entry, record) => {
                keep::keep(&link, key, entry.sequence(), record, entry.keep_for.unwrap_or_default())
                    .await
            }
            Op::Extend(stored, duration) => keep::extend(&link, stored, *duration).await,
            Op::Revoke(stored, record, ttl) => {
                revoke(&link, (root, prefix), stored, record, *ttl).await
            }
            Op::Evict(stored) => protocol::evict(kv, link.leases(), stored).await,
        };
        Ok(Sent::Answered(Outcome::done_if(is_found?)))
    };
    Box::pin(session.server.request(request)).await
}
