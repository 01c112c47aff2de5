//! Everything that is measured, behind one small interface. Other libraries' locks cannot make a
//! `Guard`, so they cannot implement `DistributedLock` itself; every lock that does gets this one.

mod etcd;
mod redis;
mod zookeeper;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use lock_core::{
    DistributedLock, DistributedLockExt, Fairness, Guard, MemoryLock, Options,
    driver::support::Scheme,
};

use crate::stage::Running;

/// One task's way to a lock.
#[async_trait]
pub(crate) trait Locker: Send {
    /// Opens a session, if this recipe has one per buyer. Returns false if the server refuses it.
    async fn arrive(&mut self) -> bool {
        true
    }
    async fn lock(&mut self, name: &str);
    async fn unlock(&mut self);
}

/// One client, which serves any number of tasks.
#[async_trait]
pub(crate) trait Client: Send + Sync {
    async fn locker(&self) -> Box<dyn Locker>;
}

/// Most lockers are a clone of their client that holds nothing yet.
struct Cloning<F>(F);

#[async_trait]
impl<F: Fn() -> L + Send + Sync, L: Locker + 'static> Client for Cloning<F> {
    async fn locker(&self) -> Box<dyn Locker> {
        Box::new(self.0())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    #[default]
    Ours,
    Peer,
    /// Two bare round trips, which exclude nobody.
    Floor,
    Recipe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contender {
    Ours(Fairness),
    Floor,
    Rslock { retry: Duration },
    RedisSpin,
    ZkClientLock,
    ZkFair { session_per_buyer: bool },
    ZkUnfair,
    EtcdLockRpc,
}

impl Contender {
    pub(crate) fn label(self) -> String {
        match self {
            Self::Ours(Fairness::Fair) => "lock-any fair",
            Self::Ours(_) => "lock-any unfair",
            Self::Floor => "floor",
            Self::Rslock { retry } => return format!("rslock, {retry:?} retry"),
            Self::RedisSpin => "SET NX spin loop",
            Self::ZkClientLock => "zookeeper-client",
            Self::ZkFair { session_per_buyer: true } => "sequential, session each",
            Self::ZkFair { .. } => "sequential, one session",
            Self::ZkUnfair => "race for one node",
            Self::EtcdLockRpc => "etcd Lock RPC",
        }
        .to_owned()
    }

    pub(crate) fn role(self) -> Role {
        match self {
            Self::Ours(_) => Role::Ours,
            Self::Floor => Role::Floor,
            Self::Rslock { .. } | Self::ZkClientLock | Self::EtcdLockRpc => Role::Peer,
            _ => Role::Recipe,
        }
    }

    /// The Redis commands that it sends outside scripts, and its scripts do not call.
    pub(crate) fn plain_commands(self) -> &'static [&'static str] {
        match self {
            Self::Floor => &["set", "del"],
            Self::Rslock { .. } | Self::RedisSpin => &["set"],
            _ => &[],
        }
    }

    pub(crate) async fn connect(self, at: &Running) -> Box<dyn Client> {
        match (self, at.target.scheme) {
            (Self::Ours(fairness), _) => ours(at, fairness).await,
            (_, Scheme::ZooKeeper) => zookeeper::connect(self, &at.target).await,
            (_, Scheme::Etcd) => etcd::connect(self, &at.target).await,
            _ => redis::connect(self, &at.target).await,
        }
    }
}

async fn ours(at: &Running, fairness: Fairness) -> Box<dyn Client> {
    let options =
        Options::new().with_fairness(fairness).with_namespace(&at.target.settings.namespace);
    match at.target.scheme {
        Scheme::Memory => any_lock(MemoryLock::connect_with(&at.url, options).await),
        Scheme::ZooKeeper => any_lock(lock_zk::ZkLock::connect_with(&at.url, options).await),
        Scheme::Etcd => any_lock(lock_etcd::EtcdLock::connect_with(&at.url, options).await),
        _ => any_lock(lock_redis::RedisLock::connect_with(&at.url, options).await),
    }
}

fn any_lock(locks: lock_core::Result<impl DistributedLock>) -> Box<dyn Client> {
    let locks = Arc::new(locks.unwrap_or_else(|error| panic!("{error}")));
    Box::new(Cloning(move || ThroughTheTrait { locks: locks.clone(), guard: None }))
}

struct ThroughTheTrait<L> {
    locks: Arc<L>,
    guard: Option<Guard>,
}

#[async_trait]
impl<L: DistributedLock> Locker for ThroughTheTrait<L> {
    async fn lock(&mut self, name: &str) {
        self.guard = Some(L::lock(&self.locks, name).await.unwrap());
    }

    async fn unlock(&mut self) {
        self.guard.take().unwrap().release().await.unwrap();
    }
}
