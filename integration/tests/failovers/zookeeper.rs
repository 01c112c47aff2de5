use std::time::Duration;

use lock_any::{Config, DistributedLockExt};
use lock_testkit::{Backend, Setup, soon, support::with_defaults};
use zookeeper_client::Client;

use crate::common::kit;

// A member is taken for dead after five seconds, so a shorter stall causes no election.
crate::quorum!(Setup::new(Backend::ZooKeeper).config("syncLimit=25"));

#[test]
fn holder_on_a_follower_that_is_cut_off_loses_first() {
    // The follower goes on answering for ten minutes.
    let setup = Setup::new(Backend::ZooKeeper).members(3).proxied_follower();
    kit(setup.config("syncLimit=3000")).run(async |kit| {
        let addresses = kit.servers().addresses();
        let on = |member: usize, settings| {
            let url = with_defaults(&format!("zk://{}?{settings}", addresses[member]));
            url.parse::<Config>().unwrap().connect_lazy().unwrap()
        };
        let (cut_off, other) = (on(0, "ttl=2s"), on(2, ""));
        let bystander = Client::connector().with_session_timeout(Duration::from_secs(60));
        let bystander = bystander.connect(&addresses[0]).await.unwrap();
        let holder = cut_off.lock("a").await.unwrap();
        kit.servers().peer_proxies().iter().for_each(|proxy| proxy.freeze());
        let next = soon(other.lock("a")).await.unwrap();
        assert!(!holder.is_held() && next.token() > holder.token());
        bystander.list_children("/").await.expect("the follower should still answer");
    });
}
