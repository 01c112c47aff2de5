//! What each release has put on a server is read whole, excludes today's clients, and is followed by
//! greater tokens. The data is what the released `lockctl` wrote, but for its host, and for times
//! that must still lie ahead.

use std::time::Duration;

use lock_any::{DistributedLock, DistributedLockExt, Mode, Request, Token};
use lock_testkit::{Backend, Client, Setup, granted, queued};

use crate::{
    common::{connect, kit},
    shared,
};

const NOTE: &str = "night";

/// Checks that the process `old:7` holds `name`, and that the next grant follows its keep's removal.
async fn assert_held_by_the_release(client: &Client, name: &str, token: i64, is_kept: bool) {
    let token = Token::try_from(token).unwrap();
    let status = client.inspect(name).await.unwrap();
    let [holder] = status.holders() else { panic!("{status:?}") };
    assert_eq!(
        (holder.mode(), holder.token(), holder.client(), holder.metadata()),
        (Mode::Exclusive, Some(token), Some("old:7"), is_kept.then_some(NOTE))
    );
    assert!(holder.since().is_some() && client.try_lock(name).await.unwrap().is_none());
    assert_eq!(client.extend(name, token, Duration::from_secs(1)).await.unwrap(), is_kept);
    assert!(client.force_release(name, token).await.unwrap());
    // A holder that is there has a day to let go.
    let next = client.try_lock(name).await.unwrap();
    assert_eq!(next.map(|next| next.token() > token), is_kept.then_some(true));
}

mod redis {
    use super::*;

    fn cli(kit: &lock_testkit::Kit, command: &str) -> String {
        kit.servers().cli(0, &command.split_whitespace().collect::<Vec<_>>())
    }

    #[test]
    fn layout_1_of_34934e3() {
        kit(Setup::new(Backend::Redis)).run(async |kit| {
            let client = kit.connect(kit.servers().url()).await.unwrap();
            let guard = client.acquire(Request::new("a/b").with_metadata("note")).await.unwrap();
            let (value, sequence) = (cli(kit, "GET locks:a%2Fb"), i64::from(guard.token()) >> 8);
            assert!(
                value.starts_with("lock-any/1 ")
                    && value.contains(&format!(":{} since=", std::process::id()))
                    && value.ends_with("\nnote")
            );
            assert!(value[27..].starts_with(&format!(" {sequence} lock-any/1 0 0 ")), "{value}");
            assert_eq!(cli(kit, "GET {locks:a%2Fb}:counter"), sequence.to_string());

            let permit =
                queued(&client, Request::new("a/b").with_mode(Mode::Permit { limit: 3 })).await;
            guard.release().await.unwrap();
            let permit = granted(permit).await;
            let (id, sequence) =
                (cli(kit, "ZRANGE {locks:a%2Fb}:members 0 -1"), i64::from(permit.token()) >> 8);
            assert_eq!(cli(kit, "GET locks:a%2Fb"), "lock-any/1 group");
            assert_eq!(
                cli(kit, &format!("ZSCORE {{locks:a%2Fb}}:queue {id}")).parse::<f64>().unwrap(),
                -sequence as f64
            );
            let entry = cli(kit, &format!("HGET {{locks:a%2Fb}}:entries {id}"));
            assert!(entry[13..].starts_with(&format!(" 30000 {sequence} p3 h locks:")), "{entry}");
            // With the marker, and the expiries, which go with the last entry.
            assert!(cli(kit, "INFO keyspace").contains("keys=7,expires=6"));

            // An entry as version 1 writes it, with a second turn under way and two more to come.
            kit.servers().cli(
                0,
                &["SET", "locks:old", "lock-any/1 00000000000000ab 77 lock-any/1 1 2 old:7"],
            );
            let status = client.inspect("old").await.unwrap();
            let holder = &status.holders()[0];
            assert_eq!(
                (holder.token().map(i64::from), holder.client(), status.waiting()),
                (Some(77 << 8 | 1), Some("old:7"), 2)
            );
        });
    }

    #[test]
    fn kept_hold_of_27379f5() {
        shared(Backend::Redis).run(async |kit| {
            let (servers, key) = (kit.servers(), format!("{}:a%2Fb", kit.namespace()));
            let value = "lock-any/1 c1a3ce1b05cc53e4 1798752889125584 lock-any/1 0 0 old:7 \
                     since=1798752889125 kept=4102444800000\nnight";
            servers.cli(0, &["SET", &key, value, "PXAT", "4102444800000"]);
            servers
                .cli(0, &["SET", &format!("{{{key}}}:counter"), "1798752889125584", "EX", "600"]);
            assert_held_by_the_release(&kit.client("").await, "a/b", 460480739616149504, true)
                .await;
        });
    }
}

mod zookeeper {
    use zookeeper_client::{Acls, CreateMode};

    use super::*;
    use crate::zookeeper::raw;

    #[test]
    fn layout_1_of_34934e3() {
        shared(Backend::ZooKeeper).run(async |kit| {
            let (zk, client) =
                (raw(kit.servers()).await, connect(&kit.servers().url()).await.unwrap());
            let request =
                Request::new("a/b").with_mode(Mode::Permit { limit: 3 }).with_metadata("note");
            let guard = client.acquire(request).await.unwrap();
            let [node] = &zk.list_children("/locks/a%2Fb").await.unwrap()[..] else {
                panic!("not one node")
            };
            assert_eq!(&node[16..], "-p3-lock-0000000000");
            let (data, stat) = zk.get_data(&format!("/locks/a%2Fb/{node}")).await.unwrap();
            let record = String::from_utf8(data).unwrap();
            assert!(
                record.starts_with("lock-any/1 0 0 ")
                    && record.contains(&format!(":{} since=", std::process::id()))
                    && record.ends_with("\nnote")
            );
            assert!(stat.ephemeral_owner != 0 && i64::from(guard.token()) == stat.czxid << 8);

            // An entry as version 1 writes it, with a second turn under way and two more to come.
            let mode = CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());
            let (stat, _) = zk
                .create("/locks/a%2Fb/00000000000000ab-x-lock-", b"lock-any/1 1 2 old:7", &mode)
                .await
                .unwrap();
            guard.release().await.unwrap();
            let status = client.inspect("a/b").await.unwrap();
            let holder = &status.holders()[0];
            assert_eq!(
                (holder.token().map(i64::from), holder.client(), status.waiting()),
                (Some(stat.czxid << 8 | 1), Some("old:7"), 2)
            );
        });
    }

    #[test]
    fn kept_hold_of_27379f5() {
        shared(Backend::ZooKeeper).run(async |kit| {
            let (zk, container) = (raw(kit.servers()).await, format!("/{}/a%2Fb", kit.namespace()));
            let persistent = CreateMode::Persistent.with_acls(Acls::anyone_all());
            zk.mkdir(&container, &persistent).await.unwrap();
            // The keep has the number of the holder's own node, which has gone.
            let sequential = CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());
            let holder = format!("{container}/821b0f9a948f5407-x-lock-");
            let (stat, number) = zk.create(&holder, b"", &sequential).await.unwrap();
            let data = format!(
                "lock-any/1 0 0 old:7 since=1798752889183 seq={} keep=25920000002\nnight",
                stat.czxid
            );
            let keep = format!("{container}/821b0f9a948f5407-x-kept-lock-{number}");
            zk.create(&keep, data.as_bytes(), &persistent).await.unwrap();
            zk.delete(&format!("{holder}{number}"), None).await.unwrap();
            assert_held_by_the_release(&kit.client("").await, "a/b", stat.czxid << 8, true).await;
        });
    }
}

mod etcd {
    use super::*;
    use crate::etcd::field;

    #[test]
    fn layout_1_of_34934e3() {
        kit(Setup::new(Backend::Etcd)).run(async |kit| {
            let (servers, client) = (kit.servers(), connect(&kit.servers().url()).await.unwrap());
            let request =
                Request::new("a/b").with_mode(Mode::Permit { limit: 3 }).with_metadata("note");
            let guard = client.acquire(request).await.unwrap();
            let fields = servers.cli(0, &["get", "", "--prefix", "--write-out=fields"]);
            let (key, record) = (field(&fields, "Key"), field(&fields, "Value"));
            assert_eq!(
                (&key[..12], &key[28..], &*field(&fields, "Count")),
                ("locks/a%2Fb/", "-p3", "1")
            );
            assert!(
                record.starts_with("lock-any/1 0 0 ")
                    && record.contains(&format!(":{} since=", std::process::id()))
                    && record.ends_with("\\nnote")
            );
            let revision: i64 = field(&fields, "CreateRevision").parse().unwrap();
            assert!(field(&fields, "Lease") != "0" && i64::from(guard.token()) == revision << 8);

            // An entry as version 1 writes it, with a second turn under way and two more to come.
            servers.cli(0, &["put", "locks/a%2Fb/00000000000000ab-x", "lock-any/1 1 2 old:7"]);
            guard.release().await.unwrap();
            let status = client.inspect("a/b").await.unwrap();
            let holder = &status.holders()[0];
            assert_eq!(
                (holder.token().map(i64::from), holder.client(), status.waiting()),
                (Some((revision + 1) << 8 | 1), Some("old:7"), 2)
            );
        });
    }

    #[test]
    fn kept_hold_of_27379f5() {
        shared(Backend::Etcd).run(async |kit| {
            let mut etcd =
                etcd_client::Client::connect(kit.servers().addresses(), None).await.unwrap();
            // The id's last 16 bits are the Raft term, which is 2 on a new server.
            let lease = etcd_client::LeaseGrantOptions::new().with_id(0x5400_8698_3101_0002);
            etcd.lease_grant(25_920_000, Some(lease)).await.unwrap();
            let key = format!("{}/a%2Fb/373de793b95ef3eb-x-kept", kit.namespace());
            let record = "lock-any/1 0 0 old:7 since=1798752889136\nnight";
            let put = ["put", "--lease=5400869831010002", "--write-out=fields", &key, record];
            let revision: i64 = field(&kit.servers().cli(0, &put), "Revision").parse().unwrap();
            assert_held_by_the_release(&kit.client("").await, "a/b", revision << 8, true).await;
        });
    }
}

/// The records of 27379f5 on a store: a kept hold whose holder has left, a holder, and its session.
const RECORDS: [(&str, &str); 3] = [
    (
        "released/locks/a%2Fb",
        "old:7\nlock-any/1 80391ac1f08f446f\n32e487bc4fc32f94 x SEQUENCE - 4102444800000 \
         lock-any/1 0 0 old:7 since=1798752889202%0Anight\n",
    ),
    (
        "released/locks/held",
        "old:7\nlock-any/1 6d5762280ae8e07d\n1a9abda25f12588e x - bbf3894ddeacfd89 - \
         lock-any/1 0 0 old:7 since=1798752890763\n",
    ),
    ("released/sessions/bbf3894ddeacfd89", "old:7\nlock-any/1 d7da74a625fc276e\n86400000 -"),
];

mod sql {
    use lock_testkit::Kit;

    use super::*;

    const VERSION: i64 = 14052756959087;
    const KEPT_SEQUENCE: i64 = 3597505778404096;

    async fn reads_the_table(kit: &Kit, columns: &str, run: impl Fn(&str)) {
        run(&format!("CREATE TABLE released {columns}"));
        run("INSERT INTO released VALUES ('#5', 14052756946885, 0, '')");
        for (key, value) in RECORDS {
            let value = value.replace("SEQUENCE", &KEPT_SEQUENCE.to_string());
            run(&format!(
                "INSERT INTO released VALUES ('{key}', {VERSION}, 4000000000000000, '{value}')"
            ));
        }
        let url = format!("{}?table=released&namespace=released", kit.servers().url());
        let client = kit.connect(url).await.unwrap();
        assert_held_by_the_release(&client, "a/b", KEPT_SEQUENCE << 8, true).await;
        assert_held_by_the_release(&client, "held", VERSION << 16, false).await;
    }

    #[test]
    fn postgres_table_of_27379f5() {
        let columns = "(name text COLLATE \"C\" PRIMARY KEY, version bigint NOT NULL, \
                   written bigint NOT NULL, value text NOT NULL)";
        shared(Backend::Postgres).run(async |kit| {
            reads_the_table(kit, columns, |sql| drop(kit.servers().cli(0, &[sql]))).await;
        });
    }

    #[test]
    fn mysql_table_of_27379f5() {
        let columns = "(name VARBINARY(2048) PRIMARY KEY, version BIGINT NOT NULL, \
                   written BIGINT NOT NULL, value MEDIUMBLOB NOT NULL) \
                   ENGINE = InnoDB ROW_FORMAT = DYNAMIC";
        shared(Backend::MySql).run(async |kit| {
            reads_the_table(kit, columns, |sql| drop(kit.servers().cli(0, &[sql]))).await;
        });
    }

    #[test]
    fn sqlite_table_of_27379f5() {
        let columns = "(name TEXT PRIMARY KEY, version INTEGER NOT NULL, written INTEGER NOT NULL, \
                   value TEXT NOT NULL) WITHOUT ROWID";
        kit(Setup::new(Backend::Sqlite)).run(async |kit| {
            let db = rusqlite::Connection::open(&kit.servers().url()["sqlite://".len()..]).unwrap();
            reads_the_table(kit, columns, |sql| db.execute_batch(sql).unwrap()).await;
        });
    }
}

mod kubernetes {
    use serde_json::{Value, json};

    use super::*;

    /// For each record, its Lease's name and the hash of its folder.
    const NAMES: [(&str, &str); 3] = [
        ("released-a-b-234a34a645f33b3c316d308e925ec2b6", "67ae6b69e6204771ef334b07875d70c4"),
        ("released-held-065bb3766b6c5176951c1dc42f90aa45", "67ae6b69e6204771ef334b07875d70c4"),
        (
            "released-sessions-bbf3894ddeacfd89-3f777e77c9e785cbcb39802b977219cd",
            "e251efb4011eb9aa3f8ec641a388b0e0",
        ),
    ];

    #[test]
    fn leases_of_27379f5() {
        shared(Backend::Kubernetes).run(async |kit| {
        let mut versions = Vec::new();
        for ((key, value), (name, folder)) in RECORDS.into_iter().zip(NAMES) {
            let labels = json!({ "app.kubernetes.io/managed-by": "lock-any", "lock-any/folder": folder });
            let annotations = json!({ "lock-any/key": key, "lock-any/value": value.replace("SEQUENCE", "256") });
            let metadata = json!({ "name": name, "labels": labels, "annotations": annotations });
            let lease = json!({ "metadata": metadata, "spec": { "holderIdentity": "old:7" } });
            let created = kit.servers().cli(0, &[crate::kubernetes::LEASES, "--json", &lease.to_string()]);
            let created: Value = serde_json::from_str(&created).unwrap();
            let version = created["metadata"]["resourceVersion"].as_str().unwrap();
            versions.push(version.parse::<i64>().unwrap());
        }
        let client = kit.connect(kit.servers().url() + "&namespace=released").await.unwrap();
        assert_eq!(client.list("").await.unwrap(), ["a/b", "held"]);
        assert_held_by_the_release(&client, "a/b", 256 << 8, true).await;
        assert_held_by_the_release(&client, "held", versions[1] << 16, false).await;
    });
    }
}
