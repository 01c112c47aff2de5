//! `lockctl` as a process, on real servers.

mod commands;
mod endings;
mod hosts;
mod jobs;
mod manual;
mod messages;
mod psql;
mod read_only;
mod released;
mod safety;
mod terminal;
mod usage;

use std::{
    ffi::OsString,
    fs,
    os::unix::{ffi::OsStringExt, fs::symlink},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use lock_any::{DistributedLock, DistributedLockExt};
use lock_testkit::{
    Backend, Kit, Site, eventually, shows, soon,
    support::{Port, Process, Signal, output_of, with_defaults},
};
use nix::{
    sys::signal::kill,
    time::{ClockId, clock_gettime},
    unistd::Pid,
};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

const LOCKCTL: &str = env!("CARGO_BIN_EXE_lockctl");
/// Ignores TERM, as does its child, and prints both their process ids.
const STUBBORN: &str = "trap '' TERM; sleep 600 & echo pids $$ $!; wait";

fn kit(backend: Backend) -> Kit {
    Kit::new(Site::shared(backend), |url| async move { lock_any::connect(&url).await })
}

/// `words` are split at spaces; a script, if any, is run by `sh` under the lock.
fn lockctl(url: &str, words: &str, script: &str) -> Command {
    let mut command = Command::new(LOCKCTL);
    command.env("LOCK_URL", url).args(words.split(' '));
    if !script.is_empty() {
        command.args(["--", "sh", "-c", script]);
    }
    command
}

/// The exit code, and all that was printed.
fn outcome(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
    )
}

async fn exit_code(process: &mut Process) -> i32 {
    eventually("lockctl ends", async || process.exit_code().is_some()).await;
    process.exit_code().unwrap()
}

fn are_dead(pids: &str) -> bool {
    pids.split(' ').all(|pid| {
        !fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
    })
}

fn send(pid: &str, signal: Signal) {
    kill(Pid::from_raw(pid.parse().unwrap()), signal).unwrap();
}

/// Stops `lockctl`, so that it finds all that is sent meanwhile at once.
async fn stop(pid: &str) {
    send(pid, Signal::SIGSTOP);
    eventually("lockctl is stopped", async || {
        fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ")
    })
    .await;
}
