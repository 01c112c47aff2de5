//! A store in memory, behind a [`Link`]. It sends no hints.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{ms, network::Link};
use crate::{
    api::{Error, ErrorKind, Result},
    store::{Edit, Edited, Editor, Item, Page, SignalWait, Signals, Store},
    system::{self, watch},
};

/// A way to break the store's contract, which the checker must notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Defect {
    DeleteIgnoresVersion,
    VersionsRestartAfterDelete,
}

pub(crate) struct Data {
    pub(crate) items: BTreeMap<String, Item>,
    pub(crate) max_value: usize,
    pub(crate) refuses_deletes: bool,
    /// The next request that starts with this panics.
    pub(crate) panics_in: Option<&'static str>,
    pub(super) defect: Option<Defect>,
    /// How much faster its clock runs than the clients'.
    pub(super) clock_rate: f64,
    /// How far its clock has been stepped forward.
    pub(crate) clock_ahead: Duration,
    /// The step in which its clock moves.
    tick: Duration,
    versions_rise: bool,
    /// The last version.
    pub(crate) writes: u128,
    /// How many items have been listed.
    pub(crate) listed: usize,
    /// The keys that clients have announced.
    pub(crate) announced: Vec<String>,
    /// Whether it has an [`Editor`] and [`Signals`].
    pub(super) has_shortcuts: bool,
    /// Set until a client has heard of it.
    pub(crate) has_crashed: bool,
    pub(crate) raised: watch::Sender<BTreeSet<u64>>,
}

impl Data {
    pub(super) fn new(versions_rise: bool, tick: Duration) -> Self {
        Self {
            items: BTreeMap::new(),
            max_value: 1 << 18,
            refuses_deletes: false,
            panics_in: None,
            defect: None,
            clock_rate: 1.0,
            clock_ahead: Duration::ZERO,
            tick,
            versions_rise,
            writes: 0,
            listed: 0,
            announced: Vec::new(),
            has_shortcuts: false,
            has_crashed: false,
            raised: watch::Sender::new(BTreeSet::new()),
        }
    }

    /// The keys, but for the counter, which stays.
    pub(crate) fn keys(&self) -> Vec<String> {
        self.items.keys().filter(|key| !key.contains("/counters/")).cloned().collect()
    }

    fn now(&self) -> Duration {
        let exact = ms(5000) + self.clock_ahead + system::elapsed().mul_f64(self.clock_rate);
        self.tick * (exact.as_nanos() / self.tick.as_nanos()) as u32
    }

    /// Gives each item a new version and leaves its value alone, as adding a label does.
    pub(crate) fn edit_all(&mut self) {
        for item in self.items.values_mut() {
            self.writes += 1;
            item.version = self.writes.to_string();
        }
    }

    fn list(&mut self, prefix: &str, from: &str, limit: usize) -> Page {
        let mut keys = self.items.keys().filter(|key| key.starts_with(prefix) && ***key >= *from);
        let item = |key: &String| (key.clone(), self.read(key).unwrap());
        let items: Vec<_> = keys.by_ref().take(limit).map(item).collect();
        let next = keys.next().cloned().unwrap_or_default();
        self.listed += items.len();
        Page { items, next }
    }

    fn read(&self, key: &str) -> Option<Item> {
        self.items.get(key).map(|item| Item { now: self.now(), ..item.clone() })
    }

    fn edit(&mut self, key: &str, edit: &Edit) -> Option<String> {
        let Item { value, version, .. } = self.items.get(key)?.clone();
        let value = edit.apply(&value, u64::try_from(self.writes + 1).ok()?)?;
        self.swap(key, Some(&value), Some(&version))
    }

    /// Without a value, it deletes.
    fn swap(&mut self, key: &str, value: Option<&str>, expected: Option<&str>) -> Option<String> {
        let is_unchecked = value.is_none() && self.defect == Some(Defect::DeleteIgnoresVersion);
        if self.items.get(key).map(|item| &*item.version) != expected && !is_unchecked {
            return None;
        }
        self.writes += 1;
        let version = match value {
            Some(value) if !self.versions_rise => value.to_owned(),
            _ if self.defect == Some(Defect::VersionsRestartAfterDelete) => {
                expected.map_or(1, |version| version.parse::<u64>().unwrap() + 1).to_string()
            }
            _ => self.writes.to_string(),
        };
        let item =
            |value: &str| Item::new(value.into(), version.clone(), self.now() + self.tick, ms(0));
        match value.map(item) {
            Some(item) => self.items.insert(key.to_owned(), item),
            None => self.items.remove(key),
        };
        Some(version)
    }
}

#[derive(Clone)]
pub(super) struct FakeStore {
    pub(super) data: Arc<Mutex<Data>>,
    pub(super) link: Link,
    /// The signals that the next request lowers.
    pub(super) lowering: Arc<Mutex<Vec<u64>>>,
}

impl FakeStore {
    async fn call<T>(&self, request: &str, serve: impl FnOnce(&mut Data) -> T) -> Result<T> {
        let panics = self.data.lock().panics_in.take_if(|start| request.starts_with(*start));
        assert!(panics.is_none(), "trouble in the store");
        let serve = async {
            let data = &mut *self.data.lock();
            for id in self.lowering.lock().drain(..) {
                data.raised.send_if_modified(|raised| raised.remove(&id));
            }
            Ok(serve(data))
        };
        self.link.round_trip(request, serve).await
    }

    /// A write that is lost may arrive later, which reaches `late_case` if it succeeds.
    async fn change(
        &self,
        request: String,
        late_case: &'static str,
        write: impl Fn(&mut Data) -> Option<String> + Send + Sync + 'static,
    ) -> Result<Option<String>> {
        let mut has_arrived = false;
        let arrive = |data: &mut Data| {
            has_arrived = true;
            write(data)
        };
        let outcome = self.call(&request, arrive).await;
        if !has_arrived && let Some(delay) = self.link.late_delivery() {
            let this = self.clone();
            tokio::spawn(async move {
                sleep(delay).await;
                if write(&mut this.data.lock()).is_some() {
                    this.link.log.write(format_args!("late {request}"));
                    this.link.log.reach(late_case);
                }
            });
        }
        outcome
    }

    async fn swap(
        &self,
        key: &str,
        value: Option<&str>,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        if key.contains("/inbox/") && value.is_some() {
            self.link.log.reach("call for help");
        }
        let request = format!("swap {key} {value:?}");
        let late_case = if expected.is_some() { "late swap" } else { "late create" };
        let (key, value, expected) =
            (key.to_owned(), value.map(str::to_owned), expected.map(str::to_owned));
        self.change(request, late_case, move |data| {
            data.swap(&key, value.as_deref(), expected.as_deref())
        })
        .await
    }
}

#[async_trait]
impl Store for FakeStore {
    async fn read(&self, key: &str) -> Result<Option<Item>> {
        self.call(&format!("read {key}"), |data| data.read(key)).await
    }

    async fn write(
        &self,
        key: &str,
        value: &str,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        assert!(value.bytes().all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)));
        assert!(value.len() <= self.max_value());
        self.swap(key, Some(value), expected).await
    }

    async fn delete(&self, key: &str, expected: &str) -> Result<bool> {
        if self.data.lock().refuses_deletes {
            return Err(Error::new(ErrorKind::PermissionDenied, "refused"));
        }
        Ok(self.swap(key, None, Some(expected)).await?.is_some())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Item)>> {
        Ok(self.list_page(prefix, "", usize::MAX).await?.items)
    }

    async fn list_page(&self, prefix: &str, from: &str, limit: usize) -> Result<Page> {
        self.call(&format!("list {prefix}"), |data| data.list(prefix, from, limit)).await
    }

    fn versions_rise(&self) -> bool {
        self.data.lock().versions_rise
    }

    fn max_value(&self) -> usize {
        self.data.lock().max_value
    }

    async fn announce(&self, key: &str) {
        self.data.lock().announced.push(key.to_owned());
    }

    fn editor(&self) -> Option<&dyn Editor> {
        self.data.lock().has_shortcuts.then_some(self)
    }

    fn signals(&self) -> Option<&dyn Signals> {
        self.data.lock().has_shortcuts.then_some(self)
    }
}

#[async_trait]
impl Editor for FakeStore {
    async fn edit(&self, key: &str, edit: Edit) -> Result<Edited> {
        let (request, own_key) = (format!("edit {key} {edit:?}"), key.to_owned());
        let late_case = if edit.old == edit.new { "late append" } else { "late edit" };
        let reads_back = edit.reads_back;
        let version =
            self.change(request, late_case, move |data| data.edit(&own_key, &edit)).await?;
        let item = self.data.lock().read(key).filter(|_| reads_back);
        Ok(Edited { is_applied: version.is_some(), item })
    }

    async fn delete_lazily(&self, key: &str, expected: &str) -> Result<bool> {
        self.delete(key, expected).await
    }

    fn may_have_undone_deletes(&self) -> bool {
        std::mem::take(&mut self.data.lock().has_crashed)
    }
}

impl Signals for FakeStore {
    fn raise(&self, id: u64) {
        self.data.lock().raised.send_if_modified(|raised| raised.insert(id));
    }

    fn lower(&self, id: u64) {
        self.lowering.lock().push(id);
    }

    fn wait(&self, ids: &[u64]) -> SignalWait {
        let (mut raised, ids) = (self.data.lock().raised.subscribe(), ids.to_vec());
        let lowered = async move {
            while ids.iter().all(|id| raised.borrow_and_update().contains(id))
                && raised.changed().await.is_ok()
            {}
        };
        SignalWait { lowered: lowered.boxed(), prompt_from: Instant::now() }
    }
}
