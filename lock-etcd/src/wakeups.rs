//! Tells waiters of their turn, at a cost that does not grow with the queue.
//!
//! In a short queue, a waiter uses a mirror: a task that reads the name's queue once, and then follows
//! its changes, for all of the client's entries. Changes come in order, so a waiter that sees the way
//! clear would also have seen its own key go. In a long queue, it watches only a gate, which is one or
//! a few keys some places ahead of it, and follows the queue from there. So a release reaches only the
//! next few clients.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use etcd_client::{EventType, KvClient, WatchFilterType, WatchOptions};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, join_all, select_all},
};
use lock_core::{
    Mode, Result,
    driver::{
        Standing, Wake,
        util::{Endpoint, shrink},
    },
};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};

use crate::{
    error::{classify, malformed},
    protocol::{self, Snapshot},
    view::View,
    watches::Watches,
};

/// A mirror without waiters ends after this long, or after so many deletions that it was not needed
/// for. Until then it saves the next request a read.
const IDLE_TIME: Duration = Duration::from_secs(1);
const IDLE_DELETIONS: usize = 16;
/// From this length on, reading a queue costs more than following it.
const WORTH_A_MIRROR: usize = 16;
/// With more entries than this on a name, they share a mirror of its queue, and do not each read it.
pub(crate) const FEW_ENTRIES: usize = 4;

#[derive(Clone)]
pub(crate) struct Wakeups {
    kv: KvClient,
    pub(crate) watches: Watches,
    endpoint: Endpoint,
    /// By the prefix of their name.
    mirrors: Arc<Mutex<HashMap<String, mpsc::UnboundedSender<Question>>>>,
}

/// An entry that has joined.
#[derive(Clone)]
pub(crate) struct Waiter {
    pub(crate) prefix: String,
    pub(crate) sequence: u64,
    pub(crate) mode: Mode,
}

struct Question {
    sequence: u64,
    mode: Mode,
    reply: oneshot::Sender<Verdict>,
}

enum Verdict {
    Granted,
    Gone,
    /// The mirror will say more.
    Near(oneshot::Receiver<Verdict>),
    /// Ask the mirror.
    Unknown,
    /// Follow the front of the queue after this.
    Far(Gate),
    /// Ask the mirror after this: the client has too many waiters for each to follow the queue.
    FarWithOthers(Gate),
}

type Gate = Shared<BoxFuture<'static, ()>>;

impl Wakeups {
    pub(crate) fn new(kv: KvClient, watches: Watches, endpoint: Endpoint) -> Self {
        Self { kv, watches, endpoint, mirrors: Arc::default() }
    }

    pub(crate) fn has_mirror(&self, prefix: &str) -> bool {
        self.mirrors.lock().contains_key(prefix)
    }

    /// Where the entry stands in a queue that was read with its join, unless too little was read.
    pub(crate) fn standing_in(&self, waiter: &Waiter, snapshot: &Snapshot) -> Option<Standing> {
        let view = View::<()>::new(&waiter.prefix, snapshot);
        let gate = view.gate(waiter.sequence, waiter.mode);
        let verdict = match (gate, view.queue.is_granted(waiter.sequence)) {
            (Some(keys), _) => Verdict::Far(self.gate(keys)),
            _ if snapshot.is_sample => return None,
            (None, Some(true)) => Verdict::Granted,
            (None, Some(false)) => Verdict::Unknown,
            (None, None) => Verdict::Gone,
        };
        Some(self.standing_from(waiter.clone(), verdict))
    }

    /// Reads all that is ahead of the entry. Unlike a mirror, this leaves a holder without a watch.
    pub(crate) async fn read_standing(&self, waiter: Waiter) -> Result<Standing> {
        let front =
            protocol::snapshot(self.kv.clone(), &waiter.prefix, Some(waiter.sequence)).await?;
        self.standing_in(&waiter, &front).ok_or_else(malformed)
    }

    /// Asks the name's mirror where the entry stands.
    pub(crate) async fn standing(&self, waiter: Waiter) -> Standing {
        let verdict = self.ask(&waiter).await;
        self.standing_from(waiter, verdict)
    }

    fn standing_from(&self, waiter: Waiter, verdict: Verdict) -> Standing {
        match verdict {
            Verdict::Granted => Standing::Granted,
            Verdict::Gone => Standing::Gone,
            verdict => {
                let wakeups = self.clone();
                Standing::Blocked(Box::pin(async move {
                    tokio::select! {
                        wake = wakeups.wait(&waiter, verdict) => wake,
                        () = wakeups.endpoint.closed() => Wake::Check,
                    }
                }))
            }
        }
    }

    async fn wait(&self, waiter: &Waiter, mut verdict: Verdict) -> Wake {
        loop {
            verdict = match verdict {
                Verdict::Granted => return Wake::Granted,
                Verdict::Gone => return Wake::Check,
                Verdict::Near(next) => next.await.unwrap_or(Verdict::Gone),
                Verdict::Unknown => self.ask(waiter).await,
                Verdict::Far(gate) => {
                    gate.await;
                    Box::pin(self.follow_front(waiter)).await.unwrap_or_else(|_| {
                        self.endpoint.close();
                        Verdict::Gone
                    })
                }
                Verdict::FarWithOthers(gate) => gate.then(|()| self.ask(waiter)).await,
            }
        }
    }

    /// Follows only the entries that are ahead of the waiter, since no others can join there. Only a
    /// placeholder can, so it must hear of puts too.
    async fn follow_front(&self, waiter: &Waiter) -> Result<Verdict> {
        let Waiter { prefix, sequence, mode } = waiter;
        let mut watch =
            self.watches.watch(prefix.clone().into(), WatchOptions::new().with_prefix()).await;
        let front = protocol::snapshot(self.kv.clone(), prefix, Some(*sequence)).await?;
        let mut view = View::<()>::new(prefix, &front);
        if let Some(keys) = view.gate(*sequence, *mode) {
            return Ok(Verdict::Far(self.gate(keys)));
        }
        loop {
            match view.queue.is_granted(*sequence) {
                Some(true) => return Ok(Verdict::Granted),
                Some(false) => view.apply(watch.next().await.events()),
                None => return Ok(Verdict::Gone),
            };
        }
    }

    /// Never answers once the connection is closed.
    async fn ask(&self, waiter: &Waiter) -> Verdict {
        while !self.endpoint.is_closed() {
            let (reply, replied) = oneshot::channel();
            let question = Question { sequence: waiter.sequence, mode: waiter.mode, reply };
            let start = |prefix: &String| {
                let (questions, asked) = mpsc::unbounded_channel();
                self.endpoint.spawn(self.clone().mirror(prefix.clone(), asked));
                questions
            };
            let _ = self
                .mirrors
                .lock()
                .entry(waiter.prefix.clone())
                .or_insert_with_key(start)
                .send(question);
            // A mirror that is ending drops the question, and the next round starts another.
            if let Ok(verdict) = replied.await {
                return verdict;
            }
        }
        std::future::pending().await
    }

    /// Opens when one of `keys` is deleted.
    fn gate(&self, keys: Vec<(Vec<u8>, u64)>) -> Gate {
        let wakeups = self.clone();
        let opens = async move {
            if wakeups.one_is_deleted(keys).await.is_err() {
                wakeups.endpoint.close();
            }
        };
        opens.boxed().shared()
    }

    async fn one_is_deleted(&self, keys: Vec<(Vec<u8>, u64)>) -> Result<()> {
        let mut watches =
            join_all(keys.iter().map(|(key, _)| self.watches.watch(key.clone(), deletions())))
                .await;
        // A key that exists may have been deleted and used again, for an entry behind ours.
        let exists = async |(key, sequence): (Vec<u8>, u64)| {
            let found = self.kv.clone().get(key, None).await;
            found.map(|found| found.kvs().first().map(protocol::sequence_of) == Some(sequence))
        };
        for exists in join_all(keys.into_iter().map(exists)).await {
            if !exists.map_err(classify)? {
                return Ok(());
            }
        }
        select_all(watches.iter_mut().map(|watch| Box::pin(watch.next()))).await;
        Ok(())
    }

    async fn mirror(self, prefix: String, mut questions: mpsc::UnboundedReceiver<Question>) {
        if self.follow(&prefix, &mut questions).await.is_err() {
            self.endpoint.close();
        }
        let mut mirrors = self.mirrors.lock();
        mirrors.remove(&prefix);
        shrink(&mut mirrors);
    }

    async fn follow(
        &self,
        prefix: &str,
        questions: &mut mpsc::UnboundedReceiver<Question>,
    ) -> Result<()> {
        let mut watch = self.watches.watch(prefix.into(), WatchOptions::new().with_prefix()).await;
        let mut mirror = Mirror::new(View::new(
            prefix,
            &protocol::snapshot(self.kv.clone(), prefix, None).await?,
        ));
        while mirror.idle_deletions < IDLE_DELETIONS {
            tokio::select! {
                biased;
                Some(question) = questions.recv() => mirror.early.push(question),
                response = watch.next() => {
                    let events = response.events();
                    for waiter in mirror.view.apply(events) {
                        let _ = waiter.send(Verdict::Gone);
                    }
                    let deletions = events.iter().filter(|event| event.event_type() == EventType::Delete);
                    if let Some(gate) = mirror.after_deletions(deletions.count()) {
                        mirror.send_away(&self.gate(gate));
                        break;
                    }
                }
                () = sleep(IDLE_TIME), if mirror.waiters.is_empty() => break,
            }
            mirror.answer();
        }
        Ok(())
    }
}

fn deletions() -> WatchOptions {
    WatchOptions::new().with_filters([WatchFilterType::NoPut])
}

struct Mirror {
    view: View<oneshot::Sender<Verdict>>,
    /// The client's entries that wait in the view, by sequence.
    waiters: BTreeMap<u64, Mode>,
    /// Questions about entries that the view may not have reached yet.
    early: Vec<Question>,
    idle_deletions: usize,
}

impl Mirror {
    fn new(view: View<oneshot::Sender<Verdict>>) -> Self {
        Self { view, waiters: BTreeMap::new(), early: Vec::new(), idle_deletions: 0 }
    }

    fn answer(&mut self) {
        let revision = self.view.revision.unsigned_abs();
        for Question { sequence, mode, reply } in
            self.early.extract_if(.., |asked| asked.sequence <= revision)
        {
            let verdict = match self.view.queue.is_granted(sequence) {
                Some(true) => Verdict::Granted,
                Some(false) => {
                    let (waiter, next) = oneshot::channel();
                    self.view.queue.wait(sequence, waiter);
                    self.waiters.insert(sequence, mode);
                    Verdict::Near(next)
                }
                None => Verdict::Gone,
            };
            let _ = reply.send(verdict);
            if !self.waiters.is_empty() || self.view.len() > WORTH_A_MIRROR {
                self.idle_deletions = 0;
            }
        }
    }

    /// Wakes those who are now granted. Returns a gate, if all who still wait are far behind one.
    fn after_deletions(&mut self, count: usize) -> Option<Vec<(Vec<u8>, u64)>> {
        if count == 0 {
            return None;
        }
        if self.waiters.is_empty() {
            self.idle_deletions += count;
        }
        for waiter in self.view.queue.take_granted() {
            let _ = waiter.send(Verdict::Granted);
        }
        self.waiters.retain(|sequence, _| self.view.queue.is_waiting(*sequence));
        // What blocks the first waiter in the most lenient of their modes blocks them all.
        let leniency = |mode: &Mode| match mode {
            Mode::Exclusive => 0,
            Mode::Permit { limit } => u64::from(*limit),
            _ => u64::MAX,
        };
        let mode = self.waiters.values().copied().max_by_key(leniency)?;
        self.view.gate(*self.waiters.keys().next()?, mode)
    }

    fn send_away(&mut self, gate: &Gate) {
        let far =
            if self.waiters.len() <= FEW_ENTRIES { Verdict::Far } else { Verdict::FarWithOthers };
        for sequence in self.waiters.keys() {
            if let Some(waiter) = self.view.queue.remove(*sequence) {
                let _ = waiter.send(far(gate.clone()));
            }
        }
    }
}
