//! Starts the workers, records what they say, and checks in calm spells that nothing is stuck.

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    process::Command,
    sync::Arc,
    thread,
    time::Duration,
};

use clap::ValueEnum;
use lock_testkit::{Proxy, Servers, Site, support::Process};
use parking_lot::Mutex;

use crate::{
    Defect, TTL,
    check::{Report, check},
    history::{History, now},
    nemesis::Nemesis,
    worker::NAMES,
};

const WORKERS: usize = 4;
/// How long faults go on between two calm spells.
const STORM: Duration = Duration::from_secs(30);
/// Enough for an election, for dead sessions to expire, and for a round of slow holders.
const RECOVERY: Duration = TTL.saturating_mul(12);

/// A worker, and the links through which it reaches the servers.
pub(crate) struct Worker {
    index: usize,
    url: String,
    defect: Option<Defect>,
    history: Arc<Mutex<History>>,
    pub(crate) proxies: Vec<Proxy>,
    pub(crate) process: Option<(Process, thread::JoinHandle<()>)>,
}

impl Worker {
    pub(crate) fn start(&mut self, seed: u64) {
        let ((from_worker, stdout), (stdin, mut to_worker)) =
            (io::pipe().unwrap(), io::pipe().unwrap());
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--worker", &self.url, "--seed", &seed.to_string()])
            .stdin(stdin)
            .stdout(stdout);
        if let Some(defect) = self.defect.and_then(|defect| defect.to_possible_value()) {
            command.args(["--broken", defect.get_name()]);
        }
        let (index, history) = (self.index, self.history.clone());
        let listener = thread::spawn(move || {
            for line in BufReader::new(from_worker).lines().map_while(Result::ok) {
                if let Some(answer) = history.lock().hear(index, &line) {
                    let _ = writeln!(to_worker, "{answer}");
                }
            }
        });
        self.process = Some((Process::start(&mut command), listener));
    }

    pub(crate) fn kill(&mut self) {
        let Some((mut process, listener)) = self.process.take() else { return };
        if let Some(code) = process.exit_code() {
            self.history
                .lock()
                .failures
                .push(("crash", format!("worker {} exited with {code}", self.index)));
        }
        drop(process);
        listener.join().unwrap();
    }
}

pub(crate) fn run(
    servers: Servers,
    seed: u64,
    duration: Duration,
    defect: Option<Defect>,
) -> Report {
    let (site, history) = (Site::from(servers), Arc::<Mutex<History>>::default());
    let worker = |index| {
        let (far, proxies) = site.proxied();
        let url = far.url(&format!("ttl={}ms", TTL.as_millis()));
        Worker { index, url, defect, history: history.clone(), proxies, process: None }
    };
    let mut nemesis =
        Nemesis::new(site.servers(), (0..WORKERS).map(worker).collect(), &history, seed);
    let caught = || defect.is_some() && !check(&history.lock()).violations.is_empty();
    let end = now() + duration;
    while now() < end && !caught() {
        let calm = end.min(now() + STORM);
        while now() < calm && !caught() {
            nemesis.strike();
        }
        nemesis.heal_all();
        if !caught() {
            expect_progress(&history, site.servers());
        }
    }
    nemesis.workers.iter_mut().for_each(Worker::kill);
    let operator = lock_any::blocking::connect(&site.url("")).unwrap();
    if !caught() && !within_recovery(|| operator.list("").is_ok_and(|names| names.is_empty())) {
        history
            .lock()
            .failures
            .push(("stuck", format!("{:?} outlive their clients", operator.list(""))));
    }
    check(&history.lock())
}

/// With everything healed, every worker must get every name again.
fn expect_progress(history: &Mutex<History>, servers: &Servers) {
    let mut seen = history.lock().holds.len();
    let mut owed: Vec<_> =
        (0..WORKERS).flat_map(|worker| NAMES.map(|name| (worker, name))).collect();
    let paid = within_recovery(|| {
        let holds = &history.lock().holds;
        owed.retain(|owed| holds[seen..].iter().all(|hold| (hold.worker, &*hold.name) != *owed));
        seen = holds.len();
        owed.is_empty()
    });
    if !paid {
        let detail = format!("no grant after healing for {owed:?}{}", views(servers));

        history.lock().failures.push(("stuck", detail));
    }
}

/// What each member says of each name, since members that disagree are the server's fault.
fn views(servers: &Servers) -> String {
    let view = |address: String| {
        let url = format!("{}://{address}", servers.backend().scheme());
        let client = lock_any::blocking::connect(&url);
        let view = client.map(|client| NAMES.map(|name| client.inspect(name)));
        format!("\n    {address}: {view:?}")
    };
    servers.addresses().into_iter().map(view).collect()
}

fn within_recovery(mut condition: impl FnMut() -> bool) -> bool {
    let deadline = now() + RECOVERY;
    while !condition() {
        if now() > deadline {
            return false;
        }
        thread::sleep(Duration::from_millis(50));
    }
    true
}
