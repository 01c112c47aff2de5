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
            let number = fire.time().duration_since(epoch).unwrap().as_secs() / PERIOD.as_secs();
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
