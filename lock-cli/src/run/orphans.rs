//! As a container's first process, `lockctl` inherits every process whose parent has ended.

use nix::unistd::Pid;

/// Reaps the children that have ended, except for `own`, which others wait for.
#[cfg(target_os = "linux")]
pub(super) fn reap(own: &[Option<Pid>]) {
    use std::fs;

    use nix::sys::{
        prctl::get_child_subreaper,
        wait::{WaitPidFlag, waitpid},
    };

    if std::process::id() != 1 && get_child_subreaper() != Ok(true) {
        return;
    }
    // Each is asked by its id, so that none can stand in the way of the others.
    for task in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        let children = fs::read_to_string(task.path().join("children")).unwrap_or_default();
        for child in children.split_whitespace().filter_map(|id| id.parse().ok()) {
            let child = Pid::from_raw(child);
            if !own.contains(&Some(child)) {
                // After a real-time signal nix returns an error, but the child is reaped.
                let _ = waitpid(child, Some(WaitPidFlag::WNOHANG));
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn reap(_own: &[Option<Pid>]) {}
