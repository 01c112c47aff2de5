//! One name's queue. A batch's writes go out together, and then one look at the queue serves all of
//! its entries.

use std::{
    collections::HashMap,
    future::poll_fn,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
};

use async_trait::async_trait;
use futures_util::{
    FutureExt,
    future::{join_all, try_join_all},
};
use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Change, Entry, EntryId, EntryStatus, Op, Outcome, Pause, Position, Queue, util::Link,
    },
};
use tokio::{sync::OnceCell, time::Instant};
use zookeeper_client::Client;

use crate::{
    connection::Connection,
    error::Result as ZkResult,
    joins::{FirstLook, Join, Joined},
    known::Known,
    listing::Listing,
    protocol::{Verdict, Watch},
    session::ZkSession,
};

/// The server logs all of a session's paths in one record when the session ends, and cannot start
/// again if that record is above 2 MiB. A member with a stricter limit takes 1 MiB.
const MAX_PATH_BYTES: usize = 896 * 1024;
/// With more entries than this on a name, a join does not list the whole queue with it.
const FEW_ENTRIES: usize = 4;

pub(crate) struct ZkQueue {
    session: Arc<ZkSession>,
    name: Arc<str>,
    /// The session's entries on this name, with the bytes of each one's path.
    entries: HashMap<EntryId, usize>,
    /// A guess, which saves a request or a round trip if it is right.
    container_exists: bool,
    known: Known,
    /// For each waiting entry, on what blocks it. That of [`Op::Watch`] has no entry.
    watches: HashMap<Option<EntryId>, Watch>,
}

/// What the request of one operation has brought.
enum Sent {
    Answered(Outcome),
    Watching(Outcome, Watch),
    /// The entry has a node, and its status is still to be found.
    Exists(Position, FirstLook),
}

/// What to read in the round trip of a join.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReadWithJoin {
    Listing,
    /// The container's czxid, for [`Known::grants`].
    Container,
    /// For one of several joins, which all share one look afterwards.
    Nothing,
}

#[async_trait]
impl Queue for ZkQueue {
    async fn apply(&mut self, ops: &[Op]) -> Vec<Result<Outcome>> {
        let counted: Vec<_> = ops.iter().map(|op| self.count(op)).collect();
        let joins = ops.iter().filter(|op| matches!(op, Op::Join(..))).count();
        let read = match joins {
            1 if self.entries.len() <= FEW_ENTRIES => ReadWithJoin::Listing,
            1 => ReadWithJoin::Container,
            _ => ReadWithJoin::Nothing,
        };
        let (session, name, earlier) = (&*self.session, &*self.name, &OnceCell::new());
        let send = async |(op, counted): (&Op, Result<bool>)| match (op, counted?) {
            (Op::Join(entry, record), container_missing) => {
                let join = Join { entry: entry.clone(), record: record.clone(), container_missing };
                create(session, join, read, earlier).await
            }
            _ => send(session, name, op).await,
        };
        let sent = join_all(ops.iter().zip(counted).map(send)).await;

        let (mut outcomes, mut unknown) = (Vec::with_capacity(ops.len()), Vec::new());
        for (index, (op, sent)) in ops.iter().zip(sent).enumerate() {
            outcomes.push(sent.map(|sent| match sent {
                Sent::Answered(outcome) => outcome,
                Sent::Watching(outcome, watch) => {
                    self.watches.insert(None, watch);
                    outcome
                }
                Sent::Exists(position, look) => {
                    unknown.extend(op.entry().map(|entry| Unknown {
                        index,
                        entry,
                        position,
                        look,
                    }));
                    Outcome::GONE
                }
            }));
            self.forget_if_left(op, &outcomes[index]);
        }
        leave_out_deleted(&mut unknown, ops, &outcomes);
        let positions: Vec<_> =
            unknown.iter().map(|unknown| (unknown.index, unknown.position)).collect();
        let (server, found) = (self.session.server.clone(), &mut outcomes);
        if !unknown.is_empty()
            && let Err(error) =
                server.request(|zk, link| self.find_statuses(zk, link, unknown, found)).await
        {
            for (index, position) in positions {
                outcomes[index] = match ops[index] {
                    // A user who may not list can remove the node only by its position. The check that
                    // follows at once brings the error.
                    Op::Join(..) if error.kind() == ErrorKind::PermissionDenied => {
                        let pause = Pause { until: Instant::now(), reason: error.to_string() };
                        Ok(Outcome::Joined(position, EntryStatus::Paused(pause)))
                    }
                    _ => Err(error.clone()),
                };
            }
        }
        outcomes
    }

    async fn changes(&mut self, _: &[Entry]) -> Change {
        poll_fn(|cx| {
            let fired: Vec<_> =
                self.watches.extract_if(|_, watch| watch.poll_unpin(cx).is_ready()).collect();
            if fired.is_empty() {
                return Poll::Pending;
            }
            Poll::Ready(Change::Check(fired.into_iter().filter_map(|(id, _)| id).collect()))
        })
        .await
    }

    async fn idle(&mut self) {
        if self.entries.is_empty() {
            let path = self.session.tree.container(&self.name);
            self.session.containers.remove_in_time(path, &mut self.container_exists).await;
        }
    }
}

/// An entry whose status is to be found, for the operation at `index`.
struct Unknown<'a> {
    index: usize,
    entry: &'a Entry,
    position: Position,
    look: FirstLook,
}

/// A join's listing may still show an entry that a leave of the same batch has deleted since. Without
/// it, the join needs neither a watch nor a second listing.
fn leave_out_deleted(unknown: &mut [Unknown<'_>], ops: &[Op], outcomes: &[Result<Outcome>]) {
    let [Unknown { look: FirstLook::Listing(listing), .. }] = unknown else { return };
    for (op, outcome) in ops.iter().zip(outcomes) {
        if let (Op::Leave(entry @ Entry { keep_for: None, .. }), Ok(Outcome::Done)) = (op, outcome)
            && let Some(index) = entry.position.and_then(|at| listing.index_of(entry.id, at.handle))
        {
            listing.children.remove(index);
            listing.modes.remove(index);
        }
    }
}

impl ZkQueue {
    pub(crate) fn new(session: Arc<ZkSession>, name: Arc<str>) -> Self {
        let (entries, container_exists, known, watches) = Default::default();
        Self { session, name, entries, container_exists, known, watches }
    }

    /// Counts the path of an entry that joins. Returns whether its container is likely to be missing.
    fn count(&mut self, op: &Op) -> Result<bool> {
        let Op::Join(entry, _) = op else { return Ok(false) };
        if !self.entries.contains_key(&entry.id) {
            let bytes = size_of::<u32>() + self.session.tree.path(entry).len();
            let add = |total: usize| Some(total + bytes).filter(|total| *total <= MAX_PATH_BYTES);
            if let Err(total) = self.session.path_bytes.fetch_update(Relaxed, Relaxed, add) {
                let message = format!(
                    "this client's entries, about {}, are as many as one ZooKeeper session can safely \
                     have; release some, or use more clients",
                    total / bytes
                );
                return Err(Error::new(ErrorKind::Overloaded, message));
            }
            self.entries.insert(entry.id, bytes);
        }
        Ok(!std::mem::replace(&mut self.container_exists, true))
    }

    fn forget_if_left(&mut self, op: &Op, outcome: &Result<Outcome>) {
        let (Op::Leave(entry) | Op::Detach(entry)) = op else { return };
        self.watches.remove(&Some(entry.id));
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            self.session.path_bytes.fetch_sub(self.entries.remove(&entry.id).unwrap_or(0), Relaxed);
        }
    }

    /// Applies the grant rule to each of `unknown`, and watches what blocks it.
    async fn find_statuses(
        &mut self,
        zk: Client,
        link: Arc<Link<Connection>>,
        mut unknown: Vec<Unknown<'_>>,
        outcomes: &mut [Result<Outcome>],
    ) -> ZkResult<()> {
        let mut set_status = |Unknown { index, entry, position, .. }: &Unknown<'_>, status| {
            let is_join = entry.position.is_none();
            outcomes[*index] = Ok(if is_join {
                Outcome::Joined(*position, status)
            } else {
                Outcome::Status(status)
            });
        };
        if let Some(container) = self.container_after_joins(&zk, &unknown).await? {
            let is_granted = |Unknown { entry, position, .. }: &mut Unknown<'_>| {
                entry.position.is_none()
                    && self.known.grants(container, position.handle, entry.mode)
            };
            for granted in unknown.extract_if(.., is_granted) {
                set_status(&granted, EntryStatus::Granted);
            }
        }
        while !unknown.is_empty() {
            let front = self.look(&zk, &mut unknown).await?;
            let (tree, listing) =
                (&self.session.tree, front.as_ref().unwrap_or(&self.known.listing));
            let judge = |one: &Unknown<'_>| {
                tree.judge(&zk, &self.name, (one.entry.id, one.position), listing)
            };
            let verdicts = try_join_all(unknown.iter().map(judge)).await?;
            for (one, verdict) in std::mem::take(&mut unknown).into_iter().zip(verdicts) {
                match verdict {
                    Verdict::Granted => set_status(&one, EntryStatus::Granted),
                    Verdict::Gone => set_status(&one, EntryStatus::Gone),
                    Verdict::Blocked(watch) => {
                        self.watches.insert(Some(one.entry.id), or_closed(watch, link.clone()));
                        set_status(&one, EntryStatus::Waiting);
                    }
                    Verdict::ListAgain => unknown.push(one),
                }
            }
        }
        Ok(())
    }

    /// The container's czxid, as read after all of the batch's joins, if [`Known::grants`] can use it.
    async fn container_after_joins(
        &mut self,
        zk: &Client,
        unknown: &[Unknown<'_>],
    ) -> ZkResult<Option<i64>> {
        let joins: Vec<_> = unknown.iter().filter(|one| one.entry.position.is_none()).collect();
        match joins[..] {
            [Unknown { look: FirstLook::Container(czxid), .. }] => Ok(Some(*czxid)),
            [_, _, ..] if self.known.has_no_exclusive() => {
                let stat = zk.check_stat(&self.session.tree.container(&self.name)).await?;
                Ok(stat.map(|stat| stat.czxid))
            }
            _ => Ok(None),
        }
    }

    /// Lists the queue into `known`. For a single entry it may instead return a cheaper look, which
    /// reaches from the front to that entry.
    async fn look(
        &mut self,
        zk: &Client,
        unknown: &mut [Unknown<'_>],
    ) -> ZkResult<Option<Listing>> {
        let (tree, name) = (&self.session.tree, &self.name);
        if let [Unknown { entry, position, look, .. }] = unknown {
            if let FirstLook::Listing(listing) = std::mem::replace(look, FirstLook::Nothing) {
                return Ok(Some(listing));
            }
            if let Some(children) = self.known.few_ahead(entry.id, position.handle)
                && let Some(found) = tree.probe(zk, name, &children).await?
            {
                let mut present = Vec::new();
                for (child, exists) in children.into_iter().zip(found) {
                    if exists { present.push(child) } else { self.known.has_gone(&child) }
                }
                return Ok(Some(Listing::of(0, present)));
            }
        }
        unknown.iter_mut().for_each(|one| one.look = FirstLook::Nothing);
        self.known = Known::new(tree.list(zk, name).await?);
        Ok(None)
    }
}

/// Creates the entry's node, or finds that of an earlier attempt in the listing `earlier`.
async fn create(
    session: &ZkSession,
    join: Join,
    read: ReadWithJoin,
    earlier: &OnceCell<Listing>,
) -> Result<Sent> {
    let (ZkSession { server, tree, .. }, entry) = (session, &join.entry.clone());
    session.sweeper.note_join();
    let is_batched = read == ReadWithJoin::Listing && !entry.has_unanswered_join;
    let Joined { position, made_container, read } = if is_batched {
        session.joins.call(join).await?
    } else {
        let create = async |zk, _| {
            if entry.has_unanswered_join {
                let listing = earlier.get_or_try_init(|| tree.list(&zk, &entry.name)).await?;
                if let Some(position) = tree.find(&zk, entry, listing).await? {
                    return Ok(Joined {
                        position,
                        made_container: false,
                        read: FirstLook::Nothing,
                    });
                }
            }
            tree.create_and_check(&zk, &join, read == ReadWithJoin::Container).await
        };
        Box::pin(server.request(create)).await?
    };
    if made_container {
        session.containers.own.lock().insert(tree.container(&entry.name), ());
    }
    let Some(position) = position else {
        Box::pin(server.request(async |zk, _| tree.leave_by_id(&zk, entry).await)).await?;
        return Err(Error::unavailable(
            "its sequence numbers have run out; its queue must drain first",
        ));
    };
    Ok(Sent::Exists(position, read))
}

/// Sends any operation but a join.
async fn send(session: &ZkSession, name: &str, op: &Op) -> Result<Sent> {
    let tree = &session.tree;
    match op {
        Op::Check(Entry { position: Some(position), .. }) => {
            return Ok(Sent::Exists(*position, FirstLook::Nothing));
        }
        Op::Leave(entry @ Entry { position: Some(_), keep_for: None, .. }) => {
            return Ok(Sent::Answered(Outcome::done_if(
                session.leaves.call(tree.path(entry)).await?,
            )));
        }
        _ => {}
    }
    let request = async |zk: Client, link| {
        let is_found = match op {
            Op::Read => return Ok(Sent::Answered(Outcome::Queue(tree.read(&zk, name).await?))),
            Op::Watch => {
                let watch = or_closed(tree.watch(&zk, name).await?, link);
                return Ok(Sent::Watching(Outcome::Queue(tree.read(&zk, name).await?), watch));
            }
            Op::Update(entry, record) => tree.update(&zk, entry, record).await,
            Op::Leave(entry @ Entry { position: None, .. }) => tree.leave_by_id(&zk, entry).await,
            Op::Leave(entry) => tree.leave_with_keep(&zk, entry).await,
            Op::Detach(entry) => tree.detach(&zk, entry).await,
            Op::Keep(entry, record) => tree.keep(&zk, entry, record).await,
            Op::Extend(stored, duration) => tree.extend(&zk, name, stored, *duration).await,
            Op::Revoke(stored, record, ttl) => tree.revoke(&zk, name, stored, record, *ttl).await,
            Op::Evict(stored) => tree.evict(&zk, name, stored).await,
            Op::Join(..) | Op::Check(_) => Ok(false),
        };
        Ok(Sent::Answered(Outcome::done_if(is_found?)))
    };
    Box::pin(session.server.request(request)).await
}

/// Watches end with their connection. This also keeps the link alive for as long as they exist.
fn or_closed(watch: Watch, link: Arc<Link<Connection>>) -> Watch {
    Box::pin(async move {
        tokio::select! {
            () = watch => {}
            () = link.endpoint().closed() => {}
        }
    })
}
