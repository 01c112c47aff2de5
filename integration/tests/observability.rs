//! What a client logs and measures.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use lock_any::{DistributedLockExt, connect};
use lock_testkit::{Backend, Servers, Site, soon};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};

/// Notes each use of a metric.
#[derive(Default)]
struct Keys(Mutex<Vec<String>>);

impl Recorder for Keys {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        self.0.lock().unwrap().push(key.to_string());
        Counter::noop()
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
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
