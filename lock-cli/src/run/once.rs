//! `lockctl run --once`.

use lock_any::{Attempt, Begun, Client, Config, Once, Run, RunOutcome};

use super::{
    obtain,
    outcome::Outcome,
    signals::Signals,
    task::{Ending, Task},
};
use crate::{
    arguments::Job,
    failure::{Failure, LOST},
    text,
};

pub(super) async fn run(
    config: &Config,
    job: &Job,
    key: &str,
    mut task: Task,
    signals: &mut Signals,
) -> Result<Outcome, Failure> {
    let begin = async |client: &Client, timeout| {
        let mut once =
            Once::new(client.clone(), &job.claim.name).with_retries(job.retries.unwrap_or(0));
        if let Some(retention) = job.retention {
            once = once.with_retention(retention);
        }
        if let Some(timeout) = timeout {
            once = once.with_timeout(timeout);
        }
        once.with_metadata(job.claim.note.as_deref().unwrap_or(key)).begin(key).await
    };
    let hold = async |client: &Client, begun, signals: &mut Signals| {
        let attempt = match begun {
            Begun::Here(attempt) => *attempt,
            Begun::Earlier(run) => return Ok(Outcome::Exit(repeat(&run, job))),
        };
        task.variables.push(("LOCK_ATTEMPT", attempt.number().to_string()));
        let ending = task.run(client, attempt.guard(), signals).await?;
        match ending {
            // A misspelt command must not use the key up.
            Ending::Unstarted(_) => attempt.withdraw().await?,
            _ => finish(attempt, ending).await?,
        }
        Ok(ending.outcome())
    };
    obtain::with_lock(config, &job.claim, signals, begin, hold).await
}

/// Records how the command has ended.
pub(super) async fn finish(attempt: Attempt, ending: Ending) -> lock_any::Result<()> {
    let (outcome, message) = match ending {
        Ending::Exited(0) => (RunOutcome::Succeeded, None),
        Ending::Exited(_) => (RunOutcome::Failed, None),
        Ending::Unstarted(_) => (RunOutcome::Failed, Some("the command could not be run")),
        Ending::Killed(_) => (RunOutcome::Interrupted, Some("the command died of a signal")),
        Ending::TimedOut => (RunOutcome::Interrupted, Some("--max-hold was over")),
    };
    attempt.finish(outcome, Some(ending.outcome().status()), message).await
}

/// The exit status of an earlier run. Unless that is 0, it says why, since no command is there to.
fn repeat(run: &Run, job: &Job) -> u8 {
    let status = run.status().unwrap_or(match run.outcome() {
        RunOutcome::Succeeded | RunOutcome::Skipped => 0,
        RunOutcome::Failed => 1,
        _ => LOST,
    });
    if status != 0 || job.claim.verbose {
        let (name, key, client) =
            (&job.claim.name, run.key(), run.client().unwrap_or("a foreign client"));
        let started = text::timestamp(run.started()).unwrap_or_default();
        let cure = if status == 0 {
            String::new()
        } else {
            format!("; for another attempt, give --retries {}", run.attempt())
        };
        text::complain(&format!(
            "{name:?} is not run again for the key {key:?}: it was started at {started} by {client}, with the outcome \"{}\"{cure}",
            run.outcome()
        ));
    }
    status
}
