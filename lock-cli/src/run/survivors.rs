//! Finds out whether a group that was sent KILL is gone. That the signal was accepted proves
//! nothing: it is enough for it to reach one process, while another runs as root under `sudo`.

use std::{
    fmt, fs, thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    sys::{
        signal::{kill, killpg},
        wait::{WaitPidFlag, waitpid},
    },
    unistd::Pid,
};

/// How long a killed process may take to go.
const WAIT_LIMIT: Duration = Duration::from_secs(1);

/// What is left of a process group.
pub(super) struct Survivors {
    group: Pid,
    /// Empty where the system does not tell.
    processes: Vec<Pid>,
    /// Signals to them are refused.
    protected: bool,
}

impl Survivors {
    /// Blocks until `group` is gone, or else for a second.
    pub(super) fn after_kill(group: Pid) -> Option<Self> {
        let start = Instant::now();
        loop {
            let _ = waitpid(group, Some(WaitPidFlag::WNOHANG));
            let survivors = Self::of(group)?;
            if start.elapsed() >= WAIT_LIMIT {
                return Some(survivors);
            }
            thread::sleep((start.elapsed() / 4).max(Duration::from_millis(1)));
        }
    }

    fn of(group: Pid) -> Option<Self> {
        if killpg(group, None) == Err(Errno::ESRCH) {
            return None;
        }
        let members = members(group);
        if members.is_empty() {
            // They are hidden from us, unless they have gone just now.
            let probe = killpg(group, None);
            let protected = probe == Err(Errno::EPERM);
            return (probe != Err(Errno::ESRCH)).then(|| Self {
                group,
                processes: Vec::new(),
                protected,
            });
        }
        let processes: Vec<Pid> =
            members.iter().filter(|member| member.running).map(|member| member.pid).collect();
        let protected = processes.iter().any(|&pid| kill(pid, None) == Err(Errno::EPERM));
        (!processes.is_empty()).then_some(Self { group, processes, protected })
    }
}

impl fmt::Display for Survivors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.processes[..] {
            [only] => write!(f, "process {only} is still running")?,
            _ => write!(f, "process group {} is still running", self.group)?,
        }
        if self.protected {
            write!(f, ", as lockctl may not signal it; run lockctl as the command's user")
        } else {
            write!(f, ", although it was sent KILL")
        }
    }
}

struct Member {
    pid: Pid,
    /// A process that has ended stays in its group until it is reaped.
    running: bool,
}

/// The processes of `group` that Linux shows us.
fn members(group: Pid) -> Vec<Member> {
    let member = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The program's name comes before these fields, and may contain anything.
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        let (state, its_group) = (fields.next()?, fields.nth(1)?);
        (its_group.parse() == Ok(group.as_raw())).then_some(Member { pid, running: state != "Z" })
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(member).collect()
}
