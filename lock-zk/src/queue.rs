//! The queue of a name: ephemeral sequential children `<id>-<mode>-lock-<number>` of a container.

use futures_util::{
    FutureExt,
    future::{join_all, select_all, try_join_all},
};
use lock_core::{
    Mode,
    driver::{Entry, EntryId, Place, Standing, Stored, Wake, rule, support::label},
};
use zookeeper_client::{
    Acls, Client, CreateMode, Error, MultiReadResult, MultiWriteError, OneshotWatcher,
};

/// Numbers stop rising at 2^31. Refusing them well before lets the queue drain and start again.
const LAST_NUMBER: u64 = (1 << 31) - (1 << 20);
/// Keeps the request and the reply of a multi below the server's 1 MiB.
pub(crate) const OPS_PER_MULTI: usize = 128;

type Result<T> = std::result::Result<T, Error>;

/// Where the queues are, and who may touch them.
pub(crate) struct Tree {
    /// The chroot's nodes and then the namespace, from the top.
    ancestors: Vec<(String, CreateMode)>,
    pub(crate) root: String,
    acls: Acls<'static>,
}

/// A child of a name's container.
struct Child<'a> {
    node: &'a str,
    number: u64,
    id: Option<EntryId>,
    mode: Mode,
}

impl<'a> Child<'a> {
    /// Any numbered node is in the queue, whoever made it.
    fn parse(node: &'a str) -> Option<Self> {
        let (start, digits) = node.split_at_checked(node.len().checked_sub(10)?)?;
        let number = digits.parse().ok().filter(|_| digits.bytes().all(|b| b.is_ascii_digit()))?;
        let (id, mode) = label::parse(start.strip_suffix("-lock-").unwrap_or_default());
        Some(Self { node, number, id, mode })
    }

    /// The server lists children in no order.
    fn sorted(nodes: &'a [String]) -> Vec<Self> {
        let mut queue: Vec<_> = nodes.iter().filter_map(|node| Self::parse(node)).collect();
        queue.sort_unstable_by_key(|child| (child.number, child.id.is_some()));
        queue
    }
}

pub(crate) fn id_in(path: &str) -> Option<EntryId> {
    Child::parse(path.rsplit('/').next()?)?.id
}

impl Tree {
    pub(crate) fn new(chroot: &[String], namespace: &str, private: bool) -> Self {
        // A private namespace stays, or the first client with a wrong password could claim it.
        let namespace_mode = if private { CreateMode::Persistent } else { CreateMode::Container };
        let levels = chroot.iter().map(|node| (&**node, CreateMode::Persistent));
        let mut root = String::new();
        let ancestors = (levels.chain([(namespace, namespace_mode)]))
            .map(|(node, mode)| {
                root = format!("{root}/{node}");
                (root.clone(), mode)
            })
            .collect();
        Self {
            ancestors,
            root,
            acls: if private { Acls::creator_all() } else { Acls::anyone_all() },
        }
    }

    fn container(&self, name: &str) -> String {
        format!("{}/{name}", self.root)
    }

    pub(crate) fn path(&self, entry: &Entry, number: u64) -> String {
        format!("{}/{}/{}-lock-{number:010}", self.root, entry.name(), label::of(entry))
    }

    /// Fails if the namespace is closed to this client. A private one is claimed if it is missing.
    pub(crate) async fn enter(&self, zk: &Client, private: bool) -> Result<()> {
        match zk.get_data(&self.root).await {
            Err(Error::NoNode) if private => {
                let failure = self.create_ancestors(zk).await;
                zk.get_data(&self.root).await.map(drop).map_err(|error| failure.unwrap_or(error))
            }
            Ok(_) | Err(Error::NoNode) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Returns the last refusal, which matters only if the namespace turns out to be missing.
    async fn create_ancestors(&self, zk: &Client) -> Option<Error> {
        let mut failure = None;
        for (path, mode) in &self.ancestors {
            match zk.create(path, &[], &mode.with_acls(self.acls)).await {
                Ok(_) | Err(Error::NodeExists) => failure = None,
                Err(Error::NoNode) => {}
                Err(error) => failure = Some(error),
            }
        }
        failure
    }

    /// Returns the entry's place and the name's children, or `None` if the numbers have run out.
    pub(crate) async fn join(
        &self,
        zk: &Client,
        entry: &Entry,
        record: &str,
    ) -> Result<Option<(Place, Vec<String>)>> {
        let container = self.container(entry.name());
        // An earlier attempt went out on an earlier connection, so if it landed, it shows here.
        if entry.in_doubt() {
            let nodes = self.children(zk, entry.name()).await?;
            if let Some(own) =
                Child::sorted(&nodes).iter().find(|child| child.id == Some(entry.id()))
                && let Some(stat) = zk.check_stat(&self.path(entry, own.number)).await?
            {
                let number = own.number;
                return self.accept(zk, entry, stat.czxid, number as i64, nodes).await;
            }
        }
        let prefix = format!("{container}/{}-lock-", label::of(entry));
        let mut container_missing = false;
        loop {
            // All are sent at once, and the server runs them in this order.
            let made = container_missing
                .then(|| zk.create(&container, &[], &CreateMode::Container.with_acls(self.acls)));
            let mode = CreateMode::EphemeralSequential.with_acls(self.acls);
            let created = zk.create(&prefix, record.as_bytes(), &mode);
            let listed = zk.list_children(&container);
            match (created.await, made) {
                (Ok((stat, number)), _) => {
                    return self
                        .accept(zk, entry, stat.czxid, number.into_i64(), listed.await?)
                        .await;
                }
                // The server reaps empty containers at any moment.
                (Err(Error::NoNode), None) => container_missing = true,
                (Err(Error::NoNode), Some(made)) => match made.await {
                    Ok(_) | Err(Error::NodeExists) => {}
                    Err(Error::NoNode) => self.create_ancestors(zk).await.map_or(Ok(()), Err)?,
                    Err(error) => return Err(error),
                },
                (Err(error), _) => return Err(error),
            }
        }
    }

    async fn accept(
        &self,
        zk: &Client,
        entry: &Entry,
        czxid: i64,
        number: i64,
        nodes: Vec<String>,
    ) -> Result<Option<(Place, Vec<String>)>> {
        if let (Ok(czxid), Ok(number @ ..=LAST_NUMBER)) =
            (u64::try_from(czxid), u64::try_from(number))
        {
            // The number starts again with its container; the czxid never does.
            let mut place = Place::new(czxid);
            place.handle = number;
            return Ok(Some((place, nodes)));
        }
        self.remove_unplaced(zk, entry, &nodes).await?;
        Ok(None)
    }

    pub(crate) async fn children(&self, zk: &Client, name: &str) -> Result<Vec<String>> {
        match zk.list_children(&self.container(name)).await {
            Err(Error::NoNode) => Ok(Vec::new()),
            nodes => nodes,
        }
    }

    /// Applies the grant rule to `nodes`, and watches only what blocks the entry.
    pub(crate) async fn standing(
        &self,
        zk: &Client,
        entry: &Entry,
        mut nodes: Vec<String>,
        interrupted: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Standing> {
        loop {
            let queue = Child::sorted(&nodes);
            let Some(own) = queue.iter().position(|child| child.id == Some(entry.id())) else {
                return Ok(Standing::Gone);
            };
            let ahead: Vec<Mode> = queue[..own].iter().map(|child| child.mode).collect();
            let Some(blockers) = rule::blockers(&ahead, entry.mode()) else {
                return Ok(Standing::Granted);
            };
            let container = self.container(entry.name());
            let paths: Vec<_> =
                queue[blockers].iter().map(|child| format!("{container}/{}", child.node)).collect();
            let watches = try_join_all(paths.iter().map(|path| watch_deletion(zk, path))).await?;
            if let Some(watches) = watches.into_iter().collect::<Option<Vec<_>>>() {
                let changes =
                    select_all(watches.into_iter().map(|watch| Box::pin(watch.changed())));
                return Ok(Standing::Blocked(Box::pin(async {
                    tokio::select! {
                        _ = changes => Wake::Check,
                        () = interrupted => Wake::Check,
                    }
                })));
            }
            nodes = self.children(zk, entry.name()).await?;
        }
    }

    pub(crate) async fn amend(
        &self,
        zk: &Client,
        entry: &Entry,
        place: Place,
        record: &str,
    ) -> Result<bool> {
        existed(zk.set_data(&self.path(entry, place.handle), record.as_bytes(), None).await)
    }

    /// For an entry whose `join` was never answered.
    pub(crate) async fn leave_unplaced(&self, zk: &Client, entry: &Entry) -> Result<bool> {
        self.remove_unplaced(zk, entry, &self.children(zk, entry.name()).await?).await
    }

    /// Also removes the container if it is empty: the server reaps none that never had a child.
    async fn remove_unplaced(&self, zk: &Client, entry: &Entry, nodes: &[String]) -> Result<bool> {
        let (container, id) = (self.container(entry.name()), entry.id().to_string());
        let mut removed = false;
        for node in nodes.iter().filter(|node| node.starts_with(&id)) {
            removed |= existed(zk.delete(&format!("{container}/{node}"), None).await)?;
        }
        let _ = zk.delete(&container, None).await;
        Ok(removed)
    }

    pub(crate) async fn read(&self, zk: &Client, name: &str) -> Result<Vec<Stored>> {
        zk.sync("/").await?;
        let (container, nodes) = (self.container(name), self.children(zk, name).await?);
        let mut queue = Vec::new();
        for children in Child::sorted(&nodes).chunks(OPS_PER_MULTI) {
            let mut reader = zk.new_multi_reader();
            children.iter().try_for_each(|child| {
                reader.add_get_data(&format!("{container}/{}", child.node))
            })?;
            for (child, result) in children.iter().zip(reader.commit().await?) {
                let mut stored = Stored::new(child.node.to_owned(), child.mode, 0, Vec::new());
                match result {
                    MultiReadResult::Error { err: Error::NoNode } => continue,
                    MultiReadResult::Data { data, stat } => {
                        stored.sequence = stat.czxid.unsigned_abs();
                        stored.version = stat.version.into();
                        stored.record = data;
                    }
                    _ => {}
                }
                queue.push(stored);
            }
        }
        Ok(queue)
    }

    pub(crate) async fn evict(&self, zk: &Client, name: &str, stored: &Stored) -> Result<bool> {
        let path = format!("{}/{}", self.container(name), stored.key);
        existed(zk.delete(&path, i32::try_from(stored.version).ok()).await)
    }

    /// Empty containers wait a while to be reaped, so each is looked into.
    pub(crate) async fn names(&self, zk: &Client, prefix: &str) -> Result<Vec<String>> {
        zk.sync("/").await?;
        let mut candidates = match zk.list_children(&self.root).await {
            Err(Error::NoNode) => Vec::new(),
            names => names?,
        };
        candidates.retain(|name| name.starts_with(prefix));
        let mut names = Vec::new();
        for chunk in candidates.chunks(OPS_PER_MULTI) {
            let mut reader = zk.new_multi_reader();
            chunk.iter().try_for_each(|name| reader.add_get_children(&self.container(name)))?;
            for (name, result) in chunk.iter().zip(reader.commit().await?) {
                if matches!(result, MultiReadResult::Children { children } if !Child::sorted(&children).is_empty())
                {
                    names.push(name.clone());
                }
            }
        }
        Ok(names)
    }
}

/// Says for each node whether it was there.
pub(crate) async fn delete_all(zk: &Client, paths: &[String]) -> Result<Vec<Result<bool>>> {
    if paths.len() > 1 {
        let mut writer = zk.new_multi_writer();
        paths.iter().try_for_each(|path| writer.add_delete(path, None))?;
        match writer.commit().await {
            Ok(_) => return Ok(vec![Ok(true); paths.len()]),
            Err(MultiWriteError::RequestFailed { source }) => return Err(source),
            // A multi is all or nothing.
            Err(MultiWriteError::OperationFailed { .. }) => {}
        }
    }
    Ok(join_all(paths.iter().map(|path| zk.delete(path, None).map(existed))).await)
}

/// `None` if the node is already gone, since that watch would never fire.
async fn watch_deletion(zk: &Client, path: &str) -> Result<Option<OneshotWatcher>> {
    // Unlike other watches, one on the children stays quiet when the node's record is amended.
    match zk.list_and_watch_children(path).await {
        Ok((_, watch)) => Ok(Some(watch)),
        Err(Error::NoNode) => Ok(None),
        Err(Error::NoAuth) => {
            zk.check_and_watch_stat(path).await.map(|(stat, watch)| stat.map(|_| watch))
        }
        Err(error) => Err(error),
    }
}

fn existed<T>(result: Result<T>) -> Result<bool> {
    match result {
        Ok(_) => Ok(true),
        Err(Error::NoNode | Error::BadVersion) => Ok(false),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_numbered_children_are_exclusive_and_the_rest_are_ignored() {
        let nodes = [
            "00000000000000ab-p3-lock-0000000007",
            "_c_5e0c-lock-0000000002",
            "readme",
            "é123456789",
            "x-+000000001",
            "00000000000000ac-s-lock-0000000004",
            "a1__lock__0000000004",
        ]
        .map(String::from);
        let queue: Vec<_> =
            Child::sorted(&nodes).iter().map(|child| (child.number, child.mode)).collect();
        let (exclusive, permit) = (Mode::Exclusive, Mode::Permit { limit: 3 });
        assert_eq!(queue, [(2, exclusive), (4, exclusive), (4, Mode::Shared), (7, permit)]);
    }
}
