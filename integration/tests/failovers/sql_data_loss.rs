//! A database that forgets: by a failover, a restore or an emptied table; and one whose clock steps.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use lock_any::{DistributedLockExt, ErrorKind};
use lock_testkit::{Backend, Kit, Proxy, Setup, eventually, is_renewed, soon};

use crate::{
    common::{connect, kit},
    data_loss::*,
};

fn sql(kit: &Kit, statement: &str) -> String {
    kit.servers().cli(0, &[statement])
}

async fn use_and_back_up(kit: &Kit) {
    let client = kit.client(CAREFUL).await;
    client.lock("a").await.unwrap().release().await.unwrap();
    client.close().await.unwrap();
    kit.servers().back_up();
}

async fn new_database_grants_at_once(kit: &Kit) {
    assert_grants_at_once(kit, "").await;
}

/// A crash that loses the last commits looks the same.
async fn restored_backup_makes_no_second_holder(kit: &Kit) {
    use_and_back_up(kit).await;
    assert_no_second_holder(kit, async || {
        kit.servers().restore(false);
        kit.servers().launch(0);
        kit.servers().wait_until_serving();
    })
    .await;
}

async fn emptied_table_makes_no_second_holder(kit: &Kit) {
    assert_newcomer_waits(kit, async || drop(sql(kit, "DELETE FROM lock_any"))).await;
    assert_no_second_holder(kit, async || drop(sql(kit, "TRUNCATE lock_any"))).await;
}

async fn restored_dump_makes_no_second_holder(kit: &Kit) {
    use_and_back_up(kit).await;
    let like = if kit.servers().backend() == Backend::Postgres {
        "(LIKE lock_any INCLUDING ALL)"
    } else {
        "LIKE lock_any"
    };
    sql(kit, "CREATE TABLE dump AS SELECT * FROM lock_any");
    // MySQL tells the time at which a table was made in seconds.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let restore = format!(
        "CREATE TABLE restored {like}; INSERT INTO restored SELECT * FROM dump; \
         DROP TABLE lock_any; ALTER TABLE restored RENAME TO lock_any"
    );
    assert_newcomer_waits(kit, async || drop(sql(kit, &restore))).await;
}

/// The new primary has been up for long, and the old one lives on.
async fn failover_behind_a_name_makes_no_second_holder(kit: &Kit) {
    let (old, backend) = (kit.servers(), kit.servers().backend());
    let name = Proxy::to(&old.addresses()[0]);
    let url = format!("{}?{CAREFUL}", old.url().replace(&old.addresses()[0], &name.address()));
    let client = connect(&url).await.unwrap();
    // Its row is in the backup, at a version that later grants pass.
    let earlier = client.lock("a").await.unwrap();
    old.back_up();
    let standby = if backend == Backend::Postgres {
        "primary_conninfo = 'host=127.0.0.1 port=1'"
    } else {
        "--server-id=2"
    };
    let new = Setup::new(backend).config(standby).start_on_backup_of(old);
    earlier.release().await.unwrap();
    let holder = soon(client.lock("a")).await.unwrap();
    if backend == Backend::Postgres {
        assert_eq!(new.cli(0, &["SELECT pg_promote()"]), "t");
    }
    // So that a wait from its start would be over.
    tokio::time::sleep(CAREFUL_TTL).await;
    name.redirect(&new.addresses()[0]);
    assert_is_granted_after(&connect(&url).await.unwrap(), &holder).await;

    let both = old
        .url()
        .replace(&old.addresses()[0], &[old.addresses(), new.addresses()].concat().join(","));
    let refusal = connect(&both).await.unwrap_err();
    assert!(refusal.to_string().contains("two of the URL's hosts"), "{refusal}");
}

async fn holder_checks_all_its_holds_at_once_after_a_loss(kit: &Kit) {
    let client = kit.client("").await;
    let names: Vec<String> = (0..200).map(|number| number.to_string()).collect();
    let guards = try_join_all(names.iter().map(|name| client.lock(name))).await.unwrap();
    sql(kit, "DELETE FROM lock_any WHERE name NOT LIKE '%/sessions/%'");
    // Four at a time would take longer than the test waits.
    soon(join_all(guards.iter().map(|guard| guard.lost()))).await;
}

async fn step_of_the_servers_clock_neither_makes_a_second_holder_nor_ends_a_hold(kit: &Kit) {
    let step = || kit.servers().clock().step(Duration::from_hours(1));
    let holder = kit.client("").await.lock("alive").await.unwrap();
    step();
    assert!(kit.client("").await.try_lock("alive").await.unwrap().is_none());
    is_renewed(&holder).await;
    assert_no_second_holder(kit, async || step()).await;
}

macro_rules! on_both {
    ($($test:ident)*) => {
        mod postgres {
            $(#[test] fn $test() { super::with_clock(lock_testkit::Backend::Postgres).run(super::$test) })*
        }
        mod mysql {
            $(#[test] fn $test() { super::with_clock(lock_testkit::Backend::MySql).run(super::$test) })*
        }
    };
}

fn with_clock(backend: Backend) -> Kit {
    kit(Setup::new(backend).uptime(Duration::ZERO))
}

on_both! {
    new_database_grants_at_once
    restored_backup_makes_no_second_holder
    emptied_table_makes_no_second_holder
    restored_dump_makes_no_second_holder
    failover_behind_a_name_makes_no_second_holder
    holder_checks_all_its_holds_at_once_after_a_loss
    step_of_the_servers_clock_neither_makes_a_second_holder_nor_ends_a_hold
}

#[test]
fn demoted_mysql_primary_serves_no_privileged_user() {
    kit(Setup::new(Backend::MySql)).run(async |kit| {
        let client = connect(&kit.url(CAREFUL)).await.unwrap();
        let holder = client.lock("a").await.unwrap();
        sql(kit, "SET GLOBAL read_only = 1");
        let error = client.lock_timeout("b", Duration::from_secs(1)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        soon(holder.lost()).await;
        eventually("it says why", async || {
            client.last_failure().is_some_and(|why| why.to_string().contains("read-only"))
        })
        .await;
    });
}

#[test]
fn emptied_sqlite_table_makes_no_second_holder() {
    kit(Setup::new(Backend::Sqlite)).run(async |kit| {
        let holder = kit.client(CAREFUL).await.lock("a").await.unwrap();
        let file =
            rusqlite::Connection::open(kit.servers().url().replace("sqlite://", "")).unwrap();
        file.execute_batch("PRAGMA busy_timeout = 60000; DELETE FROM lock_any").unwrap();
        assert_next_grant_follows_the_loss(kit, &holder).await;
    });
}

#[test]
fn postgres_roles_with_their_own_schemas_share_one_table() {
    kit(Setup::new(Backend::Postgres)).run(async |kit| {
        for role in ["one", "two"] {
            sql(
                kit,
                &format!("CREATE USER {role} PASSWORD 'pw'; CREATE SCHEMA AUTHORIZATION {role}"),
            );
        }
        let as_role = async |role: &str| {
            connect(&kit.url("").replace("admin@", &format!("{role}:pw@"))).await
        };
        let _holder = as_role("one").await.unwrap().lock("a").await.unwrap();
        let refusal = as_role("two").await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);
        sql(kit, &refusal.to_string().split_once("can run: ").unwrap().1.replace("<user>", "two"));
        for role in ["two", "admin"] {
            assert!(as_role(role).await.unwrap().try_lock("a").await.unwrap().is_none());
        }

        // As an earlier version would have made it.
        sql(kit, "CREATE TABLE two.lock_any (LIKE one.lock_any INCLUDING ALL)");
        let refusal = as_role("two").await.unwrap_err().to_string();
        assert!(
            refusal.contains("one.lock_any and two.lock_any") && refusal.contains("table="),
            "{refusal}"
        );
        assert!(kit.client("table=one.lock_any").await.try_lock("a").await.unwrap().is_none());
    });
}
