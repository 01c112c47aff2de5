//! The contract under heavy use, on real servers.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use lock_core::DistributedLockExt;
use lock_testkit::{Backend, Client, Kit, Servers, Setup};
use lock_zk::ZkLock;
use tokio::time::sleep;

lock_testkit::heavy_use!(ZkLock, Servers::start(Backend::ZooKeeper).into());

/// It looks for empty containers once a minute, and reaps 10,000 in that time.
fn stock() -> Kit {
    let servers = Setup::new(Backend::ZooKeeper).stock().start();
    Kit::new(servers.into(), |url| async move { ZkLock::connect(&url).await })
}

fn assert_few_nodes(kit: &Kit) {
    let nodes = kit.servers().stored();
    assert!(nodes < 2000, "the server has {nodes} nodes");
}

async fn use_once(client: &Client, name: String) {
    client.lock(&name).await.unwrap().release().await.unwrap();
}

#[test]
fn new_name_each_time_leaves_few_nodes_on_a_stock_server() {
    stock().run(async |kit| {
        let client = kit.client("").await;
        let names = stream::iter(0..10_000)
            .for_each_concurrent(64, |number| use_once(&client, number.to_string()));
        let watch = async {
            loop {
                sleep(Duration::from_millis(100)).await;
                assert_few_nodes(kit);
            }
        };
        tokio::select! {
            () = names => assert_few_nodes(kit),
            never = watch => never,
        }
    });
}

#[test]
fn short_lived_clients_leave_few_nodes_on_a_stock_server() {
    stock().run(async |kit| {
        for job in 0..60 {
            let client = kit.client("").await;
            stream::iter(0..50)
                .for_each_concurrent(50, |number| use_once(&client, format!("{job}-{number}")))
                .await;
            client.close().await.unwrap();
            assert_few_nodes(kit);
        }
    });
}
