use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use parking_lot::Mutex;

use crate::wait::DEFAULT_DEADLINE;

pub(crate) const INSTALL: &str = "run scripts/test, or: apt-get install libzookeeper-java \
                                  libcurator-recipes-java default-jdk-headless redis-server \
                                  python3-redis etcd-server etcd-client postgresql pgbouncer \
                                  mariadb-server-core mariadb-client-core curl faketime";

/// A process that is killed when this is dropped, also by a panic.
#[derive(Debug)]
pub struct Process {
    child: Child,
    lines: Mutex<mpsc::Receiver<String>>,
}

impl Process {
    /// Starts `command` with the streams that it has been given.
    pub fn start(command: &mut Command) -> Self {
        let program = command.get_program().to_owned();
        let mut child =
            command.spawn().unwrap_or_else(|e| panic!("cannot run {program:?}: {e}; {INSTALL}"));
        let (sender, lines) = mpsc::channel();
        if let Some(stdout) = child.stdout.take() {
            let mut lines = BufReader::new(stdout).lines().map_while(Result::ok);
            thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        }
        Self { child, lines: Mutex::new(lines) }
    }

    /// Starts `command` for a conversation on its standard input and output.
    pub fn converse(command: &mut Command) -> Self {
        Self::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a line.
    pub fn say(&self, line: &str) {
        writeln!(self.child.stdin.as_ref().expect("no stdin"), "{line}")
            .expect("the process has ended");
    }

    /// Waits for a line that contains `word`, and returns what follows it.
    pub fn expect(&self, word: &str) -> String {
        loop {
            let line = self.lines.lock().recv_timeout(DEFAULT_DEADLINE);
            let line =
                line.unwrap_or_else(|error| panic!("the process did not say {word:?}: {error}"));
            if let Some((_, rest)) = line.split_once(word) {
                return rest.trim().to_owned();
            }
        }
    }

    /// Whether it says nothing for a third of a second.
    pub fn stays_silent(&self) -> bool {
        self.lines.lock().recv_timeout(Duration::from_millis(333))
            == Err(mpsc::RecvTimeoutError::Timeout)
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal)
            .expect("cannot signal the process");
    }

    /// Also to the processes that it has started, which is how PostgreSQL serves its connections.
    pub(crate) fn signal_with_children(&self, signal: Signal) {
        self.signal(signal);
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.id()));
        for child in children.unwrap_or_default().split_whitespace() {
            let _ = kill(Pid::from_raw(child.parse().unwrap()), signal);
        }
    }

    /// Sends it a signal that ends it, also if it is frozen, and waits until it has gone.
    pub(crate) fn end_with(mut self, signal: Signal) {
        if self.exit_code().is_none() {
            self.signal(signal);
            self.signal_with_children(Signal::SIGCONT);
        }
        self.child.wait().expect("cannot wait for the process");
    }

    /// Its exit code, if it has ended; 128 plus the signal if one killed it.
    pub fn exit_code(&mut self) -> Option<i32> {
        use std::os::unix::process::ExitStatusExt;
        let status = self.child.try_wait().expect("cannot wait for the process")?;
        status.code().or(status.signal().map(|signal| 128 + signal))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs `command` to its end, and returns what it printed. It must succeed.
pub fn output_of(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}; {INSTALL}"));
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} failed: {stdout}{stderr}");
    stdout.trim().to_owned()
}
