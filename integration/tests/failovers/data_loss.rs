//! What the tests of servers that forget have in common. Their URLs set only the TTL.

use std::time::Duration;

use lock_any::{DistributedLockExt, Guard, LockAdmin};
use lock_testkit::{Client, Kit, Proxy, soon};

/// For a holder that is to lose its lock, and for whoever takes it next.
pub(crate) const CAREFUL: &str = "ttl=8s";
pub(crate) const CAREFUL_TTL: Duration = Duration::from_secs(8);

/// A client with a proxy of its own in front of each member.
pub(crate) async fn far_client(kit: &Kit, settings: &str) -> (Client, Vec<Proxy>) {
    let (url, proxies) = kit.servers().proxied();
    let url = format!("{url}?namespace={}&{settings}", kit.namespace());
    (kit.connect(url).await.unwrap(), proxies)
}

/// A holder of `name` that no renewal can tell of what happens to the server.
pub(crate) async fn cut_off_holder(kit: &Kit, name: &str) -> (Guard, Vec<Proxy>) {
    let (client, proxies) = far_client(kit, CAREFUL).await;
    let holder = soon(client.lock(name)).await.unwrap();
    proxies.iter().for_each(Proxy::freeze);
    (holder, proxies)
}

pub(crate) async fn assert_is_granted_after(next: &dyn LockAdmin, holder: &Guard) {
    let next = soon(next.lock(holder.name())).await.unwrap();
    assert!(!holder.is_held(), "two hold at once: {holder:?} and {next:?}");
    assert!(next.token() > holder.token());
}

pub(crate) async fn assert_next_grant_follows_the_loss(kit: &Kit, holder: &Guard) {
    assert_is_granted_after(&*kit.client(CAREFUL).await, holder).await;
}

/// After `fault`, neither a client that was connected before it nor a new one is granted too early.
pub(crate) async fn assert_no_second_holder(kit: &Kit, fault: impl AsyncFnOnce()) {
    let connected = kit.client(CAREFUL).await;
    let (a, b) = tokio::join!(cut_off_holder(kit, "a"), cut_off_holder(kit, "b"));
    fault().await;
    tokio::join!(
        assert_is_granted_after(&*connected, &a.0),
        assert_next_grant_follows_the_loss(kit, &b.0)
    );
}

/// As [`assert_no_second_holder`], with no client that has seen the server before.
pub(crate) async fn assert_newcomer_waits(kit: &Kit, fault: impl AsyncFnOnce()) {
    let (holder, _proxies) = cut_off_holder(kit, "a").await;
    fault().await;
    assert_next_grant_follows_the_loss(kit, &holder).await;
}

/// A grant that does not wait for the TTL, which is longer than any test.
pub(crate) async fn assert_grants_at_once(kit: &Kit, settings: &str) {
    let client = soon(kit.client(&format!("ttl=1h&{settings}"))).await;
    soon(client.try_lock("at-once")).await.unwrap().unwrap().release().await.unwrap();
}
