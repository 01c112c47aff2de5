//! The command and all that it has started, as Linux shows them. That a signal was accepted proves
//! nothing: it is enough for it to reach one process, while another runs as root under `sudo`.

use std::{
    collections::HashMap,
    fmt, fs, thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};

/// How long a killed process may take to go.
const WAIT_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct Tree {
    /// It adopts every orphan, so no process can leave its descendants.
    pub(super) supervisor: Pid,
    /// The command's process group.
    pub(super) group: Pid,
}

/// What is left after KILL.
pub(super) struct Survivors {
    /// Empty where the system does not tell.
    processes: Vec<Pid>,
    /// Signals to them are refused.
    protected: bool,
}

struct Process {
    pid: Pid,
    group: Pid,
    /// A process that has ended is listed until it is reaped.
    running: bool,
}

impl Tree {
    /// Sends `signal` to each process once.
    pub(super) fn signal(self, signal: Signal) {
        let outside = self.processes().into_iter().filter(|process| process.group != self.group);
        let _ = killpg(self.group, signal);
        for process in outside {
            let _ = kill(process.pid, signal);
        }
    }

    /// Sends KILL until all have gone, or else for a second. A listing can miss a process that is just
    /// forking, so `is_childless` must also say that the supervisor has no child left.
    pub(super) fn kill(self, is_childless: impl Fn() -> bool) -> Option<Survivors> {
        let start = Instant::now();
        loop {
            let _ = killpg(self.group, Signal::SIGKILL);
            let (mut processes, mut protected) =
                (Vec::new(), killpg(self.group, None) == Err(Errno::EPERM));
            // Also those that look ended: a process does once its first thread has.
            for Process { pid, running, .. } in self.processes() {
                protected |= kill(pid, Signal::SIGKILL) == Err(Errno::EPERM) && running;
                processes.extend(running.then_some(pid));
            }
            if processes.is_empty() && is_childless() {
                return None;
            }
            if start.elapsed() >= WAIT_LIMIT {
                return Some(Survivors { processes, protected });
            }
            thread::sleep((start.elapsed() / 4).max(Duration::from_millis(1)));
        }
    }

    /// The supervisor's descendants; and the group, in case the supervisor has been killed.
    fn processes(self) -> Vec<Process> {
        let mut by_parent = all_processes();
        let mut found = by_parent.remove(&self.supervisor).unwrap_or_default();
        let mut searched = 0;
        while let Some(parent) = found.get(searched) {
            found.extend(by_parent.remove(&parent.pid).unwrap_or_default());
            searched += 1;
        }
        found.extend(
            by_parent.into_values().flatten().filter(|process| process.group == self.group),
        );
        found
    }
}

impl fmt::Display for Survivors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.processes[..] {
            [] => write!(f, "some of it is still running")?,
            [only] => write!(f, "process {only} is still running")?,
            [first, ..] => write!(
                f,
                "process {first} is still running, and {} more",
                self.processes.len() - 1
            )?,
        }
        if self.protected {
            write!(f, ", as lockctl may not signal it; run lockctl as the command's user")
        } else {
            write!(f, ", although it was sent KILL")
        }
    }
}

/// By their parents. There are none if `/proc` has the numbers of another PID namespace.
fn all_processes() -> HashMap<Pid, Vec<Process>> {
    let read = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The program's name comes before these fields, and may contain anything.
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        let running = fields.next()? != "Z";
        let mut id = || fields.next()?.parse().ok().map(Pid::from_raw);
        Some((id()?, Process { pid, group: id()?, running }))
    };
    let mut by_parent = HashMap::<Pid, Vec<Process>>::new();
    if fs::read_link("/proc/self").is_ok_and(|own| own.as_os_str() == &*Pid::this().to_string()) {
        for (parent, process) in
            fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read)
        {
            by_parent.entry(parent).or_default().push(process);
        }
    }
    by_parent
}
