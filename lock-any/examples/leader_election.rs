//! Three nodes elect a leader that everyone can see, and another takes over when it goes.

use std::{collections::HashMap, time::Duration};

use lock_any::{Client, DistributedLock, LockAdmin, Request, Result};
use tokio::time::sleep;

/// Leads whenever it can, until its client is closed.
async fn campaign(locks: Client, node: &str) -> Result<()> {
    loop {
        let term = locks.acquire(Request::new("leader").with_metadata(node)).await?;
        let lead = async {
            println!("{node} leads, with token {}", term.token());
            std::future::pending::<()>().await;
        };
        if let Err(error) = term.while_held(lead).await {
            println!("{node} steps down: {error}");
        }
    }
}

async fn leader(observer: &Client) -> Result<String> {
    loop {
        let status = observer.inspect("leader").await?;
        if let Some(node) = status.holders().first().and_then(|holder| holder.metadata()) {
            return Ok(node.to_owned());
        }
        sleep(Duration::from_millis(10)).await;
    }
}

/// Shuts down one leader after the other, and returns who led.
async fn run(url: &str) -> Result<Vec<String>> {
    let (observer, mut nodes) = (lock_any::connect(url).await?, HashMap::new());
    for node in ["node-1", "node-2", "node-3"] {
        let locks = lock_any::connect(url).await?;
        tokio::spawn(campaign(locks.clone(), node));
        nodes.insert(node, locks);
    }
    let mut leaders = Vec::new();
    while !nodes.is_empty() {
        let node = leader(&observer).await?;
        println!("the observer sees {node}");
        if let Some(locks) = nodes.remove(&*node) {
            locks.close().await?;
        }
        leaders.push(node);
    }
    Ok(leaders)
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
