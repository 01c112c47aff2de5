//! Rights, names, other people's Leases, and an API server that limits its clients.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream};
use lock_any::{DistributedLockExt, ErrorKind, Mode, Request};
use lock_testkit::{Backend, Kit, Setup, eventually, granted, queued, soon, started};
use serde_json::{Value, json};

use crate::common::{connect, kit};

pub(crate) const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/shop/leases";

fn shared() -> Kit {
    crate::shared(Backend::Kubernetes)
}

/// The Leases whose names start with the test's namespace.
fn leases(kit: &Kit) -> Vec<Value> {
    let mut list: Value = serde_json::from_str(&kit.servers().cli(0, &[LEASES])).unwrap();
    let mut leases: Vec<Value> = serde_json::from_value(list["items"].take()).unwrap();
    leases.retain(|lease| lease["metadata"]["name"].as_str().unwrap().starts_with(kit.namespace()));
    leases
}

fn create(kit: &Kit, path: &str, object: &str) {
    kit.servers().cli(0, &[path, "-H", "Content-Type: application/yaml", "--data-binary", object]);
}

#[test]
fn role_of_the_manual_is_enough_and_what_is_missing_is_named() {
    shared().run(async |kit| {
        let refusal = async |url: String, kind, causes: [&str; 2]| {
            let error = kit.connect(url).await.unwrap_err();
            assert!(
                error.kind() == kind
                    && causes.iter().all(|cause| error.to_string().contains(cause)),
                "{error:?}"
            );
        };
        let url = kit.url("context=guest").replace("//shop", "//manual");
        refusal(
            url.replace("guest", "admin"),
            ErrorKind::InvalidInput,
            ["namespaces", "\"manual\" not found"],
        )
        .await;
        refusal(url.replace("guest", "nobody"), ErrorKind::InvalidInput, ["context", "nobody"])
            .await;
        refusal(
            url.replace("//manual", "//h:6443"),
            ErrorKind::InvalidInput,
            ["namespace", "no server"],
        )
        .await;
        create(kit, "/api/v1/namespaces", "metadata: {name: manual}");
        refusal(
            url.clone(),
            ErrorKind::PermissionDenied,
            ["User \"guest\" cannot", "resource \"leases\""],
        )
        .await;

        let manual = concat!(
            include_str!("../../../docs/kubernetes.md"),
            include_str!("../../../docs/maintainers/kubernetes.md")
        );
        let blocks = manual
            .split("```yaml\n")
            .skip(1)
            .flat_map(|block| block.split("```").next().unwrap().split("---\n"));
        let objects: Vec<&str> = blocks.collect();
        let of_kind = |kind: &str| {
            *objects.iter().find(|object| object.contains(&format!("\nkind: {kind}\n"))).unwrap()
        };
        for (group, kind) in [
            ("api/v1", "ServiceAccount"),
            ("apis/rbac.authorization.k8s.io/v1", "Role"),
            ("apis/apps/v1", "Deployment"),
            ("apis/batch/v1", "CronJob"),
        ] {
            create(
                kit,
                &format!("/{group}/namespaces/manual/{}s", kind.to_lowercase()),
                of_kind(kind),
            );
        }
        let binding = of_kind("RoleBinding")
            .replace("kind: ServiceAccount, name: worker", "kind: User, name: guest");
        create(kit, "/apis/rbac.authorization.k8s.io/v1/namespaces/manual/rolebindings", &binding);
        eventually("the Role applies", async || kit.connect(url.clone()).await.is_ok()).await;

        let missing = async || {
            let client = connect(&url).await.unwrap();
            client.missing_rights().await.unwrap()
        };
        assert_eq!(missing().await, [""; 0]);
        let (one, other) =
            (kit.connect(url.clone()).await.unwrap(), kit.connect(url.clone()).await.unwrap());
        let (holder, waiter) =
            (one.lock("a").await.unwrap(), queued(&other, Request::new("a")).await);
        holder.release().await.unwrap();
        granted(waiter).await.release().await.unwrap();
        assert_eq!(one.list("").await.unwrap(), [""; 0]);

        let (role, without) = (
            "/apis/rbac.authorization.k8s.io/v1/namespaces/manual/roles/lock-any",
            of_kind("Role").replace(" watch,", ""),
        );
        kit.servers().cli(
            0,
            &[role, "-XPUT", "-H", "Content-Type: application/yaml", "--data-binary", &without],
        );
        eventually("the right is missed", async || {
            missing().await == ["the verb `watch` on leases"]
        })
        .await;
        let (holder, waiter) =
            (one.lock("a").await.unwrap(), queued(&other, Request::new("a")).await);
        holder.release().await.unwrap();
        granted(waiter).await.release().await.unwrap();
    });
}

#[test]
fn lease_shows_the_name_and_the_holder_and_foreign_ones_are_left_alone() {
    shared().run(async |kit| {
        let client = kit.connect(kit.url("").replace("//shop", "//")).await.unwrap();
        let guard = client.lock("Reports/Q1").await.unwrap();
        let prefix = format!("{}-reports-q1-", kit.namespace());
        let is_the_lock =
            |lease: &Value| lease["metadata"]["name"].as_str().unwrap().starts_with(&prefix);
        let lease = leases(kit).into_iter().find(is_the_lock).unwrap();
        assert!(
            lease["spec"]["holderIdentity"]
                .as_str()
                .unwrap()
                .ends_with(&format!(":{}", std::process::id()))
        );
        guard.release().await.unwrap();

        let metadata =
            json!({ "name": lease["metadata"]["name"], "labels": lease["metadata"]["labels"] });
        create(
            kit,
            LEASES,
            &json!({ "metadata": metadata, "spec": { "holderIdentity": "them" } }).to_string(),
        );
        let error = client.lock("Reports/Q1").await.unwrap_err();
        assert!(error.to_string().contains("is not lock-any's"), "{error}");
        assert_eq!(client.list("").await.unwrap(), [""; 0]);
        client.close().await.unwrap();
        let [left] = &leases(kit)[..] else { panic!("{:?}", leases(kit)) };
        assert_eq!(left["spec"]["holderIdentity"], "them");
    });
}

#[test]
fn one_attempt_sees_a_dead_holder_and_nothing_is_left_behind() {
    shared().run(async |kit| {
        let (url, proxies) = kit.servers().proxied();
        let dying =
            kit.connect(format!("{url}&ttl=3s&namespace={}", kit.namespace())).await.unwrap();
        let guards = [dying.lock("a").await.unwrap(), dying.lock("b").await.unwrap()];
        proxies[0].cut();
        eventually("a new client's only attempt succeeds", async || {
            let job = kit.client("").await;
            let is_granted = job.try_lock("a").await.unwrap().is_some();
            assert!(!is_granted || !guards[0].is_held());
            job.close().await.unwrap();
            is_granted
        })
        .await;
        eventually("nothing is left", async || {
            let job = kit.client("").await;
            // Listing removes dead entries. A job that has locked removes dead sessions as it closes.
            job.list("").await.unwrap();
            job.lock("c").await.unwrap().release().await.unwrap();
            job.close().await.unwrap();
            leases(kit).is_empty()
        })
        .await;
    });
}

#[test]
fn queue_too_long_for_one_object_is_overloaded_and_long_lists_are_whole() {
    shared().run(async |kit| {
        let client = kit.client("ttl=60s").await;
        let reader = Request::new("a").with_mode(Mode::Shared).with_metadata("x".repeat(4096));
        let readers = join_all((0..70).map(|_| client.acquire(reader.clone()))).await;
        let refused: Vec<_> = readers.iter().filter_map(|reader| reader.as_ref().err()).collect();
        assert!((1..30).contains(&refused.len()), "{refused:?}");
        assert!(refused.iter().all(|error| error.kind() == ErrorKind::Overloaded), "{refused:?}");

        let hold = async |number: u32| client.lock(&number.to_string()).await.unwrap();
        let _guards: Vec<_> = stream::iter(0..520).map(hold).buffered(8).collect().await;
        assert_eq!(kit.client("").await.list("").await.unwrap().len(), 521);
    });
}

#[test]
fn busy_server_is_given_its_pauses_and_a_watch_outlives_a_restart() {
    let limits = [
        "--enable-priority-and-fairness=false",
        "--max-mutating-requests-inflight=2",
        "--vmodule=httplog=3",
    ];
    kit(limits.into_iter().fold(Setup::new(Backend::Kubernetes), Setup::config)).run(async |kit| {
        let count = |metric: &str, label: &str| -> u64 {
            let metrics = kit.servers().cli(0, &["/metrics"]);
            let lines = metrics.lines().filter(|line| {
                line.starts_with(metric) && line.contains("leases") && line.contains(label)
            });
            lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
        };
        let (client, other) = (kit.client("ttl=1h").await, kit.client("ttl=1h").await);
        let start = std::time::Instant::now();
        let names: Vec<String> = (0..12).map(|number| number.to_string()).collect();
        // While its etcd stands still, the writes pile up in the server, however fast it is.
        kit.servers().freeze(1);
        let locks: Vec<_> = names.iter().map(|name| started(&client, Request::new(name))).collect();
        // From its log, since its metrics need etcd too.
        let turned_away = || {
            let log = std::fs::read_to_string(kit.servers().home(0).join("log")).unwrap();
            log.lines().filter(|line| line.contains(LEASES) && line.contains("resp=429")).count()
                as u64
        };
        eventually("it turns writes away", async || turned_away() > 0).await;
        kit.servers().thaw(1);
        let (guards, turned_away) = (soon(join_all(locks)).await, turned_away());
        assert!((1..=12 * (start.elapsed().as_secs() + 1)).contains(&turned_away), "{turned_away}");

        let watches = || count("apiserver_longrunning_requests", "scope=\"namespace\"");
        let (its_own, mut waiters) = (watches(), Vec::new());
        for name in &names {
            waiters.push(queued(&other, Request::new(name)).await);
        }
        let has_one_watch = async || watches() == its_own + 1;
        eventually("the waiters share a watch", has_one_watch).await;
        // The new server cannot go on from the old one's versions.
        kit.servers().kill(0);
        kit.servers().launch(0);
        kit.servers().wait_until_serving();
        eventually("they have a watch again", has_one_watch).await;
        for (guard, waiter) in guards.into_iter().zip(waiters) {
            guard.unwrap().release().await.unwrap();
            granted(waiter).await.release().await.unwrap();
        }
    });
}

#[test]
fn credential_program_is_run_again_after_an_outage_and_its_output_is_never_shown() {
    shared().run(async |kit| {
        let with_program = |script: &str| {
            let (url, proxies) = kit.servers().proxied();
            let file = url.split_once("kubeconfig=").unwrap().1;
            let program = json!({ "apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script], "interactiveMode": "Never" });
            let config = std::fs::read_to_string(file).unwrap();
            std::fs::write(file, config.replace("token: app", &format!("exec: {program}"))).unwrap();
            (format!("{url}&namespace={}&ttl=60s", kit.namespace()), proxies)
        };
        let (url, _proxies) = with_program("echo s3cret; exit 1");
        let error = kit.connect(url).await.unwrap_err().to_string();
        assert!(error.contains("credential program failed") && !error.contains("s3cret"), "{error}");

        let credential = json!({ "kind": "ExecCredential", "status": { "token": "app" } });
        let (url, proxies) = with_program(&format!("sleep 0.3; echo '{credential}'"));
        let client = kit.connect(url).await.unwrap();
        let guard = client.lock("a").await.unwrap();
        proxies[0].cut();
        assert!(client.lock_timeout("b", Duration::from_millis(50)).await.is_err());
        proxies[0].heal();
        guard.release().await.unwrap();
    });
}

#[test]
fn label_costs_neither_lock_nor_position() {
    shared().run(async |kit| {
        let label_all = |value: &str| {
            let patch = json!({ "metadata": { "labels": { "team": value } } }).to_string();
            for lease in leases(kit) {
                let path = format!("{LEASES}/{}", lease["metadata"]["name"].as_str().unwrap());
                let kind = "Content-Type: application/merge-patch+json";
                kit.servers().cli(0, &[&path, "-XPATCH", "-H", kind, "--data-binary", &patch]);
            }
        };
        let (one, other) = (kit.client("").await, kit.client("").await);
        let holder = one.lock("a").await.unwrap();
        label_all("shop");
        let waiter = queued(&other, Request::new("a")).await;
        label_all("billing");
        lock_testkit::is_renewed(&holder).await;
        eventually("the status has the holder's token", async || {
            other.inspect("a").await.unwrap().holders()[0].token() == Some(holder.token())
        })
        .await;
        let token = holder.token();
        holder.release().await.unwrap();
        assert!(granted(waiter).await.token() > token);
    });
}

#[test]
fn proxy_of_the_kubeconfig_is_used_and_no_secret_is_shown() {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
        net::{TcpListener, TcpStream},
    };

    shared().run(async |kit| {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (proxy, server) = (listener.local_addr().unwrap(), kit.servers().addresses().remove(0));
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut head = Vec::new();
                while !head.ends_with(b"\r\n\r\n")
                    && let Ok(byte) = client.read_u8().await
                {
                    head.push(byte);
                }
                // This is `user:s3cret`.
                if String::from_utf8_lossy(&head).contains("Basic dXNlcjpzM2NyZXQ=") {
                    let mut server = TcpStream::connect(&server).await.unwrap();
                    let _ = client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await;
                    tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
                }
            }
        });
        let connect_with = async |from: &str, to: String| {
            let (url, _proxies) = kit.servers().proxied();
            let file = url.split_once("kubeconfig=").unwrap().1;
            std::fs::write(file, std::fs::read_to_string(file).unwrap().replace(from, &to))
                .unwrap();
            kit.connect(format!("{url}&namespace={}", kit.namespace())).await
        };
        let through = |password| format!("proxy-url: 'http://user:{password}@{proxy}', server:");
        // The server's own address is closed by then, so only the proxy leads there.
        let client = connect_with("server:", through("s3cret")).await.unwrap();
        client.lock("a").await.unwrap().release().await.unwrap();
        for (from, to, cause) in [
            ("server:", through("s3cret-old"), "through the proxy"),
            ("server:", through("s3cret").replace("http:", "ftp:"), "proxy's URL"),
            ("{token: app}", "s3cret".to_owned(), "malformed"),
        ] {
            let error = connect_with(from, to).await.unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("s3cret"), "{error}");
        }
    });
}
