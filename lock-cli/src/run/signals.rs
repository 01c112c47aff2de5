//! Signals are blocked and waited for, not handled. That leaves their dispositions as they were, so
//! the command ignores what `lockctl` was told to ignore, except for SIGCHLD.

use std::{fmt::Display, fs, io, sync::Arc, thread};

use nix::sys::signal::{SigSet, Signal, Signal::*, raise};
use tokio::{sync::mpsc, time::Instant};

const CAUGHT: [Signal; 11] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGCONT,
    SIGCHLD,
];

pub(super) struct Signals {
    received: mpsc::UnboundedReceiver<(Signal, Instant)>,
    put_back: Option<(Signal, Instant)>,
    /// The last signal from [`Self::next`] that asks a process to end.
    pub(super) stop: Option<Signal>,
}

impl Signals {
    /// Must be called before any other thread starts, so that all inherit the mask.
    pub(super) fn catch() -> io::Result<Self> {
        // If it stayed ignored, the kernel would discard the command's exit status.
        signal_hook::flag::register(SIGCHLD as i32, Arc::default())?;
        let caught = SigSet::from_iter(CAUGHT);
        // With SIGTTOU blocked, a process in the background may take the terminal back.
        (caught | SIGTTOU).thread_block()?;
        let (sender, received) = mpsc::unbounded_channel();
        thread::spawn(move || {
            while let Ok(signal) = caught.wait()
                && sender.send((signal, Instant::now())).is_ok()
            {}
        });
        Ok(Self { received, put_back: None, stop: None })
    }

    /// The next signal, and when it was received.
    pub(super) async fn next(&mut self) -> (Signal, Instant) {
        if let Some(signal) = self.put_back.take() {
            return signal;
        }
        let Some((signal, received)) = self.received.recv().await else {
            return std::future::pending().await;
        };
        if matches!(signal, SIGTERM | SIGINT | SIGHUP | SIGQUIT) && !is_ignored(signal) {
            self.stop = Some(signal);
        }
        (signal, received)
    }

    /// Has [`Self::next`] return this signal again.
    pub(super) fn put_back(&mut self, signal: Signal, received: Instant) {
        self.put_back = Some((signal, received));
    }

    /// Waits for a signal that would end a process, and lets Ctrl-Z act as usual meanwhile.
    pub(super) async fn interruption(&mut self) -> Signal {
        loop {
            match self.next().await.0 {
                SIGTSTP => act_by_default(SIGTSTP),
                SIGCHLD => super::orphans::reap(&[]),
                SIGWINCH | SIGCONT => {}
                signal if is_ignored(signal) => {}
                signal => return signal,
            }
        }
    }
}

/// Whether our parent has us ignore `signal`, as `nohup` does. Only Linux tells.
fn is_ignored(signal: Signal) -> bool {
    status_mask("self", "SigIgn:") & bit(signal) != 0
}

/// One of the sets of signals or capabilities that Linux shows for a process. It is empty elsewhere.
pub(super) fn status_mask(process: impl Display, label: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let set = |line: &str| u64::from_str_radix(line.strip_prefix(label)?.trim(), 16).ok();
    status.lines().find_map(set).unwrap_or(0)
}

pub(super) fn bit(signal: Signal) -> u64 {
    1 << (signal as u8 - 1)
}

/// Lets `signal` do to this process what it would have done, had it not been caught.
pub(super) fn act_by_default(signal: Signal) {
    let only = SigSet::from(signal);
    let _ = raise(signal).and(only.thread_unblock()).and(only.thread_block());
}
