//! `lockctl run`: waits for the lock, runs the command under it, and ends the command before the
//! lock can go to anyone else.

mod group;
mod helper;
mod obtain;
mod orphans;
mod outcome;
mod progress;
mod setuid;
mod signals;
mod supervise;
mod supervisor;
mod terminal;
mod tree;
mod witness;

use std::{
    ffi::OsString,
    io,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use lock_any::{Client, Config, Guard, LockAdmin, Loss};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

pub(crate) use self::supervise::{launch, supervise};
use self::{
    group::{End, Group},
    outcome::Outcome,
    signals::Signals,
};
use crate::{
    arguments::{Claim, Job},
    failure::{Failure, LOST, TIMED_OUT},
    runtime::block_on,
    text,
};

/// Longer waits are cut to this, since a timer cannot be set close to the clock's end.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

pub(crate) fn run(config: &Config, job: &Job) -> Result<u8, Failure> {
    let command = job.command().map_err(Failure::usage)?;
    setuid::check(&command, job.script.as_deref())?;
    let (mut signals, request) = (Signals::catch()?, job.claim.request(job.keep_for));
    let hold = async |client: &Client, guard, signals: &mut Signals| {
        hold(client, guard, job, &command, signals).await
    };
    block_on(obtain::with_lock(config, &job.claim, request, &mut signals, hold))
        .map(Outcome::exit_code)
}

/// `lockctl acquire`: the hold outlives this process.
pub(crate) fn acquire(config: &Config, claim: &Claim, keep_for: Duration) -> Result<u8, Failure> {
    let (mut signals, request) = (Signals::catch()?, claim.request(Some(keep_for)));
    let print = async |client: &Client, guard: Guard, _: &mut Signals| {
        let problem = match text::print(&format!("{}\n", guard.token())) {
            Ok(true) => return Ok(Outcome::Exit(0)),
            Ok(false) => io::ErrorKind::BrokenPipe.into(),
            Err(error) => error,
        };
        // Nobody has the token, so nobody would release the lock.
        client.force_release(guard.name(), guard.token()).await?;
        Err(io::Error::other(format!("cannot print the token, so the lock is not kept: {problem}"))
            .into())
    };
    block_on(obtain::with_lock(config, claim, request, &mut signals, print)).map(Outcome::exit_code)
}

async fn hold(
    client: &Client,
    guard: Guard,
    job: &Job,
    command: &[OsString],
    signals: &mut Signals,
) -> Result<Outcome, Failure> {
    let (granted, ttl) = (Instant::now(), client.ttl());
    let grace = (ttl / 10).min(Duration::from_secs(5));
    let mut group = match Group::start(command, &guard) {
        Ok(group) => group,
        Err(failure) => return give_back(client, guard, job).await.and(Err(failure)),
    };
    let max_hold = job.max_hold.unwrap_or(CENTURY).min(CENTURY);
    let watched = timeout(max_hold, watch(&mut group, &guard, grace, signals)).await;
    let Ok(watched) = watched else { return Err(end_on_max_hold(group, guard, grace).await) };
    let end = match watched {
        Watched::Ended(end) => end,
        Watched::Lost { exited } => {
            return Err(end_on_loss(client, group, &guard, grace, exited).await);
        }
    };
    let outcome = match end {
        End::Unstarted(code) => {
            group.dismiss();
            return give_back(client, guard, job).await.map(|()| Outcome::Exit(code));
        }
        End::Exited(code) => {
            group.dismiss();
            Outcome::Exit(code)
        }
        End::Killed(number) => {
            let typed = group.typed_signal(number);
            // Its children may still be at work, and must not outlast the lock.
            let grace = grace.min(guard.valid_for());
            if let Some(survivors) = group.terminate_rest(number, grace).await {
                text::complain(&format!(
                    "the command died of a signal, and what it started may outlast lock {:?}: {survivors}",
                    job.claim.name
                ));
            }
            typed.map_or(Outcome::Exit(128 + number), Outcome::Interrupted)
        }
    };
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
                cut_short(describe(Some(loss)).to_owned());
                return Ok(outcome);
            }
        }
    }
    guard.release().await?;
    Ok(outcome)
}

/// Gives up the lock for a command that has not run, so that another host may try.
async fn give_back(client: &Client, guard: Guard, job: &Job) -> Result<(), Failure> {
    if job.keep_for.is_some() {
        client.force_release(guard.name(), guard.token()).await?;
    }
    Ok(())
}

/// Ends the group, and says what became of the lock and of the command.
async fn end_on_loss(
    client: &Client,
    group: Group,
    guard: &Guard,
    grace: Duration,
    exited: bool,
) -> Failure {
    let loss = guard.lost().now_or_never();
    let failure = client.last_failure().filter(|_| loss != Some(Loss::Revoked));
    let failure = failure.map_or(String::new(), |failure| format!(" (last failure: {failure})"));
    // A lock that has vanished goes to nobody before the deadline, so the command gets the whole grace.
    let grace = if loss == Some(Loss::Revoked) { grace } else { grace.min(guard.valid_for()) };
    let fate = match group.terminate(grace).await {
        Some(survivors) => format!("and the command could not be ended: {survivors}"),
        None if exited => "and the command had exited by the time that was noticed".to_owned(),
        None => "so the command was ended".to_owned(),
    };
    Failure::new(LOST, format!("lock {:?} {}, {fate}{failure}", guard.name(), describe(loss)))
}

/// Ends the group, and then releases the lock.
async fn end_on_max_hold(group: Group, guard: Guard, grace: Duration) -> Failure {
    let fate = match group.terminate(grace.min(guard.valid_for())).await {
        Some(survivors) => format!("and the command could not be ended: {survivors}"),
        None => "so the command was ended".to_owned(),
    };
    let message = format!("lock {:?} has reached its --max-hold, {fate}", guard.name());
    if let Err(error) = guard.release().await {
        text::complain(&error.to_string());
    }
    Failure::new(TIMED_OUT, message)
}

/// `None` is a guard that is about to run out.
fn describe(loss: Option<Loss>) -> &'static str {
    match loss {
        Some(Loss::Revoked) => "was removed from the server",
        _ => "could not be renewed in time",
    }
}

enum Watched {
    /// The command ended under the lock.
    Ended(End),
    /// The lock is lost or has less than the grace left. The command may have `exited` by itself.
    Lost { exited: bool },
}

async fn watch(
    group: &mut Group,
    guard: &Guard,
    grace: Duration,
    signals: &mut Signals,
) -> Watched {
    let mut ticks = interval(witness::LOOK_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let (end, left) = (group.poll(), guard.valid_for());
        // If the supervisor's time ran out while this process was stopped, it has killed the group.
        if !group.is_within_deadline() || left.is_zero() {
            return Watched::Lost { exited: group.has_exited().await };
        }
        if let Some(end) = end {
            return Watched::Ended(end);
        }
        if left <= grace {
            return Watched::Lost { exited: false };
        }
        group.allow(guard);
        tokio::select! {
            () = sleep((left - grace).min(grace / 2)) => {}
            _ = ticks.tick() => group.tidy(),
            () = group.next_report() => {}
            _ = guard.lost() => {}
            (signal, received) = signals.next() => {
                // One that comes too late for the command is meant for `lockctl`, and ends `--min-hold`.
                if group.has_exited().await {
                    signals.put_back(signal, received);
                } else {
                    group.forward(signal, received, grace / 2).await;
                }
            }
        }
    }
}
