use std::{mem, time::Duration};

use futures_util::future::join_all;
use lock_core::{DistributedLockExt, ErrorKind};
use tokio::time::sleep;

use crate::{
    Kit, Servers,
    wait::{eventually, is_renewed, soon},
};

type Fault = fn(&Servers, usize);

/// A member that comes back may force an election, so for a moment there may be no leader, or two.
async fn leader(servers: &Servers) -> usize {
    let (mut seen, mut times) = (None, 0);
    eventually("the cluster has a steady leader", async || {
        let leader = servers.leader();
        times = if leader.is_some() && leader == seen { times + 1 } else { 0 };
        seen = leader;
        sleep(Duration::from_millis(100)).await;
        times == 10
    })
    .await;
    seen.unwrap()
}

/// Strikes the member that is so many places after the leader.
async fn holders_survive(kit: &Kit, after_leader: usize, fault: Fault, repair: Fault) {
    let servers = kit.servers();
    let victim = (leader(servers).await + after_leader) % 3;
    // Each picks its member at random, so some are on the one that fails and some are not.
    let mut holders = Vec::new();
    for index in 0..8 {
        // The failure must be detected, and a leader elected, within a third of this.
        let client = kit.client("ttl=60s").await;
        holders.push((client.lock(&format!("held-{index}")).await.unwrap(), client));
    }
    let mut last_token = holders[0].1.lock("a").await.unwrap().token();
    let mut take_turns = async || {
        for (_, client) in &holders {
            let token = soon(client.lock("a")).await.unwrap().token();
            assert!(mem::replace(&mut last_token, token) < token);
        }
    };
    fault(servers, victim);
    tokio::join!(take_turns(), join_all(holders.iter().map(|(guard, _)| is_renewed(guard))));
    repair(servers, victim);
    servers.wait_until_serving();
    take_turns().await;
    assert!(holders.iter().all(|(guard, _)| guard.is_held()));
}

pub async fn holders_survive_the_leaders_death(kit: &Kit) {
    holders_survive(kit, 0, Servers::kill, Servers::launch).await;
}

pub async fn holders_survive_a_frozen_leader(kit: &Kit) {
    holders_survive(kit, 0, Servers::freeze, Servers::thaw).await;
}

pub async fn holders_survive_a_followers_death(kit: &Kit) {
    holders_survive(kit, 1, Servers::kill, Servers::launch).await;
}

pub async fn holders_survive_a_frozen_follower(kit: &Kit) {
    holders_survive(kit, 1, Servers::freeze, Servers::thaw).await;
}

pub async fn nothing_is_granted_without_a_quorum(kit: &Kit) {
    let servers = kit.servers();
    let (leader, client) = (leader(servers).await, kit.client("").await);
    let before = client.lock("a").await.unwrap().token();
    let followers = [(leader + 1) % 3, (leader + 2) % 3];
    followers.into_iter().for_each(|member| servers.kill(member));
    let refused = client.lock_timeout("b", Duration::from_secs(2)).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Unavailable);
    followers.into_iter().for_each(|member| servers.launch(member));
    assert!(soon(client.lock("a")).await.unwrap().token() > before);
}
