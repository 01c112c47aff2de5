use std::{env, io, os::unix::process::CommandExt, process::Command};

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
