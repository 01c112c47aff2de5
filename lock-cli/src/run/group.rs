//! The command, in a process group of its own so that its children can be ended with it.

use std::{ffi::OsString, io, os::unix::process::CommandExt, process::Command, time::Duration};

use lock_any::Guard;
use nix::{
    errno::Errno,
    sys::{
        signal::{SigSet, Signal, Signal::*, killpg, raise},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{Pid, getpgrp},
};
use rustix::process::WaitOptions;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{
    helper::helper, orphans, supervisor::Supervisor, survivors::Survivors, terminal::Terminal,
    witness::Witness,
};
use crate::{failure::Failure, text};

/// The process that becomes the command. It first stops, until it is supervised and has the terminal.
pub(crate) fn launch(command: &[OsString]) -> Failure {
    // In case `lockctl` and its supervisor are killed together.
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_pdeathsig(SIGKILL);
    let _ = SigSet::empty().thread_set_mask().and(raise(SIGSTOP));
    let error = Command::new(&command[0]).args(&command[1..]).exec();
    let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    Failure::new(code, format!("cannot run {:?}: {error}", command[0]))
}

pub(super) enum End {
    Exited(u8),
    /// By the signal of this number.
    Killed(u8),
}

/// Unless it is dismissed, dropping it kills the group.
pub(super) struct Group {
    /// The command, which leads the group.
    leader: Pid,
    supervisor: Supervisor,
    witness: Witness,
    terminal: Option<Terminal>,
    /// The command is stopped, and goes on once the lock is known to be held.
    parked: bool,
    /// The whole group has been sent TERM, by us or by whoever sent it to every process.
    has_had_term: bool,
}

impl Group {
    pub(super) fn start(command: &[OsString], guard: &Guard) -> Result<Self, Failure> {
        let mut launcher = helper("__launch")?;
        launcher
            .arg("--")
            .args(command)
            .env("LOCK_NAME", guard.name())
            .env("LOCK_TOKEN", guard.token().to_string());
        let leader = Pid::from_raw(launcher.spawn()?.id().cast_signed());
        let supervisor = Supervisor::start(leader).inspect_err(|_| _ = killpg(leader, SIGKILL))?;
        let group = Self {
            leader,
            supervisor,
            witness: Witness::start(),
            terminal: Terminal::open(leader),
            parked: true,
            has_had_term: false,
        };
        match waitpid(leader, Some(WaitPidFlag::WUNTRACED))? {
            WaitStatus::Stopped(..) => Ok(group),
            status => {
                Err(Failure::new(126, format!("the command could not be started: {status:?}")))
            }
        }
    }

    pub(super) fn is_within_deadline(&self) -> bool {
        self.supervisor.is_within_deadline()
    }

    /// Lets the command run for as long as `guard` is valid now.
    pub(super) fn allow(&mut self, guard: &Guard) {
        self.supervisor.allow(guard);
        if std::mem::take(&mut self.parked) {
            if let Some(terminal) = &mut self.terminal {
                terminal.offer();
            }
            self.signal(SIGCONT);
        }
    }

    /// What is done now and then while the command runs.
    pub(super) fn tidy(&mut self) {
        self.witness.look();
        self.reap_orphans();
    }

    fn reap_orphans(&self) {
        orphans::reap(&[Some(self.leader), Some(self.supervisor.pid()), self.witness.pid()]);
    }

    /// It may take up to `limit` to find out whether the command has got the signal already.
    pub(super) async fn forward(&mut self, signal: Signal, received: Instant, limit: Duration) {
        self.has_had_term |= signal == SIGTERM;
        match signal {
            SIGCHLD => self.reap_orphans(),
            SIGTERM | SIGINT | SIGHUP | SIGQUIT
                if self.witness.also_got(signal, received, limit).await => {}
            SIGCONT => self.parked = true,
            // Nobody waits for its effect, so a refusal is not worth a message.
            SIGWINCH => self.signal(signal),
            signal => {
                if killpg(self.leader, signal) == Err(Errno::EPERM) {
                    text::complain(&format!(
                        "cannot forward {signal}, as lockctl may not signal the command; it goes on under the lock"
                    ));
                }
            }
        }
    }

    /// How the command ended, if it has. If the terminal has stopped it, this does what a
    /// shell expects of the whole job.
    pub(super) fn poll(&mut self) -> Option<End> {
        // Not with nix, which cannot report a real-time signal.
        let leader = rustix::process::Pid::from_raw(self.leader.as_raw());
        let status =
            match rustix::process::waitpid(leader, WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                Ok(changed) => changed?.1,
                // Our parent has us ignore our children, so the status is gone.
                Err(_) => return Some(End::Exited(u8::MAX)),
            };
        let stop = status.stopping_signal().and_then(|signal| Signal::try_from(signal).ok());
        if let (Some(signal @ (SIGTSTP | SIGTTIN | SIGTTOU)), Some(terminal)) =
            (stop, &mut self.terminal)
        {
            terminal.command_stopped(signal);
            self.parked = true;
        }
        let killed = status.terminating_signal().map(|signal| End::Killed(signal as u8));
        killed.or(status.exit_status().map(|code| End::Exited(code as u8)))
    }

    /// If the command died of Ctrl-C or Ctrl-\ while it had the terminal, our own group missed
    /// that signal, and gets it now.
    pub(super) fn typed_signal(&self, number: u8) -> Option<Signal> {
        let signal = [SIGINT, SIGQUIT].into_iter().find(|signal| *signal as u8 == number)?;
        self.terminal.as_ref().filter(|terminal| terminal.is_lent())?;
        let _ = killpg(getpgrp(), signal);
        Some(signal)
    }

    /// TERM now, and KILL after `grace`. Returns what is still running after that.
    pub(super) async fn terminate(self, grace: Duration) -> Option<Survivors> {
        if !grace.is_zero() {
            self.signal(SIGTERM);
        }
        self.kill_after(grace).await
    }

    /// As [`Self::terminate`], once the command has died of the signal `number`. What it started
    /// gets no second TERM, which many take for "stop at once".
    pub(super) async fn terminate_rest(mut self, number: u8, grace: Duration) -> Option<Survivors> {
        let start = Instant::now();
        // A TERM for every process may have reached the command before the witness.
        let limit = if number == SIGTERM as u8 { grace / 2 } else { Duration::ZERO };
        let has_had_term = self.has_had_term || self.witness.also_got(SIGTERM, start, limit).await;
        let grace = grace.saturating_sub(start.elapsed());
        if has_had_term { self.kill_after(grace).await } else { self.terminate(grace).await }
    }

    async fn kill_after(self, grace: Duration) -> Option<Survivors> {
        let start = Instant::now();
        if !grace.is_zero() {
            self.signal(SIGCONT);
        }
        while start.elapsed() < grace && killpg(self.leader, None).is_ok() {
            sleep(Duration::from_millis(5).min(grace)).await;
            let _ = waitpid(self.leader, Some(WaitPidFlag::WNOHANG));
            self.reap_orphans();
        }
        let leader = self.leader;
        drop(self);
        // On another thread, as the lock may still be held and need renewing.
        spawn_blocking(move || Survivors::after_kill(leader)).await.expect("it does not panic")
    }

    /// The command has ended under the lock. What it left running in the background may stay.
    pub(super) fn dismiss(mut self) {
        self.supervisor.dismiss();
        if let Some(terminal) = &mut self.terminal {
            terminal.keep_modes();
        }
    }

    fn signal(&self, signal: Signal) {
        let _ = killpg(self.leader, signal);
    }
}
