//! The keys of a namespace, what every value starts with, and the time limit on each call.
//!
//! A value's first line is a summary for operators. The second is `lock-any/1 <nonce>`, perhaps
//! with the word `complete` before the nonce. The rest is the body.

use std::{fmt::Display, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::traits::{Item, Page, Store};
use crate::{
    api::{Error, ErrorKind, Result},
    config::Settings,
    net::{Timeouts, within},
    system::random_id,
};

const FORMAT: &str = "lock-any/1";
/// Starts the second line of a queue that leaves nothing to be worked out from its version or its time.
/// Only such a queue can be appended to.
pub(super) const COMPLETE: &str = "\nlock-any/1 complete ";

pub(super) const QUEUES: &str = "locks";
pub(super) const SESSIONS: &str = "sessions";
pub(super) const INBOXES: &str = "inbox";
pub(super) const COUNTERS: &str = "counters";

/// One namespace of a store.
#[derive(Clone)]
pub(super) struct Namespace {
    pub(super) store: Arc<dyn Store>,
    name: Arc<str>,
    pub(super) timeouts: Timeouts,
    limit: Duration,
}

impl Namespace {
    pub(super) fn new(store: Arc<dyn Store>, settings: &Settings) -> Self {
        let timeouts = Timeouts::new(settings, settings.ttl);
        let limit = timeouts.store_call();
        Self { store, name: settings.namespace.as_str().into(), timeouts, limit }
    }

    pub(super) fn for_renewals(&self) -> Self {
        Self { store: self.store.for_renewals().unwrap_or(self.store.clone()), ..self.clone() }
    }

    /// With the whole request timeout, for a session's first calls.
    pub(super) fn patient(&self) -> Self {
        Self { limit: self.timeouts.request, ..self.clone() }
    }

    pub(super) fn key(&self, folder: &str, name: impl Display) -> String {
        format!("{}/{folder}/{name}", self.name)
    }

    pub(super) async fn read(&self, key: &str) -> Result<Option<Item>> {
        self.call(self.store.read(key)).await
    }

    /// Shows that the store answers, and lets this client read.
    pub(super) async fn probe(&self) -> Result<()> {
        self.read(&self.key(QUEUES, "")).await.map(drop)
    }

    pub(super) async fn write(
        &self,
        key: &str,
        summary: &str,
        body: impl Display,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        self.write_value(key, &new_value(summary, false, body)?, expected).await
    }

    pub(super) async fn write_value(
        &self,
        key: &str,
        value: &str,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        self.call(self.store.write(key, value, expected)).await
    }

    /// Puts the time limit on a call to the store.
    pub(super) async fn call<T>(&self, call: BoxFuture<'_, Result<T>>) -> Result<T> {
        within(self.limit, call).await
    }

    pub(super) async fn delete(&self, key: &str, expected: &str) -> Result<bool> {
        self.call(self.store.delete(key, expected)).await
    }

    /// The names in `folder` that start with `start`.
    pub(super) async fn list(&self, folder: &str, start: &str) -> Result<Vec<(String, Item)>> {
        let listed =
            within(self.timeouts.request, self.store.list(&self.key(folder, start))).await?;
        Ok(self.by_name(folder, listed))
    }

    /// As [`Store::list_page`], with names in place of keys.
    pub(super) async fn page(&self, folder: &str, from: &str, limit: usize) -> Result<Page> {
        let prefix = self.key(folder, "");
        let page = self.call(self.store.list_page(&prefix, from, limit)).await?;
        Ok(Page { items: self.by_name(folder, page.items), ..page })
    }

    fn by_name(&self, folder: &str, listed: Vec<(String, Item)>) -> Vec<(String, Item)> {
        let root = self.key(folder, "");
        let name = |(key, item): (String, Item)| Some((key.strip_prefix(&root)?.to_owned(), item));
        listed.into_iter().filter_map(name).collect()
    }

    pub(super) async fn announce(&self, key: &str) {
        let _ = timeout(self.limit, self.store.announce(key)).await;
    }
}

/// A value that differs from all others.
pub(super) fn new_value(summary: &str, is_complete: bool, body: impl Display) -> Result<String> {
    let nonce = random_id().map_err(Error::no_randomness)?;
    Ok(match is_complete {
        true => format!("{summary}{COMPLETE}{nonce:016x}\n{body}"),
        false => format!("{summary}\n{FORMAT} {nonce:016x}\n{body}"),
    })
}

/// Parses the body of the value at `key`.
pub(super) fn parse<T>(key: &str, item: &Item, body: impl FnOnce(&str) -> Option<T>) -> Result<T> {
    let mut parts = item.value.splitn(3, '\n').skip(1);
    let is_ours = parts.next().is_some_and(|line| line.split(' ').next() == Some(FORMAT));
    parts.next().filter(|_| is_ours).and_then(body).ok_or_else(|| {
        let message = format!(
            "{key:?} is not a record that this version can read; delete it if nothing uses it"
        );
        Error::new(ErrorKind::Other, message)
    })
}

/// Times are stored as whole milliseconds, rounded up.
pub(super) fn millis(time: Duration) -> u128 {
    time.as_nanos().div_ceil(1_000_000)
}

pub(super) fn parse_millis(text: &str) -> Option<Duration> {
    text.parse().ok().map(Duration::from_millis)
}
