//! Holds that outlive their session. A stock server has no nodes that expire, so a keep is a
//! persistent node, and whoever finds that its time is over by the server's clock removes it.
//!
//! Its data is the entry's record, with `seq=<sequence> keep=<milliseconds>` added to the first
//! line. The time counts from the node's last change.

use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::try_join_all;
use lock_core::driver::{Entry, Stored};
use zookeeper_client::{Acls, Client, CreateMode, Error};

use crate::{
    error::{Result, existed},
    listing::{Child, keep_node, own_node},
    tree::Tree,
};

/// A keep that has not run out.
pub(crate) struct Keep {
    pub(crate) record: String,
    pub(crate) sequence: u64,
    pub(crate) version: i32,
    pub(crate) left: Duration,
}

fn data(record: &str, sequence: u64, duration: Duration) -> String {
    let (head, rest) = record.split_at(record.find('\n').unwrap_or(record.len()));
    // The millisecond that has begun does not count.
    format!("{head} seq={sequence} keep={}{rest}", duration.as_millis() + 2)
}

/// Returns the record, the sequence and the milliseconds.
fn parse(data: &[u8]) -> Option<(String, u64, i64)> {
    let data = str::from_utf8(data).ok()?;
    let (head, rest) = data.split_at(data.find('\n').unwrap_or(data.len()));
    let (head, added) = head.split_once(" seq=")?;
    let (sequence, millis) = added.split_once(" keep=")?;
    let millis = millis.split(' ').next()?.parse().ok()?;
    Some((format!("{head}{rest}"), sequence.parse().ok()?, millis))
}

impl Tree {
    /// Creates the entry's keep, provided that the entry still exists.
    pub(crate) async fn keep(&self, zk: &Client, entry: &Entry, record: &str) -> Result<bool> {
        let duration = entry.keep_for.unwrap_or_default();
        let data = data(record, entry.sequence(), duration);
        let (path, persistent) =
            (self.keep_path(entry), CreateMode::Persistent.with_acls(self.acls()));
        loop {
            let mut writer = zk.new_multi_writer();
            writer.add_set_data(&self.path(entry), record.as_bytes(), None)?;
            writer.add_create(&path, data.as_bytes(), &persistent)?;
            match writer.commit().await.map_err(Error::from) {
                // An earlier attempt has landed, and the time must count from this one.
                Err(Error::NodeExists) if self.lengthen(zk, &path, None, duration).await? => {
                    return Ok(true);
                }
                Err(Error::NodeExists) => {}
                created => return existed(created),
            }
        }
    }

    pub(crate) async fn extend(
        &self,
        zk: &Client,
        name: &str,
        stored: &Stored,
        duration: Duration,
    ) -> Result<bool> {
        self.lengthen(zk, &self.child(name, &stored.key), Some(stored.version), duration).await
    }

    /// Removes the entry's node, and leaves a keep of `ttl` in its position. Without a node the holder has
    /// left, and its keep is removed.
    pub(crate) async fn revoke(
        &self,
        zk: &Client,
        name: &str,
        stored: &Stored,
        record: &str,
        ttl: Duration,
    ) -> Result<bool> {
        let Some(Child { id: Some(id), mode, number, keep, .. }) = Child::parse(stored.key.clone())
        else {
            return Ok(false);
        };
        let node = self.child(name, &own_node(id, mode, number));
        let (path, data) =
            (self.child(name, &keep_node(id, mode, number)), data(record, stored.sequence, ttl));
        let (mut writer, version) = (zk.new_multi_writer(), i32::try_from(stored.version).ok());
        if keep.is_some() {
            writer.add_set_data(&path, data.as_bytes(), version)?;
            writer.add_delete(&node, None)?;
        } else {
            // The holder and the waiters must be able to remove it, whoever this client is.
            let acls = match zk.get_acl(&node).await {
                Err(Error::NoNode) => return Ok(false),
                found => found?.0,
            };
            writer.add_create(
                &path,
                data.as_bytes(),
                &CreateMode::Persistent.with_acls(Acls::new(&acls)),
            )?;
            writer.add_delete(&node, version)?;
        }
        match writer.commit().await.map_err(Error::from) {
            Err(Error::NoNode) if keep.is_some() => existed(zk.delete(&path, version).await),
            // It has got a keep since it was read.
            Err(Error::NodeExists) => Ok(false),
            revoked => existed(revoked),
        }
    }

    /// Returns false if the keep has run out, has just been changed, or has another `version`.
    async fn lengthen(
        &self,
        zk: &Client,
        path: &str,
        version: Option<i64>,
        duration: Duration,
    ) -> Result<bool> {
        let Some(Some(keep)) = self.keeps(zk, &[path.to_owned()]).await?.pop() else {
            return Ok(false);
        };
        if version.is_some_and(|version| version != i64::from(keep.version)) {
            return Ok(false);
        }
        if keep.left > duration + Duration::from_secs(1) {
            return Ok(true);
        }
        let data = data(&keep.record, keep.sequence, duration.max(keep.left));
        existed(zk.set_data(path, data.as_bytes(), Some(keep.version)).await)
    }

    /// The time until the first of `children` that is only kept runs out; zero if one has.
    pub(crate) async fn next_expiry(
        &self,
        zk: &Client,
        name: &str,
        children: &[Child],
    ) -> Result<Option<Duration>> {
        let only_kept = children.iter().filter(|child| child.node.is_none());
        let paths: Vec<_> =
            only_kept.filter_map(|child| Some(self.child(name, child.keep.as_ref()?))).collect();
        let keeps = self.keeps(zk, &paths).await?;
        Ok(keeps.iter().map(|keep| keep.as_ref().map_or(Duration::ZERO, |keep| keep.left)).min())
    }

    /// Reads keeps, and removes those that have run out.
    pub(crate) async fn keeps(&self, zk: &Client, paths: &[String]) -> Result<Vec<Option<Keep>>> {
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let now = server_time(zk, self).await?;
        try_join_all(paths.iter().map(|path| read(zk, path, now, !self.is_read_only))).await
    }
}

async fn read(zk: &Client, path: &str, now: i64, may_remove: bool) -> Result<Option<Keep>> {
    loop {
        let (data, stat) = match zk.get_data(path).await {
            Err(Error::NoNode) => return Ok(None),
            found => found?,
        };
        // What cannot be read is never removed.
        let (record, sequence, millis) = parse(&data).unwrap_or((String::new(), 0, i64::MAX));
        if let Ok(left @ 1..) = u64::try_from(stat.mtime.saturating_add(millis).saturating_sub(now))
        {
            let left = Duration::from_millis(left).min(Duration::from_secs(u32::MAX.into()));
            return Ok(Some(Keep { record, sequence, version: stat.version, left }));
        }
        if !may_remove {
            return Ok(None);
        }
        match zk.delete(path, Some(stat.version)).await {
            Ok(()) | Err(Error::NoNode) => return Ok(None),
            // It has just been extended.
            Err(Error::BadVersion) => {}
            Err(error) => return Err(error),
        }
    }
}

/// The leader's clock, in milliseconds: the creation time of a node that is deleted at once.
async fn server_time(zk: &Client, tree: &Tree) -> Result<i64> {
    let path = tree.scratch_node();
    let created = zk.create(&path, &[], &CreateMode::Ephemeral.with_acls(tree.acls()));
    let _deleted = zk.delete(&path, None).await;
    match created.await {
        Ok((stat, _)) => Ok(stat.ctime),
        // This client removes nothing and is granted nothing, so its own clock will do.
        Err(Error::NoAuth) if tree.is_read_only => {
            Ok(UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64)
        }
        // The keeps have gone with the namespace, or this user may not create. Nothing has run out.
        Err(Error::NoNode | Error::NoAuth) => Ok(0),
        Err(error) => Err(error),
    }
}
