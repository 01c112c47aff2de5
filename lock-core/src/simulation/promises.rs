//! What the contract says about time, for plain holds.

use std::{future::pending, time::Duration};

use futures_util::{FutureExt, StreamExt, future::join_all};
use tokio::time::{Instant, sleep};

use super::{
    Kind, TTL, kinds, ms,
    network::{OUTAGES, Outage},
    world::on_each_server,
};
use crate::api::{
    DistributedLock, DistributedLockExt, ErrorKind, Fairness, GRACE, Health, LockAdmin, Loss, Mode,
    Request,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[test]
fn holders_and_waiters_outlive_many_ttls() {
    on_each_server(async |world| {
        let (one, other) = (world.client().await, world.client().await);
        let (guard, reader) = (one.lock("a").await.unwrap(), one.lock_shared("b").await.unwrap());
        let first = other.queue(Request::new("a")).await;
        guard.while_held(sleep(TTL * 20)).await.unwrap();
        assert!(guard.valid_for() <= TTL * 9 / 10);
        let second = one.queue(Request::new("a")).await;
        assert!(other.try_lock("b").await.unwrap().is_none());
        reader.release().await.unwrap();
        guard.release().await.unwrap();
        let first = first.await.unwrap().unwrap();
        assert!(!second.is_finished());
        first.release().await.unwrap();
        drop(second.await.unwrap().unwrap());
    });
}

#[test]
fn outage_of_a_third_of_the_ttl_costs_neither_lock_nor_position_whenever_it_begins() {
    on_each_server(async |world| {
        let ((client, link), other) = (world.connect().await, world.client().await);
        // A driver gives up on a silent link after an eighth of the TTL. A store need not at all.
        link.conditions().timeout = if world.is_store() { TTL * 100 } else { TTL / 8 };
        let holder = client.lock("a").await.unwrap();
        let first = client.queue(Request::new("a")).await;
        let second = other.queue(Request::new("a")).await;
        for outage in OUTAGES {
            for phase in 0..30 {
                link.fail_for(outage, TTL / 3);
                sleep(TTL * 2 + ms(50 * phase)).await;
                assert!(holder.is_held(), "{outage:?} in phase {phase}");
            }
        }
        holder.release().await.unwrap();
        let first = first.await.unwrap().unwrap();
        assert!(!second.is_finished());
        first.release().await.unwrap();
    });
}

#[test]
fn cut_off_holder_is_told_a_tenth_of_the_ttl_before_the_next_grant() {
    on_each_server(async |world| {
        let ((client, link), other) = (world.connect().await, world.client().await);
        let guard = client.lock("a").await.unwrap();
        sleep(TTL).await;
        link.cut();
        let (cut, promised) = (Instant::now(), Instant::now() + guard.valid_for());
        let told = tokio::spawn(guard.lost().map(|loss| (loss, Instant::now())));
        let next = other.lock("a").await.unwrap();
        assert_eq!(told.await.unwrap(), (Loss::Expired, promised));
        assert!(promised.elapsed() >= TTL / 10 && next.token() > guard.token());
        assert!(cut.elapsed() <= TTL + world.expiry_granularity());
    });
}

#[test]
fn guard_does_not_outlive_nine_tenths_of_a_ttl_without_an_answer() {
    on_each_server(async |world| {
        for outage in OUTAGES {
            let (client, link) = world.connect().await;
            let guard = client.lock(&format!("{outage:?}")).await.unwrap();
            link.fail_for(outage, TTL);
            sleep(TTL * 9 / 10).await;
            assert!(!guard.is_held(), "{outage:?}");
        }
    });
}

#[test]
fn clients_that_die_together_cost_one_ttl() {
    on_each_server(async |world| {
        let mut dying = Vec::new();
        for _ in 0..8 {
            let (client, link) = world.connect().await;
            dying.push((client.queue(Request::new("a")).await, link));
        }
        let survivor = world.client().await.queue(Request::new("a")).await;
        sleep(TTL).await;
        dying.iter().for_each(|(_, link)| link.cut());
        let died = Instant::now();
        drop(survivor.await.unwrap().unwrap());
        assert!(died.elapsed() <= TTL + world.expiry_granularity(), "{:?}", died.elapsed());
    });
}

#[test]
fn dead_reader_and_permit_holder_harm_nobody() {
    on_each_server(async |world| {
        let ((dying, link), client) = (world.connect().await, world.client().await);
        let mut guards = Vec::new();
        for client in [&client, &dying] {
            guards.push(client.lock_shared("r").await.unwrap());
            guards.push(client.permit("p", 2).await.unwrap());
        }
        let writer = client.queue(Request::new("r")).await;
        link.cut();
        client.permit("p", 2).await.unwrap().release().await.unwrap();
        sleep(TTL).await;
        assert!(!writer.is_finished() && guards[0].is_held() && guards[1].is_held());
        guards.remove(0).release().await.unwrap();
        drop(writer.await.unwrap().unwrap());
    });
}

#[test]
fn waiter_whose_session_expired_queues_again_and_is_not_granted_by_old_news() {
    on_each_server(async |world| {
        let ((client, link), other) = (world.connect().await, world.client().await);
        let holder = other.lock("a").await.unwrap();
        let waiter = client.queue(Request::new("a")).await;
        link.cut();
        holder.release().await.unwrap();
        let holder = other.lock("a").await.unwrap();
        link.heal();
        sleep(TTL).await;
        assert!(!waiter.is_finished());
        assert_eq!(other.inspect("a").await.unwrap().waiting(), 1);
        let token = holder.token();
        holder.release().await.unwrap();
        assert!(waiter.await.unwrap().unwrap().token() > token);
    });
}

#[test]
fn timeout_on_a_taken_name_is_busy_on_time_and_has_withdrawn() {
    on_each_server(async |world| {
        let (client, other) = (world.client().await, world.client().await);
        let _holder = other.lock("a").await.unwrap();
        for request in kinds("a") {
            for limit in [Duration::ZERO, Duration::from_nanos(1), ms(100), TTL * 3] {
                let start = Instant::now();
                let error = client.acquire(request.clone().with_timeout(limit)).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Busy, "{error}");
                assert!((limit..limit + ms(50)).contains(&start.elapsed()));
                assert_eq!(other.inspect("a").await.unwrap().waiting(), 0);
            }
        }
        // More than fit on the server, so some time out before they have an entry.
        let crowd = join_all((0..600).map(|_| client.lock_timeout("a", ms(50)))).await;
        assert!(crowd.into_iter().all(|outcome| outcome.unwrap_err().kind() == ErrorKind::Busy));
        assert_eq!(other.inspect("a").await.unwrap().waiting(), 0);
    });
}

#[test]
fn busy_names_a_failure_that_came_just_before() {
    on_each_server(async |world| {
        let ((client, link), other) = (world.connect().await, world.client().await);
        let _holder = other.lock("a").await.unwrap();
        link.fail_for(Outage::Refused, ms(1));
        let error = client.lock_timeout("a", ms(500)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Busy);
        assert!(error.to_string().ends_with("(last failure: refused)"), "{error}");
    });
}

#[test]
fn timeout_without_a_server_is_unavailable_on_time_and_leaves_nothing() {
    on_each_server(async |world| {
        let other = world.client().await;
        let _holder = other.lock("taken").await.unwrap();
        for outage in OUTAGES {
            for fairness in [Fairness::Fair, Fairness::Unfair] {
                let ((client, link), limit) = (world.connect().await, ms(1000));
                let timed = |name| Request::new(name).with_timeout(limit).with_fairness(fairness);
                // This one has seen a blocker, but a server that no longer answers is not "busy".
                let blocked = client.queue(timed("taken")).await;
                link.fail_for(outage, REQUEST_TIMEOUT + ms(1));
                let start = Instant::now();
                let failure = |error: crate::api::Error| (error.kind(), start.elapsed());
                let (free, attempt, status) = tokio::join!(
                    client.acquire(timed("free")).map(|outcome| failure(outcome.unwrap_err())),
                    client.try_lock("tried").map(|outcome| failure(outcome.unwrap_err())),
                    client.inspect("free").map(|outcome| failure(outcome.unwrap_err())),
                );
                assert_eq!(free, (ErrorKind::Unavailable, limit + GRACE));
                assert_eq!([attempt, status], [(ErrorKind::Unavailable, REQUEST_TIMEOUT); 2]);
                assert_eq!(blocked.await.unwrap().unwrap_err().kind(), ErrorKind::Unavailable);

                sleep(TTL).await;
                assert_eq!(world.stored_names().await.len(), 1);
                assert_eq!(other.inspect("taken").await.unwrap().waiting(), 0);
            }
        }
    });
}

#[test]
fn release_that_gets_no_answer_succeeds_and_goes_on_in_the_background() {
    on_each_server(async |world| {
        let ((client, link), other) = (world.connect().await, world.client().await);
        let (holder, witness) = (client.lock("a").await.unwrap(), client.lock("b").await.unwrap());
        link.fail_for(Outage::Refused, REQUEST_TIMEOUT + ms(1));
        let start = Instant::now();
        holder.release().await.unwrap();
        assert_eq!(start.elapsed(), REQUEST_TIMEOUT);
        drop(other.lock_timeout("a", ms(1000)).await.unwrap());
        witness.release().await.unwrap();
    });
}

#[test]
fn guard_that_held_to_the_end_is_released_though_its_session_ends_meanwhile() {
    on_each_server(async |world| {
        let (client, link) = world.connect().await;
        let guard = client.lock("a").await.unwrap();
        link.cut();
        sleep(guard.valid_for() - ms(1)).await;
        guard.release().await.unwrap();
    });
}

#[test]
fn idle_waiters_cost_only_renewals_and_polls() {
    on_each_server(async |world| {
        let ((client, link), other) = (world.connect().await, world.client().await);
        let _holder = other.lock("a").await.unwrap();
        for _ in 0..100 {
            drop(client.queue(Request::new("a").with_mode(Mode::Shared)).await);
        }
        let before = link.requests();
        sleep(TTL * 10).await;
        // Seven renewals in a TTL. On a store also five polls a second, or one if it has signals; and a few looks at the
        // holder's session and sweeps.
        let expected = match world.kind {
            Kind::Queues { .. } => 69..=70,
            Kind::Store { .. } => 569..=620,
            Kind::Database => 169..=220,
        };
        assert!(expected.contains(&(link.requests() - before)), "{}", link.requests() - before);
    });
}

#[test]
fn max_hold_frees_a_hung_holder_on_time() {
    on_each_server(async |world| {
        let (one, other, limit) = (world.client().await, world.client().await, ms(3000));
        let hung = one.acquire(Request::new("a").with_max_hold(limit)).await.unwrap();
        let granted = Instant::now();
        assert_eq!(hung.valid_for(), limit);
        let _next = other.lock("a").await.unwrap();
        assert!((limit..limit + world.expiry_granularity()).contains(&granted.elapsed()));
        assert_eq!(hung.lost().now_or_never(), Some(Loss::Expired));
        assert_eq!(hung.while_held(pending::<()>()).await.unwrap_err().kind(), ErrorKind::Lost);
        assert_eq!(hung.release().await.unwrap_err().kind(), ErrorKind::Lost);
    });
}

#[test]
fn evicted_holder_is_told_at_its_next_renewal() {
    on_each_server(async |world| {
        let (client, operator) = (world.client().await, world.client().await);
        let holder = client.lock("a").await.unwrap();
        assert!(operator.force_release("a", holder.token()).await.unwrap());
        let evicted = Instant::now();
        assert_eq!(holder.lost().await, Loss::Revoked);
        assert!(evicted.elapsed() < TTL / 7 + ms(20));
    });
}

#[test]
fn forced_release_frees_the_name_when_the_guard_is_dropped_or_after_a_ttl() {
    on_each_server(async |world| {
        for (is_cut_off, dropped_after) in [(false, TTL / 2), (false, TTL * 3), (true, TTL * 3)] {
            let ((client, link), operator) = (world.connect().await, world.client().await);
            let holder = client.lock("a").await.unwrap();
            let (waiter, mut lost) =
                (operator.queue(Request::new("a")).await, Box::pin(holder.lost()));
            if is_cut_off {
                link.cut();
            }
            let evicted = Instant::now();
            assert!(operator.force_release("a", holder.token()).await.unwrap());
            tokio::spawn(sleep(dropped_after).map(|()| drop(holder)));
            let next = waiter.await.unwrap().unwrap();
            let due = dropped_after.min(TTL);
            assert!((due..due + world.expiry_granularity() + ms(50)).contains(&evicted.elapsed()));
            assert!((&mut lost).now_or_never().is_some());
            next.release().await.unwrap();
        }
    });
}

#[test]
fn health_tells_of_a_dead_link_before_any_guard_is_lost() {
    on_each_server(async |world| {
        let (client, link) = world.connect().await;
        let (guard, mut health) = (client.lock("a").await.unwrap(), client.0.health_changes());
        assert_eq!(health.next().await, Some(Health::Connected));
        sleep(TTL).await;
        link.cut();
        let cut = Instant::now();
        assert_eq!(health.next().await, Some(Health::Disconnected));
        assert!(cut.elapsed() <= TTL / 3 && guard.is_held());
        link.heal();
        assert_eq!(health.next().await, Some(Health::Connected));
        assert!(guard.is_held());
    });
}
