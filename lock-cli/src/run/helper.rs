//! The processes that stand between `lockctl` and its command, and what they tell each other.

use std::{
    env,
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd, RawFd},
        unix::process::CommandExt,
    },
    process::Command,
    time::Duration,
};

use nix::{
    time::{ClockId, clock_gettime},
    unistd::{close, dup},
};

/// `lockctl` itself, in a new process group.
pub(super) fn helper(action: &str) -> io::Result<Command> {
    // On Linux this works even if the file has been replaced during a long wait for the lock.
    let mut command = Command::new(if cfg!(target_os = "linux") {
        "/proc/self/exe".into()
    } else {
        env::current_exe()?
    });
    command.arg0("lockctl").arg(action).process_group(0);
    Ok(command)
}

/// Passes one end of a pipe to `helper`, as an argument. Drop the result once that has started.
pub(super) fn pass(helper: &mut Command, pipe: impl AsFd) -> io::Result<OwnedFd> {
    let inheritable = dup(pipe)?;
    helper.arg(inheritable.as_raw_fd().to_string());
    Ok(inheritable)
}

/// Opens a pipe that was passed, so that the next program does not inherit it.
pub(super) fn take(pipe: RawFd, for_writing: bool) -> io::Result<File> {
    let file =
        File::options().read(!for_writing).write(for_writing).open(format!("/dev/fd/{pipe}"))?;
    close(pipe)?;
    Ok(file)
}

/// The same in every process, and it counts the time for which the host is suspended.
pub(super) fn now() -> Duration {
    #[cfg(target_os = "linux")]
    let clock = ClockId::CLOCK_BOOTTIME;
    #[cfg(not(target_os = "linux"))]
    let clock = ClockId::CLOCK_MONOTONIC;
    clock_gettime(clock).map_or(Duration::MAX, Duration::from)
}

/// What `lockctl` is told of the command.
#[derive(Clone, Copy)]
pub(super) enum Report {
    /// It has this process id, and waits to be continued.
    Ready(i32),
    /// Its program could not be run.
    Unstarted,
    Stopped(i32),
    Exited(i32),
    Killed(i32),
}

impl Report {
    /// If `lockctl` has gone, nobody needs to know.
    pub(super) fn send(self, mut pipe: &File) {
        let line = match self {
            Self::Ready(pid) => format!("ready {pid}\n"),
            Self::Unstarted => "unstarted 0\n".to_owned(),
            Self::Stopped(signal) => format!("stopped {signal}\n"),
            Self::Exited(code) => format!("exited {code}\n"),
            Self::Killed(signal) => format!("killed {signal}\n"),
        };
        let _ = pipe.write_all(line.as_bytes());
    }

    pub(super) fn parse(line: &str) -> Option<Self> {
        let (word, number) = line.split_once(' ')?;
        let number = number.parse().ok()?;
        match word {
            "ready" => Some(Self::Ready(number)),
            "unstarted" => Some(Self::Unstarted),
            "stopped" => Some(Self::Stopped(number)),
            "exited" => Some(Self::Exited(number)),
            "killed" => Some(Self::Killed(number)),
            _ => None,
        }
    }
}
