use std::time::Duration;

use async_trait::async_trait;
use zookeeper_client::{
    Acls, Client as Zk, CreateMode, CreateOptions, Error, LockOptions, LockPrefix, OwnedLockClient,
};

use super::{Client, Cloning, Contender, Locker};
use crate::target::Target;

const CONTAINER: CreateOptions<'static> = CreateMode::Container.with_acls(Acls::anyone_all());
const EPHEMERAL: CreateOptions<'static> = CreateMode::Ephemeral.with_acls(Acls::anyone_all());
const SEQUENTIAL: CreateOptions<'static> =
    CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());

/// Tries each host once.
async fn session(hosts: &str) -> Option<Zk> {
    Zk::connector()
        .with_session_timeout(Duration::from_secs(30))
        .with_fail_eagerly()
        .connect(hosts)
        .await
        .ok()
}

pub(super) async fn connect(contender: Contender, target: &Target) -> Box<dyn Client> {
    let hosts = target.url.hosts().iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    let root = format!("/{}", target.namespace());
    let per_buyer = contender == Contender::ZkFair { session_per_buyer: true };
    let zk = if per_buyer { None } else { Some(session(&hosts).await.expect("no session")) };
    Box::new(Cloning(move || ZkLocker {
        contender,
        hosts: per_buyer.then(|| hosts.clone()),
        zk: zk.clone(),
        root: root.clone(),
        held: Held::Nothing,
    }))
}

struct ZkLocker {
    contender: Contender,
    /// Present if each buyer opens a session.
    hosts: Option<String>,
    zk: Option<Zk>,
    root: String,
    held: Held,
}

enum Held {
    Nothing,
    Node(String),
    /// It is released when dropped; there is nothing to await.
    Crate(#[allow(dead_code, reason = "it is only dropped")] OwnedLockClient),
}

/// Creates a node and any missing parent. `None` if it exists.
async fn create(zk: &Zk, parent: &str, path: &str, options: &CreateOptions<'_>) -> Option<String> {
    loop {
        match zk.create(path, &[], options).await {
            Ok((_, number)) if number.into_i64() >= 0 => return Some(format!("{path}{number}")),
            Ok(_) => return Some(path.to_owned()),
            Err(Error::NodeExists) => return None,
            Err(Error::NoNode) => zk.mkdir(parent, &CONTAINER).await.unwrap(),
            Err(error) => panic!("{error}"),
        }
    }
}

async fn until_gone(zk: &Zk, path: &str) {
    if let Ok((_, _, watch)) = zk.get_and_watch_data(path).await {
        watch.changed().await;
    }
}

/// The fair textbook recipe: an ephemeral sequential node that watches its predecessor.
async fn queue_up(zk: &Zk, parent: &str) -> String {
    let own = create(zk, parent, &format!("{parent}/lock-"), &SEQUENTIAL).await.unwrap();
    loop {
        let paths = zk
            .list_children(parent)
            .await
            .unwrap()
            .into_iter()
            .map(|node| format!("{parent}/{node}"));
        match paths.filter(|path| *path < own).max() {
            Some(predecessor) => until_gone(zk, &predecessor).await,
            None => return own,
        }
    }
}

/// The unfair textbook recipe: everyone races to create one node, and the losers watch it.
async fn race(zk: &Zk, parent: &str, path: &str) -> String {
    loop {
        match create(zk, parent, path, &EPHEMERAL).await {
            Some(own) => return own,
            None => until_gone(zk, path).await,
        }
    }
}

#[async_trait]
impl Locker for ZkLocker {
    async fn arrive(&mut self) -> bool {
        if let Some(hosts) = &self.hosts {
            self.zk = session(hosts).await;
        }
        self.zk.is_some()
    }

    async fn lock(&mut self, name: &str) {
        let (zk, path) = (self.zk.as_ref().unwrap(), format!("{}/{name}", self.root));
        self.held = match self.contender {
            Contender::ZkFair { .. } => Held::Node(queue_up(zk, &path).await),
            Contender::ZkClientLock => {
                let options =
                    LockOptions::new(Acls::anyone_all()).with_ancestor_options(CONTAINER).unwrap();
                let prefix = LockPrefix::new_curator(&path, "lock-").unwrap();
                Held::Crate(zk.lock(prefix, &[], options).await.unwrap().into_owned())
            }
            // Without rivals the race is one create and one delete, which is the floor.
            _ => Held::Node(race(zk, &self.root, &format!("{path}.node")).await),
        };
    }

    async fn unlock(&mut self) {
        if let Held::Node(path) = std::mem::replace(&mut self.held, Held::Nothing) {
            self.zk.as_ref().unwrap().delete(&path, None).await.unwrap();
        }
        self.zk.take_if(|_| self.hosts.is_some());
    }
}
