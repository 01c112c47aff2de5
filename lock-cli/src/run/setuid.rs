//! Refuses a command that `lockctl` could not end, since it runs as another user.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use nix::unistd::{AccessFlags, Uid, access};

use super::signals::status_mask;
use crate::failure::Failure;

/// These run the program that follows their own options.
const WRAPPERS: [&str; 9] =
    ["env", "exec", "command", "nice", "ionice", "nohup", "setsid", "time", "timeout"];
/// These leave the caller the right to signal them.
const HARMLESS: [&str; 7] =
    ["ping", "ping6", "fusermount", "fusermount3", "mount", "umount", "crontab"];
const SETUID: u32 = 0o4000;
const CAP_KILL: u64 = 1 << 5;

/// Looks at the program of `command`, or at that of each command in its script.
pub(super) fn check(command: &[OsString], script: Option<&OsStr>) -> Result<(), Failure> {
    let programs: Vec<PathBuf> = match script {
        Some(script) => {
            let commands = script.as_bytes().split(|byte| b";&|(\n".contains(byte));
            commands
                .filter_map(|words| {
                    program_of(words.split(u8::is_ascii_whitespace).map(OsStr::from_bytes))
                })
                .collect()
        }
        None => Vec::from_iter(program_of(command.iter().map(OsString::as_os_str))),
    };
    let changes_user = |program: &&PathBuf| {
        let is_setuid = |file: fs::Metadata| {
            file.mode() & SETUID != 0 && file.uid() != Uid::effective().as_raw()
        };
        fs::metadata(program).is_ok_and(is_setuid) && !is_one_of(program, &HARMLESS)
    };
    let may_signal_anyone = status_mask("self", "CapEff:") & CAP_KILL != 0;
    match programs.iter().find(changes_user) {
        Some(program) if !may_signal_anyone => Err(Failure::usage(&format!(
            "{program:?} runs as another user, so lockctl could not end it if the lock were lost; run \
             lockctl as that user, as in `sudo --preserve-env=LOCK_URL lockctl run ...`"
        ))),
        _ => Ok(()),
    }
}

/// The first word that names a program, behind any assignments, and any wrappers with their options.
fn program_of<'a>(words: impl Iterator<Item = &'a OsStr>) -> Option<PathBuf> {
    let mut is_wrapped = false;
    for word in words.filter(|word| !word.is_empty() && !word.as_bytes().contains(&b'=')) {
        if is_one_of(Path::new(word), &WRAPPERS) {
            is_wrapped = true;
        } else if !is_wrapped || find(word).is_some() {
            return find(word);
        }
    }
    None
}

fn is_one_of(program: &Path, names: &[&str]) -> bool {
    program.file_name().is_some_and(|name| names.iter().any(|other| name == *other))
}

/// The file that `exec` would run.
fn find(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let folders = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let mut candidates = env::split_paths(&folders).map(|folder| folder.join(program));
    candidates.find(|file| file.is_file() && access(file, AccessFlags::X_OK).is_ok())
}
