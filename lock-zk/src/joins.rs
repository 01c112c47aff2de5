//! Creates the nodes of entries on different names in one multi, and lists their queues in another.

use std::collections::HashSet;

use futures_util::future::{OptionFuture, join_all};
use lock_core::driver::Entry;
use zookeeper_client::{
    Client, CreateMode, Error, MultiReadResult, MultiWriteError, MultiWriteResult,
};

use crate::{
    error::Result,
    listing::{Listing, node_prefix},
    protocol::{Created, position},
    tree::Tree,
};

/// An entry that has no node yet.
pub(crate) struct Join {
    pub(crate) entry: Entry,
    pub(crate) record: String,
    pub(crate) container_missing: bool,
}

/// What is known of a new entry from its first round trip.
pub(crate) enum FirstLook {
    Listing(Listing),
    /// The czxid of its container.
    Container(i64),
    Nothing,
}

pub(crate) type Joined = Created<FirstLook>;

impl Tree {
    /// As [`Tree::create`] for each of `joins`.
    pub(crate) async fn create_all(
        &self,
        zk: &Client,
        joins: &[Join],
    ) -> Result<Vec<Result<Joined>>> {
        let alone = async |join: &Join, container_missing| {
            self.create_and_list(zk, (&join.entry, &join.record), container_missing).await
        };
        // A multi has one zxid, so two entries of a name would get the same token. A name sends one
        // join at a time here, but one that was given up may still be in the batch.
        let mut names = HashSet::new();
        if joins.len() == 1 || !joins.iter().all(|join| names.insert(&join.entry.name)) {
            return Ok(join_all(joins.iter().map(|join| alone(join, join.container_missing))).await);
        }

        // These go ahead of the multi, since one that exists would fail all of it.
        let paths: Vec<_> = joins.iter().map(|join| self.container(&join.entry.name)).collect();
        let container = CreateMode::Container.with_acls(self.acls());
        let mut made = Vec::new();
        for (join, path) in joins.iter().zip(&paths) {
            let request = join.container_missing.then(|| zk.create(path, &[], &container));
            made.push(OptionFuture::from(request));
        }
        let mut joined = match self.create_together(zk, joins).await? {
            Some(joined) => joined.into_iter().map(Ok).collect(),
            None => join_all(joins.iter().map(|join| alone(join, true))).await,
        };
        for (joined, made) in joined.iter_mut().zip(join_all(made).await) {
            if let Ok(joined) = joined {
                joined.made_container |= matches!(made, Some(Ok(_)));
            }
        }
        Ok(joined)
    }

    /// Creates one entry's node, and lists its queue in the same round trip.
    async fn create_and_list(
        &self,
        zk: &Client,
        (entry, record): (&Entry, &str),
        container_missing: bool,
    ) -> Result<Joined> {
        let list = || self.list(zk, &entry.name);
        let Created { position, made_container, read } =
            self.create(zk, (entry, record), container_missing, list).await?;
        Ok(Created {
            position,
            made_container,
            read: read.map_or(FirstLook::Nothing, FirstLook::Listing),
        })
    }

    /// Creates one entry's node. If it `checks`, it finds out in the same round trip which container that is in.
    pub(crate) async fn create_and_check(
        &self,
        zk: &Client,
        join: &Join,
        checks: bool,
    ) -> Result<Joined> {
        let container = self.container(&join.entry.name);
        let check = || OptionFuture::from(checks.then(|| zk.check_stat(&container)));
        let Created { position, made_container, read } =
            self.create(zk, (&join.entry, &join.record), join.container_missing, check).await?;
        let stat = read.and_then(|stat| stat.ok()?);
        let read = stat.map_or(FirstLook::Nothing, |stat| FirstLook::Container(stat.czxid));
        Ok(Created { position, made_container, read })
    }

    /// `None` if the server refuses one of them, and so has created none.
    async fn create_together(&self, zk: &Client, joins: &[Join]) -> Result<Option<Vec<Joined>>> {
        let (mut writer, mut reader) = (zk.new_multi_writer(), zk.new_multi_reader());
        let sequential = CreateMode::EphemeralSequential.with_acls(self.acls());
        for Join { entry, record, .. } in joins {
            let prefix = self.child(&entry.name, &node_prefix(entry.id, entry.mode));
            writer.add_create(&prefix, record.as_bytes(), &sequential)?;
            reader.add_get_children(&self.container(&entry.name))?;
        }
        // On 3.8.0, a create in a multi does not tell its zxid. A change of data does, so one is
        // made to a node that exists only within the multi.
        let scratch = self.scratch_node();
        writer.add_create(&scratch, &[], &CreateMode::Ephemeral.with_acls(self.acls()))?;
        writer.add_set_data(&scratch, &[], None)?;
        writer.add_delete(&scratch, None)?;

        let (written, listed) = (writer.commit(), reader.commit());
        let written = match written.await {
            Ok(written) => written,
            Err(MultiWriteError::RequestFailed { source }) => return Err(source),
            Err(MultiWriteError::OperationFailed { .. }) => return Ok(None),
        };
        let Some(MultiWriteResult::SetData { stat }) = written.get(joins.len() + 1) else {
            return Err(malformed());
        };
        let joined = |(written, listed): (&MultiWriteResult, MultiReadResult)| {
            let MultiWriteResult::Create { path, .. } = written else { return Err(malformed()) };
            let number = path.rsplit_once("-lock-").and_then(|(_, number)| number.parse().ok());
            let read = match listed {
                MultiReadResult::Children { children } => {
                    FirstLook::Listing(Listing::new(0, children))
                }
                _ => FirstLook::Nothing,
            };
            let position = position(stat.mzxid, number.ok_or_else(malformed)?);
            Ok(Created { position, made_container: false, read })
        };
        written.iter().zip(listed.await?).map(joined).collect::<Result<_>>().map(Some)
    }
}

fn malformed() -> Error {
    Error::UnexpectedError("the reply to a multi is not what was asked for".into())
}
