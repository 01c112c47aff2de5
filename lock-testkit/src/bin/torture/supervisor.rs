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
use lock_testkit::{Backend, Proxy, Servers, Site, support::Process};
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use crate::{
    Defect,
    check::{Report, check},
    history::{History, now},
    nemesis::Nemesis,
    worker::NAMES,
};

const WORKERS: usize = 4;
/// Each worker's steady delay, one way. Two have a round trip of 40 ms.
const LATENCIES: [Duration; WORKERS] =
    [Duration::ZERO, Duration::ZERO, Duration::from_millis(20), Duration::from_millis(20)];
/// How long faults go on between two calm spells.
const STORM: Duration = Duration::from_secs(45);
/// Recovery takes a few TTLs. What is stuck stays so, and so a slow machine can be given far longer.
const RECOVERY: Duration = Duration::from_secs(120);

/// When a run is over.
#[derive(Clone, Copy)]
pub(crate) enum Length {
    Time(Duration),
    Faults(usize),
}

/// A worker, and the links through which it reaches the servers.
pub(crate) struct Worker {
    index: usize,
    url: String,
    defect: Option<Defect>,
    history: Arc<Mutex<History>>,
    pub(crate) proxies: Vec<Proxy>,
    process: Option<(Process, thread::JoinHandle<()>)>,
}

impl Worker {
    /// Ends its faults, and starts it with `seed` if it does not run.
    pub(crate) fn heal(&mut self, seed: u64) {
        for proxy in &self.proxies {
            proxy.heal();
            proxy.delay(LATENCIES[self.index]);
        }
        if self.process.is_some() {
            self.signal(Signal::SIGCONT);
        } else {
            self.start(seed);
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if let Some((process, _)) = &self.process {
            process.signal(signal);
        }
    }

    fn start(&mut self, seed: u64) {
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
    servers: &Servers,
    settings: &str,
    seed: u64,
    length: Length,
    defect: Option<Defect>,
) -> Report {
    let history = Arc::<Mutex<History>>::default();
    let worker = |index| {
        let (url, proxies) = servers.proxied();
        let url = Site::at(&url).url(settings);
        Worker { index, url, defect, history: history.clone(), proxies, process: None }
    };
    let mut nemesis = Nemesis::new(servers, (0..WORKERS).map(worker).collect(), &history, seed);
    // Until then, faults would find no holder.
    let mut stuck = !within_recovery(|| !history.lock().holds.is_empty());
    if stuck {
        history.lock().failures.push(("stuck", format!("no first grant{}", views(servers))));
    }
    let start = now();
    let caught = || {
        defect.is_some_and(|defect| {
            check(&history.lock()).violations.iter().any(|(kind, _)| *kind == defect.symptom())
        })
    };
    let is_over = || match length {
        Length::Time(duration) => now() - start >= duration,
        Length::Faults(faults) => history.lock().faults.len() >= faults,
    };
    while !stuck && !is_over() && !caught() {
        let calm = now() + STORM;
        while now() < calm && !is_over() && !caught() {
            nemesis.strike();
        }
        nemesis.heal_all();
        stuck = !caught() && !expect_progress(&history, servers);
    }
    nemesis.workers.iter_mut().for_each(Worker::kill);
    if !caught() {
        expect_no_residue(&history, servers);
    }
    println!("ran for {:.0?}", now() - start);
    check(&history.lock())
}

/// With every worker dead, every name must fall out of use.
fn expect_no_residue(history: &Mutex<History>, servers: &Servers) {
    let mut names = Ok(Vec::new());
    let emptied = within_recovery(|| {
        names = lock_any::blocking::connect(&Site::at(&servers.url()).url(&crate::settings()))
            .and_then(|client| client.list(""));
        names.as_ref().is_ok_and(Vec::is_empty)
    });
    if !emptied {
        history.lock().failures.push(("stuck", format!("{names:?} outlive their clients")));
    }
}

/// With everything healed, every worker must get every name again. Returns whether they did.
fn expect_progress(history: &Mutex<History>, servers: &Servers) -> bool {
    let start = now();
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
    println!("{start:.3?}: calm, for {:.2?}", now() - start);
    paid
}

/// What each member says of each name, since members that disagree are the server's fault.
fn views(servers: &Servers) -> String {
    let view = |address: String| {
        let url = match servers.backend() {
            // Only the master's view counts, and a client finds that by itself.
            Backend::RedisSentinel => servers.url(),
            backend if backend.is_store() => servers.url(),
            backend => format!("{}://{address}", backend.scheme()),
        };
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
        thread::sleep(Duration::from_millis(200));
    }
    true
}
