//! A client that starts before its server, its health, and what services call, also when blocking.

use std::{thread, time::Duration};

use lock_any::{Config, ErrorKind, Health, Request, blocking};

const MINUTE: Duration = Duration::from_secs(60);

fn exercise_blocking(url: &str) {
    let config: Config = url.parse().unwrap();
    let (locks, other) =
        (blocking::Client::connect_lazy(&config).unwrap(), blocking::connect(url).unwrap());
    let mut health = locks.health_changes();
    assert!(
        health.any(|health| health == Health::Connected) && locks.health() == Health::Connected
    );

    let (mut changes, election) =
        (other.watch("job"), blocking::Election::new(locks.clone(), "leader"));
    assert_eq!(changes.next().unwrap().unwrap().holders(), []);
    let requests = vec![Request::new("job").with_keep_for(MINUTE), Request::new("other")];
    let token = locks.acquire_all(requests, Some(MINUTE)).unwrap()[0].token();
    assert_eq!(changes.next().unwrap().unwrap().holders()[0].token(), Some(token));
    assert!(
        other.extend("job", token, MINUTE).unwrap() && other.force_release("job", token).unwrap()
    );
    assert_eq!(changes.next().unwrap().unwrap().holders(), []);

    // The first term is taken away, so the work is called a second time.
    let (mut leaders, mut terms) = (blocking::Election::new(other.clone(), "leader").observe(), 0);
    assert_eq!(leaders.next().unwrap().unwrap(), None);
    let lead = |term: &blocking::Guard| {
        terms += 1;
        assert_eq!(leaders.next().unwrap().unwrap().unwrap().token(), Some(term.token()));
        assert_eq!(election.leader().unwrap().unwrap().metadata(), Some("me"));
        if terms == 1 {
            assert!(other.force_release("leader", term.token()).unwrap());
            term.lost();
        }
        terms
    };
    assert_eq!(election.run("me", lead).unwrap(), 2);

    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(changes.last().unwrap().unwrap_err().kind(), ErrorKind::Closed));
        other.close().and(locks.close()).unwrap();
    });
    assert_eq!(health.last(), Some(Health::Closed));
}

#[test]
fn blocking_client_serves_a_service_in_memory() {
    exercise_blocking("memory://?namespace=services&ttl=2s");
}

mod on_servers {
    use futures_util::StreamExt;
    use lock_any::{DistributedLockExt, LockAdmin};
    use lock_testkit::{Backend, Servers, soon};

    use super::*;

    async fn starts_first_and_tells_of_a_dead_link(backend: Backend) {
        let kit = crate::shared(backend);
        tokio::task::block_in_place(|| exercise_blocking(&kit.url("")));
        let (far, proxy) = kit.proxied();
        proxy.cut();
        let client = far.url("").parse::<Config>().unwrap().connect_lazy().unwrap();
        let mut health = client.health_changes();
        assert_eq!(health.next().await, Some(Health::Connecting));
        let refused = client.lock_timeout("a", Duration::from_millis(100)).await.unwrap_err();
        assert_eq!((refused.kind(), client.health()), (ErrorKind::Unavailable, Health::Connecting));

        proxy.heal();
        let guard = soon(client.lock("a")).await.unwrap();
        assert_eq!(health.next().await, Some(Health::Connected));
        proxy.freeze();
        assert_eq!(soon(health.next()).await, Some(Health::Disconnected));
        assert!(guard.is_held());
        proxy.heal();
        assert_eq!(soon(health.next()).await, Some(Health::Connected));
        client.close().await.unwrap();
        assert_eq!(health.collect::<Vec<_>>().await, [Health::Closed]);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn zookeeper() {
        starts_first_and_tells_of_a_dead_link(Backend::ZooKeeper).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn redis() {
        starts_first_and_tells_of_a_dead_link(Backend::Redis).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn etcd() {
        starts_first_and_tells_of_a_dead_link(Backend::Etcd).await;
    }

    #[tokio::test]
    async fn wrong_password_reaches_the_first_request() {
        let [redis, etcd, zk] =
            [Backend::Redis, Backend::Etcd, Backend::ZooKeeper].map(Servers::start);
        redis.cli(0, &["ACL", "SETUSER", "root", "on", ">right"]);
        for command in ["user add root:right", "user grant-role root root", "auth enable"] {
            etcd.cli(0, &command.split(' ').collect::<Vec<_>>());
        }
        let url = |servers: &Servers, password| {
            servers.url().replace("://", &format!("://root:{password}@"))
        };
        crate::common::connect(&url(&zk, "right")).await.unwrap();
        for servers in [redis, etcd, zk] {
            let client = url(&servers, "wrong").parse::<Config>().unwrap().connect_lazy().unwrap();
            let error = soon(client.lock("a")).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
        }
    }
}
