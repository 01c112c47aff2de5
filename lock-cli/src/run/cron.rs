//! `lockctl cron`.

use std::time::Duration;

use lock_any::{Client, Config, Job};
use nix::sys::signal::Signal;

use super::{
    once::finish,
    outcome::Outcome,
    progress,
    signals::Signals,
    task::{Ending, Task},
};
use crate::{arguments::Cron, failure::Failure, runtime::block_on, text};

pub(crate) fn cron(config: &Config, cron: &Cron) -> Result<u8, Failure> {
    let command = cron.program.command().ok_or_else(|| Failure::usage("no command is given"))?;
    let (task, mut signals) = (Task::new(command, &cron.program)?, Signals::catch()?);
    let signal = block_on(async {
        let client = config.connect_lazy()?;
        let signal = follow(&client, cron, task, &mut signals).await;
        let _ = client.close_within(Duration::from_secs(1)).await;
        signal
    })?;
    // TERM is how a service is meant to end.
    Ok(if signal == Signal::SIGTERM { 0 } else { Outcome::Interrupted(signal).exit_code() })
}

/// Runs the command at its times, and returns the signal that has stopped that.
async fn follow(
    client: &Client,
    cron: &Cron,
    mut task: Task,
    signals: &mut Signals,
) -> Result<Signal, Failure> {
    let mut job =
        Job::new(client.clone(), &cron.name, cron.schedule.clone()).with_retries(cron.retries);
    if let Some(retention) = cron.retention {
        job = job.with_retention(retention);
    }
    let mut fires = job.start()?;
    loop {
        let (_, attempt) = tokio::select! {
            biased;
            signal = signals.interruption() => return Ok(signal),
            fire = fires.next() => fire?,
            never = progress::report_failures(client, &cron.name) => match never {},
        };
        let (time, number) = (attempt.key().to_owned(), attempt.number());
        task.variables = vec![("LOCK_TIME", time.clone()), ("LOCK_ATTEMPT", number.to_string())];
        let ending = task.run(client, attempt.guard(), signals).await;
        if let Ok(Ending::Killed(Outcome::Interrupted(typed))) = ending {
            signals.stop = Some(typed);
        }
        // Before the lock is free, or this replica might be handed the next attempt.
        let rest = signals.stop.map_or(Ok(fires), Err);
        match ending {
            Ok(ending) => {
                if let status @ 1.. = ending.outcome().status() {
                    let name = &cron.name;
                    text::complain(&format!(
                        "attempt {number} of {name:?} for {time} has ended with status {status}"
                    ));
                }
                if let Err(error) = finish(attempt, ending).await {
                    text::complain(&error.to_string());
                }
            }
            Err(lost) => drop((lost.report(), attempt)),
        }
        fires = match rest {
            Ok(fires) => fires,
            Err(signal) => return Ok(signal),
        };
    }
}
