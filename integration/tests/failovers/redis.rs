//! How the tests start and fail over Sentinel and Cluster.

use lock_testkit::{Backend, Kit, Servers, Setup, eventually};

use crate::common::kit;

/// Masters that nobody takes for dead, however long they are silent.
pub(crate) fn cluster(replicas: usize) -> Kit {
    kit(Setup::new(Backend::RedisCluster).replicas(replicas).config("cluster-node-timeout 600000"))
}

/// Sentinels that fail over only when they are told to.
pub(crate) fn sentinel(replicas: usize) -> Kit {
    let setup = Setup::new(Backend::RedisSentinel).replicas(replicas);
    let kit = kit(setup.config("sentinel down-after-milliseconds main 600000"));
    for sentinel in sentinels(kit.servers()) {
        // Or else one that has stood still for two seconds would refuse for the next thirty.
        kit.servers().cli(sentinel, &["SENTINEL", "DEBUG", "tilt-trigger", "600000"]);
    }
    kit
}

fn sentinels(servers: &Servers) -> std::ops::Range<usize> {
    let members = servers.addresses().len();
    members - 3..members
}

/// Has Sentinel promote a replica, and waits until all three name it. The old master is left alone.
pub(crate) async fn fail_over(servers: &Servers) {
    let named = |sentinel| servers.cli(sentinel, &["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"]);
    let leader = sentinels(servers).start;
    let old = named(leader);
    // It refuses while its last report of the replicas is too old.
    eventually("a Sentinel starts the failover", async || {
        servers.cli(leader, &["SENTINEL", "FAILOVER", "main"]) == "OK"
    })
    .await;
    eventually("every Sentinel names a new master", async || {
        sentinels(servers).all(|sentinel| named(sentinel) != old)
    })
    .await;
}

/// From here on its replicas miss the master's writes.
pub(crate) fn stop_replication(servers: &Servers, master: usize) {
    servers.cli(master, &["ACL", "SETUSER", "default", "-psync", "-sync"]);
    servers.cli(master, &["CLIENT", "KILL", "TYPE", "replica"]);
}

/// The member that starts as the master of the name `a`.
pub(crate) fn master_of_a(kit: &Kit) -> usize {
    if kit.servers().backend() != Backend::RedisCluster {
        return 0;
    }
    let key = format!("{}:a", kit.namespace());
    (0..3).find(|member| !kit.servers().cli(*member, &["EXISTS", &key]).contains("MOVED")).unwrap()
}
