//! Signals are blocked and waited for, not handled. That leaves their dispositions as they were, so
//! the command ignores what `lockctl` was told to ignore.

use std::thread;

use nix::sys::signal::{SigSet, Signal, Signal::*, raise};
use tokio::sync::mpsc;

const CAUGHT: [Signal; 11] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGCONT,
    SIGCHLD,
];

pub(super) struct Signals(mpsc::UnboundedReceiver<Signal>);

impl Signals {
    /// Must be called before any other thread starts, so that all inherit the mask.
    pub(super) fn catch() -> nix::Result<Self> {
        let caught = SigSet::from_iter(CAUGHT);
        // With SIGTTOU blocked, a process in the background may take the terminal back.
        (caught | SIGTTOU).thread_block()?;
        let (sender, signals) = mpsc::unbounded_channel();
        thread::spawn(
            move || while caught.wait().is_ok_and(|signal| sender.send(signal).is_ok()) {},
        );
        Ok(Self(signals))
    }

    pub(super) async fn next(&mut self) -> Signal {
        match self.0.recv().await {
            Some(signal) => signal,
            None => std::future::pending().await,
        }
    }

    /// Waits for a signal that would end a process, and lets Ctrl-Z act as usual meanwhile.
    pub(super) async fn interruption(&mut self) -> Signal {
        loop {
            match self.next().await {
                SIGTSTP => suffer(SIGTSTP),
                SIGWINCH | SIGCONT | SIGCHLD => {}
                signal => return signal,
            }
        }
    }
}

/// Lets `signal` do to this process what it would have done, had it not been caught.
pub(super) fn suffer(signal: Signal) {
    let only = SigSet::from(signal);
    let _ = raise(signal).and(only.thread_unblock()).and(only.thread_block());
}
