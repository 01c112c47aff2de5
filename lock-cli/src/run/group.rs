//! The command, in a process group of its own so that its children can be ended with it.

use std::time::Duration;

use lock_any::Guard;
use nix::{
    errno::Errno,
    sys::signal::{Signal, Signal::*, kill, killpg},
    unistd::{Pid, getpgrp},
};
use tokio::{
    sync::mpsc::error::TryRecvError,
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use super::{
    helper::Report, orphans, supervisor::Supervisor, task::Task, terminal::Terminal,
    tree::Survivors, witness::Witness,
};
use crate::{failure::Failure, text};

#[derive(Clone, Copy)]
pub(super) enum End {
    /// Its program could not be run, and this is the exit status for that.
    Unstarted(u8),
    Exited(u8),
    /// By the signal of this number.
    Killed(u8),
}

/// Unless it is dismissed, dropping it kills the command and all that it has started.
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
    is_unstarted: bool,
    end: Option<End>,
}

impl Group {
    pub(super) fn start(task: &Task, guard: &Guard) -> Result<Self, Failure> {
        let supervisor = Supervisor::start(task, guard)?;
        Ok(Self {
            leader: supervisor.tree.group,
            terminal: Terminal::open(supervisor.tree.group),
            supervisor,
            witness: Witness::start(),
            parked: true,
            has_had_term: false,
            is_unstarted: false,
            end: None,
        })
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
        orphans::reap(&[Some(self.supervisor.tree.supervisor), self.witness.pid()]);
    }

    /// It may take up to `limit` to find out whether the command has got the signal already.
    pub(super) async fn forward(&mut self, signal: Signal, received: Instant, limit: Duration) {
        self.has_had_term |= signal == SIGTERM;
        match signal {
            SIGCHLD => self.reap_orphans(),
            _ if self.supervisor.has_finished() => {}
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

    /// How the command ended, if it has.
    pub(super) fn poll(&mut self) -> Option<End> {
        while self.end.is_none() {
            match self.supervisor.reports.try_recv() {
                Err(TryRecvError::Empty) => break,
                report => self.note(report.ok()),
            }
        }
        self.end
    }

    /// Whether the command has exited by itself. If it has gone, the report may still be on its way.
    pub(super) async fn has_exited(&mut self) -> bool {
        while self.poll().is_none() && kill(self.leader, None) == Err(Errno::ESRCH) {
            if timeout(Duration::from_secs(1), self.next_report()).await.is_err() {
                break;
            }
        }
        matches!(self.end, Some(End::Exited(_)))
    }

    /// Waits for news of the command.
    pub(super) async fn next_report(&mut self) {
        let report = self.supervisor.reports.recv().await;
        self.note(report);
    }

    /// If the terminal has stopped the command, this does what a shell expects of the whole job.
    fn note(&mut self, report: Option<Report>) {
        match report {
            Some(Report::Ready(_)) => {}
            Some(Report::Unstarted) => self.is_unstarted = true,
            Some(Report::Stopped(signal)) => {
                if let (Ok(signal @ (SIGTSTP | SIGTTIN | SIGTTOU)), Some(terminal)) =
                    (Signal::try_from(signal), &mut self.terminal)
                {
                    terminal.command_stopped(signal);
                    self.parked = true;
                }
            }
            Some(Report::Exited(code)) if self.is_unstarted => {
                self.end = Some(End::Unstarted(code as u8))
            }
            Some(Report::Exited(code)) => self.end = Some(End::Exited(code as u8)),
            Some(Report::Killed(signal)) => self.end = Some(End::Killed(signal as u8)),
            // The supervisor has been killed, and the command dies with it.
            None => self.end = Some(End::Killed(SIGKILL as u8)),
        }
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
    pub(super) async fn terminate(mut self, grace: Duration) -> Option<Survivors> {
        if !grace.is_zero() && !self.supervisor.has_finished() {
            self.supervisor.tree.signal(SIGTERM);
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

    async fn kill_after(mut self, grace: Duration) -> Option<Survivors> {
        if self.supervisor.has_finished() {
            return None;
        }
        let (start, supervisor) = (Instant::now(), self.supervisor);
        if !grace.is_zero() {
            supervisor.tree.signal(SIGCONT);
        }
        while start.elapsed() < grace
            && (!supervisor.reports.is_closed() || killpg(self.leader, None).is_ok())
        {
            sleep(Duration::from_millis(5).min(grace)).await;
        }
        // On another thread, as the lock may still be held and need renewing.
        spawn_blocking(|| supervisor.kill()).await.expect("it does not panic")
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
