//! `Once`, `Job` and `Shards`. One replica crashes or loses its replies, in turn at each millisecond of
//! its protocol. A planted defect for each recipe shows that the checks can fail.

#[cfg(feature = "cron")]
mod job;
mod once;
mod shards;

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::{
    Client, Kind, TTL, World, ms,
    network::{Link, Outage},
    world::{on_each_server, simulate},
};
use crate::{
    api::{DistributedLock, ErrorKind, Guard, LockAdmin, Mode, Release, Request, Result, Status},
    recipes::{Once, Ran, RunOutcome, Shards},
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Crash,
    /// For less time than costs a lock, or for more.
    NoReplies(Duration),
}

const FAULTS: [Fault; 3] = [Fault::Crash, Fault::NoReplies(ms(1000)), Fault::NoReplies(ms(15_000))];

impl Fault {
    fn strike<T>(self, link: &Link, process: &JoinHandle<T>) {
        match self {
            Self::Crash => (link.cut(), process.abort()).0,
            Self::NoReplies(time) => link.fail_for(Outage::NoReplies, time),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Defect {
    KeepsNothing,
    ExcludesNobody,
    HidesLosses,
}

/// A client, perhaps with a defect.
#[derive(Clone, Debug)]
struct Locks(Client, Option<Defect>);

struct Holding(#[expect(dead_code)] Guard);

impl Release for Holding {}

#[async_trait]
impl DistributedLock for Locks {
    async fn acquire(&self, mut request: Request) -> Result<Guard> {
        match self.1 {
            Some(Defect::KeepsNothing) => request.keep_for = None,
            Some(Defect::ExcludesNobody) => request.mode = Mode::Shared,
            _ => {}
        }
        let guard = self.0.acquire(request).await?;
        if self.1 != Some(Defect::HidesLosses) {
            return Ok(guard);
        }
        let (name, mode, token) = (guard.name().to_owned(), guard.mode(), guard.token());
        Ok(Guard::new(&name, mode, token, Holding(guard)).0)
    }

    async fn inspect(&self, name: &str) -> Result<Status> {
        self.0.inspect(name).await
    }

    async fn next_status(&self, name: &str, seen: Option<&Status>) -> Result<Status> {
        self.0.next_status(name, seen).await
    }

    fn as_admin(&self) -> Option<&dyn LockAdmin> {
        self.0.as_admin()
    }
}

/// What the work of all replicas has done. Each piece of work uses one resource, which is a shard or 0.
#[derive(Clone, Default)]
struct Books(Arc<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    /// By resource, the replicas at work.
    at_work: BTreeMap<u32, Vec<usize>>,
    has_overlapped: bool,
    started: Vec<String>,
    finished: Vec<String>,
}

struct AtWork(Books, u32, usize);

impl Drop for AtWork {
    fn drop(&mut self) {
        self.0.0.lock().at_work.entry(self.1).or_default().retain(|replica| *replica != self.2);
    }
}

impl Books {
    /// Without a `time`, it never ends.
    async fn work(self, (replica, resource): (usize, u32), key: String, time: Option<Duration>) {
        {
            let Entries { at_work, has_overlapped, started, .. } = &mut *self.0.lock();
            *has_overlapped |= !at_work.entry(resource).or_default().is_empty();
            at_work.entry(resource).or_default().push(replica);
            started.push(key.clone());
        }
        let _at_work = AtWork(self.clone(), resource, replica);
        match time {
            Some(time) => sleep(time).await,
            None => pending().await,
        }
        self.0.lock().finished.push(key);
    }

    /// How often the work for `key` has started, and finished.
    fn count(&self, key: &str) -> (u32, u32) {
        let (entries, count) =
            (self.0.lock(), |keys: &[String]| keys.iter().filter(|own| *own == key).count());
        (count(&entries.started) as u32, count(&entries.finished) as u32)
    }

    /// How many shards each replica has that has any, in ascending order.
    fn shares(&self) -> Vec<usize> {
        let mut shares = BTreeMap::<usize, usize>::new();
        self.0
            .lock()
            .at_work
            .values()
            .flatten()
            .for_each(|replica| *shares.entry(*replica).or_default() += 1);
        let mut shares = Vec::from_iter(shares.into_values());
        shares.sort_unstable();
        shares
    }

    fn starts(&self) -> usize {
        self.0.lock().started.len()
    }

    fn check_exclusion(&self) -> Finding {
        require(!self.0.lock().has_overlapped, "two at work")
    }
}

type Finding = std::result::Result<(), &'static str>;

fn require(holds: bool, violation: &'static str) -> Finding {
    if holds { Ok(()) } else { Err(violation) }
}

/// Runs `scenario` with each fault at each of `steps` milliseconds, and returns the violations.
fn sweep(
    steps: u64,
    scenario: impl AsyncFn(&World, Fault, Duration) -> Finding,
) -> BTreeSet<&'static str> {
    let mut violations = BTreeSet::new();
    for kind in [Kind::QUEUES, Kind::STORE] {
        for (fault, at) in
            FAULTS.into_iter().flat_map(|fault| (0..steps).map(move |at| (fault, at)))
        {
            let finding =
                simulate(async { scenario(&World::with_seed(kind, at), fault, ms(at)).await });
            if let Err(violation) = finding
                && violations.insert(violation)
            {
                println!("{violation}: {fault:?} at {at} ms on {kind:?}");
            }
        }
    }
    violations
}

const NONE: [&str; 0] = [];
