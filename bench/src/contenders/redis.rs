use std::{sync::LazyLock, time::Duration};

use async_trait::async_trait;
use redis::{IntoConnectionInfo, Script, aio::MultiplexedConnection, cmd, io::tcp::TcpSettings};
use rslock::{Lock, LockManager};
use tokio::{task::JoinHandle, time::sleep};

use super::{Client, Cloning, Contender, Locker};
use crate::target::Target;

const TTL: Duration = Duration::from_secs(10);

pub(super) async fn connect(contender: Contender, target: &Target) -> Box<dyn Client> {
    let info = format!("redis://{}", target.url.hosts()[0]).into_connection_info().unwrap();
    let client =
        redis::Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
            .unwrap();
    let prefix = format!("{}:", target.namespace());
    if let Contender::Rslock { retry } = contender {
        let mut manager = LockManager::from_clients(vec![client]);
        manager.set_retry(u32::MAX, retry);
        return Box::new(Cloning(move || Rslock {
            manager: manager.clone(),
            prefix: prefix.clone(),
            held: None,
        }));
    }
    let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    let redis = client.get_multiplexed_async_connection_with_config(&config).await.unwrap();
    Box::new(Cloning(move || SetNx {
        redis: redis.clone(),
        prefix: prefix.clone(),
        key: String::new(),
        owner: fastrand::u64(..),
        floor: contender == Contender::Floor,
        watchdog: None,
    }))
}

struct Rslock {
    manager: LockManager,
    prefix: String,
    held: Option<Lock>,
}

#[async_trait]
impl Locker for Rslock {
    async fn lock(&mut self, name: &str) {
        self.held = Some(
            self.manager.lock(format!("{}{name}", self.prefix).as_bytes(), TTL).await.unwrap(),
        );
    }

    async fn unlock(&mut self) {
        self.manager.unlock(&self.held.take().unwrap()).await;
    }
}

/// The textbook recipe: spin on `SET NX PX`, renew from a watchdog, and release only one's own key.
/// As the floor, it is one `SET` and one `DEL`.
struct SetNx {
    redis: MultiplexedConnection,
    prefix: String,
    key: String,
    owner: u64,
    floor: bool,
    watchdog: Option<JoinHandle<()>>,
}

static IF_MINE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('PEXPIRE', KEYS[1], ARGV[2])",
    )
});

/// A lifetime of zero deletes the key.
async fn expire_if_mine(
    redis: &mut MultiplexedConnection,
    key: &str,
    owner: u64,
    lifetime: Duration,
) {
    IF_MINE.key(key).arg(owner).arg(lifetime.as_millis()).invoke_async::<()>(redis).await.unwrap();
}

#[async_trait]
impl Locker for SetNx {
    async fn lock(&mut self, name: &str) {
        self.key = format!("{}{name}", self.prefix);
        let mut set = cmd("SET");
        set.arg(&self.key).arg(self.owner).arg("NX").arg("PX").arg(TTL.as_millis());
        while !set.query_async::<bool>(&mut self.redis).await.unwrap() {}
        if !self.floor {
            let (mut redis, key, owner) = (self.redis.clone(), self.key.clone(), self.owner);
            self.watchdog = Some(tokio::spawn(async move {
                loop {
                    sleep(TTL / 3).await;
                    expire_if_mine(&mut redis, &key, owner, TTL).await;
                }
            }));
        }
    }

    async fn unlock(&mut self) {
        match self.watchdog.take() {
            None => cmd("DEL").arg(&self.key).exec_async(&mut self.redis).await.unwrap(),
            Some(watchdog) => {
                watchdog.abort();
                expire_if_mine(&mut self.redis, &self.key, self.owner, Duration::ZERO).await;
            }
        }
    }
}
