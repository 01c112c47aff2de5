use std::time::Instant;

use lock_core::{DistributedLockExt, Request, Token};
use nix::sys::signal::Signal;

use crate::{
    Kit, Process,
    kit::{SHORT, SHORT_TTL},
    wait::{granted, shows, soon, started},
};

/// Clocks that are an hour ahead, and an hour behind.
pub(crate) const OFFSETS: [&str; 2] = ["+1h", "-1h"];

/// Gives `child` an order that takes a lock, and returns the token.
pub(crate) fn take(child: &Process, order: &str) -> Token {
    child.say(order);
    child.expect("granted").parse().unwrap()
}

pub async fn stopped_holder_knows_at_once_when_continued(kit: &Kit) {
    let (child, client) = (kit.child(SHORT, &[]), kit.client("").await);
    let token = take(&child, "lock a");
    child.signal(Signal::SIGSTOP);
    let next = soon(client.lock("a")).await.unwrap();
    child.say("report");
    child.signal(Signal::SIGCONT);
    assert_eq!(child.expect("held"), "false");
    assert!(next.token() > token);
    take(&child, "lock b");
}

/// Their clocks are wrong, so a driver that went by those would keep the dead for an hour.
pub async fn killed_holders_and_waiters_let_go_and_harm_nobody(kit: &Kit) {
    let client = kit.client("").await;
    let (reader, permit) =
        (client.lock_shared("r").await.unwrap(), client.permit("p", 2).await.unwrap());
    let children = OFFSETS.map(|offset| kit.child_with_clock(SHORT, offset));
    let tokens = [take(&children[0], "lock a"), take(&children[1], "lock b")];
    take(&children[0], "share r");
    take(&children[1], "permit p");
    let blocker = client.lock("c").await.unwrap();
    children.iter().for_each(|child| child.say("lock c"));
    shows(&client, "c", Some(1), 2).await;
    let request = |name| tokio::spawn(started(&client, Request::new(name)));
    let [a, b, c, writer] = ["a", "b", "c", "r"].map(request);
    drop((children, blocker));

    assert!(granted(a).await.token() > tokens[0] && granted(b).await.token() > tokens[1]);
    drop(granted(c).await);
    soon(client.permit("p", 2)).await.unwrap().release().await.unwrap();
    shows(&client, "r", Some(1), 1).await;
    assert!(!writer.is_finished());
    permit.release().await.unwrap();
    reader.release().await.unwrap();
    drop(granted(writer).await);
}

pub async fn wall_clock_has_no_effect(kit: &Kit) {
    let client = kit.client("").await;
    let mut holders = Vec::new();
    for offset in OFFSETS {
        let before = client.lock(offset).await.unwrap().token();
        let child = kit.child_with_clock("", offset);
        let token = take(&child, &format!("lock {offset}"));
        assert!(token > before);
        child.say("renew");
        holders.push((offset, token, child));
    }
    for (name, token, child) in holders {
        child.expect("renewed");
        assert!(client.try_lock(name).await.unwrap().is_none());
        child.say("release");
        child.expect("released");
        assert!(soon(client.lock(name)).await.unwrap().token() > token);
    }
}

pub async fn client_outlives_a_server_restart(kit: &Kit) {
    let client = kit.client(SHORT).await;
    let holder = client.lock("a").await.unwrap();
    let waiter = started(&client, Request::new("a"));
    kit.kill_server();
    soon(holder.lost()).await;
    kit.launch_server();
    assert!(soon(waiter).await.unwrap().token() > holder.token());
}

/// One after another, they would take twenty TTLs.
pub async fn clients_that_die_together_expire_together(kit: &Kit) {
    let client = kit.client("").await;
    let holder = client.lock("a").await.unwrap();
    let children: Vec<Process> = (0..20).map(|_| kit.child(SHORT, &[])).collect();
    children.iter().for_each(|child| child.say("lock a"));
    shows(&client, "a", Some(1), children.len()).await;
    drop((children, holder));
    let killed = Instant::now();
    drop(soon(client.lock("a")).await.unwrap());
    assert!(killed.elapsed() < SHORT_TTL * 12, "it took {:?}", killed.elapsed());
}
