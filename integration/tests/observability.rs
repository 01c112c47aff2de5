//! What a client logs and measures.

use std::{
    collections::HashMap,
    fs,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use lock_any::{DistributedLock, DistributedLockExt, Job, MemoryLock, Request, connect};
use lock_testkit::{Backend, Servers, Site, soon};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};

/// Notes each use of a metric, and the values of the gauges.
#[derive(Default)]
struct Keys(Mutex<Vec<String>>, Mutex<HashMap<String, Arc<AtomicU64>>>);

impl Recorder for Keys {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        self.0.lock().unwrap().push(key.to_string());
        Counter::noop()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.1.lock().unwrap().entry(key.to_string()).or_default().clone())
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        self.0.lock().unwrap().push(key.to_string());
        Histogram::noop()
    }
}

#[tokio::test]
async fn grant_loss_and_reconnect_are_logged_and_counted() {
    let (keys, site) = (Keys::default(), Site::from(Servers::start(Backend::Etcd)));
    let log = site.servers().home(0).join("client.log");
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    let _logging = tracing::subscriber::set_default(
        subscriber.with_writer(Arc::new(fs::File::create(&log).unwrap())).finish(),
    );
    let _measuring = metrics::set_default_local_recorder(&keys);

    // On this thread, since the subscriber and the recorder are only for that.
    let (far, proxies) = site.proxied();
    let client = connect(&far.url("ttl=1500ms&request_timeout=2m&thread=runtime")).await.unwrap();
    assert_eq!(client.ttl().as_secs(), 2);
    let guard = client.lock("pay\nroll").await.unwrap();
    proxies[0].cut();
    soon(guard.lost()).await;
    proxies[0].heal();
    drop(soon(client.lock("pay\nroll")).await.unwrap());

    let log = fs::read_to_string(log).unwrap();
    for words in [
        r#"acquire{name="pay\nroll" mode=exclusive}"#,
        "granted token=",
        "lock lost",
        "new session",
        "released",
    ] {
        assert!(log.contains(words), "{words} is missing from {log}");
    }
    assert_eq!(log.matches("granted a TTL of 2s in place of 1.5s").count(), 1);
    let keys = keys.0.lock().unwrap().concat();
    for metric in [
        "lock_wait_seconds",
        "lock_hold_seconds",
        "lock_losses_total, [cause = expired]",
        "lock_reconnects_total",
    ] {
        assert!(keys.contains(metric), "{metric} is missing from {keys}");
    }
    assert!(!keys.contains("roll"));
}

#[tokio::test(start_paused = true)]
async fn holders_waiters_and_scheduled_runs_are_counted_by_label() {
    let (keys, locks) = (Keys::default(), MemoryLock::new());
    let _measuring = metrics::set_default_local_recorder(&keys);
    let gauge =
        |key: &str| f64::from_bits(keys.1.lock().unwrap()[&format!("Key({key})")].load(Relaxed));
    let gauges =
        || ["holders", "waiters"].map(|what| gauge(&format!("lock_{what}, [label = order]")));
    let request = Request::new("order/17").with_label("order");
    let guard = locks.acquire(request.clone()).await.unwrap();
    let mut waiter = locks.acquire(request);
    assert!(futures_util::FutureExt::now_or_never(&mut waiter).is_none());
    assert_eq!(gauges(), [1.0, 1.0]);
    drop((waiter, guard));
    assert_eq!(gauges(), [0.0, 0.0]);

    let job = Job::new(locks, "report", "@every 1m".parse().unwrap()).with_retries(1);
    let work = async |fire: lock_any::Fire| if fire.attempt() == 1 { Err("first") } else { Ok(()) };
    assert!(tokio::time::timeout(Duration::from_secs(90), job.run(work)).await.is_err());
    assert!(gauge("lock_job_last_success_timestamp_seconds, [job = report]") > 1e9);
    let keys = keys.0.lock().unwrap().concat();
    for metric in [
        "lock_wait_seconds, [outcome = granted, label = order]",
        "lock_job_runs_total, [job = report, outcome = failed]",
        "lock_job_runs_total, [job = report, outcome = succeeded]",
    ] {
        assert!(keys.contains(metric), "{metric} is missing from {keys}");
    }
}
