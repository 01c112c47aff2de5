//! Three replicas of a service. One of them runs the migration, each scheduled report runs on one of them,
//! and they share six partitions. Then one leaves, and the others take its partitions over.
//!
//! `cargo run --example service --features cron,sqlite [URL]`. Without a URL, it uses a temporary file.

use std::{env, future::pending, io, process, time::Duration};

use lock_any::{Client, Job, LockAdmin, Once, Run, Shards, Token};
use tokio::time::sleep;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

async fn migrate(replica: &str) -> io::Result<()> {
    println!("{replica} migrates");
    Ok(())
}

async fn report(replica: &str) -> io::Result<()> {
    println!("{replica} writes the report");
    Ok(())
}

/// It is dropped when the partition moves.
async fn consume(replica: &str, partition: u32, token: Token) {
    println!("{replica} consumes partition {partition}, with token {token}");
    pending().await
}

/// The part to copy. Every replica runs the same.
async fn serve(replica: &str, locks: Client) -> Result<()> {
    let migration = Once::new(locks.clone(), "migrations").run("v1", |_| migrate(replica)).await?;
    if !migration.is_success() {
        return Err(format!("the migration has failed: {migration:?}").into());
    }
    let reports = Job::new(locks.clone(), "report", "@every 1s".parse()?).with_retries(1);
    let partitions = Shards::new(locks, "partitions", 6);
    tokio::try_join!(
        reports.run(|_| report(replica)),
        partitions.run(|partition, token| consume(replica, partition, token)),
    )?;
    Ok(())
}

/// Runs a replica until there have been this many reports.
async fn replica(name: &str, url: &str, reports: usize) -> Result<()> {
    let locks = lock_any::connect(url).await?;
    let enough = async {
        while runs(&locks, "report").await?.iter().filter_map(Run::ended).count() < reports {
            sleep(Duration::from_millis(200)).await;
        }
        Ok(())
    };
    tokio::select! {
        outcome = serve(name, locks.clone()) => outcome,
        outcome = enough => outcome,
    }?;
    println!("{name} leaves");
    Ok(locks.close().await?)
}

async fn runs(locks: &Client, name: &str) -> Result<Vec<Run>> {
    Ok(Once::new(locks.clone(), name).runs().await?)
}

/// Returns the runs of the migration, and those of the report.
async fn run(url: Option<String>) -> Result<[Vec<Run>; 2]> {
    let folder = env::temp_dir().join(format!("lock-any-service-{}", process::id()));
    std::fs::create_dir(&folder)?;
    let url = &url.unwrap_or(format!("sqlite://{}/locks.db", folder.display()));
    let locks = lock_any::connect(url).await?;
    let before = runs(&locks, "report").await?.len();
    tokio::try_join!(
        replica("a", url, before + 2),
        replica("b", url, before + 4),
        replica("c", url, before + 4),
    )?;
    let history = [runs(&locks, "migrations").await?, runs(&locks, "report").await?];
    locks.close().await?;
    std::fs::remove_dir_all(folder)?;
    Ok(history)
}

#[tokio::main]
async fn main() -> Result<()> {
    for run in run(env::args().nth(1)).await?.concat() {
        println!("{}: {}", run.key(), run.outcome());
    }
    Ok(())
}

#[tokio::test]
async fn migration_runs_once_and_the_reports_go_on() {
    let [migrations, reports] = run(None).await.unwrap();
    let outcomes: Vec<_> = migrations.iter().map(Run::outcome).collect();
    assert_eq!(outcomes, [lock_any::RunOutcome::Succeeded]);
    assert!(reports.len() >= 4, "{reports:?}");
}
