//! The suites on each database, and what is particular to each.

mod both_servers;
mod mysql;
mod postgres;
mod sqlite;

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream};
use lock_core::{
    DistributedLockExt, Options,
    driver::{Engine, parse_url},
};
use lock_testkit::{Kit, Setup, eventually};

/// A client of any of the three.
#[derive(Clone, Debug)]
struct SqlLock(Engine);

lock_core::wrap_engine!(SqlLock);

impl SqlLock {
    async fn connect(url: &str) -> lock_core::Result<Self> {
        let backends = [
            &lock_sql::PostgresBackend as _,
            &lock_sql::MySqlBackend as _,
            &lock_sql::SqliteBackend as _,
        ];
        let (backend, url) = parse_url(&backends, url, Options::new())?;
        Engine::connect_to(backend, &url).await.map(Self)
    }
}

fn kit(setup: Setup) -> Kit {
    Kit::new(setup.start().into(), |url| async move { SqlLock::connect(&url).await })
}

macro_rules! suites {
    ($module:ident, $backend:ident) => {
        mod $module {
            use lock_testkit::{Backend::$backend, Site};

            use crate::SqlLock;

            mod conformance {
                use super::*;

                lock_testkit::conformance!(SqlLock, Site::shared($backend));
                lock_testkit::services!(SqlLock, Site::shared($backend));
            }

            mod faults {
                use super::*;

                lock_testkit::faults!(SqlLock, $backend);
                lock_testkit::service_faults!(SqlLock, Site::shared($backend));
            }

            mod heavy_use {
                use super::*;

                lock_testkit::heavy_use!(store SqlLock, Site::shared($backend));
            }
        }
    };
}

suites!(postgres_suites, Postgres);
suites!(pgbouncer_suites, PgBouncer);
suites!(mysql_suites, MySql);

async fn twenty_clients_make_the_table_at_once(kit: &Kit) {
    let first_use = async |_| {
        let client = kit.client("").await;
        client.lock("a").await.unwrap().release().await.unwrap();
        client.close().await.unwrap();
    };
    join_all((0..20).map(first_use)).await;
}

/// `rows` counts those in the table, but for the marks and SQLite's clock, which stay.
async fn names_used_once_and_dead_clients_leave_nothing(
    kit: &Kit,
    names: usize,
    rows: impl Fn() -> u64,
) {
    let (url, ttl) = (kit.url("ttl=1s"), Duration::from_secs(1));
    let die = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let hold = async {
            let client = SqlLock::connect(&url).await.unwrap();
            let names: Vec<String> = (0..50).map(|number| format!("dead-{number}")).collect();
            let kept = lock_core::Request::new("kept").with_keep_for(ttl * 2);
            (
                client.0.acquire(kept).await.unwrap(),
                client
                    .lock_all(&names.iter().map(String::as_str).collect::<Vec<_>>())
                    .await
                    .unwrap(),
            )
        };
        let _guards = runtime.block_on(hold);
        drop(runtime);
    };
    std::thread::spawn(die).join().unwrap();
    assert!(rows() > 50);

    let client = kit.client("ttl=4s").await;
    let use_once = async |number: usize| {
        client.lock(&number.to_string()).await.unwrap().release().await.unwrap()
    };
    stream::iter(0..names).for_each_concurrent(128, use_once).await;
    eventually("the dead client's rows are swept", async || rows() == 1).await;
    client.close().await.unwrap();
    assert_eq!(rows(), 0);
}
