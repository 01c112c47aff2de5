//! What is particular to each database.

mod both_servers;
mod mariadb;
mod mysql;
mod postgres;
mod sqlite;

use std::{thread, time::Duration};

use futures_util::{StreamExt, future::join_all, stream};
use lock_any::{DistributedLock, DistributedLockExt, Request};
use lock_testkit::{Kit, eventually};
use tokio::runtime::Builder;

use crate::common::connect;

async fn twenty_clients_make_the_table_at_once(kit: &Kit) {
    let first_use = async |_| {
        let client = kit.client("").await;
        client.lock("a").await.unwrap().release().await.unwrap();
        client.close().await.unwrap();
    };
    join_all((0..20).map(first_use)).await;
}

/// `sql` runs a statement, and returns the value that it selects, if any.
async fn names_used_once_and_dead_clients_leave_nothing(
    kit: &Kit,
    names: usize,
    sql: impl Fn(&str) -> String,
) {
    let client = kit.client("").await;
    let use_once = async |number: usize| {
        client.lock(&number.to_string()).await.unwrap().release().await.unwrap()
    };
    stream::iter(0..names).for_each_concurrent(128, use_once).await;
    client.close().await.unwrap();
    // The floor rows and SQLite's clock stay.
    let rows = || sql("SELECT count(*) FROM lock_any WHERE name > '%'");
    assert_eq!(rows(), "0");

    let hold = async {
        let client = connect(&kit.url("thread=runtime&ttl=20s")).await.unwrap();
        let names: Vec<String> = (0..50).map(|number| format!("dead-{number}")).collect();
        let kept = Request::new("kept").with_keep_for(Duration::from_secs(1));
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        (client.acquire(kept).await.unwrap(), client.lock_all(&names).await.unwrap())
    };
    let die = || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let _guards = runtime.block_on(hold);
        drop(runtime);
    };
    thread::scope(|scope| scope.spawn(die).join().unwrap());
    assert_eq!(rows(), "52");
    // It asks for nothing, and sweeps every two TTLs.
    let _sweeper = kit.client("ttl=2s").await;
    eventually("only the sweeper's session is left", async || rows() == "1").await;
}
