//! Job control. The command has a process group of its own, so it must be lent the terminal.

use std::{
    fs::File,
    io::{self, IsTerminal},
};

use nix::{
    sys::{
        signal::{Signal, killpg},
        termios::{SetArg, Termios, tcgetattr, tcsetattr},
    },
    unistd::{Pid, getpgrp, getsid, tcgetpgrp, tcsetpgrp},
};

/// Dropping it takes the terminal back.
pub(super) struct Terminal {
    tty: File,
    command: Pid,
    wanted: bool,
    /// As they were when the terminal was first lent. A command that is killed cannot restore them.
    modes: Option<Termios>,
}

impl Terminal {
    pub(super) fn open(command: Pid) -> Option<Self> {
        // In a pipeline a pager may need the terminal, so the command gets it only when it asks.
        let wanted = io::stdin().is_terminal() && io::stdout().is_terminal();
        Some(Self { tty: File::open("/dev/tty").ok()?, command, wanted, modes: None })
    }

    pub(super) fn offer(&mut self) {
        if self.wanted && tcgetpgrp(&self.tty) == Ok(getpgrp()) {
            self.modes = self.modes.take().or_else(|| tcgetattr(&self.tty).ok());
            let _ = tcsetpgrp(&self.tty, self.command);
        }
    }

    pub(super) fn is_lent(&self) -> bool {
        tcgetpgrp(&self.tty) == Ok(self.command)
    }

    /// Leaves the modes as the command has set them.
    pub(super) fn keep_modes(&mut self) {
        self.modes = None;
    }

    /// Returns when the command may go on: at once if it only needs the terminal, and else after
    /// our own job has been stopped and continued.
    pub(super) fn command_stopped(&mut self, signal: Signal) {
        let asks = signal != Signal::SIGTSTP;
        self.wanted |= asks;
        // Without a shell above us, as under `ssh -t`, nobody would continue the job.
        let has_shell = getsid(None) != Ok(getpgrp());
        if has_shell && !(asks && tcgetpgrp(&self.tty) == Ok(getpgrp())) {
            self.take_back();
            let _ = killpg(getpgrp(), Signal::SIGSTOP);
        }
    }

    fn take_back(&self) -> bool {
        self.is_lent() && tcsetpgrp(&self.tty, getpgrp()).is_ok()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if let (true, Some(modes)) = (self.take_back(), &self.modes) {
            let _ = tcsetattr(&self.tty, SetArg::TCSANOW, modes);
        }
    }
}
