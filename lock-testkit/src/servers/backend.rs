//! The kinds of server, and what the testkit must know of each.

use std::process::Command;

use nix::sys::signal::Signal;

use super::{Member, Servers, etcd, kubernetes, mysql, postgres, redis, sqlite, zookeeper};

/// A kind of server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Debian's `libzookeeper-java`, or the class path in `LOCK_TEST_ZK_CLASSPATH`.
    ZooKeeper,
    /// `redis-server`, or the program in `LOCK_TEST_REDIS_SERVER`.
    Redis,
    /// Three masters, of the same program, and then their [replicas](crate::Setup::replicas).
    RedisCluster,
    /// A master, its [replicas](crate::Setup::replicas) and three Sentinels, in that order. The master is
    /// called `main`.
    RedisSentinel,
    /// `etcd`, or the program in `LOCK_TEST_ETCD_SERVER`.
    Etcd,
    /// The newest of Debian's `postgresql`, or the programs in the folder `LOCK_TEST_POSTGRES_BIN`.
    Postgres,
    /// `pgbouncer` in transaction mode, and the PostgreSQL behind it.
    PgBouncer,
    /// `mariadbd`, or the MySQL program in `LOCK_TEST_MYSQL_SERVER`.
    MySql,
    /// A file, and no process.
    Sqlite,
    /// `kube-apiserver`, or the program in `LOCK_TEST_KUBE_APISERVER`, and its etcd. The URL's user has
    /// rights on Leases in one namespace, and no others.
    Kubernetes,
}

impl Backend {
    /// The scheme of its URLs.
    pub fn scheme(self) -> &'static str {
        match self {
            Self::ZooKeeper => "zk",
            Self::Redis => "redis",
            Self::RedisCluster => "redis+cluster",
            Self::RedisSentinel => "redis+sentinel",
            Self::Etcd => "etcd",
            Self::Postgres | Self::PgBouncer => "postgres",
            Self::MySql => "mysql",
            Self::Sqlite => "sqlite",
            Self::Kubernetes => "k8s",
        }
    }

    /// Whether its driver is the one for a [`Store`](lock_core::store::Store).
    pub fn is_store(self) -> bool {
        matches!(
            self,
            Self::Postgres | Self::PgBouncer | Self::MySql | Self::Sqlite | Self::Kubernetes
        )
    }

    pub(super) fn recipe(self) -> &'static dyn Recipe {
        match self {
            Self::ZooKeeper => &zookeeper::ZooKeeper,
            Self::Redis | Self::RedisCluster | Self::RedisSentinel => &redis::Redis,
            Self::Etcd => &etcd::Etcd,
            Self::Postgres | Self::PgBouncer => &postgres::Postgres,
            Self::MySql => &mysql::MySql,
            Self::Sqlite => &sqlite::Sqlite,
            Self::Kubernetes => &kubernetes::Kubernetes,
        }
    }
}

/// How to run one kind of server, and to ask it things without a lock client.
pub(super) trait Recipe {
    /// Makes the files that the members need before they first start.
    fn prepare(&self, _servers: &Servers) {}
    fn command(&self, servers: &Servers, member: usize) -> Command;
    /// The lock URL, if clients reach the members at `addresses`.
    fn url(&self, servers: &Servers, addresses: &[String]) -> String {
        format!("{}://{}", servers.backend().scheme(), addresses.join(","))
    }
    /// The server's own command-line client.
    fn cli(&self, _member: &Member) -> Command {
        panic!("the testkit has no command-line client for this server")
    }
    /// What ends a member as a crash would.
    fn kill_signal(&self, _servers: &Servers, _member: usize) -> Signal {
        Signal::SIGKILL
    }
    fn after_kill(&self, _servers: &Servers, _member: usize) {}
    /// Has a member that is down come back as another server with the same data.
    fn make_another(&self, _member: &Member) {}
    /// Joins the members up, once all have started.
    fn form(&self, _servers: &Servers) {}
    /// `None` while it does not serve.
    fn is_leader(&self, member: &Member) -> Option<bool>;
    fn requests(&self, _member: &Member) -> Option<u64> {
        None
    }
    fn stored(&self, _member: &Member) -> Option<u64> {
        None
    }
}
