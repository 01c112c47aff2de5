//! A library that is written against the trait, and unit-tested with `MemoryLock`.

/// As a crate of its own, this would depend on `lock-core` alone.
mod invoices {
    use std::sync::Mutex;

    use lock_core::{DistributedLock, DistributedLockExt, Result};

    /// Adds the next invoice number to a ledger that other processes write to as well.
    pub(crate) async fn issue(
        locks: &dyn DistributedLock,
        ledger: &Mutex<Vec<u32>>,
    ) -> Result<u32> {
        locks
            .with_lock("invoices", |_token| async {
                let number = ledger.lock().unwrap().last().map_or(1, |last| last + 1);
                tokio::task::yield_now().await; // Stands for the round trip to a database.
                ledger.lock().unwrap().push(number);
                number
            })
            .await
    }

    #[tokio::test]
    async fn concurrent_invoices_get_distinct_numbers() {
        let (locks, ledger) = (lock_core::MemoryLock::new(), Mutex::default());
        tokio::try_join!(issue(&locks, &ledger), issue(&locks, &ledger), issue(&locks, &ledger))
            .unwrap();
        assert_eq!(*ledger.lock().unwrap(), [1, 2, 3]);
    }
}

/// Only the application knows the backend.
#[tokio::main]
async fn main() -> lock_any::Result<()> {
    let locks = lock_any::connect(&std::env::args().nth(1).unwrap_or("memory://".into())).await?;
    println!("issued invoice {}", invoices::issue(&locks, &Default::default()).await?);
    Ok(())
}
