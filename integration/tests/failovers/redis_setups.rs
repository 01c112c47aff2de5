//! The testkit's Redis topologies are what the other tests take them for.

use std::time::Duration;

use lock_any::{DistributedLockExt, ErrorKind};
use lock_testkit::{Backend, Proxy, Servers, Setup};

use crate::common::connect;

/// The proxies of the first `nodes` members stand between a client and all its locks.
async fn client_depends_on_proxies(servers: &Servers, nodes: usize) {
    let (url, proxies) = servers.proxied();
    let client = connect(&url).await.unwrap();
    client.lock("a").await.unwrap().release().await.unwrap();
    proxies[..nodes].iter().for_each(Proxy::cut);
    let refused = client.lock_timeout("a", Duration::from_millis(300)).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Unavailable);
    let direct = connect(&format!("{}?replicas=1", servers.url())).await.unwrap();
    direct.lock("b").await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn master_that_sentinel_names_is_reached_through_its_proxy() {
    let servers = Setup::new(Backend::RedisSentinel).replicas(2).start();
    assert!(servers.cli(0, &["INFO", "replication"]).contains("connected_slaves:2"));
    client_depends_on_proxies(&servers, 1).await;
}

#[tokio::test]
async fn masters_that_a_cluster_announces_are_reached_through_their_proxies() {
    let servers = Setup::new(Backend::RedisCluster).replicas(1).start();
    for master in 0..3 {
        assert!(servers.cli(master, &["INFO", "replication"]).contains("connected_slaves:1"));
    }
    client_depends_on_proxies(&servers, 3).await;
}
