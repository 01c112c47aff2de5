//! A small process that kills the command's group if `lockctl` dies, or is stopped for so long that
//! the lock runs out. It reads deadlines, on the monotonic clock, from a pipe.

use std::{
    io::{self, Write},
    process::{Child, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use lock_any::Guard;
use nix::{
    sys::signal::{SigSet, Signal, killpg},
    time::{ClockId, clock_gettime},
    unistd::Pid,
};

use super::survivors::Survivors;
use crate::text;

fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::MAX, Duration::from)
}

/// The supervisor's side.
pub(crate) fn supervise(group: i32) -> u8 {
    let _ = SigSet::all().thread_block();
    let (sender, deadlines) = mpsc::channel();
    thread::spawn(move || {
        let mut lines = io::stdin().lines().map_while(|line| line.ok()?.parse().ok());
        lines.try_for_each(|nanos| sender.send(Duration::from_nanos(nanos)))
    });
    let mut next = deadlines.recv().ok();
    while let Some(deadline) = next {
        next = deadlines.recv_timeout(deadline.saturating_sub(now())).ok();
    }
    let group = Pid::from_raw(group);
    let _ = killpg(group, Signal::SIGKILL);
    let Some(survivors) = Survivors::after_kill(group) else { return 0 };
    text::complain(&format!(
        "the lock is no longer renewed, and the command could not be ended: {survivors}"
    ));
    1
}

/// `lockctl`'s side. Dropping it kills the group, unless it has been dismissed.
pub(super) struct Supervisor {
    process: Child,
    group: Option<Pid>,
    deadline: Duration,
}

impl Supervisor {
    pub(super) fn start(group: Pid) -> io::Result<Self> {
        let mut command = super::helper::helper("__supervise")?;
        command.arg(group.to_string()).stdin(Stdio::piped()).stdout(Stdio::null());
        Ok(Self { process: command.spawn()?, group: Some(group), deadline: Duration::MAX })
    }

    pub(super) fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id().cast_signed())
    }

    pub(super) fn is_within_deadline(&self) -> bool {
        now() < self.deadline
    }

    pub(super) fn allow(&mut self, guard: &Guard) {
        // The clock is read first, so that a pause in between can only shorten the time.
        self.deadline = now().saturating_add(guard.valid_for());
        if let Some(pipe) = &mut self.process.stdin {
            let _ = pipe.write_all(format!("{}\n", self.deadline.as_nanos()).as_bytes());
        }
    }

    pub(super) fn dismiss(&mut self) {
        self.group = None;
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if let Some(group) = self.group {
            let _ = killpg(group, Signal::SIGKILL);
        }
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
