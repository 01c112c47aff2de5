//! A task for each name in use. It puts the operations that arrive together into one swap, and polls
//! once for all of the session's waiters and watchers.

use std::{
    future::pending,
    sync::{Arc, Weak},
};

use futures_util::{FutureExt, StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};

use super::{
    pace::{POLL, Pace, RARE_POLL},
    queue::Op,
    shared::Shared,
    swap::{Changed, StoredQueue, View},
};
use crate::{
    Error, Result,
    driver::{
        EntryId, Stored,
        util::{shrink, spawn},
    },
    system::{HashMap, watch},
};

/// One write can number 256 entries: these, a helped client's, and those of the write before.
const CALLS_PER_SWAP: usize = 64;
/// A client that is further back lets hints pass, or every write would wake the whole queue.
const NEAR: usize = 2;

/// A queue as the task last saw it.
#[derive(Debug, Default)]
pub(super) struct Seen {
    pub(super) view: View,
    /// The session's own entries: the sequence of each, and whether it is granted.
    pub(super) own: HashMap<EntryId, (u64, bool)>,
}

/// Who asks, which decides how much the task has to find out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    Entry,
    /// An entry whose join went unanswered.
    EntryInDoubt,
    /// Must see no dead entry, wherever it stands.
    Observer,
}

pub(super) struct Answer {
    /// Whether the operation found its entry.
    pub(super) found: bool,
    pub(super) seen: Arc<Seen>,
    /// What the task sees later. It closes after an error, and the caller must then ask again.
    pub(super) later: watch::Receiver<Arc<Seen>>,
}

struct Call {
    op: Op,
    caller: Caller,
    reply: oneshot::Sender<Result<Answer>>,
}

type Senders = Mutex<HashMap<String, mpsc::UnboundedSender<Call>>>;

/// The tasks of one session. They end when this is dropped.
pub(super) struct NameTasks {
    pub(super) shared: Arc<Shared>,
    senders: Arc<Senders>,
}

impl NameTasks {
    pub(super) fn new(shared: Shared) -> Self {
        Self { shared: Arc::new(shared), senders: Arc::default() }
    }

    pub(super) async fn call(&self, name: &str, op: Op, caller: Caller) -> Result<Answer> {
        let (reply, replied) = oneshot::channel();
        {
            let mut senders = self.senders.lock();
            let sender = senders.entry(name.to_owned()).or_insert_with(|| self.start(name));
            let _ = sender.send(Call { op, caller, reply });
        }
        replied.await.map_err(|_| Error::unavailable("the session is closing"))?
    }

    /// The entries of `name` that are alive by the store's clock.
    pub(super) async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        let view = &self.call(name, Op::Look, Caller::Observer).await?.seen.view;
        let alive = self.shared.without_overdue(view);
        let queue = alive.as_ref().map_or(&view.queue, |(queue, _)| queue);
        Ok(queue.entries.iter().map(|queued| queued.stored(view.now)).collect())
    }

    pub(super) fn stop_all(&self) {
        self.senders.lock().clear();
    }

    fn start(&self, name: &str) -> mpsc::UnboundedSender<Call> {
        let (sender, calls) = mpsc::unbounded_channel();
        let task = NameTask {
            queue: StoredQueue::new(self.shared.clone(), name),
            senders: Arc::downgrade(&self.senders),
            calls,
            seen: Some(Arc::default()),
            waiters: watch::Sender::default(),
            observers: watch::Sender::default(),
            pace: Pace::default(),
            next_expiry: None,
            hints: None,
        };
        spawn(task.run());
        sender
    }
}

struct NameTask {
    queue: StoredQueue,
    senders: Weak<Senders>,
    calls: mpsc::UnboundedReceiver<Call>,
    /// `None` after an error.
    seen: Option<Arc<Seen>>,
    waiters: watch::Sender<Arc<Seen>>,
    observers: watch::Sender<Arc<Seen>>,
    pace: Pace,
    /// When a session or keep that matters may expire.
    next_expiry: Option<Instant>,
    hints: Option<BoxStream<'static, ()>>,
}

impl NameTask {
    async fn run(mut self) {
        while let Some(calls) = self.next_calls().await {
            Box::pin(self.serve(calls)).await;
        }
    }

    /// Waits for calls, or returns none when it is time to poll. `None` ends the task.
    async fn next_calls(&mut self) -> Option<Vec<Call>> {
        loop {
            let is_observed = !self.observers.is_closed();
            let has_entries = self.seen.as_ref().is_some_and(|seen| !seen.own.is_empty());
            if !is_observed && !has_entries && self.retire() {
                return None;
            }
            let poll = self.next_poll(is_observed);
            let mut calls = Vec::new();
            tokio::select! {
                biased;
                count = self.calls.recv_many(&mut calls, CALLS_PER_SWAP) => {
                    calls.retain(|call| !call.reply.is_closed());
                    if count == 0 {
                        return None;
                    } else if !calls.is_empty() {
                        return Some(calls);
                    }
                }
                () = self.observers.closed(), if is_observed => {}
                () = poll.wait(&mut self.hints) => return Some(Vec::new()),
            }
        }
    }

    /// Returns false if a call has come in after all.
    fn retire(&self) -> bool {
        let Some(senders) = self.senders.upgrade() else { return true };
        let mut senders = senders.lock();
        if !self.calls.is_empty() {
            return false;
        }
        // If the channel is closed, the name may have another task by now.
        if !self.calls.is_closed() {
            senders.remove(&self.queue.name);
            shrink(&mut senders);
        }
        true
    }

    /// Also subscribes to hints while they are of use.
    fn next_poll(&mut self, is_observed: bool) -> Poll {
        let (shared, now, distance) = (&self.queue.shared, Instant::now(), self.pace.distance());
        if distance.is_none() && !is_observed {
            self.hints = None;
            return Poll::Never;
        }
        let store = &shared.records.store;
        let is_near = is_observed || distance <= Some(NEAR);
        if is_near || store.hints_are_complete() {
            self.hints.get_or_insert_with(|| store.hints(&self.queue.key).fuse().boxed());
        } else {
            self.hints = None;
        }
        let paced = match self.pace.pause(now) {
            POLL => shared.next_slow_poll(),
            pause => now + pause,
        };
        let latest = if store.hints_are_complete() { now + RARE_POLL } else { paced };
        let latest = self.next_expiry.map_or(latest, |expiry| expiry.min(latest));
        Poll::Between { earliest: if is_near { now } else { paced.min(latest) }, latest }
    }

    async fn serve(&mut self, calls: Vec<Call>) {
        let has_caller = |caller| calls.iter().any(|call| call.caller == caller);
        let is_observed = has_caller(Caller::Observer) || !self.observers.is_closed();
        let fence = has_caller(Caller::EntryInDoubt);
        let (ops, callers): (Vec<_>, Vec<_>) =
            calls.into_iter().map(|call| (call.op, (call.caller, call.reply))).unzip();
        let guess = self.seen.take().map(|seen| seen.view.clone());
        let (queue, hints) = (&self.queue, &mut self.hints);
        // What follows sees the changes that have been hinted at so far.
        while hints.as_mut().is_some_and(|hints| hints.next().now_or_never().flatten().is_some()) {}
        let outcome = queue.change_and_reap(guess, &ops, fence, is_observed).await;
        match outcome {
            Ok((Changed { view, found }, next_expiry)) => {
                self.next_expiry = next_expiry;
                let seen = self.publish(view);
                for ((caller, reply), found) in callers.into_iter().zip(found) {
                    let later =
                        if caller == Caller::Observer { &self.observers } else { &self.waiters };
                    let answer =
                        |found| Answer { found, seen: seen.clone(), later: later.subscribe() };
                    let _ = reply.send(found.map(answer));
                }
            }
            Err(error) => {
                (self.waiters, self.observers, self.pace) = Default::default();
                for (_, reply) in callers {
                    let _ = reply.send(Err(error.clone()));
                }
            }
        }
    }

    fn publish(&mut self, view: View) -> Arc<Seen> {
        let (mut own, mut nearest) = (HashMap::default(), None::<(EntryId, usize)>);
        for (ahead, (queued, is_granted)) in view.queue.with_grants().enumerate() {
            if queued.session != Some(self.queue.shared.session) {
                continue;
            }
            own.insert(queued.id, (queued.sequence.unwrap_or(0), is_granted));
            let distance = ahead.saturating_sub(queued.mode.limit()) + 1;
            if !is_granted && nearest.is_none_or(|(_, least)| distance < least) {
                nearest = Some((queued.id, distance));
            }
        }
        self.pace.observe(nearest, Instant::now());
        let seen = Arc::new(Seen { view, own });
        for listeners in [&self.waiters, &self.observers] {
            listeners.send_if_modified(|last| {
                let is_news = last.view.version != seen.view.version;
                *last = seen.clone();
                is_news
            });
        }
        self.seen.insert(seen).clone()
    }
}

enum Poll {
    Never,
    /// At the first hint after `earliest`, or else at `latest`.
    Between {
        earliest: Instant,
        latest: Instant,
    },
}

impl Poll {
    async fn wait(self, hints: &mut Option<BoxStream<'static, ()>>) {
        let Self::Between { earliest, latest } = self else { return pending().await };
        let hint = async {
            if earliest > Instant::now() {
                sleep_until(earliest).await;
            }
            hints.as_mut()?.next().await
        };
        tokio::select! {
            biased;
            Some(()) = hint => {}
            () = sleep_until(latest) => {}
        }
    }
}
