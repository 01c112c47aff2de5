use std::{
    collections::BTreeMap,
    future::pending,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use futures_util::future::join_all;
use lock_core::{
    DistributedLock, ErrorKind, Job, Mode, Once, Prefixed, Ran, Request, Run, RunOutcome, Shards,
};
use tokio::sync::oneshot;

use crate::{
    Client, Kit,
    wait::{eventually, queued, soon},
};

const HOUR: Duration = Duration::from_secs(3600);

async fn clients<const N: usize>(kit: &Kit) -> [Client; N] {
    join_all([""; N].map(|settings| kit.client(settings))).await.try_into().unwrap()
}

pub async fn status_shows_keeps_and_waiters(kit: &Kit) {
    let [client, other] = clients(kit).await;
    let before = SystemTime::now();
    let guard = client.acquire(Request::new("a").with_keep_for(HOUR)).await.unwrap();
    let _reader =
        queued(&other, Request::new("a").with_mode(Mode::Shared).with_metadata("note")).await;
    let _writer = queued(&other, Request::new("a")).await;
    let status = other.inspect("a").await.unwrap();
    let waiters: Vec<_> =
        status.waiters().iter().map(|w| (w.mode(), w.metadata(), w.client())).collect();
    let process = status.holders()[0].client();
    assert_eq!(waiters, [(Mode::Shared, Some("note"), process), (Mode::Exclusive, None, process)]);
    assert!(status.holders()[0].is_present());

    guard.release().await.unwrap();
    let holder = other.inspect("a").await.unwrap().holders()[0].clone();
    let slack = Duration::from_secs(3);
    let expected = before + HOUR - slack..SystemTime::now() + HOUR + slack;
    assert!(!holder.is_present() && expected.contains(&holder.kept_until().unwrap()), "{holder:?}");
}

pub async fn one_of_many_callers_runs_a_key_and_the_rest_learn_how_it_ended(kit: &Kit) {
    let callers =
        clients::<4>(kit).await.map(|client| Once::new(Prefixed::new(client, "app/"), "migrate"));
    let fail = async |_| Err::<(), _>("no such\ncolumn");
    let outcomes = join_all(callers.iter().map(|once| once.run("v1 #é%23", fail))).await;
    let earlier = |ran| if let Ran::Earlier(run) = ran { Some(run) } else { None };
    let told: Vec<Run> = outcomes.into_iter().map(Result::unwrap).filter_map(earlier).collect();
    let told: Vec<_> = told.iter().map(|run| (run.outcome(), run.message())).collect();
    assert_eq!(told, [(RunOutcome::Failed, Some("no such\ncolumn")); 3]);

    let [first, second, ..] = callers;
    let (started, has_started) = oneshot::channel();
    let hang = async move |_| {
        started.send(()).unwrap();
        pending::<Result<(), String>>().await
    };
    let retry = tokio::spawn(async move { first.with_retries(1).run("v1 #é%23", hang).await });
    soon(has_started).await.unwrap();
    let busy = second.clone().with_timeout(Duration::ZERO).run("v1 #é%23", fail).await;
    assert_eq!(busy.unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!(second.runs().await.unwrap()[1].outcome(), RunOutcome::Running);
    retry.abort();
    let told = earlier(second.run("v1 #é%23", fail).await.unwrap()).unwrap();
    assert_eq!((told.attempt(), told.outcome()), (2, RunOutcome::Interrupted));

    assert!(second.run("v2", async |_| Ok::<_, String>(())).await.unwrap().is_success());
    eventually("the runs are listed", async || {
        let runs = second.runs().await.unwrap();
        runs.iter().map(|run| format!("{} {} {}", run.key(), run.attempt(), run.outcome())).eq([
            "v1 #é%23 1 failed",
            "v1 #é%23 2 interrupted",
            "v2 1 succeeded",
        ])
    })
    .await;
}

pub async fn each_scheduled_time_runs_on_one_replica(kit: &Kit) {
    let times = Mutex::new(Vec::new());
    let jobs =
        clients::<3>(kit).await.map(|client| Job::new(client, "a", "@every 1s".parse().unwrap()));
    let work = |fire: lock_core::Fire| {
        times.lock().unwrap().push(fire.time());
        async {}
    };
    let has_succeeded = |run: &&Run| run.outcome() == RunOutcome::Succeeded;
    let three_runs =
        async || jobs[0].runs().await.unwrap().iter().filter(has_succeeded).count() >= 3;
    tokio::select! {
        ended = join_all(jobs.iter().map(|job| job.run(work))) => panic!("{ended:?}"),
        () = eventually("three times have run", three_runs) => {}
    }
    let mut times = times.into_inner().unwrap();
    times.sort();
    assert!(times.len() >= 3 && times.is_sorted_by(|one, next| one < next), "{times:?}");
}

/// By shard, the replica that works on it.
type Owners = Arc<Mutex<BTreeMap<u32, usize>>>;

struct Worker(Owners, u32);

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.lock().unwrap().remove(&self.1);
    }
}

async fn spread(kit: &Kit, count: u32, replicas: usize) {
    let (owners, mut tasks) = (Owners::default(), Vec::new());
    for replica in 0..replicas {
        let (shards, owners) = (Shards::new(kit.client("").await, "a", count), owners.clone());
        let work = move |shard, _| {
            let earlier = owners.lock().unwrap().insert(shard, replica);
            assert_eq!(earlier, None, "shard {shard} has two workers");
            let worker = Worker(owners.clone(), shard);
            async move {
                let _worker = worker;
                pending().await
            }
        };
        tasks.push(tokio::spawn(async move { shards.run(work).await }));
    }
    for alive in [replicas, replicas - 1] {
        let start = std::time::Instant::now();
        tasks.drain(alive..).for_each(|task| task.abort());
        eventually("the shards are spread evenly", async || {
            let owners = owners.lock().unwrap();
            let shares: Vec<_> =
                (0..alive).map(|own| owners.values().filter(|r| **r == own).count()).collect();
            assert!(tasks.iter().all(|task| !task.is_finished()));
            shares.iter().sum::<usize>() == count as usize
                && shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1
        })
        .await;
        println!("{count} shards on {alive} replicas have settled in {:.1?}", start.elapsed());
    }
}

pub async fn shards_spread_over_those_who_are_there(kit: &Kit) {
    spread(kit, 8, 3).await;
}

pub async fn thousand_shards_spread_over_fifty_replicas(kit: &Kit) {
    spread(kit, 1024, 50).await;
}
