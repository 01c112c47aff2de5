//! `Once`, `Job` and `Shards`. One replica crashes or loses its replies, in turn at each millisecond of
//! its protocol. A planted defect for each recipe shows that the checks can fail.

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

mod once {
    use super::*;

    fn call(
        once: Once,
        books: &Books,
        replica: usize,
        key: &str,
        time: Duration,
    ) -> JoinHandle<Result<Ran<(), String>>> {
        let (work, key) =
            (books.clone().work((replica, 0), key.to_owned(), Some(time)), key.to_owned());
        tokio::spawn(async move { once.run(key, |_| futures_util::FutureExt::map(work, Ok)).await })
    }

    /// Three callers ask for one key, and a fourth for another. The first is struck.
    fn violations(retries: u32, defect: Option<Defect>) -> BTreeSet<&'static str> {
        sweep(60, async |world, fault, at| {
            let (books, mut callers) = (Books::default(), Vec::new());
            for _ in 0..4 {
                let (client, link) = world.connect().await;
                callers.push((Once::new(Locks(client, defect), "a").with_retries(retries), link));
            }
            let first = call(callers[0].0.clone(), &books, 0, "key", ms(5));
            sleep(ms(1)).await;
            let second = call(callers[1].0.clone(), &books, 1, "key", ms(5));
            let other_key = call(callers[3].0.clone(), &books, 3, "other", ms(5));
            sleep(at).await;
            fault.strike(&callers[0].1, &first);
            let second = second.await.unwrap().unwrap();
            require(other_key.await.unwrap().unwrap().is_success(), "another key did not run")?;
            sleep(TTL * 3).await;
            let third = call(callers[2].0.clone(), &books, 2, "key", ms(5)).await.unwrap().unwrap();

            let (starts, finishes) = books.count("key");
            books.check_exclusion()?;
            require(starts <= 1 + retries, "ran too often")?;
            require(finishes > 0 || !second.is_success() && !third.is_success(), "false success")?;
            require(!second.is_success() || third.is_success(), "success was forgotten")?;
            let is_harmless = fault == FAULTS[1];
            require(third.is_success() || retries == 0 && !is_harmless, "did not succeed")?;
            require(starts == 1 || !is_harmless, "ran twice without a loss")?;
            let runs = callers[2].0.runs().await.unwrap();
            require(runs.iter().all(|run| run.outcome() != RunOutcome::Running), "still running")
        })
    }

    #[test]
    fn nothing_runs_twice_and_no_interrupted_run_succeeds() {
        assert_eq!(Vec::from_iter(violations(0, None)), NONE);
    }

    #[test]
    fn retry_takes_over_an_interrupted_run() {
        assert_eq!(Vec::from_iter(violations(1, None)), NONE);
    }

    #[test]
    fn planted_defect_is_caught() {
        assert!(violations(0, Some(Defect::KeepsNothing)).contains("ran too often"));
    }

    #[test]
    fn record_lasts_through_a_long_run_and_goes_after_its_retention() {
        on_each_server(async |world| {
            let ((dying, link), other, books) =
                (world.connect().await, world.client().await, Books::default());
            let [dying, once] =
                [dying, other.clone()].map(|client| Once::new(client, "a").with_retention(TTL * 6));
            let long = call(dying, &books, 0, "key", TTL * 100);
            sleep(TTL * 20).await;
            Fault::Crash.strike(&link, &long);
            let Ran::Earlier(run) =
                call(once.clone(), &books, 1, "key", ms(1)).await.unwrap().unwrap()
            else {
                panic!("it has run again");
            };
            assert_eq!((run.outcome(), run.ended()), (RunOutcome::Interrupted, None));
            sleep(TTL * 7).await;
            assert_eq!(
                (once.runs().await.unwrap(), other.list("").await.unwrap()),
                (vec![], vec![])
            );
        });
    }

    #[test]
    fn timeout_outlasts_an_outage_and_ends_in_time() {
        on_each_server(async |world| {
            let ((client, link), books) = (world.connect().await, Books::default());
            link.fail_for(Outage::Silent, TTL * 3);
            let (once, start) = (Once::new(client, "a"), Instant::now());
            let hasty = call(once.clone().with_timeout(ms(100)), &books, 0, "key", ms(1));
            assert_eq!(hasty.await.unwrap().unwrap_err().kind(), ErrorKind::Unavailable);
            assert_eq!(start.elapsed(), ms(500));
            let patient = call(once.with_timeout(TTL * 9), &books, 0, "key", ms(1));
            assert!(patient.await.unwrap().unwrap().is_success());
        });
    }

    #[test]
    fn call_costs_the_same_with_ten_thousand_records_as_with_ten() {
        for kind in [Kind::QUEUES, Kind::STORE] {
            simulate(async {
                let world = World::new(kind);
                let (once, mut costs, mut keys) =
                    (Once::new(world.client().await, "a"), Vec::new(), 0);
                for records in [10, 10_000] {
                    for key in std::mem::replace(&mut keys, records)..records {
                        assert!(
                            once.run(key.to_string(), async |_| Ok::<_, String>(()))
                                .await
                                .unwrap()
                                .is_success()
                        );
                    }
                    let (client, link) = world.connect().await;
                    let (before, start, once) =
                        (link.requests(), Instant::now(), Once::new(client, "a"));
                    for key in [format!("new {records}"), "0".to_owned()] {
                        assert!(
                            once.run(key, async |_| Ok::<_, String>(()))
                                .await
                                .unwrap()
                                .is_success()
                        );
                    }
                    costs.push((link.requests() - before, start.elapsed()));
                }
                assert_eq!(costs[0], costs[1], "{kind:?}");
            });
        }
    }
}

#[cfg(feature = "cron")]
mod job {
    use std::time::UNIX_EPOCH;

    use super::*;
    use crate::{
        recipes::{Fire, Job},
        system,
    };

    const PERIOD: Duration = Duration::from_secs(30);

    /// Time 1 is the first after the start of the world.
    fn start(
        mut job: Job,
        skew: Duration,
        books: &Books,
        replica: usize,
        time: Duration,
    ) -> JoinHandle<Result<()>> {
        job.skew = skew;
        let (books, epoch) = (books.clone(), system::wall_clock() - system::elapsed());
        assert_eq!(epoch.duration_since(UNIX_EPOCH).unwrap().as_secs() % PERIOD.as_secs(), 0);
        tokio::spawn(async move {
            job.run(|fire| {
                let number =
                    fire.time().duration_since(epoch).unwrap().as_secs() / PERIOD.as_secs();
                books.clone().work((replica, 0), number.to_string(), Some(time))
            })
            .await
        })
    }

    fn job(locks: impl DistributedLock) -> Job {
        Job::new(locks, "a", "@every 30s".parse().unwrap())
    }

    async fn until(time: Duration) {
        sleep(time - system::elapsed()).await;
    }

    async fn outcomes(client: &Client) -> Vec<RunOutcome> {
        job(client.clone()).runs().await.unwrap().iter().map(|run| run.outcome()).collect()
    }

    /// The first replica, whose clock is ahead, is struck at the first time. The others are seconds apart.
    fn violations(retries: u32, defect: Option<Defect>) -> BTreeSet<&'static str> {
        sweep(70, async |world, fault, at| {
            let (books, mut replicas) = (Books::default(), Vec::new());
            for (replica, skew) in [5000, 4999, 0].map(ms).into_iter().enumerate() {
                let (client, link) = world.connect().await;
                let job = job(Locks(client, defect)).with_retries(retries);
                replicas.push((link, start(job, skew, &books, replica, ms(5))));
            }
            until(PERIOD - ms(5000) + at).await;
            fault.strike(&replicas[0].0, &replicas[0].1);
            until(PERIOD * 3 + TTL).await;

            books.check_exclusion()?;
            let (starts, finishes) = books.count("1");
            require(starts <= 1 + retries, "ran too often")?;
            require(finishes > 0 || retries == 0 && fault != FAULTS[1], "was not taken over")?;
            require(
                [books.count("2"), books.count("3")] == [(1, 1); 2],
                "a later time did not run once",
            )?;
            let outcomes = outcomes(&world.client().await).await;
            let successes =
                outcomes.iter().filter(|outcome| **outcome == RunOutcome::Succeeded).count();
            require(successes <= 2 + finishes as usize, "false success")?;
            require(!outcomes.contains(&RunOutcome::Skipped), "skipped for no reason")?;
            require(outcomes.len() >= 3, "a time has no record")
        })
    }

    #[test]
    fn each_time_runs_once_whatever_the_clocks_and_the_faults() {
        assert_eq!(Vec::from_iter(violations(0, None)), NONE);
    }

    #[test]
    fn another_replica_takes_over_with_retries() {
        assert_eq!(Vec::from_iter(violations(1, None)), NONE);
    }

    #[test]
    fn planted_defect_is_caught() {
        assert!(violations(0, Some(Defect::ExcludesNobody)).contains("two at work"));
    }

    #[test]
    fn time_during_a_run_is_skipped_and_one_without_a_replica_is_left_out() {
        use RunOutcome::{Skipped, Succeeded};
        on_each_server(async |world| {
            let (client, books) = (world.client().await, Books::default());
            let replica = start(job(client.clone()), ms(0), &books, 0, PERIOD * 3 / 2);
            until(PERIOD * 3 - TTL).await;
            replica.abort();
            until(PERIOD * 5 + TTL).await;
            let _replica = start(job(client.clone()), ms(0), &books, 1, ms(5));
            until(PERIOD * 6 + TTL).await;
            assert_eq!(books.0.lock().finished, ["1", "6"]);
            assert_eq!(outcomes(&client).await, [Succeeded, Skipped, Succeeded]);
        });
    }

    #[test]
    fn outage_costs_only_the_times_that_are_wholly_within_it() {
        on_each_server(async |world| {
            let ((client, link), books) = (world.connect().await, Books::default());
            let replica = start(job(client), ms(0), &books, 0, ms(5));
            until(PERIOD + TTL).await;
            link.fail_for(Outage::Refused, PERIOD * 3);
            until(PERIOD * 5 + TTL).await;
            assert_eq!(books.0.lock().finished, ["1", "4", "5"]);
            assert!(!replica.is_finished());
        });
    }

    #[test]
    fn job_ends_as_soon_as_its_client_is_closed() {
        on_each_server(async |world| {
            let client = world.client().await;
            let replica = start(job(client.clone()), ms(0), &Books::default(), 0, ms(5));
            until(TTL).await;
            client.close().await.unwrap();
            assert_eq!(replica.await.unwrap().unwrap_err().kind(), ErrorKind::Closed);
            assert!(system::elapsed() < TTL + ms(100));
        });
    }

    #[test]
    fn failure_is_tried_as_often_as_the_retries_allow() {
        on_each_server(async |world| {
            let (client, attempts) = (world.client().await, Mutex::new(Vec::new()));
            let job = job(client.clone()).with_retries(2);
            let fail = |fire: Fire| {
                attempts.lock().push(fire.attempt());
                async { Err::<(), _>("disk full") }
            };
            assert!(tokio::time::timeout(PERIOD * 2 - TTL, job.run(fail)).await.is_err());
            assert_eq!(*attempts.lock(), [1, 2, 3]);
            assert_eq!(job.runs().await.unwrap()[2].message(), Some("disk full"));
        });
    }
}

mod shards {
    use super::*;

    fn start(
        locks: impl DistributedLock,
        count: u32,
        books: &Books,
        replica: usize,
    ) -> JoinHandle<Result<()>> {
        let (shards, books) = (Shards::new(locks, "a", count), books.clone());
        tokio::spawn(async move {
            shards
                .run(|shard, _| books.clone().work((replica, shard), shard.to_string(), None))
                .await
        })
    }

    /// A third replica joins, and either it or the senior is struck while the shards move.
    fn violations(defect: Option<Defect>) -> BTreeSet<&'static str> {
        sweep(80, async |world, fault, at| {
            let (books, mut replicas) = (Books::default(), Vec::new());
            for replica in 0..3 {
                sleep(ms(1000)).await;
                let (client, link) = world.connect().await;
                replicas.push((link, start(Locks(client, defect), 7, &books, replica)));
            }
            sleep(at).await;
            let (link, process) = &replicas[at.as_millis() as usize % 2 * 2];
            fault.strike(link, process);
            sleep(TTL * 3).await;
            books.check_exclusion()?;
            let even = if fault == Fault::Crash { &[3, 4][..] } else { &[2, 2, 3] };
            require(books.shares() == even, "uneven")
        })
    }

    #[test]
    fn each_shard_has_one_worker_whatever_strikes_while_they_move() {
        assert_eq!(Vec::from_iter(violations(None)), NONE);
    }

    #[test]
    fn planted_defect_is_caught() {
        assert!(violations(Some(Defect::HidesLosses)).contains("two at work"));
    }

    #[test]
    fn only_the_shards_that_must_move_do_and_a_clean_leave_waits_for_no_ttl() {
        on_each_server(async |world| {
            let (books, mut replicas) = (Books::default(), Vec::new());
            for (replica, moves) in [16, 8, 5, 4].into_iter().enumerate() {
                let before = books.starts();
                replicas.push(start(world.client().await, 16, &books, replica));
                sleep(TTL / 5).await;
                assert_eq!(books.starts() - before, moves);
            }
            let before = books.starts();
            replicas.remove(1).abort();
            sleep(TTL / 10).await;
            assert_eq!((books.shares(), books.starts() - before), (vec![5, 5, 6], 4));

            let odd = start(world.client().await, 15, &books, 9).await.unwrap().unwrap_err();
            assert_eq!(odd.kind(), ErrorKind::InvalidInput);
            assert!(odd.to_string().contains("count of 15, and another of 16"), "{odd}");
            assert_eq!((books.check_exclusion(), books.starts() - before), (Ok(()), 4));
        });
    }

    #[test]
    fn server_that_refuses_new_claims_stops_no_worker() {
        /// Refuses from a certain time on.
        #[derive(Debug)]
        struct Filling(Client, Instant);

        #[async_trait]
        impl DistributedLock for Filling {
            async fn acquire(&self, request: Request) -> Result<Guard> {
                if (self.1..self.1 + TTL * 2).contains(&Instant::now()) {
                    return Err(crate::api::Error::new(ErrorKind::Overloaded, "full"));
                }
                self.0.acquire(request).await
            }

            async fn inspect(&self, name: &str) -> Result<Status> {
                self.0.inspect(name).await
            }
        }

        on_each_server(async |world| {
            let books = Books::default();
            let _staying = start(Filling(world.client().await, Instant::now() + TTL), 8, &books, 0);
            let leaving = start(world.client().await, 8, &books, 1);
            sleep(TTL).await;
            let before = books.starts();
            leaving.abort();
            sleep(TTL).await;
            assert_eq!(books.shares(), [4]);
            sleep(TTL * 2).await;
            assert_eq!((books.shares(), books.starts() - before), (vec![8], 4));
        });
    }

    #[test]
    fn thousand_shards_on_fifty_replicas_settle_and_then_cost_only_renewals() {
        simulate(async {
            let (world, books, mut replicas) =
                (World::new(Kind::QUEUES), Books::default(), Vec::new());
            for replica in 0..50 {
                let (client, link) = world.connect().await;
                replicas.push((link, start(client, 1024, &books, replica)));
            }
            sleep(TTL).await;
            assert_eq!(books.shares(), [vec![20; 26], vec![21; 24]].concat());
            let requests = || replicas.iter().map(|(link, _)| link.requests()).sum::<usize>();
            let (before, starts) = (requests(), books.starts());
            sleep(TTL * 3).await;
            assert!(requests() - before <= 50 * (3 * 7 + 1), "{} requests", requests() - before);
            assert_eq!((books.check_exclusion(), books.starts()), (Ok(()), starts));
        });
    }
}
