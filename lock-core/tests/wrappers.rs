//! What a library or a wrapper that is written outside can do.

use std::{
    error::Error as _,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::StreamExt;
use lock_core::{
    DistributedLock, DistributedLockExt, Election, Error, ErrorKind, Fairness, Guard, Holder,
    LockAdmin, Loss, MemoryLock, MemoryServer, Mode, Owner, Prefixed, Release, Request, Result,
    Status, Token, async_trait,
};
use tokio::time::{Instant, advance, sleep};

const SECOND: Duration = Duration::from_secs(1);
const TTL: Duration = Duration::from_secs(10);

type Log = Arc<Mutex<Vec<String>>>;

/// Grants everything but the name "refused", and writes down what it is asked.
#[derive(Clone, Debug, Default)]
struct Mock(Log);

struct Logged(Log);

impl Release for Logged {}

impl Drop for Logged {
    fn drop(&mut self) {
        self.0.lock().unwrap().push("released".to_owned());
    }
}

#[async_trait]
impl DistributedLock for Mock {
    async fn acquire(&self, request: Request) -> Result<Guard> {
        self.0.lock().unwrap().push(request.name().to_owned());
        if request.name().ends_with("refused") {
            return Err(Error::new(ErrorKind::Busy, "no"));
        }
        Ok(Guard::new(request.name(), request.mode(), Token::try_from(7)?, Logged(self.0.clone()))
            .0)
    }

    async fn inspect(&self, name: &str) -> Result<Status> {
        let holder =
            Holder::new(Mode::Exclusive).with_token(Token::try_from(7)?).with_metadata(name);
        Ok(Status::new(vec![holder], 3))
    }
}

#[tokio::test]
async fn mock_makes_its_own_guards_and_statuses() {
    let mock = Mock::default();
    let locks = Owner::new(Prefixed::new(mock.clone(), "app/"));
    assert_eq!(locks.with_lock("a", async |token| i64::from(token)).await.unwrap(), 7);
    assert!(locks.try_lock("refused").await.unwrap().is_none());
    assert_eq!(*mock.0.lock().unwrap(), ["app/a", "released", "app/refused"]);
    let status = locks.watch("a").next().await.unwrap().unwrap();
    assert_eq!((status.holders()[0].metadata(), status.waiting()), (Some("app/a"), 3));
}

#[test]
fn renamed_request_keeps_all_else() {
    let request = (Request::new("a").with_timeout(SECOND).with_fairness(Fairness::Unfair))
        .with_metadata("note")
        .with_max_hold(SECOND * 2)
        .with_keep_for(SECOND * 3)
        .with_name("b");
    assert_eq!(
        (request.name(), request.fairness(), request.metadata()),
        ("b", Some(Fairness::Unfair), Some("note"))
    );
    assert_eq!(
        [request.timeout(), request.max_hold(), request.keep_for()],
        [1, 2, 3].map(|n| Some(SECOND * n))
    );
}

#[tokio::test]
async fn prefixed_locks_are_apart_and_report_the_name_asked_for() {
    let locks = MemoryLock::new();
    let [one, other] = ["1/", "2/"].map(|prefix| Prefixed::new(locks.clone(), prefix));
    let guards = (one.lock("a").await.unwrap(), other.lock("a").await.unwrap());
    assert_eq!(
        (guards.0.name(), locks.list("").await.unwrap()),
        ("a", vec!["1/a".into(), "2/a".into()])
    );
    assert_eq!(one.inspect("a").await.unwrap().holders()[0].token(), Some(guards.0.token()));
    assert_eq!(one.lock("").await.unwrap_err().kind(), ErrorKind::InvalidInput);
}

/// The trait's default would poll, and see the change only after half a second.
#[tokio::test(start_paused = true)]
async fn every_wrapper_reaches_the_real_watch() {
    let locks = MemoryLock::new();
    let wrappers: [Box<dyn DistributedLock>; 5] = [
        Box::new(locks.clone()),
        Box::new(Arc::new(locks.clone())),
        Box::new(Box::new(locks.clone())),
        Box::new(Owner::new(locks.clone())),
        Box::new(Prefixed::new(locks.clone(), "")),
    ];
    for wrapper in wrappers {
        let (mut changes, start) = (wrapper.watch("a"), Instant::now());
        changes.next().await.unwrap().unwrap();
        let (status, guard) = tokio::join!(changes.next(), async {
            (sleep(SECOND / 10).await, locks.lock("a").await).1
        });
        assert_eq!(
            (status.unwrap().unwrap().holders().len(), start.elapsed()),
            (1, SECOND / 10),
            "{wrapper:?}"
        );
        guard.unwrap().release().await.unwrap();
    }
}

#[tokio::test]
async fn every_wrapper_reaches_the_real_extend() {
    let locks = MemoryLock::new();
    let token = Owner::new(locks.clone())
        .acquire(Request::new("a").with_keep_for(TTL))
        .await
        .unwrap()
        .token();
    let wrappers: [Box<dyn LockAdmin>; 3] =
        [Box::new(locks.clone()), Box::new(Arc::new(locks.clone())), Box::new(Box::new(locks))];
    for wrapper in wrappers {
        assert!(wrapper.extend("a", token, TTL).await.unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn guard_in_memory_survives_a_jump_of_time() {
    let server = MemoryServer::new();
    for locks in [MemoryLock::new(), server.connect().await.unwrap()] {
        let guard = locks.lock("a").await.unwrap();
        advance(TTL * 1000).await;
        assert!(guard.is_held());
        guard.while_held(sleep(TTL * 3)).await.unwrap();
        guard.release().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn client_that_is_cut_off_loses_first_and_works_again_once_restored() {
    let server = MemoryServer::new();
    let (one, other) = (server.connect().await.unwrap(), server.connect().await.unwrap());
    let guard = one.lock("a").await.unwrap();
    server.cut_off(&one);
    assert_eq!(one.lock_timeout("b", SECOND).await.unwrap_err().kind(), ErrorKind::Unavailable);
    server.restore(&one);
    guard.while_held(sleep(TTL * 3)).await.unwrap();

    server.cut_off(&one);
    let start = Instant::now();
    let (lost, next) =
        tokio::join!(async { (guard.lost().await, start.elapsed()) }, other.lock("a"));
    assert_eq!((lost, start.elapsed()), ((Loss::Expired, TTL * 9 / 10), TTL));
    server.restore(&one);
    assert!(one.try_lock("a").await.unwrap().is_none());
    next.unwrap().release().await.unwrap();
    assert!(one.lock("a").await.unwrap().token() > guard.token());
}

#[tokio::test(start_paused = true)]
async fn jump_of_time_past_the_ttl_frees_the_locks_of_a_client_that_is_cut_off() {
    let server = MemoryServer::new();
    let (one, other) = (server.connect().await.unwrap(), server.connect().await.unwrap());
    let term = Election::new(one.clone(), "a").campaign("one").await.unwrap();
    server.cut_off(&one);
    advance(TTL).await;
    server.restore(&one);
    assert!(!term.is_held() && other.try_lock("a").await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn client_that_is_closed_while_cut_off_still_expires() {
    let server = MemoryServer::new();
    let (one, other) = (server.connect().await.unwrap(), server.connect().await.unwrap());
    let guard = one.lock("a").await.unwrap();
    server.cut_off(&one);
    assert_eq!(one.close().await.unwrap_err().kind(), ErrorKind::Unavailable);
    drop(guard);
    sleep(SECOND).await;
    server.restore(&one);
    assert!(other.lock_timeout("a", TTL).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn acquire_all_keeps_its_timeout_in_an_outage_and_merges_requests() {
    let server = MemoryServer::new();
    let (one, other) = (server.connect().await.unwrap(), server.connect().await.unwrap());
    let (_blocker, start) = (other.lock("b").await.unwrap(), Instant::now());
    let (refused, ()) = tokio::join!(
        one.acquire_all(vec![Request::new("a"), Request::new("b")], Some(SECOND)),
        async {
            sleep(SECOND / 2).await;
            server.cut_off(&one);
        }
    );
    assert_eq!(
        (refused.unwrap_err().kind(), start.elapsed()),
        (ErrorKind::Unavailable, SECOND * 14 / 10)
    );

    let twice =
        vec![Request::new("c"), Request::new("c").with_mode(Mode::Shared).with_keep_for(TTL)];
    let guard = other.acquire_all(twice, None).await.unwrap().remove(0);
    assert!(
        guard.mode() == Mode::Exclusive && other.extend("c", guard.token(), TTL).await.unwrap()
    );
}

#[test]
fn cause_is_in_the_message_and_not_also_in_the_source() {
    let error = Error::from_cause(ErrorKind::Unavailable, io::Error::other("no route"));
    assert_eq!((error.to_string(), error.source().is_none()), ("no route".to_owned(), true));
}
