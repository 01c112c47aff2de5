//! Everything that is measured, behind one small interface. Other libraries' locks have no
//! tokens, so they do not implement `DistributedLock` itself; every lock that does gets this one.

mod etcd;
mod kubernetes;
mod redis;
mod sql;
mod zookeeper;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use lock_core::{Fairness, Guard, Mode, Options, Request, driver::Engine};

use crate::{
    stage::Running,
    target::{Scheme, Target},
};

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
    OursShared,
    /// Its guards are dropped, as zookeeper-client's must be.
    OursDropped,
    Floor,
    Rslock {
        retry: Duration,
    },
    RedisSpin,
    ZkClientLock,
    ZkFair {
        session_per_buyer: bool,
    },
    ZkUnfair,
    EtcdLockRpc,
    /// `pg_advisory_lock`, `GET_LOCK` or `BEGIN IMMEDIATE`, on a pool of ten.
    DatabaseLock,
}

impl Contender {
    pub(crate) fn label(self) -> String {
        match self {
            Self::Ours(Fairness::Fair) => "lock-any fair",
            Self::Ours(_) => "lock-any unfair",
            Self::OursShared => "lock-any shared",
            Self::OursDropped => "lock-any dropped",
            Self::DatabaseLock => "database's lock",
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
            Self::Ours(_) | Self::OursShared | Self::OursDropped => Role::Ours,
            Self::Floor => Role::Floor,
            Self::Rslock { .. } | Self::ZkClientLock | Self::EtcdLockRpc | Self::DatabaseLock => {
                Role::Peer
            }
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
            (Self::Ours(_) | Self::OursShared | Self::OursDropped, _) => ours(self, at).await,
            (_, Scheme::Postgres | Scheme::MySql | Scheme::Sqlite) => {
                sql::connect(self, &at.target).await
            }
            (_, Scheme::Kubernetes) => kubernetes::connect(&at.target).await,
            (_, Scheme::ZooKeeper) => zookeeper::connect(self, &at.target).await,
            (_, Scheme::Etcd) => etcd::connect(self, &at.target).await,
            _ => redis::connect(self, &at.target).await,
        }
    }
}

async fn ours(contender: Contender, at: &Running) -> Box<dyn Client> {
    let fairness =
        if let Contender::Ours(fairness) = contender { fairness } else { Fairness::Fair };
    let options = Options::new().with_fairness(fairness).with_namespace(at.target.namespace());
    let target = Target::parse(&at.url, options).unwrap();
    let engine = Engine::connect_to(target.backend, &target.url).await;
    let locks = Arc::new(engine.unwrap_or_else(|error| panic!("{error}")));
    Box::new(Cloning(move || ThroughTheTrait { locks: locks.clone(), contender, guard: None }))
}

struct ThroughTheTrait {
    locks: Arc<dyn lock_core::DistributedLock>,
    contender: Contender,
    guard: Option<Guard>,
}

#[async_trait]
impl Locker for ThroughTheTrait {
    async fn lock(&mut self, name: &str) {
        let mode =
            if self.contender == Contender::OursShared { Mode::Shared } else { Mode::Exclusive };
        self.guard = Some(self.locks.acquire(Request::new(name).with_mode(mode)).await.unwrap());
    }

    async fn unlock(&mut self) {
        let guard = self.guard.take().unwrap();
        if self.contender != Contender::OursDropped {
            guard.release().await.unwrap();
        }
    }
}
