use std::{fs, path::PathBuf, time::Duration};

use lock_any::{DistributedLockExt, ErrorKind, Request};
use lock_testkit::{Backend, Kit, Setup, granted, queued, soon, started};
use rusqlite::{Connection, OptionalExtension};

use super::both_servers::{refusal, similar_names_stay_apart_and_tokens_rise};
use crate::common::{assert_refusal_is_explained, connect, kit};

fn new_file() -> Kit {
    kit(Setup::new(Backend::Sqlite))
}

fn path(kit: &Kit) -> PathBuf {
    kit.servers().url().strip_prefix("sqlite://").unwrap().into()
}

#[test]
fn table_is_made_on_first_use() {
    new_file().run(super::twenty_clients_make_the_table_at_once);
}

fn names_and_a_dead_client_leave_nothing(names: usize) {
    new_file().run(async |kit| {
        let sql = |statement: &str| {
            let db = Connection::open(path(kit)).unwrap();
            let count = db.query_row(statement, [], |row| row.get::<_, u32>(0)).optional();
            count.unwrap().unwrap_or_default().to_string()
        };
        super::names_used_once_and_dead_clients_leave_nothing(kit, names, sql).await;
    });
}

#[test]
fn names_used_once_and_a_dead_client_leave_nothing() {
    names_and_a_dead_client_leave_nothing(500);
}

#[test]
fn stalled_writer_costs_locks_and_blocks_no_runtime_but_makes_no_second_holder() {
    let kit = new_file();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let (one, other) = (kit.client("ttl=2s").await, kit.client("ttl=2s").await);
        let (holder, refused) =
            (one.lock("a").await.unwrap(), connect(&kit.url("")).await.unwrap());
        let writer = Connection::open(path(&kit)).unwrap();
        writer.execute_batch("BEGIN IMMEDIATE; DELETE FROM lock_any").unwrap();
        let waiter = tokio::spawn(started(&other, Request::new("a")));
        // This thread also runs the clients, so the test would hang if they waited on it.
        soon(holder.lost()).await;
        assert_refusal_is_explained(&refused, "b", "locked").await;
        assert!(!waiter.is_finished());
        writer.execute_batch("ROLLBACK").unwrap();
        assert!(granted(waiter).await.token() > holder.token());
    });
}

#[test]
fn file_that_is_deleted_or_replaced_makes_no_second_holder() {
    for is_replaced in [false, true] {
        new_file().run(async |kit| {
            let (file, client) = (path(kit), kit.client("").await);
            let holder = client.lock("a").await.unwrap();
            // Its session's end leaves work behind, which must not keep the old file in use.
            let waiter =
                queued(&client, Request::new("a").with_keep_for(Duration::from_millis(1))).await;
            for suffix in ["", "-wal", "-shm"] {
                fs::remove_file(format!("{}{suffix}", file.display())).unwrap();
            }
            if is_replaced {
                Connection::open(&file).unwrap().execute_batch("CREATE TABLE other (n)").unwrap();
            }
            let newcomer = soon(async {
                loop {
                    match kit.connect(kit.url("")).await {
                        Ok(newcomer) => break newcomer,
                        Err(error) => {
                            assert!(error.to_string().contains("has been replaced"), "{error}")
                        }
                    }
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            });
            let newcomer = newcomer.await;
            assert!(!holder.is_held());
            drop(granted(waiter).await);
            let next = soon(newcomer.lock("a")).await.unwrap();
            assert!(next.token() > holder.token());
            assert!(client.try_lock("a").await.unwrap().is_none());
        });
    }
}

#[test]
fn kept_hold_lasts_through_a_reboot_and_then_ends() {
    new_file().run(async |kit| {
        let (client, keep_for, asked) =
            (kit.client("").await, Duration::from_secs(3), std::time::Instant::now());
        drop(client.acquire(Request::new("a").with_keep_for(keep_for)).await.unwrap());
        client.close().await.unwrap();
        // With that boot's offset, this boot's monotonic clock would never reach the end of the keep.
        let earlier_boot =
            "UPDATE lock_any SET value = 'another boot', written = 0 WHERE name = '$clock'";
        Connection::open(path(kit)).unwrap().execute_batch(earlier_boot).unwrap();
        let _next = soon(kit.client("").await.lock("a")).await.unwrap();
        assert!(asked.elapsed() >= keep_for);
    });
}

#[test]
fn urls_name_a_file_and_bad_ones_say_why() {
    new_file().run(async |kit| {
        let folder = path(kit).parent().unwrap().display().to_string();
        let _holder = kit
            .connect(format!("sqlite://{folder}/a b@c.db"))
            .await
            .unwrap()
            .lock("a")
            .await
            .unwrap();
        let up = "../".repeat(std::env::current_dir().unwrap().components().count() - 1);
        for url in [
            format!("sqlite:{folder}/a%20b%40c.db?mode=rw"),
            format!("sqlite://{up}{}/a b@c.db", &folder[1..]),
        ] {
            assert!(
                kit.connect(url.clone()).await.unwrap().try_lock("a").await.unwrap().is_none(),
                "{url}"
            );
        }

        let text =
            "These are my notes, and they are long enough to be taken for a header.".repeat(9);
        fs::write(format!("{folder}/notes"), &text).unwrap();
        for (url, cause) in [
            (format!("sqlite://{folder}/missing/locks.db"), "missing\": No such file or directory"),
            (format!("sqlite://{folder}/new.db?mode=rw"), "No such file"),
            (format!("sqlite://{folder}/notes"), "not a database"),
            (format!("sqlite://{folder}"), "is a directory"),
            (format!("sqlite:/{folder}/locks.db"), "looks absolute"),
            ("sqlite::memory:".to_owned(), "would exclude nobody"),
            ("sqlite://".to_owned(), "name a file"),
        ] {
            refusal(kit, url, ErrorKind::InvalidInput, cause).await;
        }
        assert_eq!(fs::read_to_string(format!("{folder}/notes")).unwrap(), text);
    });
}

#[test]
fn symbolic_link_reaches_the_same_locks_and_a_hard_link_is_refused() {
    new_file().run(async |kit| {
        let (file, _holder) = (path(kit), kit.client("").await.lock("a").await.unwrap());
        let url_of = |name| kit.url("").replace("locks.db", name);
        std::os::unix::fs::symlink(&file, file.with_file_name("soft.db")).unwrap();
        assert!(
            kit.connect(url_of("soft.db")).await.unwrap().try_lock("a").await.unwrap().is_none()
        );
        fs::hard_link(&file, file.with_file_name("hard.db")).unwrap();
        for name in ["hard.db", "locks.db"] {
            refusal(kit, url_of(name), ErrorKind::InvalidInput, "hard links").await;
        }
    });
}

#[test]
fn applications_own_database_keeps_its_journal_mode() {
    new_file().run(async |kit| {
        Connection::open(path(kit)).unwrap().execute_batch("CREATE TABLE stock (n)").unwrap();
        similar_names_stay_apart_and_tokens_rise(kit).await;
        let db = Connection::open(path(kit)).unwrap();
        assert_eq!(
            db.query_row("PRAGMA journal_mode", [], |row| row.get::<_, String>(0)).unwrap(),
            "delete"
        );
    });
}

mod long {
    #[test]
    fn hundred_thousand_names_leave_nothing() {
        super::names_and_a_dead_client_leave_nothing(100_000);
    }
}
