//! Job control. The command has a process group of its own, so it must be lent the terminal.

use std::{
    fs::File,
    io::{self, IsTerminal},
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp},
};

/// Dropping it takes the terminal back.
pub(super) struct Terminal {
    tty: File,
    command: Pid,
    wanted: bool,
}

impl Terminal {
    pub(super) fn open(command: Pid) -> Option<Self> {
        // In a pipeline a pager may need the terminal, so the command gets it only when it asks.
        let wanted = io::stdin().is_terminal() && io::stdout().is_terminal();
        Some(Self { tty: File::open("/dev/tty").ok()?, command, wanted })
    }

    pub(super) fn offer(&self) {
        if self.wanted {
            self.pass(getpgrp(), self.command);
        }
    }

    /// Returns when the command may go on: at once if it only needs the terminal, and else after
    /// our own job has been stopped and continued.
    pub(super) fn command_stopped(&mut self, signal: Signal) {
        let asks = signal != Signal::SIGTSTP;
        self.wanted |= asks;
        if !(asks && tcgetpgrp(&self.tty) == Ok(getpgrp())) {
            self.pass(self.command, getpgrp());
            let _ = killpg(getpgrp(), Signal::SIGSTOP);
        }
    }

    fn pass(&self, from: Pid, to: Pid) {
        if tcgetpgrp(&self.tty) == Ok(from) {
            let _ = tcsetpgrp(&self.tty, to);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.pass(self.command, getpgrp());
    }
}
