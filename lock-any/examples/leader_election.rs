//! Three nodes elect a leader, an observer follows who it is, and another takes over when it stops.

use std::{collections::HashMap, future::pending};

use futures_util::TryStreamExt;
use lock_any::{Election, LockAdmin, Result, Token};

/// What the leader does. It is dropped if the lead is lost.
async fn lead(node: &str, token: Token) {
    println!("{node} leads, with token {token}");
    pending::<()>().await;
}

/// Stops one leader after the other, and returns who led.
async fn run(url: &str) -> Result<Vec<String>> {
    let mut nodes = HashMap::new();
    for node in ["node-1", "node-2", "node-3"] {
        let locks = lock_any::connect(url).await?;
        let election = Election::new(locks.clone(), "leader");
        tokio::spawn(async move { election.run(node, |token| lead(node, token)).await });
        nodes.insert(node, locks);
    }

    let mut leaders = Election::new(lock_any::connect(url).await?, "leader").observe();
    let mut seen = Vec::new();
    while !nodes.is_empty()
        && let Some(leader) = leaders.try_next().await?
    {
        let Some(node) = leader.as_ref().and_then(|leader| leader.metadata()) else { continue };
        println!("the observer sees {node}");
        seen.push(node.to_owned());
        if let Some(locks) = nodes.remove(node) {
            locks.close().await?;
        }
    }
    Ok(seen)
}

#[tokio::main]
async fn main() -> Result<()> {
    run(&std::env::args().nth(1).unwrap_or("memory://".into())).await.map(drop)
}

#[tokio::test]
async fn every_node_gets_to_lead() {
    let mut leaders = run("memory://").await.unwrap();
    leaders.sort();
    assert_eq!(leaders, ["node-1", "node-2", "node-3"]);
}
