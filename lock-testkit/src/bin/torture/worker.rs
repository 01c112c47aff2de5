//! A process that takes locks of every kind, and tells its supervisor what its guards say.

use std::{
    io::{self, Write},
    process,
    sync::Arc,
    thread,
    time::Duration,
};

use fastrand::Rng;
use lock_any::{
    Client, DistributedLock, ErrorKind, Fairness, Guard, LockAdmin, Mode, Request, connect,
};
use parking_lot::Mutex;
use tokio::{
    runtime::Runtime,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{Defect, TTL, history::now};

/// Held for about a TTL at a time, so that faults find a holder. The others are held briefly.
pub(crate) const SLOW: &str = "slow";
pub(crate) const NAMES: [&str; 4] = [SLOW, "exclusive", "mixed-1", "mixed-2"];
const TASKS: u64 = 10;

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
        let worker = Arc::new(Worker { client, defect, previous_token: Mutex::new(None) });
        let mut tasks = JoinSet::new();
        for task in 0..TASKS {
            tasks.spawn(
                worker
                    .clone()
                    .work(task, Rng::with_seed(seed.wrapping_mul(TASKS).wrapping_add(task))),
            );
        }
        tasks.join_all().await;
    });
    process::exit(1)
}

/// One write, so that a kill cannot leave half a line.
fn tell(line: String) {
    io::stdout().write_all((line + "\n").as_bytes()).unwrap();
}

fn ask(line: String) -> Option<u64> {
    let (mut stdin, mut answer) = (io::stdin().lock(), String::new());
    tell(line);
    io::BufRead::read_line(&mut stdin, &mut answer).unwrap();
    answer.trim().parse().ok()
}

struct Worker {
    client: Client,
    defect: Option<Defect>,
    previous_token: Mutex<Option<u64>>,
}

impl Worker {
    async fn work(self: Arc<Self>, task: u64, mut random: Rng) {
        loop {
            let (request, patience, hold) = plan(task, &mut random);
            let asked = now();
            match timeout(patience, self.client.acquire(request)).await {
                Ok(Ok(guard)) => self.hold(task, asked, hold, guard, random.bool()).await,
                Ok(Err(error))
                    if !matches!(error.kind(), ErrorKind::Busy | ErrorKind::Unavailable) =>
                {
                    tell(format!("{error}"));
                }
                _ => {}
            }
            sleep(Duration::from_millis(random.u64(..30))).await;
        }
    }

    async fn hold(
        &self,
        task: u64,
        asked: Duration,
        length: Duration,
        guard: Guard,
        awaited: bool,
    ) {
        let (name, mut token) = (guard.name().to_owned(), u64::from(guard.token()));
        if self.defect == Some(Defect::ReusedTokens) && name == SLOW {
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
        tell(format!(
            "granted {task} {name} {limit} {token} {} {}",
            asked.as_nanos(),
            granted.as_nanos()
        ));
        let value = (limit == 1).then(|| ask(format!("read {name} {token}"))).flatten();
        if !self.stay(task, &guard, granted + length).await {
            tell("lost".to_owned());
        }
        // Written even after a loss, as a holder that was paused would. The token must stop it.
        if let Some(value) = value {
            tell(format!("write {name} {token} {}", value + 1));
        }
        if self.defect == Some(Defect::NoOwnerCheck) && !guard.is_held() {
            let status = self.client.inspect(&name).await.unwrap_or_default();
            for token in status.holders().iter().filter_map(|holder| holder.token()) {
                let _ = self.client.force_release(&name, token).await;
            }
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

/// A request, when to drop its future, and how long to hold the guard.
fn plan(task: u64, random: &mut Rng) -> (Request, Duration, Duration) {
    let fairness = if random.bool() { Fairness::Fair } else { Fairness::Unfair };
    if task == 0 {
        return (
            Request::new(SLOW).with_fairness(fairness),
            Duration::MAX,
            TTL.mul_f64(random.f64() * 1.5),
        );
    }
    let name = NAMES[random.usize(1..NAMES.len())];
    let modes = [
        Mode::Exclusive,
        Mode::Exclusive,
        Mode::Shared,
        Mode::Permit { limit: 2 },
        Mode::Permit { limit: 3 },
    ];
    let mode = if name == NAMES[1] { Mode::Exclusive } else { modes[random.usize(..modes.len())] };
    let request = Request::new(name).with_mode(mode).with_fairness(fairness);
    let (moment, hold) =
        (Duration::from_millis(random.u64(..100)), Duration::from_millis(random.u64(..6)));
    match random.u8(..12) {
        0 => (request.with_timeout(Duration::ZERO), Duration::MAX, hold),
        1 => (request.with_timeout(moment), Duration::MAX, hold),
        2 => (request, moment, hold),
        3 => (request.with_max_hold(Duration::from_millis(3)), Duration::MAX, hold),
        _ => (request, Duration::MAX, hold),
    }
}
