use async_trait::async_trait;
use etcd_client::{KvClient, LockClient, LockOptions, PutOptions};

use super::{Client, Contender, Locker};
use crate::target::Target;

/// Long enough for any measurement, since nothing renews it.
const LEASE_SECONDS: i64 = 120;

pub(super) async fn connect(contender: Contender, target: &Target) -> Box<dyn Client> {
    let etcd =
        etcd_client::Client::connect([target.url.hosts()[0].to_string()], None).await.unwrap();
    Box::new(Etcd {
        etcd,
        namespace: target.namespace().to_owned(),
        floor: contender == Contender::Floor,
    })
}

struct Etcd {
    etcd: etcd_client::Client,
    namespace: String,
    floor: bool,
}

#[async_trait]
impl Client for Etcd {
    /// The Lock RPC lets in everyone who shares a lease, so each task gets one, before the timing.
    async fn locker(&self) -> Box<dyn Locker> {
        let lease = self.etcd.lease_client().grant(LEASE_SECONDS, None).await.unwrap().id();
        let (kv, locks) = (self.etcd.kv_client(), self.etcd.lock_client());
        Box::new(LockRpc {
            kv,
            locks,
            lease,
            namespace: self.namespace.clone(),
            key: Vec::new(),
            floor: self.floor,
        })
    }
}

/// As the floor, it is one put and one delete.
struct LockRpc {
    kv: KvClient,
    locks: LockClient,
    lease: i64,
    namespace: String,
    key: Vec<u8>,
    floor: bool,
}

#[async_trait]
impl Locker for LockRpc {
    async fn lock(&mut self, name: &str) {
        self.key = format!("{}/{name}", self.namespace).into();
        if self.floor {
            self.kv
                .put(&*self.key, "", Some(PutOptions::new().with_lease(self.lease)))
                .await
                .unwrap();
        } else {
            let options = LockOptions::new().with_lease(self.lease);
            self.key = self.locks.lock(&*self.key, Some(options)).await.unwrap().key().to_vec();
        }
    }

    async fn unlock(&mut self) {
        if self.floor {
            self.kv.delete(&*self.key, None).await.unwrap();
        } else {
            self.locks.unlock(&*self.key).await.unwrap();
        }
    }
}
