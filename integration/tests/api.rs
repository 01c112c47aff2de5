//! Configuration, the blocking API, and what the types promise.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    thread,
    time::Duration,
};

use lock_any::{
    Client, Config, DistributedLock, DistributedLockExt, Error, ErrorKind, Guard, LockAdmin, Loss,
    MemoryLock, Options, Owner, Request, Status, blocking,
};

#[test]
fn types_and_futures_can_cross_threads() {
    fn shared<T: Send + Sync + 'static>() {}
    fn sent(_: impl Future + Send) {}
    shared::<(
        Client,
        Config,
        Error,
        Guard,
        MemoryLock,
        Owner,
        Request,
        Status,
        blocking::Client,
        blocking::Guard,
    )>();
    let _compiles = |locks: Box<dyn LockAdmin>, guard: Guard| {
        let library: &dyn DistributedLock = &*locks;
        sent(library.with_lock("a", |_| async {}));
        sent(lock_any::connect("memory://"));
        sent(guard.while_held(async {}));
        let lost = guard.lost();
        sent(guard.release());
        sent(lost);
    };
}

#[tokio::test]
async fn memory_urls_share_a_store_and_new_locks_do_not() {
    let config: Config = "memory://?namespace=ignored".parse().unwrap();
    let config = config.with_options(Options::new().with_namespace("sharing")).unwrap();
    let _guard = config.connect().await.unwrap().lock("a").await.unwrap();
    let same = lock_any::connect("memory://?namespace=sharing").await.unwrap();
    assert!(same.try_lock("a").await.unwrap().is_none());
    let (one, other) = (MemoryLock::new(), MemoryLock::new());
    let _guard = one.lock("a").await.unwrap();
    assert!(other.try_lock("a").await.unwrap().is_some());
}

#[test]
fn config_is_a_field_of_the_users_own_file() {
    #[derive(Debug, serde::Deserialize)]
    struct Settings {
        locks: Config,
    }
    let settings: Settings =
        serde_json::from_str(r#"{"locks": "etcd://app:s3cret@a,b?ttl=1m\n"}"#).unwrap();
    assert_eq!(settings.locks.to_string(), "etcd://a:2379,b:2379");
    let error =
        serde_json::from_str::<Settings>(r#"{"locks": "etcd://app:s3cret@a?ttl=1"}"#).unwrap_err();
    assert!(error.to_string().contains("ttl=1"));
    assert!(!format!("{settings:?} {error}").contains("s3cret"));
}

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
    // The caller computes for longer than the TTL, and the lock is renewed meanwhile.
    thread::sleep(Duration::from_millis(2500));
    assert!(other.try_lock("a").unwrap().is_none());
    assert_eq!(
        other.lock_timeout("b", Duration::from_millis(10)).unwrap_err().kind(),
        ErrorKind::Busy
    );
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
async fn blocking_api_works_even_inside_a_runtime() {
    exercise_blocking("memory://?namespace=blocking&ttl=2s");
}

#[test]
fn blocking_api_works_on_every_server() {
    use lock_testkit::{Backend, Site};
    for backend in [Backend::ZooKeeper, Backend::Redis, Backend::Etcd] {
        exercise_blocking(
            &Site::shared(backend)
                .url(&format!("namespace=blocking-{}&ttl=2s", std::process::id())),
        );
    }
}
