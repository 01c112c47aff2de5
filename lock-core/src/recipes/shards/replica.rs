//! One replica: it shows its claims on `<name>#members`, follows the others', and holds the lock of each
//! shard that it claims. Exclusion rests on those locks alone. The claims only spread them.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::StreamExt;
use tokio::{
    sync::{Mutex, OwnedMutexGuard, mpsc::UnboundedSender},
    task::{AbortHandle, JoinSet},
    time::sleep,
};

use super::{Shards, plan::Member};
use crate::{
    api::{DistributedLockExt, Error, Guard, Loss, Mode, Release, Request, Result},
    recipes::background::{RETRY_PAUSE, next_failure, pause_or_fail},
    system::random_id,
};

/// After it has changed its claims, a replica pauses for up to this long for each member. Every change
/// is read by all, so a large fleet should make few.
const PAUSE_PER_MEMBER: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(super) struct Replica {
    shards: Shards,
    sender: UnboundedSender<(u32, Guard)>,
    /// One for each shard. Its worker holds it, so that no second one starts here while that is stopping.
    workers: Arc<[Arc<Mutex<()>>]>,
}

/// The task that holds or waits for a shard.
struct Claim {
    task: AbortHandle,
    is_held: Arc<AtomicBool>,
}

/// What a worker's guard keeps until it is dropped.
struct InUse {
    _lock: Guard,
    _worker: OwnedMutexGuard<()>,
}

impl Release for InUse {}

impl Replica {
    pub(super) fn new(shards: Shards, sender: UnboundedSender<(u32, Guard)>) -> Self {
        Self { workers: (0..shards.count).map(|_| Arc::default()).collect(), shards, sender }
    }

    pub(super) async fn run(self) -> Result<Infallible> {
        loop {
            let Err(error) = self.take_part().await;
            pause_or_fail(error).await?;
        }
    }

    /// Joins as the most junior, and goes on until its hold among the members is lost.
    async fn take_part(&self) -> Result<Infallible> {
        let (locks, name) = (&self.shards.locks, self.name_of_members());
        let ranks = self.read_members().await?.into_iter().map(|member| member.seniority.0);
        let rank = ranks.max().map_or(0, |rank| rank.saturating_add(1));
        let seniority = (rank, random_id().map_err(Error::no_randomness)?);
        let mut own = Member { count: self.shards.count, seniority, claims: [].into() };
        let mut shown = self.show(&own).await?;
        // Of two that join at once with different counts, at least one finds the other now.
        let mut members = shown.while_held(self.read_members()).await??;

        let (mut changes, mut tasks) = (locks.watch(&name), JoinSet::new());
        let (mut claims, mut is_shown) = (BTreeMap::<u32, Claim>::new(), true);
        loop {
            let holds = |shard| claims.get(&shard).is_some_and(|claim| claim.is_held.load(Relaxed));
            let wanted = own.next_claims(holds, &members);
            if wanted != own.claims {
                for (_, claim) in claims.extract_if(.., |shard, _| !wanted.contains(shard)) {
                    claim.task.abort();
                }
                for &shard in wanted.difference(&own.claims) {
                    let is_held = Arc::<AtomicBool>::default();
                    let task = tasks.spawn(self.clone().hold(shard, is_held.clone()));
                    claims.insert(shard, Claim { task, is_held });
                }
                (own.claims, is_shown) = (wanted, false);
            }
            if !is_shown {
                // A server that is full refuses new entries, and that must not stop the workers.
                match shown.while_held(self.show(&own)).await? {
                    Ok(guard) => (shown, is_shown) = (guard, true),
                    Err(error) => pause_or_fail(error).await?,
                }
                sleep(PAUSE_PER_MEMBER.mul_f64(members.len() as f64 * fastrand::f64())).await;
            }
            tokio::select! {
                biased;
                loss = shown.lost() => return Err(loss.error(&name)),
                Some(error) = next_failure(&mut tasks) => return Err(error),
                Some(status) = changes.next() => match status {
                    Ok(status) => members = Member::all_in(&status),
                    Err(error) => {
                        pause_or_fail(error).await?;
                        changes = locks.watch(&name);
                    }
                },
                // A shard that two claim may have changed hands.
                () = sleep(RETRY_PAUSE) => {}
            }
        }
    }

    /// Fails if any has another count.
    async fn read_members(&self) -> Result<Vec<Member>> {
        let Shards { locks, name, count } = &self.shards;
        let members = Member::all_in(&locks.next_status(&self.name_of_members(), None).await?);
        match members.iter().find(|member| member.count != *count) {
            None => Ok(members),
            Some(other) => Err(Error::invalid(format!(
                "shards {name:?}: this replica has a count of {count}, and another of {}; to change \
                 the count, stop all replicas first",
                other.count
            ))),
        }
    }

    async fn show(&self, own: &Member) -> Result<Guard> {
        let request = Request::new(self.name_of_members()).with_mode(Mode::Shared);
        self.shards.locks.acquire(request.with_metadata(own.to_metadata())).await
    }

    /// Takes the shard's lock for a worker, and again whenever that has ended. Aborting it ends the
    /// worker's guard.
    async fn hold(self, shard: u32, is_held: Arc<AtomicBool>) -> Result<Infallible> {
        let name = self.shards.name_of(shard);
        loop {
            is_held.store(false, Relaxed);
            let worker = self.workers[shard as usize].clone().lock_owned().await;
            let lock = match self.shards.locks.lock(&name).await {
                Ok(lock) => lock,
                Err(error) => {
                    pause_or_fail(error).await?;
                    continue;
                }
            };
            is_held.store(true, Relaxed);
            let assignment = lock.child(Mode::Exclusive, ());
            let guard = assignment.child(Mode::Exclusive, InUse { _lock: lock, _worker: worker });
            let ended = guard.lost();
            let _ = self.sender.send((shard, guard));
            if ended.await == Loss::Released {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    fn name_of_members(&self) -> String {
        format!("{}#members", self.shards.name)
    }
}
