//! The two helper processes. The supervisor is the command's parent, and adopts its orphans. It kills
//! them all if `lockctl` dies, or is stopped for so long that the lock runs out.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufRead, BufReader},
    os::{fd::RawFd, unix::process::CommandExt},
    process::Command,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use nix::{
    sys::signal::{SigSet, Signal, raise},
    unistd::Pid,
};
use rustix::{
    io::Errno,
    process::{WaitOptions, wait},
};

use super::{
    helper::{self, Report, helper, now},
    tree::Tree,
};
use crate::{failure::Failure, text};

/// No timer counts the time for which the host is suspended, so the clock is read this often.
const SUSPEND_CHECK: Duration = Duration::from_millis(100);

enum Event {
    /// The command may run until then.
    Deadline(Duration),
    LockctlGone,
    Childless,
}

/// The supervisor. It reads deadlines from one pipe, and writes reports to the other.
pub(crate) fn supervise(
    deadlines: RawFd,
    reports: RawFd,
    command: &[OsString],
) -> Result<u8, Failure> {
    SigSet::all().thread_block()?;
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_child_subreaper(true)?;
    let (deadlines, reports) = (helper::take(deadlines, false)?, helper::take(reports, true)?);
    let mut launcher = helper("__launch")?;
    let passed = helper::pass(&mut launcher, &reports)?;
    let group = Pid::from_raw(launcher.arg("--").args(command).spawn()?.id().cast_signed());
    drop(passed);

    let (sender, events) = mpsc::channel();
    let from_reaper = sender.clone();
    let reaper = thread::spawn(move || {
        reap(group, &reports);
        let _ = from_reaper.send(Event::Childless);
    });
    thread::spawn(move || {
        let nanos = BufReader::new(deadlines).lines().map_while(|line| line.ok()?.parse().ok());
        let deadlines = nanos.map(|nanos| Event::Deadline(Duration::from_nanos(nanos)));
        deadlines.chain([Event::LockctlGone]).try_for_each(|event| sender.send(event))
    });

    let (tree, mut deadline) = (Tree { supervisor: Pid::this(), group }, Duration::MAX);
    loop {
        match events.recv_timeout(deadline.saturating_sub(now()).min(SUSPEND_CHECK)) {
            Ok(Event::Deadline(next)) => deadline = next,
            Ok(Event::Childless) => return Ok(0),
            Err(RecvTimeoutError::Timeout) if now() < deadline => {}
            Ok(Event::LockctlGone) | Err(_) => {
                let Some(survivors) = tree.kill(|| reaper.is_finished()) else { return Ok(0) };
                // If `lockctl` is at work, it says so itself.
                let Ok(Event::Deadline(next)) = events.try_recv() else {
                    text::complain(&format!(
                        "the lock is no longer renewed, and the command could not be ended: {survivors}"
                    ));
                    return Ok(1);
                };
                deadline = next;
            }
        }
    }
}

/// Reaps children until there are none, and reports what becomes of `command`.
fn reap(command: Pid, reports: &File) {
    let mut is_ready = false;
    loop {
        // Not with nix, which cannot report a real-time signal.
        let status = match wait(WaitOptions::UNTRACED) {
            Ok(Some((pid, status))) if pid.as_raw_nonzero().get() == command.as_raw() => status,
            Ok(_) | Err(Errno::INTR) => continue,
            Err(_) => return,
        };
        let report = match status.stopping_signal() {
            Some(_) if !is_ready => Some(Report::Ready(command.as_raw())),
            Some(signal) => Some(Report::Stopped(signal)),
            None => status
                .terminating_signal()
                .map(Report::Killed)
                .or(status.exit_status().map(Report::Exited)),
        };
        is_ready = true;
        report.inspect(|report| report.send(reports));
    }
}

/// The process that becomes the command. It first stops, until it is supervised and has the terminal.
pub(crate) fn launch(reports: RawFd, command: &[OsString]) -> Result<u8, Failure> {
    // In case the supervisor is killed.
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL);
    let reports = helper::take(reports, true)?;
    let _ = SigSet::empty().thread_set_mask().and(raise(Signal::SIGSTOP));
    let error = Command::new(&command[0]).args(&command[1..]).exec();
    Report::Unstarted.send(&reports);
    let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
    Err(Failure::new(code, format!("cannot run {:?}: {error}", command[0])))
}
