//! The commands that take a lock: `run`, `cron` and `acquire`.

mod cron;
mod group;
mod helper;
mod obtain;
mod once;
mod orphans;
mod outcome;
mod progress;
mod setuid;
mod signals;
mod step;
mod supervise;
mod supervisor;
mod task;
mod terminal;
mod tree;
mod witness;

use std::{
    io,
    time::{Duration, Instant},
};

use lock_any::{Client, Config, DistributedLock, Guard};
use tokio::time::sleep;

pub(crate) use self::{
    cron::cron,
    supervise::{launch, supervise},
};
use self::{
    outcome::Outcome,
    signals::Signals,
    task::{Ending, Task},
};
use crate::{
    arguments::{Claim, Job},
    failure::Failure,
    runtime::block_on,
    text,
};

/// Longer waits are cut to this, since a timer cannot be set close to the clock's end.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

pub(crate) fn run(config: &Config, job: &Job) -> Result<u8, Failure> {
    let task = Task::new(job.command().map_err(Failure::usage)?, &job.program)?;
    let signals = &mut Signals::catch()?;
    let outcome = match (&job.once, job.token) {
        (Some(key), _) => block_on(once::run(config, job, key, task, signals)),
        (_, Some(token)) => block_on(step::run(config, &job.claim, token, task, signals)),
        _ => {
            let take = async |client: &Client, timeout| {
                client.acquire(job.claim.request(timeout, job.keep_for)).await
            };
            let hold = async |client: &Client, guard, signals: &mut Signals| {
                hold(client, guard, job, &task, signals).await
            };
            block_on(obtain::with_lock(config, &job.claim, signals, take, hold))
        }
    };
    outcome.map(Outcome::exit_code)
}

/// `lockctl acquire`: the hold outlives this process.
pub(crate) fn acquire(config: &Config, claim: &Claim, keep_for: Duration) -> Result<u8, Failure> {
    let signals = &mut Signals::catch()?;
    let take = async |client: &Client, timeout| {
        client.acquire(claim.request(timeout, Some(keep_for))).await
    };
    let print = async |_: &Client, guard: Guard, _: &mut Signals| {
        let problem = match text::print(&format!("{}\n", guard.token())) {
            Ok(true) => return Ok(Outcome::Exit(0)),
            Ok(false) => io::ErrorKind::BrokenPipe.into(),
            Err(error) => error,
        };
        // Nobody has the token, so nobody would release the lock.
        guard.cancel_keep();
        guard.release().await?;
        Err(io::Error::other(format!("cannot print the token, so the lock is not kept: {problem}"))
            .into())
    };
    block_on(obtain::with_lock(config, claim, signals, take, print)).map(Outcome::exit_code)
}

async fn hold(
    client: &Client,
    guard: Guard,
    job: &Job,
    task: &Task,
    signals: &mut Signals,
) -> Result<Outcome, Failure> {
    let granted = Instant::now();
    let ending = task.run(client, &guard, signals).await?;
    let outcome = ending.outcome();
    if let Ending::Unstarted(_) = ending {
        // Another host may try.
        guard.cancel_keep();
    }
    if let Ending::Unstarted(_) | Ending::TimedOut = ending {
        if let Err(error) = guard.release().await {
            text::complain(&error.to_string());
        }
        return Ok(outcome);
    }
    let min_hold = job.min_hold.unwrap_or_default().min(CENTURY);
    let cut_short = |cause: String| {
        let held = Duration::from_millis(granted.elapsed().as_millis() as u64);
        let held = humantime::format_duration(held);
        text::complain(&format!(
            "--min-hold was cut short after {held}: lock {:?} {cause}",
            job.claim.name
        ));
    };
    let rest = min_hold.saturating_sub(granted.elapsed());
    if !rest.is_zero() {
        let interruption = async {
            match outcome {
                Outcome::Interrupted(signal) => signal,
                Outcome::Exit(_) => signals.interruption().await,
            }
        };
        tokio::select! {
            () = sleep(rest) => {}
            signal = interruption => cut_short(format!("is released on {signal}")),
            loss = guard.lost() => {
                cut_short(task.describe(Some(loss)).to_owned());
                return Ok(outcome);
            }
        }
    }
    guard.release().await?;
    Ok(outcome)
}
