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
        let Ran::Earlier(run) = call(once.clone(), &books, 1, "key", ms(1)).await.unwrap().unwrap()
        else {
            panic!("it has run again");
        };
        assert_eq!((run.outcome(), run.ended()), (RunOutcome::Interrupted, None));
        sleep(TTL * 7).await;
        assert_eq!((once.runs().await.unwrap(), other.list("").await.unwrap()), (vec![], vec![]));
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
            let (once, mut costs, mut keys) = (Once::new(world.client().await, "a"), Vec::new(), 0);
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
                        once.run(key, async |_| Ok::<_, String>(())).await.unwrap().is_success()
                    );
                }
                costs.push((link.requests() - before, start.elapsed()));
            }
            assert_eq!(costs[0], costs[1], "{kind:?}");
        });
    }
}
