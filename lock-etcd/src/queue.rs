//! The queue of a name: keys `<namespace>/<name>/<id>-<mode>`, in the order of their creation.

use std::str;

use etcd_client::{
    Compare, CompareOp, GetOptions, GetResponse, KeyValue, KvClient, PutOptions, Txn, TxnOp,
    TxnOpResponse, TxnResponse,
};
use futures_util::future::join_all;
use lock_core::{
    Mode, Result,
    driver::{EntryId, Place, Stored, Wake, rule, support::label},
};

use crate::error::{classify, malformed};

/// The server's default limit.
pub(crate) const OPS_PER_TXN: usize = 128;

pub(crate) fn prefix(namespace: &str, name: &str) -> String {
    format!("{namespace}/{name}/")
}

/// Any key under a name's prefix is in the queue, whoever made it.
pub(crate) fn parse(key: &[u8]) -> (Option<EntryId>, Mode) {
    let label = key.splitn(3, |byte| *byte == b'/').nth(2).unwrap_or_default();
    label::parse(str::from_utf8(label).unwrap_or_default())
}

/// The queue as an entry sees it, at one revision.
pub(crate) struct View {
    revision: i64,
    mode: Mode,
    own: Option<KeyValue>,
    ahead: Vec<KeyValue>,
    modes: Vec<Mode>,
}

impl View {
    pub(crate) fn new(key: &str, mode: Mode, (revision, mut queue): Snapshot) -> Self {
        queue.sort_unstable_by_key(KeyValue::create_revision);
        let position = queue.iter().position(|kv| kv.key() == key.as_bytes());
        let own = position.and_then(|position| queue.drain(position..).next());
        let modes = queue.iter().map(|kv| parse(kv.key()).1).collect();
        Self { revision, mode, own, ahead: queue, modes }
    }

    pub(crate) fn place(&self) -> Option<Place> {
        self.own.as_ref().map(place)
    }

    pub(crate) fn delete(&mut self, revision: i64, key: &[u8]) {
        if revision <= self.revision {
            return;
        }
        self.own.take_if(|own| own.key() == key);
        if let Some(position) = self.ahead.iter().position(|kv| kv.key() == key) {
            self.ahead.remove(position);
            self.modes.remove(position);
        }
    }

    /// `None` while the entry must wait.
    pub(crate) fn wake(&self) -> Option<Wake> {
        match self.own {
            None => Some(Wake::Check),
            Some(_) => rule::blockers(&self.modes, self.mode).is_none().then_some(Wake::Granted),
        }
    }
}

fn place(kv: &KeyValue) -> Place {
    Place::new(kv.create_revision().unsigned_abs())
}

/// A revision, and a name's keys at that revision.
pub(crate) type Snapshot = (i64, Vec<KeyValue>);

pub(crate) struct Join {
    pub(crate) prefix: String,
    pub(crate) key: String,
    pub(crate) record: String,
}

fn keys_only() -> Option<GetOptions> {
    Some(GetOptions::new().with_prefix().with_keys_only())
}

/// Puts each key and reads its queue. Putting a key again keeps its place.
pub(crate) async fn join(kv: KvClient, lease: i64, joins: Vec<Join>) -> Vec<Result<Snapshot>> {
    // A transaction's writes share one revision, so it may create only one key per name.
    let mut rounds: Vec<Vec<(usize, Join)>> = Vec::new();
    for (index, join) in joins.into_iter().enumerate() {
        match rounds
            .iter_mut()
            .find(|round| round.iter().all(|(_, other)| other.prefix != join.prefix))
        {
            Some(round) => round.push((index, join)),
            None => rounds.push(vec![(index, join)]),
        }
    }
    let rounds = rounds.into_iter().map(|round| {
        let (mut kv, (indices, joins)): (_, (Vec<_>, Vec<_>)) =
            (kv.clone(), round.into_iter().unzip());
        let ops = joins.into_iter().flat_map(|Join { prefix, key, record }| {
            [
                TxnOp::put(key, record, Some(PutOptions::new().with_lease(lease))),
                TxnOp::get(prefix, keys_only()),
            ]
        });
        let txn = Txn::new().and_then(ops.collect::<Vec<_>>());
        async move {
            let response = kv.txn(txn).await.map_err(classify);
            let mut reads = response.and_then(|response| {
                Ok((
                    response.header().ok_or_else(malformed)?.revision(),
                    reads(&response).into_iter(),
                ))
            });
            let mut next = || {
                let (revision, reads) = reads.as_mut().map_err(|error| error.clone())?;
                Ok((*revision, reads.next().ok_or_else(malformed)?.take_kvs()))
            };
            indices.into_iter().map(|index| (index, next())).collect::<Vec<_>>()
        }
    });
    let mut snapshots: Vec<_> = join_all(rounds).await.into_iter().flatten().collect();
    snapshots.sort_unstable_by_key(|(index, _)| *index);
    snapshots.into_iter().map(|(_, snapshot)| snapshot).collect()
}

pub(crate) async fn snapshot(mut kv: KvClient, prefix: &str) -> Result<Snapshot> {
    let mut response = kv.get(prefix, keys_only()).await.map_err(classify)?;
    Ok((response.header().ok_or_else(malformed)?.revision(), response.take_kvs()))
}

pub(crate) async fn amend(
    mut kv: KvClient,
    lease: i64,
    key: String,
    place: Place,
    record: &str,
) -> Result<bool> {
    let same = Compare::create_revision(&*key, CompareOp::Equal, place.sequence.cast_signed());
    let put = TxnOp::put(key, record, Some(PutOptions::new().with_lease(lease)));
    Ok(kv.txn(Txn::new().when([same]).and_then([put])).await.map_err(classify)?.succeeded())
}

/// Says for each key whether it was there.
pub(crate) async fn leave(mut kv: KvClient, keys: Vec<Vec<u8>>) -> Result<Vec<Result<bool>>> {
    let keys = match <[_; 1]>::try_from(keys) {
        Ok([key]) => {
            return Ok(vec![Ok(kv.delete(key, None).await.map_err(classify)?.deleted() > 0)]);
        }
        Err(keys) => keys,
    };
    let deletes: Vec<_> = keys.into_iter().map(|key| TxnOp::delete(key, None)).collect();
    let response = kv.txn(Txn::new().and_then(deletes)).await.map_err(classify)?;
    let deleted = |op| match op {
        TxnOpResponse::Delete(delete) => Ok(delete.deleted() > 0),
        _ => Err(malformed()),
    };
    Ok(response.op_responses().into_iter().map(deleted).collect())
}

/// Reads the keys in one linearizable transaction.
pub(crate) async fn look_up(
    mut kv: KvClient,
    keys: impl Iterator<Item = String>,
) -> Result<(TxnResponse, Vec<Option<Place>>)> {
    let gets: Vec<_> =
        keys.map(|key| TxnOp::get(key, Some(GetOptions::new().with_keys_only()))).collect();
    let count = gets.len();
    let response = kv.txn(Txn::new().and_then(gets)).await.map_err(classify)?;
    let places: Vec<_> =
        reads(&response).iter().map(|read| read.kvs().first().map(place)).collect();
    if places.len() == count { Ok((response, places)) } else { Err(malformed()) }
}

fn reads(response: &TxnResponse) -> Vec<GetResponse> {
    let read = |op| if let TxnOpResponse::Get(read) = op { Some(read) } else { None };
    response.op_responses().into_iter().filter_map(read).collect()
}

pub(crate) async fn read(mut kv: KvClient, prefix: String) -> Result<Vec<Stored>> {
    let response = kv.get(prefix, Some(GetOptions::new().with_prefix())).await.map_err(classify)?;
    let stored = |kv: &KeyValue| {
        let key = String::from_utf8_lossy(kv.key()).into_owned();
        let mut stored =
            Stored::new(key, parse(kv.key()).1, place(kv).sequence, kv.value().to_vec());
        stored.version = kv.mod_revision();
        stored
    };
    let mut queue: Vec<_> = response.kvs().iter().map(stored).collect();
    queue.sort_by_key(|stored| stored.sequence);
    Ok(queue)
}

pub(crate) async fn evict(mut kv: KvClient, stored: &Stored) -> Result<bool> {
    let unchanged = Compare::mod_revision(&*stored.key, CompareOp::Equal, stored.version);
    let txn = Txn::new().when([unchanged]).and_then([TxnOp::delete(&*stored.key, None)]);
    Ok(kv.txn(txn).await.map_err(classify)?.succeeded())
}

pub(crate) async fn names(kv: KvClient, namespace: &str, prefix: &str) -> Result<Vec<String>> {
    let (_, keys) = snapshot(kv, &format!("{namespace}/{prefix}")).await?;
    let name = |kv: &KeyValue| {
        let mut parts = kv.key().splitn(3, |byte| *byte == b'/').skip(1);
        let (name, _entry) = (parts.next()?, parts.next()?);
        String::from_utf8(name.to_vec()).ok()
    };
    Ok(keys.iter().filter_map(name).collect())
}
