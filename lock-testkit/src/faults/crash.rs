use std::time::{Duration, Instant};

use lock_core::{DistributedLockExt, Request, Token};
use nix::sys::signal::Signal;
use tokio::time::sleep;

use super::{SHORT, TTL};
use crate::{
    Kit,
    wait::{granted, queued, shows, soon},
};

pub async fn stopped_holder_knows_at_once_when_continued(kit: &Kit) {
    let (child, client) = (kit.child(SHORT, &[]), kit.client("").await);
    child.say("lock a");
    let token: Token = child.expect("granted").parse().unwrap();
    child.signal(Signal::SIGSTOP);
    let next = soon(client.lock("a")).await.unwrap();
    child.say("report");
    child.signal(Signal::SIGCONT);
    assert_eq!(child.expect("held"), "false");
    assert!(next.token() > token);
    child.say("lock b");
    child.expect("granted");
}

pub async fn clients_that_die_together_cost_one_ttl(kit: &Kit) {
    let client = kit.client("").await;
    let mut children = Vec::new();
    for waiting in 0..4 {
        children.push(kit.child("ttl=4s", &[]));
        children[waiting].say("lock a");
        shows(&client, "a", Some(1), waiting).await;
    }
    let survivor = queued(&client, Request::new("a")).await;
    drop(children);
    let killed = Instant::now();
    drop(granted(survivor).await);
    // One more second is for the server to remove four entries. One after another would take 16.
    let limit = Duration::from_secs(4 + 1) + kit.expiry_granularity();
    assert!(killed.elapsed() < limit, "it took {:?}", killed.elapsed());
}

pub async fn dead_reader_and_permit_holder_harm_nobody(kit: &Kit) {
    let (child, client) = (kit.child(SHORT, &[]), kit.client("").await);
    let (reader, permit) =
        (client.lock_shared("r").await.unwrap(), client.permit("p", 2).await.unwrap());
    for order in ["share r", "permit p"] {
        child.say(order);
        child.expect("granted");
    }
    let writer = queued(&client, Request::new("r")).await;
    drop(child);
    soon(client.permit("p", 2)).await.unwrap().release().await.unwrap();
    shows(&client, "r", Some(1), 1).await;
    assert!(!writer.is_finished());
    permit.release().await.unwrap();
    reader.release().await.unwrap();
    drop(granted(writer).await);
}

pub async fn wall_clock_has_no_effect(kit: &Kit) {
    let client = kit.client("").await;
    let before = client
        .lock("ahead")
        .await
        .unwrap()
        .token()
        .max(client.lock("behind").await.unwrap().token());
    let children = [("ahead", "+1h"), ("behind", "-1h")].map(|(name, offset)| {
        let child = kit.child_with_clock(SHORT, offset);
        child.say(&format!("lock {name}"));
        (name, child.expect("granted").parse::<Token>().unwrap(), child)
    });
    sleep(TTL * 3 / 2).await;
    for (name, token, child) in children {
        child.say("report");
        assert_eq!(child.expect("held"), "true");
        assert!(client.try_lock(name).await.unwrap().is_none());
        drop(child);
        assert!(before < token && token < soon(client.lock(name)).await.unwrap().token());
    }
}

pub async fn client_outlives_a_server_restart(kit: &Kit) {
    let client = kit.client(SHORT).await;
    let holder = client.lock("a").await.unwrap();
    let waiter = queued(&client, Request::new("a")).await;
    kit.kill_server();
    soon(holder.lost()).await;
    kit.launch_server();
    assert!(granted(waiter).await.token() > holder.token());
}
