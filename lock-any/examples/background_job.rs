//! A job is spawned at once, and runs in the background when the lock is free.

use lock_any::{Client, DistributedLockExt, Result, Token};
use tokio::task::JoinHandle;

/// Aborting the handle gives up the job's position in the queue.
fn reindex_when_free(locks: Client) -> JoinHandle<Result<Token>> {
    tokio::spawn(async move {
        let reindex = |token| async move {
            println!("reindexing, with token {token}");
            token
        };
        locks.with_lock("index", reindex).await
    })
}

/// Returns the tokens of the import and of the job.
async fn run(url: &str) -> Result<(Token, Token)> {
    let locks = lock_any::connect(url).await?;
    let import = locks.lock("index").await?;
    let job = reindex_when_free(locks.clone());
    let token = import.token();
    println!("importing, with token {token}; the job waits");
    import.release().await?;
    Ok((token, job.await.expect("the job panicked")?))
}

#[tokio::main]
async fn main() -> Result<()> {
    run(&std::env::args().nth(1).unwrap_or("memory://".into())).await.map(drop)
}

#[tokio::test]
async fn job_runs_after_the_import() {
    let (import, job) = run("memory://").await.unwrap();
    assert!(import < job);
}
