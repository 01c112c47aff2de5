//! The [`Store`] on Leases. A version is a `resourceVersion`, which is etcd's revision.

use std::{sync::Arc, time::Duration};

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
    store::{Item, Page, Store},
};
use serde_json::Value;

use crate::{
    config::Config,
    connection::{Connections, Response},
    error::malformed,
    lease::{self, MANAGER, object_name},
    watch::Watch,
};

const PAGE: usize = 500;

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

    async fn request_page(&self, prefix: &str, from: &str, limit: usize) -> Result<Response> {
        let limit = u32::try_from(limit).unwrap_or(u32::MAX);
        let mut params = ListParams::default().labels(&lease::selector(prefix)).limit(limit);
        params.continue_token = (!from.is_empty()).then(|| from.to_owned());
        self.connections.send(|leases| leases.list(&params)).await
    }
}

fn parse_page(prefix: &str, response: &Response) -> Result<Page> {
    let (list, now): (ObjectList<Lease>, _) = (response.parse()?, response.date()?);
    let if_ours = |lease: Lease| {
        let key = lease::key_of(&lease).filter(|key| key.starts_with(prefix))?.to_owned();
        let item = lease::item(&key, lease, now).ok()?;
        Some((key, item))
    };
    let items = list.items.into_iter().filter_map(if_ours).collect();
    Ok(Page { items, next: list.metadata.continue_.unwrap_or_default() })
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
        let (mut items, mut from) = (Vec::new(), String::new());
        loop {
            let page = parse_page(prefix, &self.request_page(prefix, &from, PAGE).await?)?;
            items.extend(page.items);
            if page.next.is_empty() {
                return Ok(items);
            }
            from = page.next;
        }
    }

    async fn list_page(&self, prefix: &str, from: &str, limit: usize) -> Result<Page> {
        let mut response = self.request_page(prefix, from, limit).await?;
        // A token lasts for five minutes, and another client may have stored it long ago.
        if !response.is_success() && !from.is_empty() {
            let from = response.new_continue_token().unwrap_or_default();
            response = self.request_page(prefix, &from, limit).await?;
        }
        parse_page(prefix, &response)
    }

    fn versions_rise(&self) -> bool {
        true
    }

    /// The `Date` header has whole seconds, and the API servers' clocks may differ by half of one.
    fn clock_lag(&self) -> Duration {
        Duration::from_millis(1500)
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
