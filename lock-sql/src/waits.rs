//! Waits for [signals](crate::signals) on a server, for all of a session's names in one statement.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::FutureExt;
use lock_core::{
    driver::{
        Settings,
        util::{Timeouts, spawn},
    },
    store::SignalWait,
};
use parking_lot::Mutex;
use tokio::{
    sync::{Mutex as AsyncMutex, MutexGuard, oneshot},
    time::{Instant, sleep_until, timeout},
};

use crate::signals::MOST_AWAITED;

/// No database can block on one of several locks. So the server looks at them this often.
pub(crate) const LOOK: Duration = Duration::from_millis(10);
const LONGEST_ROUND: Duration = Duration::from_millis(250);
/// With a TTL that allows only shorter rounds, polling costs less.
const SHORTEST_ROUND: Duration = Duration::from_millis(50);
/// A round starts only this long after a request. So a renewal of several requests waits for one round at most.
const QUIET: Duration = Duration::from_millis(2);

#[async_trait]
pub(crate) trait Blocking: Send + Sync + 'static {
    fn waits(&self) -> &Waits;

    /// Blocks on the server for up to `limit`, and returns those of `ids` that are not raised. Returns
    /// `None` if it cannot tell.
    async fn block(&self, ids: &[u64], limit: Duration) -> Option<Vec<u64>>;
}

pub(crate) struct Waits {
    round: Duration,
    timeouts: Timeouts,
    state: Mutex<State>,
    /// Locked while the connection is in use. The instant is when the last request ended.
    connection: AsyncMutex<Instant>,
}

#[derive(Default)]
struct State {
    /// Dropping a sender ends its wait.
    waiters: Vec<(Vec<u64>, oneshot::Sender<()>)>,
    has_task: bool,
    /// The end of the round that is under way.
    round_ends: Option<Instant>,
}

/// A request on the connection, until it is dropped.
pub(crate) struct Request<'a>(MutexGuard<'a, Instant>);

impl Drop for Request<'_> {
    fn drop(&mut self) {
        *self.0 = Instant::now();
    }
}

impl Waits {
    pub(crate) fn new(settings: &Settings) -> Self {
        let timeouts = Timeouts::new(settings, settings.ttl);
        Self {
            round: LONGEST_ROUND.min(settings.ttl / 40).min(timeouts.request / 8),
            timeouts,
            state: Mutex::default(),
            connection: AsyncMutex::new(Instant::now()),
        }
    }

    /// Waits until no round is under way.
    pub(crate) async fn request(&self) -> Request<'_> {
        Request(self.connection.lock().await)
    }

    async fn until_quiet(&self) -> MutexGuard<'_, Instant> {
        loop {
            let connection = self.connection.lock().await;
            let quiet = *connection + QUIET;
            if quiet <= Instant::now() {
                return connection;
            }
            drop(connection);
            sleep_until(quiet).await;
        }
    }

    /// The signals for the next round, unless nobody waits any more.
    fn start_round(&self) -> Option<Vec<u64>> {
        let state = &mut *self.state.lock();
        state.waiters.retain(|(_, waiter)| !waiter.is_closed());
        state.has_task = !state.waiters.is_empty();
        state.round_ends = state.has_task.then(|| Instant::now() + self.round);
        state.has_task.then(|| state.waiters.iter().flat_map(|(ids, _)| ids).copied().collect())
    }

    fn end_round(&self, lowered: &[u64]) {
        let state = &mut *self.state.lock();
        state.waiters.retain(|(ids, _)| !ids.iter().any(|id| lowered.contains(id)));
        state.round_ends = None;
    }
}

/// As [`Signals::wait`](lock_core::store::Signals::wait).
pub(crate) fn wait(database: Arc<impl Blocking>, ids: &[u64]) -> SignalWait {
    let (now, (waiter, ended)) = (Instant::now(), oneshot::channel());
    let state = &mut *database.waits().state.lock();
    state.waiters.retain(|(_, waiter)| !waiter.is_closed());
    let awaited = ids.len() + state.waiters.iter().map(|(ids, _)| ids.len()).sum::<usize>();
    if awaited <= MOST_AWAITED && database.waits().round >= SHORTEST_ROUND {
        state.waiters.push((ids.to_vec(), waiter));
        if !std::mem::replace(&mut state.has_task, true) {
            spawn(wait_in_rounds(database.clone()));
        }
    }
    // A short wait is better served by the client's first polls, which come more often than `LOOK`.
    let start = if awaited > 1 { now + LOOK * 4 } else { now };
    let prompt_from = state.round_ends.map_or(start, |end| end.max(start));
    SignalWait { lowered: ended.map(drop).boxed(), prompt_from }
}

async fn wait_in_rounds(database: Arc<impl Blocking>) {
    let waits = database.waits();
    loop {
        let _connection = waits.until_quiet().await;
        let Some(ids) = waits.start_round() else { return };
        let lowered = timeout(waits.timeouts.store_call(), database.block(&ids, waits.round)).await;
        waits.end_round(&lowered.ok().flatten().unwrap_or(ids));
    }
}
