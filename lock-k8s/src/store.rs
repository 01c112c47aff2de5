//! The [`Store`] on Leases. A version is a `resourceVersion`, which is etcd's revision.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    api::{
        DeleteParams, GetParams, ListParams, ObjectList, Patch, PatchParams, PostParams,
        Preconditions, WatchParams,
    },
    core::Request,
};
use lock_core::{
    Result,
    store::{Item, Store},
};
use serde_json::Value;

use crate::{
    config::Config,
    connection::Connections,
    error::malformed,
    lease::{self, object_name},
    watch::Watch,
};

/// The server stamps each write under this name.
const MANAGER: &str = "lock-any";
const PAGE: u32 = 500;

pub(crate) struct Leases {
    config: Arc<Config>,
    connections: Arc<Connections>,
    watch: Arc<Watch>,
}

impl Leases {
    pub(crate) fn new(config: &Arc<Config>) -> Self {
        let connections = Arc::new(Connections::new(config));
        Self {
            config: config.clone(),
            watch: Arc::new(Watch::new(connections.clone())),
            connections,
        }
    }
}

#[async_trait]
impl Store for Leases {
    /// Without a `resourceVersion`, the server asks etcd and not its cache.
    async fn read(&self, key: &str) -> Result<Option<Item>> {
        let name = object_name(key);
        let response =
            self.connections.send(|leases| leases.get(&name, &GetParams::default())).await?;
        if response.is_absent() {
            return Ok(None);
        }
        lease::item(key, response.parse()?, response.date()?).map(Some)
    }

    async fn write(
        &self,
        key: &str,
        value: &str,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        let field_manager = || Some(MANAGER.to_owned());
        let request = |leases: &Request| match expected {
            Some(version) => {
                let params =
                    PatchParams { field_manager: field_manager(), ..PatchParams::default() };
                leases.patch(
                    &object_name(key),
                    &params,
                    &Patch::Merge(lease::patch(value, version)),
                )
            }
            None => {
                let params = PostParams { field_manager: field_manager(), dry_run: false };
                leases.create(&params, lease::new(key, value).to_string().into())
            }
        };
        let response = self.connections.send(request).await?;
        if response.is_conflict() || response.is_absent() {
            return Ok(None);
        }
        let version = response.parse::<Lease>()?.metadata.resource_version;
        version.map(Some).ok_or_else(|| malformed("it has no resourceVersion"))
    }

    async fn delete(&self, key: &str, expected: &str) -> Result<bool> {
        let preconditions =
            Preconditions { resource_version: Some(expected.to_owned()), uid: None };
        let (name, params) =
            (object_name(key), DeleteParams::default().preconditions(preconditions));
        let response = self.connections.send(|leases| leases.delete(&name, &params)).await?;
        if response.is_conflict() || response.is_absent() {
            return Ok(false);
        }
        // With a finalizer, the server answers with the Lease, which stays and can still be written.
        match response.parse::<Value>()? {
            deleted if deleted["metadata"]["finalizers"].is_null() => Ok(true),
            _ => {
                Err(malformed(format!("the Lease {name} has a finalizer, so it cannot be deleted")))
            }
        }
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Item)>> {
        let mut params = ListParams::default().labels(&lease::selector(prefix)).limit(PAGE);
        let mut items = Vec::new();
        loop {
            let response = self.connections.send(|leases| leases.list(&params)).await?;
            let page: ObjectList<Lease> = response.parse()?;
            for lease in page.items {
                if let Some(key) = lease::key_of(&lease).filter(|key| key.starts_with(prefix)) {
                    let key = key.to_owned();
                    items.extend(
                        lease::item(&key, lease, response.date()?).ok().map(|item| (key, item)),
                    );
                }
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(items);
            }
        }
    }

    fn versions_rise(&self) -> bool {
        true
    }

    /// An object's annotations may have 256 KiB together.
    fn max_value(&self) -> usize {
        240 * 1024
    }

    /// With connections of their own, and no share in a pause that other requests were asked for.
    fn for_renewals(&self) -> Option<Arc<dyn Store>> {
        Some(Arc::new(Self::new(&self.config)))
    }

    fn hints(&self, key: &str) -> BoxStream<'static, ()> {
        self.watch.subscribe(key)
    }

    fn hints_are_complete(&self) -> bool {
        !self.watch.is_failing()
    }

    /// Waiters go on without `watch`, so nothing else shows that it is missing.
    async fn missing_rights(&self) -> Result<Vec<String>> {
        let (selector, name) = (lease::selector(""), object_name(""));
        let (watch, list) = (
            WatchParams::default().labels(&selector).timeout(1),
            ListParams::default().labels(&selector),
        );
        let nothing = Patch::Merge(lease::patch("", "1"));
        let (patch, delete) = (PatchParams::default(), DeleteParams::default());
        let answers = tokio::try_join!(
            self.connections.send(|leases| leases.watch(&watch, "0")),
            self.connections.send(|leases| leases.list(&list)),
            self.connections.send(|leases| leases.patch(&name, &patch, &nothing)),
            self.connections.send(|leases| leases.delete(&name, &delete)),
        )?;
        let answers = ["watch", "list", "patch", "delete"].into_iter().zip(<[_; 4]>::from(answers));
        let refused = answers.filter(|(_, response)| response.is_forbidden());
        Ok(refused.map(|(verb, _)| format!("the verb `{verb}` on leases")).collect())
    }
}
