//! A SQLite database refuses the write of a holder that was paused while its lock ran out.

use std::{error::Error, time::Duration};

use lock_any::{DistributedLock, DistributedLockExt, Request, Token};
use rusqlite::Connection;

/// The check and the write are one statement, so nothing can come between them.
fn set_price(db: &Connection, token: Token, price: u32) -> rusqlite::Result<bool> {
    let sql = "UPDATE product SET price = ?1, fence = ?2 WHERE id = 1 AND fence <= ?2";
    Ok(db.execute(sql, (price, i64::from(token)))? == 1)
}

/// Returns the price that stands in the end.
async fn run(url: &str) -> Result<u32, Box<dyn Error>> {
    let db = Connection::open_in_memory()?;
    db.execute_batch(
        "CREATE TABLE product (id INTEGER PRIMARY KEY, price INTEGER, fence BIGINT);
         INSERT INTO product VALUES (1, 100, 0);",
    )?;
    let locks = lock_any::connect(url).await?;

    let stale =
        locks.acquire(Request::new("product/1").with_max_hold(Duration::from_millis(100))).await?;
    // The first holder hangs here, until its lease is over and another has taken the lock.
    let current = locks.lock("product/1").await?;
    println!("token {} accepted: {}", current.token(), set_price(&db, current.token(), 120)?);
    println!("token {} accepted: {}", stale.token(), set_price(&db, stale.token(), 90)?);

    current.release().await?;
    Ok(db.query_row("SELECT price FROM product", (), |row| row.get(0))?)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    println!("the price is {}", run(&std::env::args().nth(1).unwrap_or("memory://".into())).await?);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn stale_holder_does_not_overwrite_its_successor() {
    assert_eq!(run("memory://").await.unwrap(), 120);
}
