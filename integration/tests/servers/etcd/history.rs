//! Lock traffic on a server that nobody compacts.

use futures_util::{StreamExt, TryStreamExt, stream};
use lock_any::{DistributedLock, DistributedLockExt, ErrorKind, Request, Result};
use lock_testkit::{Backend, Kit, Setup, eventually};

use crate::common::kit;

const QUOTA: usize = 32 << 20;
const NOTE: usize = 4000;

fn small() -> Kit {
    kit(Setup::new(Backend::Etcd).config(&format!("--quota-backend-bytes={QUOTA}")))
}

/// Writes twice the quota, from two namespaces.
async fn traffic(kit: &Kit) -> Result<()> {
    let other = kit.connect(format!("{}?namespace=other", kit.servers().url())).await?;
    let (clients, note) = ([kit.client("").await, other], "x".repeat(NOTE));
    let cycle = async |number: usize| {
        let request = Request::new((number % 8).to_string()).with_metadata(&note);
        clients[number % 2].acquire(request).await?.release().await
    };
    stream::iter(0..2 * QUOTA / NOTE).map(Ok).try_for_each_concurrent(8, cycle).await
}

#[test]
fn server_that_only_has_locks_is_compacted() {
    small().run(async |kit| {
        traffic(kit).await.unwrap();
        assert_eq!(kit.servers().cli(0, &["alarm", "list"]), "");
    });
}

#[test]
fn history_of_another_application_stays_and_locks_are_refused_before_the_quota() {
    for is_deleted in [false, true] {
        small().run(async |kit| {
            let etcdctl =
                |command: &str| kit.servers().cli(0, &command.split(' ').collect::<Vec<_>>());
            etcdctl("put zebra first");
            etcdctl(if is_deleted { "del zebra" } else { "put zebra second" });
            let refusal = traffic(kit).await.unwrap_err();
            let client = kit.client("").await;
            for error in [refusal, client.lock("a").await.unwrap_err()] {
                assert_eq!(error.kind(), ErrorKind::Overloaded);
                assert!(error.to_string().contains("--auto-compaction-retention"), "{error}");
            }
            assert_eq!(etcdctl("get zebra --rev=2 --print-value-only"), "first");

            let revision = super::field(&etcdctl("put zebra third -w fields"), "Revision");
            etcdctl(&format!("compact {revision} --physical"));
            eventually("locks are granted again", async || client.lock("a").await.is_ok()).await;
        });
    }
}
