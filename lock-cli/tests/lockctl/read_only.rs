//! `status`, `list` and `watch` need only the right to read, and make nothing.

use lock_any::Request;
use lock_testkit::{Servers, queued};

use super::*;

fn own_kit(backend: Backend) -> Kit {
    Kit::new(Servers::start(backend).into(), |url| async move { lock_any::connect(&url).await })
}

fn assert_looks_free(url: &str) {
    for words in ["status a", "list"] {
        let (code, said) = outcome(&mut lockctl(url, words, ""));
        assert!(code == 0 && !said.contains("exclusive"), "{words}: {code} {said}");
    }
}

/// `restrict` is called once the name is in use, and returns the URL of a user who may only read.
async fn reader_sees_all(kit: &Kit, writer: &str, restrict: impl FnOnce() -> String) {
    let client = kit.connect(writer.to_owned()).await.unwrap();
    let holder = client.acquire(Request::new("a").with_metadata("first")).await.unwrap();
    let waiter = queued(&client, Request::new("a").with_metadata("second")).await;
    let _reader = client.lock_shared("b").await.unwrap();
    drop(
        client.acquire(Request::new("over").with_keep_for(Duration::from_millis(1))).await.unwrap(),
    );
    let url = restrict();
    let json =
        |words| serde_json::from_str::<Value>(&output_of(&mut lockctl(&url, words, ""))).unwrap();
    let status = json("status a --json");
    assert_eq!(status["holders"][0]["token"], holder.token().to_string());
    assert_eq!((&status["holders"][0]["note"], &status["waiting"]), (&json!("first"), &json!(1)));
    eventually("the keep is over", async || json("list --json").as_array().unwrap().len() == 2)
        .await;

    let watch = Process::converse(&mut lockctl(&url, "watch a", ""));
    watch.expect("first");
    holder.release().await.unwrap();
    watch.expect("second");
    drop(waiter);
}

#[test]
fn on_postgres() {
    own_kit(Backend::Postgres).run(async |kit| {
        let sql = |statement| kit.servers().cli(0, &[statement]);
        assert_looks_free(&kit.url(""));
        assert_eq!(sql("SELECT count(*) FROM pg_tables WHERE tablename = 'lock_any'"), "0");
        reader_sees_all(kit, &kit.url(""), || {
            sql("CREATE USER viewer PASSWORD 'pw'; GRANT SELECT ON lock_any TO viewer;
                 ALTER USER viewer SET default_transaction_read_only = on");
            kit.url("").replace("admin@", "viewer:pw@")
        })
        .await;
    });
}

#[test]
fn on_mysql() {
    own_kit(Backend::MySql).run(async |kit| {
        let sql = |statement| kit.servers().cli(0, &[statement]);
        assert_looks_free(&kit.url(""));
        assert_eq!(sql("SHOW TABLES"), "");
        reader_sees_all(kit, &kit.url(""), || {
            sql("CREATE USER viewer@'127.0.0.1'; GRANT SELECT ON lock_any TO viewer@'127.0.0.1'");
            kit.url("").replace("admin@", "viewer@")
        })
        .await;
    });
}

#[test]
fn on_sqlite() {
    let folder = TempDir::new().unwrap();
    let url = with_defaults(&format!("sqlite://{}/a%3F.db", folder.path().display()));
    let files = || fs::read_dir(&folder).unwrap().count();
    assert_looks_free(&url);
    assert_eq!(files(), 0);
    output_of(&mut lockctl(&url, "acquire kept --keep-for 1h", ""));
    let before = files();
    assert!(output_of(&mut lockctl(&url, "list", "")).contains("kept"));
    assert_eq!(files(), before);
    kit(Backend::Sqlite).run(async |kit| reader_sees_all(kit, &kit.url(""), || kit.url("")).await);
}

#[test]
fn on_redis() {
    own_kit(Backend::Redis).run(async |kit| {
        let user = ["ACL", "SETUSER", "viewer", "on", ">pw", "~*", "resetchannels", "+@read"];
        kit.servers().cli(0, &user);
        assert_looks_free(&kit.url(""));
        assert_eq!(kit.servers().stored(), 0);
        reader_sees_all(kit, &kit.url(""), || kit.url("").replace("://", "://viewer:pw@")).await;
    });
    kit(Backend::RedisCluster)
        .run(async |kit| reader_sees_all(kit, &kit.url(""), || kit.url("")).await);
}

#[test]
fn on_etcd() {
    own_kit(Backend::Etcd).run(async |kit| {
        for words in [
            "user add root:pw",
            "user add viewer:pw",
            "role add viewer",
            "role grant-permission viewer read --from-key \u{1}",
            "user grant-role viewer viewer",
            "auth enable",
        ] {
            kit.servers().cli(0, &words.split(' ').collect::<Vec<_>>());
        }
        let url = |user: &str| kit.url("").replace("://", &format!("://{user}:pw@"));
        reader_sees_all(kit, &url("root"), || url("viewer")).await;
    });
}

#[test]
fn on_zookeeper() {
    own_kit(Backend::ZooKeeper).run(async |kit| {
        // With credentials, a client that locks would claim the namespace.
        assert_looks_free(&kit.url("").replace("://", "://viewer:pw@"));
        reader_sees_all(kit, &kit.url(""), || kit.url("")).await;
    });
}

mod kubernetes {
    use super::*;

    #[test]
    fn with_get_and_list() {
        kit(Backend::Kubernetes).run(async |kit| {
            let role = json!({ "metadata": { "name": "view" }, "rules": [{
                "apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "list"] }] });
            let binding = json!({ "metadata": { "name": "view" }, "subjects": [{ "kind": "User", "name": "guest" }],
                "roleRef": { "apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "view" } });
            for (kind, object) in [("roles", role), ("rolebindings", binding)] {
                let path = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/shop/{kind}");
                kit.servers().cli(0, &[&path, "--json", &object.to_string()]);
            }
            // As for kubectl, a server on this host is reached without the proxy.
            let (url, closed) = (kit.url("context=guest"), Port::reserve());
            let mut list = lockctl(&url, "list", "");
            list.env("HTTPS_PROXY", format!("http://user:secret@{}", closed.address())).env("NO_PROXY", ",");
            eventually("the Role applies", async || outcome(&mut list).0 == 0).await;
            reader_sees_all(kit, &kit.url(""), || url).await;
        });
    }
}
