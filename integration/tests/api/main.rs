//! Configuration, and what the types promise. Nothing here needs a server.

mod recipes;
mod urls;

use lock_any::{
    Client, Config, DistributedLock, DistributedLockExt, Error, Guard, LockAdmin, MemoryLock,
    Options, Owner, Request, Status, blocking,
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
