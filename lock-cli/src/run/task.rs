//! Runs the command under a guard, and ends it before the lock can go to anyone else.

use std::{ffi::OsString, time::Duration};

use futures_util::FutureExt;
use lock_any::{Client, Guard, Loss};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::{
    CENTURY,
    group::{End, Group},
    outcome::Outcome,
    setuid,
    signals::Signals,
    witness,
};
use crate::{
    arguments::Program,
    failure::{Failure, LOST},
    text,
};

/// A command, and how to run it.
pub(super) struct Task {
    pub(super) command: Vec<OsString>,
    /// Beside those that describe the guard.
    pub(super) variables: Vec<(&'static str, String)>,
    max_hold: Option<Duration>,
    /// What to say of a lock that has run out.
    pub(super) expiry: &'static str,
}

/// How a command has ended while the lock was held.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// It could not be run, and this is the exit status for that.
    Unstarted(u8),
    Exited(u8),
    Killed(Outcome),
    TimedOut,
}

impl Ending {
    pub(super) fn outcome(self) -> Outcome {
        match self {
            Self::Unstarted(code) | Self::Exited(code) => Outcome::Exit(code),
            Self::Killed(outcome) => outcome,
            Self::TimedOut => Outcome::Exit(crate::failure::TIMED_OUT),
        }
    }
}

impl Task {
    /// Refuses a command that `lockctl` would not be allowed to end.
    pub(super) fn new(command: Vec<OsString>, program: &Program) -> Result<Self, Failure> {
        setuid::check(&command, program.script.as_deref())?;
        let expiry = "could not be renewed in time";
        Ok(Self { command, variables: Vec::new(), max_hold: program.max_hold, expiry })
    }

    /// Fails if the lock was lost. The guard stays with the caller.
    pub(super) async fn run(
        &self,
        client: &Client,
        guard: &Guard,
        signals: &mut Signals,
    ) -> Result<Ending, Failure> {
        let (grace, name) = ((client.ttl() / 10).min(Duration::from_secs(5)), guard.name());
        let mut group = match Group::start(self, guard) {
            Ok(group) => group,
            Err(failure) => return Ok(Ending::Unstarted(failure.report())),
        };
        let max_hold = self.max_hold.unwrap_or(CENTURY).min(CENTURY);
        match timeout(max_hold, watch(&mut group, guard, grace, signals)).await {
            Ok(Watched::Lost { exited }) => {
                Err(self.end_on_loss(client, group, guard, grace, exited).await)
            }
            Ok(Watched::Ended(End::Unstarted(code))) => {
                group.dismiss();
                Ok(Ending::Unstarted(code))
            }
            Ok(Watched::Ended(End::Exited(code))) => {
                group.dismiss();
                Ok(Ending::Exited(code))
            }
            Ok(Watched::Ended(End::Killed(number))) => {
                let typed = group.typed_signal(number);
                // Its children may still be at work, and must not outlast the lock.
                if let Some(survivors) =
                    group.terminate_rest(number, grace.min(guard.valid_for())).await
                {
                    text::complain(&format!(
                        "the command died of a signal, and what it started may outlast lock {name:?}: {survivors}"
                    ));
                }
                Ok(Ending::Killed(typed.map_or(Outcome::Exit(128 + number), Outcome::Interrupted)))
            }
            Err(_) => {
                let fate = terminate(group, grace.min(guard.valid_for()), false).await;
                text::complain(&format!("lock {name:?} has reached its --max-hold, {fate}"));
                Ok(Ending::TimedOut)
            }
        }
    }

    /// Ends the group, and says what became of the lock and of the command.
    async fn end_on_loss(
        &self,
        client: &Client,
        group: Group,
        guard: &Guard,
        grace: Duration,
        exited: bool,
    ) -> Failure {
        let loss = guard.lost().now_or_never();
        let failure = client.last_failure().filter(|_| loss != Some(Loss::Revoked));
        let failure =
            failure.map_or(String::new(), |failure| format!(" (last failure: {failure})"));
        // A lock that has vanished goes to nobody before the deadline, so the command gets the whole grace.
        let grace = if loss == Some(Loss::Revoked) { grace } else { grace.min(guard.valid_for()) };
        let fate = terminate(group, grace, exited).await;
        Failure::new(
            LOST,
            format!("lock {:?} {}, {fate}{failure}", guard.name(), self.describe(loss)),
        )
    }

    /// `None` is a guard that is about to run out.
    pub(super) fn describe(&self, loss: Option<Loss>) -> &'static str {
        if loss == Some(Loss::Revoked) { "was removed from the server" } else { self.expiry }
    }
}

/// Ends the group, and says what became of the command, which may have `exited` by itself.
async fn terminate(group: Group, grace: Duration, exited: bool) -> String {
    match group.terminate(grace).await {
        Some(survivors) => format!("and the command could not be ended: {survivors}"),
        None if exited => "and the command had exited by the time that was noticed".to_owned(),
        None => "so the command was ended".to_owned(),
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
