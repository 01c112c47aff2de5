//! A process that takes locks of every kind, and tells its supervisor what its guards say.

use std::{
    io::{self, Write},
    net::TcpStream,
    process,
    sync::Arc,
    thread,
    time::Duration,
};

use fastrand::Rng;
use lock_any::{Client, DistributedLock, ErrorKind, Fairness, Guard, Mode, Request, connect};
use parking_lot::Mutex;
use tokio::{
    runtime::Runtime,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{Defect, TTL, bystander, history::now};

/// Held for about a TTL at a time, so that faults find a holder. A Cluster has one on each master.
pub(crate) const SLOW: [&str; 3] = ["slow-1", "slow-2", "slow-4"];
/// Held briefly.
const QUICK: [&str; 3] = ["exclusive", "mixed-1", "mixed-2"];
pub(crate) const NAMES: [&str; 6] = [SLOW[0], SLOW[1], SLOW[2], QUICK[0], QUICK[1], QUICK[2]];
/// One for each slow name, and the rest for the quick ones.
pub(crate) const TASKS: u64 = 10;

pub(crate) fn run(url: &str, seed: u64, defect: Option<Defect>) -> ! {
    let parent = nix::unistd::getppid();
    thread::spawn(move || {
        while nix::unistd::getppid() == parent {
            thread::sleep(TTL / 4);
        }
        process::exit(1);
    });
    Runtime::new().unwrap().block_on(async {
        let client = loop {
            match connect(url).await {
                Ok(client) => break client,
                Err(_) => sleep(TTL / 10).await,
            }
        };
        let worker = Arc::new(Worker {
            client,
            url: url.to_owned(),
            defect,
            previous_token: Mutex::new(None),
        });
        let mut tasks = JoinSet::new();
        for task in 0..TASKS {
            tasks.spawn(
                worker
                    .clone()
                    .work(task, Rng::with_seed(seed.wrapping_mul(TASKS).wrapping_add(task))),
            );
        }
        tasks.spawn(bystander::run(worker));
        tasks.join_all().await;
    });
    process::exit(1)
}

/// One write, so that a kill cannot leave half a line.
pub(crate) fn tell(line: String) {
    io::stdout().write_all((line + "\n").as_bytes()).unwrap();
}

fn ask(line: String) -> Option<u64> {
    let (mut stdin, mut answer) = (io::stdin().lock(), String::new());
    tell(line);
    io::BufRead::read_line(&mut stdin, &mut answer).unwrap();
    answer.trim().parse().ok()
}

pub(crate) struct Worker {
    client: Client,
    url: String,
    defect: Option<Defect>,
    previous_token: Mutex<Option<u64>>,
}

impl Worker {
    async fn work(self: Arc<Self>, task: u64, mut random: Rng) {
        loop {
            let Plan { request, max_hold, cancel_after, hold } = plan(task, &mut random);
            if let Ok(Some(guard)) = timeout(cancel_after, self.acquire(request, max_hold)).await {
                self.hold(task, hold, guard, random.bool()).await;
            }
            // Spurts and rests, for contention at a modest average load.
            let longest_pause =
                if task >= SLOW.len() as u64 && random.u8(..4) == 0 { 4000 } else { 30 };
            sleep(Duration::from_millis(random.u64(..longest_pause))).await;
        }
    }

    /// Reports an error that the contract does not allow for.
    pub(crate) async fn acquire(
        &self,
        request: Request,
        max_hold: Option<Duration>,
    ) -> Option<Guard> {
        let request = match max_hold {
            Some(max_hold) => request.with_max_hold(max_hold),
            None => request,
        };
        let error = match self.client.acquire(request).await {
            Ok(guard) => return Some(guard),
            Err(error) => error,
        };
        match error.kind() {
            ErrorKind::Busy | ErrorKind::Unavailable => {}
            ErrorKind::Unsupported if error.to_string().contains("keeps evicting") => {}
            // The hold ran out before the request returned.
            ErrorKind::Lost if max_hold.is_some() => {}
            _ => tell(error.to_string()),
        }
        None
    }

    pub(crate) async fn hold(&self, task: u64, length: Duration, guard: Guard, awaited: bool) {
        let (name, mut token) = (guard.name().to_owned(), u64::from(guard.token()));
        if self.defect == Some(Defect::ReusedTokens) && name == SLOW[0] {
            token = *self.previous_token.lock().get_or_insert(token);
        }
        let limit = match guard.mode() {
            Mode::Exclusive => 1,
            Mode::Permit { limit } => limit,
            _ => u32::MAX,
        };
        let granted = now();
        if !guard.is_held() {
            return;
        }
        tell(format!("granted {task} {name} {limit} {token} {}", granted.as_nanos()));
        let value = (limit == 1).then(|| ask(format!("read {name} {token}"))).flatten();
        if !self.stay(task, &guard, granted + length).await {
            tell("lost".to_owned());
        }
        // Written even after a loss, as a holder that was paused would. The token must stop it.
        if let Some(value) = value {
            tell(format!("write {name} {token} {}", value + 1));
        }
        if self.defect == Some(Defect::NoOwnerCheck) && !guard.is_held() {
            let address = self.url.trim_start_matches("redis://").split('?').next().unwrap();
            let delete = |mut redis: TcpStream| write!(redis, "DEL locks:{name}\r\n");
            let _ = TcpStream::connect(address).and_then(delete);
        }
        if awaited {
            let _ = guard.release().await;
        }
    }

    /// Returns false if the guard is lost. While renewals fail it stays on, to see the loss.
    async fn stay(&self, task: u64, guard: &Guard, until: Duration) -> bool {
        let lateness = if self.defect == Some(Defect::LateLoss) { TTL } else { Duration::ZERO };
        let mut last_held = now();
        loop {
            let at = now();
            if guard.is_held() {
                last_held = at;
            } else if at >= last_held + lateness {
                return false;
            }
            tell(format!("held {task} {}", at.as_nanos()));
            if at >= until && guard.valid_for() > TTL * 2 / 5 {
                return true;
            }
            sleep(
                until.saturating_sub(at).clamp(Duration::from_millis(1), Duration::from_millis(10)),
            )
            .await;
        }
    }
}

struct Plan {
    request: Request,
    max_hold: Option<Duration>,
    /// When to drop the request's future.
    cancel_after: Duration,
    /// How long to keep the guard.
    hold: Duration,
}

fn plan(task: u64, random: &mut Rng) -> Plan {
    let fairness = if random.bool() { Fairness::Fair } else { Fairness::Unfair };
    let plain = |request, hold| Plan { request, max_hold: None, cancel_after: Duration::MAX, hold };
    if let Some(&name) = SLOW.get(task as usize) {
        return plain(Request::new(name).with_fairness(fairness), TTL.mul_f64(random.f64() * 1.5));
    }
    let name = QUICK[random.usize(..QUICK.len())];
    let modes = [
        Mode::Exclusive,
        Mode::Exclusive,
        Mode::Shared,
        Mode::Permit { limit: 2 },
        Mode::Permit { limit: 3 },
    ];
    let mode = if name == QUICK[0] { Mode::Exclusive } else { modes[random.usize(..modes.len())] };
    let request = Request::new(name).with_mode(mode).with_fairness(fairness);
    let (moment, hold) =
        (Duration::from_millis(random.u64(..100)), Duration::from_millis(random.u64(..6)));
    match random.u8(..12) {
        0 => plain(request.with_timeout(Duration::ZERO), hold),
        1 => plain(request.with_timeout(moment), hold),
        2 => Plan { cancel_after: moment, ..plain(request, hold) },
        3 => Plan { max_hold: Some(Duration::from_millis(3)), ..plain(request, hold) },
        _ => plain(request, hold),
    }
}
