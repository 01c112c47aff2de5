//! What the manual says about time for kept holds, watchers and elections.

use std::{future::pending, sync::Arc, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};

use super::{TTL, World, ms, network::Outage, world::on_each_server};
use crate::{
    api::{
        DistributedLock, DistributedLockExt, ErrorKind, Holder, LockAdmin, Loss, Mode, Request,
        Result, Status, Token,
    },
    recipes::Election,
    system,
};

const KEEP: Duration = Duration::from_secs(45);

fn kept(name: &str, keep_for: Duration) -> Request {
    Request::new(name).with_keep_for(keep_for)
}

/// Takes the name, which must come free `keep_for` after `since`.
async fn assert_ends(world: &World, name: &str, since: Instant, keep_for: Duration) {
    world.client().await.lock(name).await.unwrap().release().await.unwrap();
    let expected = keep_for..keep_for + world.expiry_granularity() + ms(50);
    assert!(expected.contains(&since.elapsed()), "it ended after {:?}", since.elapsed());
}

async fn next_tokens(changes: &mut (impl Stream<Item = Result<Status>> + Unpin)) -> Vec<Token> {
    changes.next().await.unwrap().unwrap().holders().iter().filter_map(Holder::token).collect()
}

#[test]
fn kept_hold_ends_on_time_whether_its_client_leaves_or_dies() {
    on_each_server(async |world| {
        for mode in [Mode::Exclusive, Mode::Shared, Mode::Permit { limit: 2 }] {
            for dies in [false, true] {
                let ((client, link), asked) = (world.connect().await, Instant::now());
                let guard = client.acquire(kept("a", KEEP).with_mode(mode)).await.unwrap();
                if dies {
                    link.cut();
                } else {
                    guard.release().await.unwrap();
                    client.close().await.unwrap();
                }
                assert_ends(world, "a", asked, KEEP).await;
            }
        }
    });
}

#[test]
fn holder_that_works_past_its_keep_holds_on() {
    on_each_server(async |world| {
        let (client, other) = (world.client().await, world.client().await);
        let guard = client.acquire(kept("a", ms(10))).await.unwrap();
        guard.while_held(sleep(TTL * 3)).await.unwrap();
        assert!(!other.extend("a", guard.token(), KEEP).await.unwrap());
        assert!(other.try_lock("a").await.unwrap().is_none());
        guard.release().await.unwrap();
        assert!(other.try_lock("a").await.unwrap().is_some());
    });
}

#[test]
fn extend_counts_from_the_call_and_never_shortens() {
    on_each_server(async |world| {
        let (client, other) = (world.client().await, world.client().await);
        let token = client.acquire(kept("a", KEEP)).await.unwrap().token();
        sleep(KEEP / 2).await;
        let asked = Instant::now();
        for keep_for in [KEEP * 2, ms(1)] {
            assert!(other.extend("a", token, keep_for).await.unwrap());
        }
        assert_ends(world, "a", asked, KEEP * 2).await;
        assert!(!other.extend("a", token, KEEP).await.unwrap());
    });
}

#[test]
fn keep_whose_reply_is_lost_counts_from_the_grant() {
    on_each_server(async |world| {
        // One of these outages begins between the keep and its reply.
        for outage_at in 0..16 {
            let (client, link) = world.connect().await;
            let fail = sleep(ms(outage_at)).map(|()| link.fail_for(Outage::NoReplies, TTL / 4));
            let acquire = client.acquire(kept("a", KEEP)).map(|guard| (guard, Instant::now()));
            let ((), (guard, granted)) = tokio::join!(biased; fail, acquire);
            drop(guard.unwrap());
            assert_ends(world, "a", granted - ms(20), KEEP).await;
        }
    });
}

#[test]
fn max_hold_ends_the_guard_and_not_the_keep() {
    on_each_server(async |world| {
        let (client, asked) = (world.client().await, Instant::now());
        let guard = client.acquire(kept("a", KEEP).with_max_hold(KEEP / 4)).await.unwrap();
        assert_eq!(guard.lost().await, Loss::Expired);
        assert!(asked.elapsed() < KEEP / 3);
        assert_ends(world, "a", asked, KEEP).await;
    });
}

#[test]
fn requests_that_time_out_together_keep_nothing() {
    on_each_server(async |world| {
        let (client, other) = (world.client().await, world.client().await);
        let _reader = other.lock_shared("b").await.unwrap();
        let (start, requests) = (Instant::now(), vec![kept("a", KEEP), Request::new("b")]);
        let refused = client.acquire_all(requests, Some(ms(1000))).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::Busy);
        assert!((ms(1000)..ms(1050)).contains(&start.elapsed()));
        assert_eq!(other.inspect("a").await.unwrap().holders(), []);
    });
}

#[test]
fn holder_shows_when_it_was_granted_and_not_when_it_asked() {
    on_each_server(async |world| {
        let (client, other) = (world.client().await, world.client().await);
        let holder = other.lock("a").await.unwrap();
        let waiter = client.queue(Request::new("a")).await;
        sleep(TTL).await;
        holder.release().await.unwrap();
        let _next = waiter.await.unwrap().unwrap();
        let granted = system::wall_clock();
        sleep(ms(50)).await;
        assert_eq!(other.inspect("a").await.unwrap().holders()[0].since(), Some(granted));
    });
}

#[test]
fn watcher_sees_a_silent_death_and_what_an_outage_hid() {
    on_each_server(async |world| {
        let ((dying, its_link), (watcher, link)) = (world.connect().await, world.connect().await);
        let (dead, mut changes) = (dying.lock("a").await.unwrap(), watcher.watch("a"));
        assert_eq!(next_tokens(&mut changes).await, [dead.token()]);
        its_link.cut();
        let died = Instant::now();
        assert_eq!(next_tokens(&mut changes).await, []);
        assert!(died.elapsed() <= TTL + world.expiry_granularity());

        assert!(timeout(ms(100), changes.next()).await.is_err());
        link.fail_for(Outage::Silent, TTL * 2);
        let client = world.client().await;
        client.lock("a").await.unwrap().release().await.unwrap();
        let holder = client.lock("a").await.unwrap();
        assert_eq!(next_tokens(&mut changes).await, [holder.token()]);
    });
}

#[test]
fn leader_that_is_cut_off_stops_before_the_next_starts_and_campaigns_again() {
    on_each_server(async |world| {
        let ((client, link), other) = (world.connect().await, world.client().await);
        let (began, mut terms) = mpsc::unbounded_channel();
        let lead = move |token| {
            let work = Arc::new(());
            began.send((token, Arc::downgrade(&work))).unwrap();
            pending::<()>().map(|()| drop(work))
        };
        tokio::spawn(async move { Election::new(client, "leader").run("far", lead).await });
        let (first, work) = terms.recv().await.unwrap();
        link.cut();
        let successor = Election::new(other.clone(), "leader").campaign("near").await.unwrap();
        assert!(work.upgrade().is_none() && successor.token() > first);

        link.heal();
        sleep(TTL).await;
        assert_eq!(other.inspect("leader").await.unwrap().waiting(), 1);
        let second = successor.token();
        successor.release().await.unwrap();
        assert!(terms.recv().await.unwrap().0 > second);
    });
}
