//! The floor: a create and a delete.

use async_trait::async_trait;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api,
    api::ObjectMeta,
    config::{KubeConfigOptions, Kubeconfig},
};

use super::{Client, Cloning, Locker};
use crate::target::Target;

pub(super) async fn connect(target: &Target) -> Box<dyn Client> {
    // It installs a provider for rustls.
    lock_core::driver::Tls::default().load().unwrap();
    let file = Kubeconfig::read_from(target.url.setting("kubeconfig").unwrap()).unwrap();
    let config =
        kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
    let leases = Api::default_namespaced(config.try_into().unwrap());
    Box::new(Cloning(move || Floor { leases: leases.clone(), name: String::new() }))
}

struct Floor {
    leases: Api<Lease>,
    name: String,
}

#[async_trait]
impl Locker for Floor {
    async fn lock(&mut self, name: &str) {
        self.name = name.to_owned();
        let metadata = ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() };
        self.leases.create(&Default::default(), &Lease { metadata, spec: None }).await.unwrap();
    }

    async fn unlock(&mut self) {
        self.leases.delete(&self.name, &Default::default()).await.unwrap();
    }
}
