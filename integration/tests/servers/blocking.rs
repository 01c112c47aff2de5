//! The blocking API, whose clients run on a runtime of their own.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use lock_any::{ErrorKind, Loss, blocking};
use lock_testkit::Backend;

use crate::shared;

fn exercise_blocking(url: &str) {
    let (locks, other) = (blocking::connect(url).unwrap(), blocking::connect(url).unwrap());
    let count = AtomicU32::new(0);
    let add = |_| count.store((count.load(SeqCst), thread::yield_now()).0 + 1, SeqCst);
    thread::scope(|scope| {
        for client in [&locks, &locks, &other] {
            scope.spawn(|| (0..20).for_each(|_| client.with_lock("count", add).unwrap()));
        }
    });
    assert_eq!(count.load(SeqCst), 60);

    let owner = locks.owner();
    let (guards, again) = (owner.lock_all(&["b", "a"]).unwrap(), owner.lock_shared("a").unwrap());
    assert_eq!(again.token(), guards[0].token());
    // The lock is renewed while the caller computes.
    let left = again.valid_for();
    let first_deadline = Instant::now() + left;
    while Instant::now() + again.valid_for() <= first_deadline {
        assert!(again.is_held());
        thread::sleep(Duration::from_millis(50));
    }
    assert!(other.try_lock("a").unwrap().is_none());
    assert_eq!(other.lock_timeout("b", Duration::ZERO).unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!(other.list("").unwrap(), ["a", "b"]);
    assert!(
        other
            .force_release("b", other.inspect("b").unwrap().holders()[0].token().unwrap())
            .unwrap()
    );
    assert_eq!(guards[1].lost(), Loss::Revoked);
    locks.close().unwrap();
    assert_eq!(again.release().unwrap_err().kind(), ErrorKind::Lost);

    // A guard keeps its client's thread alive.
    let permit = other.permit("a", 1).unwrap();
    drop(other);
    permit.release().unwrap();
}

#[tokio::test]
async fn works_even_inside_a_runtime() {
    exercise_blocking("memory://?namespace=blocking&ttl=2s");
}

#[test]
fn works_on_zookeeper() {
    exercise_blocking(&shared(Backend::ZooKeeper).url(""));
}

#[test]
fn works_on_redis() {
    exercise_blocking(&shared(Backend::Redis).url(""));
}

#[test]
fn works_on_etcd() {
    exercise_blocking(&shared(Backend::Etcd).url(""));
}
