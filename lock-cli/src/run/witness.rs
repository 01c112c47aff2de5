//! Tells a signal that was sent to `lockctl` from one that was sent to every process, as systemd sends
//! TERM to a whole unit. The command has the second already, and many take another for "stop at once".
//!
//! The witness is an idle `cat` with its signals blocked, so that they stay pending. It is not a copy
//! of `lockctl`, which `pkill -f lockctl` would reach too. Without it, every signal is forwarded.

use std::{
    collections::HashMap,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    time::Duration,
};

use nix::{sys::signal::Signal, unistd::Pid};
use tokio::time::{Instant, sleep};

use super::signals::{bit, status_mask};

/// How long a sender may take from one process to the next.
const SPREAD: Duration = Duration::from_millis(100);

/// How often to [`look`](Witness::look), since a signal's age counts from when it is seen.
pub(super) const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// How long a signal that the witness got may be taken for the same one that `lockctl` gets.
const MAX_AGE: Duration = Duration::from_millis(250);

pub(super) struct Witness {
    process: Option<Child>,
    /// The signals that it got and nobody has asked about, and when each was seen.
    seen: HashMap<Signal, Instant>,
}

impl Witness {
    pub(super) fn start() -> Self {
        Self { process: spawn(), seen: HashMap::new() }
    }

    pub(super) fn pid(&self) -> Option<Pid> {
        Some(Pid::from_raw(self.process.as_ref()?.id().cast_signed()))
    }

    /// Whether the witness has got the signal that `lockctl` got at `received`. One that it got much
    /// earlier was sent to it alone.
    pub(super) async fn also_got(
        &mut self,
        signal: Signal,
        received: Instant,
        limit: Duration,
    ) -> bool {
        let start = Instant::now();
        loop {
            self.look();
            if self.seen.remove(&signal).is_some_and(|seen| received < seen + MAX_AGE) {
                return true;
            }
            if self.process.is_none() || start.elapsed() >= limit.min(SPREAD) {
                return false;
            }
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// Notes new signals.
    pub(super) fn look(&mut self) {
        let Some(process) = &mut self.process else { return };
        let is_running = matches!(process.try_wait(), Ok(None));
        if is_running && pending(process) == 0 {
            return;
        }
        // Only a new process has nothing pending. It starts first, so that one is always there.
        let next = spawn();
        let signals = if is_running { pending(process) } else { 0 };
        // Before the wait for its end, which would make its signals look younger than they are.
        let seen = Instant::now();
        stop(process);
        self.process = next;
        for signal in Signal::iterator().filter(|signal| signals & bit(*signal) != 0) {
            self.seen.insert(signal, seen);
        }
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            stop(process);
        }
    }
}

/// It inherits the blocked signals, and ends when `lockctl` does.
fn spawn() -> Option<Child> {
    let mut cat = Command::new("/bin/cat");
    cat.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    cfg!(target_os = "linux").then(|| cat.spawn().ok()).flatten()
}

fn pending(process: &Child) -> u64 {
    status_mask(process.id(), "ShdPnd:")
}

fn stop(process: &mut Child) {
    let _ = process.kill().and_then(|()| process.wait());
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use nix::sys::signal::{SigSet, kill};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn signal_that_reaches_the_witness_after_lockctl_counts_once() {
        SigSet::from(Signal::SIGTERM).thread_block().unwrap();
        let mut witness = Witness::start();
        let pid = witness.pid().unwrap();
        let send = async { kill(pid, Signal::SIGTERM).unwrap() };
        let (also_got, ()) =
            tokio::join!(biased; witness.also_got(Signal::SIGTERM, Instant::now(), SPREAD), send);
        assert!(also_got);
        assert!(!witness.also_got(Signal::SIGTERM, Instant::now(), SPREAD).await);
    }

    #[tokio::test(start_paused = true)]
    async fn signal_is_dated_by_its_arrival_however_late_it_is_handled() {
        SigSet::from(Signal::SIGTERM).thread_block().unwrap();
        let mut witness = Witness::start();
        for (arrives_after, is_the_same) in [(Duration::ZERO, true), (MAX_AGE, false)] {
            kill(witness.pid().unwrap(), Signal::SIGTERM).unwrap();
            witness.look();
            let received = Instant::now() + arrives_after;
            sleep(MAX_AGE * 10).await;
            assert_eq!(witness.also_got(Signal::SIGTERM, received, SPREAD).await, is_the_same);
        }
    }
}
