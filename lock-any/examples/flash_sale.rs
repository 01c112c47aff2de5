//! 101 buyers each read a stock of 10000, yield, and write it back less one.
//!
//! `cargo run --release --example flash_sale [--features redis -- URL] [-- --no-lock]`

use std::{
    env,
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Instant,
};

use lock_any::{Client, DistributedLockExt, LockAdmin, Result};
use tokio::task::{JoinSet, yield_now};

const STOCK: u32 = 10_000;
const BUYERS: u32 = 101;

async fn buy(stock: &AtomicU32) {
    let seen = stock.load(SeqCst);
    yield_now().await;
    stock.store(seen - 1, SeqCst);
}

/// Returns the stock that is left.
async fn sale(locks: Option<&Client>) -> Result<u32> {
    let stock = Arc::new(AtomicU32::new(STOCK));
    let mut buyers = JoinSet::new();
    for _ in 0..BUYERS {
        let (locks, stock) = (locks.cloned(), stock.clone());
        buyers.spawn(async move {
            let Some(locks) = locks else {
                buy(&stock).await;
                return Ok(());
            };
            locks.with_lock("flash-sale", |_token| buy(&stock)).await
        });
    }
    buyers.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok(stock.load(SeqCst))
}

async fn run(url: &str, locked: bool) -> Result<()> {
    let locks = lock_any::connect(url).await?;
    let start = Instant::now();
    let left = sale(locked.then_some(&locks)).await?;
    println!("{BUYERS} buyers, stock {STOCK} -> {left}, in {:.1?}", start.elapsed());
    match left - (STOCK - BUYERS) {
        0 => println!("every sale was counted"),
        oversold => println!("oversold: {oversold} sales were not counted"),
    }
    locks.close().await
}

#[tokio::main]
async fn main() -> ExitCode {
    let (flags, urls): (Vec<String>, Vec<String>) =
        env::args().skip(1).partition(|word| word.starts_with('-'));
    if urls.len() > 1 || flags.iter().any(|flag| flag != "--no-lock") {
        eprintln!("usage: flash_sale [--no-lock] [URL]");
        return ExitCode::from(2);
    }
    let outcome = run(urls.first().map_or("memory://", String::as_str), flags.is_empty()).await;
    outcome
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[tokio::test]
async fn only_the_lock_prevents_overselling() {
    let locks = lock_any::connect("memory://").await.unwrap();
    assert_eq!(sale(Some(&locks)).await.unwrap(), 9899);
    assert!(sale(None).await.unwrap() > 9899);
}
