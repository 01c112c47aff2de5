//! Follows a name's queue for its waiters, at a cost that does not grow with the queue.
//!
//! In a short queue it keeps a mirror: it reads the queue once, and then watches its changes. Those come
//! in order, so a waiter that sees the way clear would also have seen its own key go. Far back in a long
//! queue it watches only one or a few keys, some positions ahead, and mirrors the front once one of them
//! has gone. So a release reaches only the next few clients.

use std::{sync::Arc, time::Duration};

use etcd_client::{WatchFilterType, WatchOptions};
use futures_util::future::{BoxFuture, join_all, select_all, try_join_all};
use lock_core::{
    Error, Mode, Result,
    driver::{Change, Entry, EntryStatus, util::Link},
};
use tokio::time::timeout;

use crate::{
    connection::Connection,
    error::classify,
    protocol::{self, Snapshot},
    view::View,
    watches::Watch,
};

/// A mirror without waiters ends after this long, or after so many deletions that it was not needed
/// for. Until then it saves the next request a read.
const IDLE_TIME: Duration = Duration::from_secs(1);
const IDLE_DELETIONS: usize = 16;
/// From this length on, reading a queue costs more than following it.
const WORTH_A_MIRROR: usize = 16;

/// Its watches fall silent when the link closes, so whoever awaits it also awaits that.
pub(crate) struct Follower {
    pub(crate) link: Arc<Link<Connection>>,
    prefix: String,
    state: State,
    /// The last sequence that the mirror is sure to have, if it is only of the front.
    through: Option<u64>,
}

enum State {
    Idle,
    Starting(BoxFuture<'static, Result<Mirror>>),
    Mirroring(Box<Mirror>),
    /// Resolves when the waiters may be near the front.
    FarBack(BoxFuture<'static, Result<()>>),
}

struct Mirror {
    watch: Watch,
    view: View,
    /// Since a waiter last used it.
    deletions: usize,
}

impl Mirror {
    async fn next_change(&mut self) {
        self.deletions += self.view.apply(self.watch.next().await.events());
    }
}

impl Follower {
    pub(crate) fn new(link: Arc<Link<Connection>>, prefix: String) -> Self {
        Self { link, prefix, state: State::Idle, through: None }
    }

    /// Whether it will see a new entry without reading the queue.
    pub(crate) fn sees_joins(&self) -> bool {
        self.through.is_none() && matches!(self.state, State::Starting(_) | State::Mirroring(_))
    }

    /// The status of an entry that has just joined. `read` is the queue, if it was read with the join.
    pub(crate) async fn joined(
        &mut self,
        (sequence, mode): (u64, Mode),
        read: Option<Snapshot>,
        is_only_entry: bool,
    ) -> Result<EntryStatus> {
        // What blocks the earlier entries may not block this one.
        if matches!(self.state, State::FarBack(_)) && (is_only_entry || mode != Mode::Exclusive) {
            self.state = State::Idle;
        }
        let Some(mut snapshot) = read else { return self.status(sequence).await };
        loop {
            let view = View::new(&self.prefix, &snapshot);
            if let Some(keys) = view.far_blockers(sequence, mode) {
                if is_only_entry {
                    self.state = State::FarBack(Box::pin(one_is_deleted(self.link.clone(), keys)));
                }
                return Ok(EntryStatus::Waiting);
            }
            if !snapshot.is_sample {
                return Ok(view.order.status(sequence));
            }
            snapshot = protocol::snapshot(self.link.kv(), &self.prefix, Some(sequence)).await?;
        }
    }

    pub(crate) async fn status(&mut self, sequence: u64) -> Result<EntryStatus> {
        let mirror = self.mirror(sequence).await?;
        let status = mirror.view.order.status(sequence);
        if status == EntryStatus::Waiting || mirror.view.len() > WORTH_A_MIRROR {
            mirror.deletions = 0;
        }
        Ok(status)
    }

    pub(crate) async fn changes(&mut self, waiting: &[Entry]) -> Result<Change> {
        let sequences = || waiting.iter().map(Entry::sequence);
        let (first, last) = (sequences().min().unwrap_or(0), sequences().max().unwrap_or(0));
        // What blocks the first waiter in the most lenient of their modes blocks them all.
        let modes = waiting.iter().map(|entry| entry.mode);
        let mode =
            modes.max_by_key(|mode| (*mode != Mode::Exclusive, mode.limit())).unwrap_or_default();
        loop {
            if let State::FarBack(is_near) = &mut self.state {
                is_near.await?;
                self.start(Some(last));
            }
            let mirror = self.mirror(last).await?;
            let has_moved = std::mem::take(&mut mirror.deletions) > 0;
            if let Some(change) = mirror.view.order.change(waiting) {
                return Ok(change);
            }
            match has_moved.then(|| mirror.view.far_blockers(first, mode)).flatten() {
                Some(keys) => {
                    self.state = State::FarBack(Box::pin(one_is_deleted(self.link.clone(), keys)))
                }
                None => mirror.next_change().await,
            }
        }
    }

    /// Keeps a whole mirror up to date for as long as it may still be of use.
    pub(crate) async fn idle(&mut self) {
        if let (State::Mirroring(mirror), None) = (&mut self.state, self.through) {
            while mirror.deletions < IDLE_DELETIONS
                && timeout(IDLE_TIME, mirror.next_change()).await.is_ok()
            {}
        }
        self.state = State::Idle;
    }

    /// The mirror, once it has seen the entry with `sequence` join.
    async fn mirror(&mut self, sequence: u64) -> Result<&mut Mirror> {
        let is_too_short = self.through.is_some_and(|through| through < sequence);
        if is_too_short || matches!(self.state, State::Idle | State::FarBack(_)) {
            self.start(None);
        }
        if let State::Starting(mirror) = &mut self.state {
            let mirror = mirror.await;
            self.state = State::Idle;
            self.state = State::Mirroring(Box::new(mirror?));
        }
        let State::Mirroring(mirror) = &mut self.state else {
            return Err(Error::unavailable("no mirror"));
        };
        while mirror.view.revision.unsigned_abs() < sequence {
            mirror.next_change().await;
        }
        Ok(mirror)
    }

    /// No entry can join ahead of a waiter, so `through` may leave the rest out. A placeholder can,
    /// so the watch must tell of puts too.
    fn start(&mut self, through: Option<u64>) {
        let (link, prefix) = (self.link.clone(), self.prefix.clone());
        self.through = through;
        self.state = State::Starting(Box::pin(async move {
            let watch =
                link.watches.watch(prefix.clone().into(), WatchOptions::new().with_prefix()).await;
            let view = View::new(&prefix, &protocol::snapshot(link.kv(), &prefix, through).await?);
            Ok(Mirror { watch, view, deletions: usize::from(through.is_some()) })
        }));
    }
}

/// Resolves when one of `keys`, each with its sequence, has been deleted.
async fn one_is_deleted(link: Arc<Link<Connection>>, keys: Vec<(Vec<u8>, u64)>) -> Result<()> {
    let deletions = || WatchOptions::new().with_filters([WatchFilterType::NoPut]);
    let mut watches =
        join_all(keys.iter().map(|(key, _)| link.watches.watch(key.clone(), deletions()))).await;
    // A key that exists may have been deleted and used again, for an entry behind ours.
    let exists = async |(key, sequence): (Vec<u8>, u64)| {
        let found = link.kv().get(key, None).await.map_err(classify)?;
        Ok::<_, Error>(found.kvs().first().map(protocol::sequence_of) == Some(sequence))
    };
    if !try_join_all(keys.into_iter().map(exists)).await?.contains(&false) {
        select_all(watches.iter_mut().map(|watch| Box::pin(watch.next()))).await;
    }
    Ok(())
}
