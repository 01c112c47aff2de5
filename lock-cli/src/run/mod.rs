//! `lockctl run`: waits for the lock, runs the command under it, and ends the command before the
//! lock can go to anyone else.

mod group;
mod progress;
mod signals;
mod supervisor;
mod terminal;

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use lock_any::{Client, Config, DistributedLock, ErrorKind, Guard, LockAdmin, Loss};
use nix::sys::signal::Signal;
use tokio::time::sleep;

pub(crate) use self::{group::launch, supervisor::supervise};
use self::{
    group::{End, Group},
    signals::Signals,
};
use crate::{
    arguments::Job,
    failure::{Failure, LOST},
    text,
};

pub(crate) fn run(config: &Config, job: &Job) -> Result<u8, Failure> {
    let mut signals = Signals::catch()?;
    Ok(match crate::block_on(attempt(config, job, &mut signals))? {
        Outcome::Exit(code) => code,
        Outcome::Interrupted(signal) => {
            signals::suffer(signal);
            128 + signal as u8
        }
    })
}

enum Outcome {
    Exit(u8),
    /// `lockctl` itself is to die of this signal, so that a calling script stops too.
    Interrupted(Signal),
}

async fn attempt(config: &Config, job: &Job, signals: &mut Signals) -> Result<Outcome, Failure> {
    let client = tokio::select! {
        client = config.connect() => client?,
        signal = signals.interruption() => return Ok(Outcome::Interrupted(signal)),
    };
    let granted = tokio::select! {
        granted = client.acquire(job.request()) => Ok(granted),
        signal = signals.interruption() => Err(signal),
        never = progress::show(&client, &job.name) => match never {},
    };
    let outcome = match granted {
        Ok(Ok(guard)) => hold(&client, guard, job, signals).await,
        Ok(Err(error)) if error.kind() == ErrorKind::Busy => {
            Ok(Outcome::Exit(job.conflict_exit_code))
        }
        Ok(Err(error)) => Err(error.into()),
        Err(signal) => Ok(Outcome::Interrupted(signal)),
    };
    // Whatever a server that is slow to answer still has of ours, it will expire.
    let _ = tokio::time::timeout(Duration::from_secs(1), client.close()).await;
    outcome
}

async fn hold(
    client: &Client,
    guard: Guard,
    job: &Job,
    signals: &mut Signals,
) -> Result<Outcome, Failure> {
    let (granted, ttl) = (Instant::now(), client.ttl());
    let grace = (ttl / 10).min(Duration::from_secs(5));
    let mut group = Group::start(&job.command, &guard)?;
    let Some(end) = watch(&mut group, &guard, grace, signals).await else {
        // After a forced release the lock has gone already, and the command gets the whole grace.
        let revoked = guard.lost().now_or_never() == Some(Loss::Revoked);
        group.terminate(if revoked { grace } else { grace.min(guard.valid_for()) }).await;
        let cause =
            if revoked { "was removed from the server" } else { "could not be renewed in time" };
        return Err(Failure::new(
            LOST,
            format!("lock {:?} {cause}, so the command was ended", job.name),
        ));
    };
    let mut rest = job.min_hold.unwrap_or_default().saturating_sub(granted.elapsed());
    let outcome = match end {
        End::Exited(code) => {
            group.dismiss();
            Outcome::Exit(code)
        }
        End::Killed(number) => {
            let typed = group.typed_signal(number);
            // Its children may still be at work, and must not outlast the lock.
            group.terminate(grace.min(guard.valid_for())).await;
            rest = if typed.is_some() { Duration::ZERO } else { rest };
            typed.map_or(Outcome::Exit(128 + number), Outcome::Interrupted)
        }
    };
    if !rest.is_zero() {
        tokio::select! {
            () = sleep(rest) => {}
            _ = signals.interruption() => {}
            _ = guard.lost() => return Ok(outcome),
        }
    }
    match guard.release().await {
        Err(error) if error.kind() == ErrorKind::Lost => return Err(error.into()),
        Err(error) => text::complain(&error.to_string()),
        Ok(()) => {}
    }
    Ok(outcome)
}

/// Returns how the command ended, or `None` once the lock has less than `grace` left.
async fn watch(
    group: &mut Group,
    guard: &Guard,
    grace: Duration,
    signals: &mut Signals,
) -> Option<End> {
    loop {
        let (end, left) = (group.poll(), guard.valid_for());
        // If the supervisor's time ran out while this process was stopped, it has killed the group.
        if !group.is_within_deadline() || left.is_zero() {
            return None;
        }
        if end.is_some() || left <= grace {
            return end;
        }
        group.allow(guard);
        tokio::select! {
            () = sleep((left - grace).min(grace / 2)) => {}
            _ = guard.lost() => {}
            signal = signals.next() => group.forward(signal),
        }
    }
}
