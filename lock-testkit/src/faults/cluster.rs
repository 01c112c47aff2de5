use std::time::Duration;

use lock_core::{DistributedLockExt, ErrorKind};
use tokio::time::sleep;

use crate::{
    Kit, Servers,
    wait::{eventually, is_renewed, soon},
};

const TTL: Duration = Duration::from_secs(12);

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

pub async fn cluster_survives_any_one_member_and_waits_for_a_quorum(kit: &Kit) {
    let servers = kit.servers();
    // Each picks its member at random, so some are on the one that fails and some are not.
    let mut holders = Vec::new();
    for index in 0..8 {
        let client = kit.client("ttl=12s").await;
        holders.push((client.lock(&format!("held-{index}")).await.unwrap(), client));
    }
    let mut last_token = None;
    let faults: [(Fault, Fault); 2] =
        [(Servers::kill, Servers::launch), (Servers::freeze, Servers::thaw)];
    for ((fault, repair), from_leader) in
        faults.into_iter().flat_map(|fault| [(fault, 0), (fault, 1)])
    {
        let victim = (leader(servers).await + from_leader) % 3;
        fault(servers, victim);
        for (_, client) in &holders {
            let guard = soon(client.lock("a")).await.unwrap();
            assert!(last_token.replace(guard.token()) < Some(guard.token()));
        }
        futures_util::future::join_all(holders.iter().map(|(guard, _)| is_renewed(guard, TTL)))
            .await;
        repair(servers, victim);
        servers.wait_until_serving();
    }

    let (leader, client) = (leader(servers).await, &holders[0].1);
    let followers = [(leader + 1) % 3, (leader + 2) % 3];
    followers.into_iter().for_each(|member| servers.kill(member));
    let refused = client.lock_timeout("b", Duration::from_secs(2)).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Unavailable);
    followers.into_iter().for_each(|member| servers.launch(member));
    assert!(Some(soon(client.lock("a")).await.unwrap().token()) > last_token);
}
