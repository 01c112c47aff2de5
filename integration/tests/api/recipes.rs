//! The recipes without `async`, their bad input, and two URLs.

use std::{
    collections::BTreeSet,
    panic::catch_unwind,
    sync::{Mutex, mpsc},
    thread,
    time::Duration,
};

use lock_any::{
    Config, DistributedLockExt, ErrorKind, Job, MemoryLock, Once, Ran, Request, RunOutcome, Shards,
    blocking,
};

fn connect(namespace: &str) -> blocking::Client {
    blocking::connect(&format!("memory://?namespace={namespace}")).unwrap()
}

#[test]
fn blocking_work_runs_once_and_is_interrupted_by_a_loss() {
    let locks = connect("blocking-once");
    let once = blocking::Once::new(locks.clone(), "a");
    let evict = |guard: &blocking::Guard| locks.force_release("a", guard.token());
    assert_eq!(once.run("v1", evict).unwrap_err().kind(), ErrorKind::Lost);
    assert!(
        matches!(once.run("v1", evict).unwrap(), Ran::Earlier(run) if run.outcome() == RunOutcome::Interrupted)
    );
    assert!(matches!(
        once.clone().with_retries(1).run("v1", |_| Ok::<_, String>(7)).unwrap(),
        Ran::Here(Ok(7))
    ));
    assert_eq!(once.runs().unwrap().len(), 2);
}

#[test]
fn blocking_job_runs_until_it_is_stopped() {
    let (locks, mut attempts) = (connect("blocking-job"), Vec::new());
    let job = blocking::Job::new(locks, "a", "@every 100ms".parse().unwrap()).with_retries(1);
    let ended = job.run(|fire, guard| {
        assert!(guard.is_held());
        attempts.push((fire.time(), fire.attempt()));
        if fire.attempt() == 2 {
            job.stop();
        }
        if attempts.len() == 1 { Err("first") } else { Ok(()) }
    });
    assert_eq!((ended.ok(), attempts.last()), (Some(()), Some(&(attempts[0].0, 2))));
}

#[test]
fn blocking_shards_move_once_their_threads_have_returned() {
    let (at_work, (started, starts)) = (Mutex::new(BTreeSet::new()), mpsc::channel());
    let replicas = [(); 2].map(|()| blocking::Shards::new(connect("blocking-shards"), "a", 4));
    let run = |replica: usize| {
        let ended = replicas[replica].run(|shard, guard| {
            assert!(at_work.lock().unwrap().insert(shard));
            started.send(replica).unwrap();
            guard.lost();
            at_work.lock().unwrap().remove(&shard);
        });
        ended.unwrap();
    };
    let next = |count| {
        (0..count)
            .map(|_| starts.recv_timeout(Duration::from_secs(120)).unwrap())
            .collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        scope.spawn(|| run(0));
        assert_eq!(next(4), [0; 4]);
        scope.spawn(|| run(1));
        assert_eq!(next(2), [1; 2]);
        replicas[0].stop();
        assert_eq!(next(2), [1; 2]);
        replicas[1].stop();
    });

    let work = |shard, guard: &blocking::Guard| {
        assert!(shard == 0 && guard.lost() == lock_any::Loss::Released)
    };
    assert!(
        catch_unwind(|| blocking::Shards::new(connect("panicking-shards"), "a", 2).run(work))
            .is_err()
    );
}

#[tokio::test]
async fn bad_input_to_a_recipe_is_refused_with_its_cause() {
    let (locks, work) = (MemoryLock::new(), async |_| Ok::<_, String>(()));
    let once = Once::new(locks.clone(), "a");
    let job = Job::new(locks.clone(), "a".repeat(500), "@daily".parse().unwrap());
    let shards = async |count| Shards::new(locks.clone(), "a", count).run(async |_, _| ()).await;
    for (error, cause) in [
        (once.run("", work).await.unwrap_err(), "the key is empty"),
        (once.run("k".repeat(507), work).await.unwrap_err(), "at most 507"),
        (once.clone().with_retention(Duration::MAX).run("k", work).await.unwrap_err(), "366 days"),
        (job.run(async |_| ()).await.unwrap_err(), "at most 507"),
        (shards(0).await.unwrap_err(), "from 1 to 8192"),
        (shards(u32::MAX).await.unwrap_err(), "from 1 to 8192"),
    ] {
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn with_lock_takes_a_whole_request_and_a_job_follows_paused_time() {
    let locks = MemoryLock::new();
    let _guard = locks.lock("a").await.unwrap();
    let busy =
        locks.with_lock(Request::new("a").with_timeout(Duration::from_secs(1)), async |_| ());
    assert_eq!(busy.await.unwrap_err().kind(), ErrorKind::Busy);

    let job = Job::new(locks, "b", "@hourly".parse().unwrap());
    assert!(
        tokio::time::timeout(Duration::from_mins(3 * 60), job.run(async |_| ())).await.is_err()
    );
    assert_eq!(job.runs().await.unwrap().len(), 3);
}

#[test]
fn two_urls_are_told_from_one_with_a_space_in_it() {
    let two = "redis://old:6379 postgres://new/db";
    for (text, expected) in [
        ("redis://app:secret@old?ttl=5s \t postgres://app:secret@new/db\r\n", Ok(two)),
        ("\u{feff}\"redis://old\npostgres://new/db\"", Ok(two)),
        ("'redis://old' 'postgres://new/db'", Ok(two)),
        ("redis://h?namespace=a redis://h?namespace=b", Ok("redis://h:6379 redis://h:6379")),
        ("sqlite:///my files/locks.db", Ok("sqlite:///my files/locks.db")),
        ("etcd://a:1, http://b:2", Ok("etcd://a:1,b:2")),
        ("redis://old redsi://new", Err("unknown scheme \"redsi\"")),
        ("redis://h redis://h:6379?ttl=5s", Err("wait for itself")),
        ("redis://a redis://b redis://c", Err("three lock URLs")),
    ] {
        match (text.parse::<Config>(), expected) {
            (Ok(config), Ok(shown)) => assert_eq!(config.to_string(), shown),
            (Err(error), Err(cause)) => assert!(error.to_string().contains(cause), "{error}"),
            (parsed, _) => panic!("{text:?} gives {parsed:?}"),
        }
    }
}
