//! `lockctl`'s side of the [supervisor](super::supervise).

use std::{
    io::{self, BufRead, BufReader, PipeWriter, Write},
    process::Child,
    thread,
    time::Duration,
};

use lock_any::Guard;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::sync::mpsc;

use super::{
    helper::{self, Report, helper, now},
    task::Task,
    tree::{Survivors, Tree},
};
use crate::failure::Failure;

/// Unless it is dismissed, dropping it has the supervisor kill the command.
pub(super) struct Supervisor {
    process: Child,
    pub(super) tree: Tree,
    deadlines: PipeWriter,
    deadline: Duration,
    /// It closes when the supervisor exits, which that does once it has no child left.
    pub(super) reports: mpsc::UnboundedReceiver<Report>,
}

impl Supervisor {
    /// Returns once the command is ready to be continued.
    pub(super) fn start(task: &Task, guard: &Guard) -> Result<Self, Failure> {
        let ((their_deadlines, deadlines), (reports, their_reports)) = (io::pipe()?, io::pipe()?);
        let mut supervisor = helper("__supervise")?;
        let passed = [
            helper::pass(&mut supervisor, their_deadlines)?,
            helper::pass(&mut supervisor, their_reports)?,
        ];
        supervisor.env("LOCK_NAME", guard.name()).env("LOCK_TOKEN", guard.token().to_string());
        match guard.next_token() {
            Some(token) => supervisor.env("LOCK_NEXT_TOKEN", token.to_string()),
            None => supervisor.env_remove("LOCK_NEXT_TOKEN"),
        };
        let process =
            supervisor.envs(task.variables.clone()).arg("--").args(&task.command).spawn()?;
        drop(passed);

        let mut lines =
            BufReader::new(reports).lines().map_while(|line| Report::parse(&line.ok()?));
        let Some(Report::Ready(group)) = lines.next() else {
            return Err(Failure::new(126, "the command could not be started"));
        };
        let (sender, reports) = mpsc::unbounded_channel();
        thread::spawn(move || lines.try_for_each(|report| sender.send(report)));
        let tree = Tree {
            supervisor: Pid::from_raw(process.id().cast_signed()),
            group: Pid::from_raw(group),
        };
        Ok(Self { process, tree, deadlines, deadline: Duration::MAX, reports })
    }

    pub(super) fn is_within_deadline(&self) -> bool {
        now() < self.deadline
    }

    /// Whether it has exited because no process is left. Their ids may be others' by now.
    pub(super) fn has_finished(&mut self) -> bool {
        self.reports.is_closed()
            && self
                .process
                .try_wait()
                .is_ok_and(|status| status.is_some_and(|status| status.success()))
    }

    /// Lets the command run for as long as `guard` is valid now.
    pub(super) fn allow(&mut self, guard: &Guard) {
        // The clock is read first, so that a pause in between can only shorten the time.
        self.deadline = now().saturating_add(guard.valid_for());
        self.send(self.deadline);
    }

    /// Kills the command and all that it has started. It blocks for up to a second.
    pub(super) fn kill(mut self) -> Option<Survivors> {
        self.send(Duration::from_nanos(u64::MAX));
        let _ = kill(self.tree.supervisor, Signal::SIGCONT);
        let survivors = self.tree.kill(|| self.reports.is_closed());
        self.dismiss();
        survivors
    }

    /// Leaves whatever still runs alone.
    pub(super) fn dismiss(mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }

    fn send(&mut self, deadline: Duration) {
        let _ = self.deadlines.write_all(format!("{}\n", deadline.as_nanos()).as_bytes());
    }
}
