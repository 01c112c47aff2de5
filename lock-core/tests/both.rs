//! A move between two backends: processes on the old one, on both, and on the new one.

use std::time::Duration;

use futures_util::TryStreamExt;
use lock_core::{
    Both, DistributedLock, DistributedLockExt, Election, ErrorKind, LockAdmin, Loss, MemoryLock,
    MemoryServer, Once, Prefixed, Ran, Request,
};
use tokio::time::{sleep, timeout};

const HOUR: Duration = Duration::from_secs(3600);

struct Fleet {
    servers: [MemoryServer; 2],
    /// Those of `both`.
    links: [MemoryLock; 2],
    old: MemoryLock,
    both: Both,
    new: MemoryLock,
}

async fn fleet() -> Fleet {
    let servers = [MemoryServer::new(), MemoryServer::new()];
    let connect = async |at: usize| servers[at].connect().await.unwrap();
    let (links, old, new) =
        ([connect(0).await, connect(1).await], connect(0).await, connect(1).await);
    // The two must not give the same tokens by chance.
    for _ in 0..100 {
        new.lock("warm-up").await.unwrap().release().await.unwrap();
    }
    Fleet { both: Both::new(links[0].clone(), links[1].clone()), servers, links, old, new }
}

#[tokio::test(start_paused = true)]
async fn middle_roll_out_excludes_both_neighbours_and_has_both_tokens() {
    let Fleet { old, both, new, .. } = fleet().await;
    for neighbour in [&old, &new] {
        let guard = neighbour.lock("a").await.unwrap();
        assert!(both.try_lock("a").await.unwrap().is_none());
        assert_eq!(both.inspect("a").await.unwrap().holders()[0].token(), Some(guard.token()));
        guard.release().await.unwrap();
    }
    let guard = both.lock("a").await.unwrap();
    for (neighbour, token) in [(&old, Some(guard.token())), (&new, guard.next_token())] {
        assert!(neighbour.try_lock("a").await.unwrap().is_none());
        assert_eq!(neighbour.inspect("a").await.unwrap().holders()[0].token(), token);
    }
    assert_eq!(both.inspect("a").await.unwrap().holders().len(), 1);
    assert_eq!(both.list("").await.unwrap(), ["a"]);
    guard.release().await.unwrap();
    assert_eq!(both.list("").await.unwrap(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn guard_is_lost_with_either_backend_before_a_neighbour_is_granted() {
    for side in 0..2 {
        let Fleet { servers, links, old, both, new } = fleet().await;
        let guard = both.lock("a").await.unwrap();
        servers[side].cut_off(&links[side]);
        let _next = [old, new][side].lock("a").await.unwrap();
        assert!(!guard.is_held() && guard.lost().await == Loss::Expired);
        assert_eq!(guard.release().await.unwrap_err().kind(), ErrorKind::Lost);
    }
}

#[tokio::test(start_paused = true)]
async fn request_that_waits_on_the_new_backend_is_a_waiter_and_keeps_nothing_if_it_gives_up() {
    let Fleet { old, both, new, .. } = fleet().await;
    let _leader = Election::new(new, "a").campaign("leader").await.unwrap();
    let look = async {
        sleep(HOUR / 60).await;
        both.inspect("a").await.unwrap()
    };
    let request = both.acquire(Request::new("a").with_keep_for(HOUR));
    let (gave_up, status) = tokio::join!(timeout(HOUR / 30, request), look);
    let holders: Vec<_> = status.holders().iter().map(|holder| holder.metadata()).collect();
    assert_eq!((gave_up.is_err(), holders, status.waiting()), (true, vec![Some("leader")], 1));
    assert!(old.lock_timeout("a", HOUR / 60).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn keeps_and_runs_carry_over_and_are_managed_on_both() {
    let Fleet { old, both, new, .. } = fleet().await;
    let work = async |_| Ok::<_, String>(());
    assert!(matches!(Once::new(both.clone(), "job").run("v1", work).await.unwrap(), Ran::Here(_)));
    assert_eq!(Once::new(both.clone(), "job").runs().await.unwrap().len(), 1);
    for neighbour in [&old, &new] {
        assert!(matches!(
            Once::new(neighbour.clone(), "job").run("v1", work).await.unwrap(),
            Ran::Earlier(_)
        ));
    }

    // Through a prefix, which passes `extend` and `force_release` on.
    let tenant = Prefixed::new(both.clone(), "tenant/");
    let mut changes = tenant.watch("a");
    for by_next_token in [false, true] {
        assert_eq!(changes.try_next().await.unwrap().unwrap().holders(), []);
        let guard = tenant.acquire(Request::new("a").with_keep_for(HOUR)).await.unwrap();
        let token = guard.next_token().filter(|_| by_next_token).unwrap_or(guard.token());
        guard.release().await.unwrap();
        assert_eq!(changes.try_next().await.unwrap().unwrap().holders().len(), 1);
        assert!(tenant.extend("a", token, HOUR * 3).await.unwrap());
        sleep(HOUR * 2).await;
        for neighbour in [&old, &new] {
            assert!(neighbour.try_lock("tenant/a").await.unwrap().is_none());
        }
        assert_eq!(tenant.list("").await.unwrap(), ["a"]);
        assert!(tenant.force_release("a", token).await.unwrap());
        assert_eq!(both.list("tenant").await.unwrap(), [""; 0]);
    }
    assert_eq!(tenant.close().await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test(start_paused = true)]
async fn forced_release_frees_both_backends_of_a_holder_that_hangs() {
    let Fleet { both, new, .. } = fleet().await;
    let hung = both.lock("a").await.unwrap();
    assert_eq!(both.inspect("a").await.unwrap().holders()[0].next_token(), hung.next_token());
    assert!(both.force_release("a", hung.token()).await.unwrap());
    assert!(new.lock_timeout("a", HOUR / 60).await.is_ok() && !hung.is_held());
}
