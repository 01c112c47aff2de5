//! Random requests on links that delay, lose and fail. The seed decides everything, also the number
//! of clients and names, the drift and the rate of each fault. In the end the faults are healed, and
//! every client must get every lock.

use std::{collections::BTreeSet, env, ops::Range, panic, sync::Arc, thread, time::Duration};

use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    Client, Kind, TTL, World,
    checker::Checker,
    ms,
    network::{Events, Link, Log, OUTAGES},
    players::{Game, LONGEST_HOLD},
    store::Defect,
    world::simulate,
};
use crate::api::{DistributedLockExt, LockAdmin};

const PLAYERS_PER_CLIENT: u32 = 4;
const MAX_CLIENTS: u32 = 4;
const MAX_LATENCY: u64 = 40;
/// The time for late writes to land, and for a store's sweep to come round and remove what they made.
const CLEANUP: Duration = Duration::from_secs(200);

/// A client, and the tasks that use it.
struct Process {
    client: Client,
    link: Link,
    players: JoinSet<()>,
}

/// The clocks differ in rate by up to a tenth, as the contract allows.
fn world(kind: Kind, seed: u64) -> World {
    let mut world = World::with_seed(kind, seed);
    world.set_clock_rate([1.0, 1.1, 0.9 + 0.2 * fastrand::f64()][fastrand::usize(..3)]);
    world
}

fn queue_world(seed: u64) -> World {
    world(Kind::Queues { proof_lag: (seed % 3) as usize }, seed)
}

fn store_world(seed: u64) -> World {
    let tick = if seed % 4 < 2 { ms(1) } else { ms(1000) };
    world(Kind::Store { versions_rise: seed.is_multiple_of(2), tick }, seed)
}

async fn run(world: &World) {
    let new_name = |name: &&str| ((*name).to_owned(), Mutex::new(Checker::new(world.log.clone())));
    let game = Arc::new(Game {
        names: ["a", "b", "c"][..fastrand::usize(1..=3)].iter().map(new_name).collect(),
        ends: Instant::now() + TTL * fastrand::u32(4..16),
        // After a keep is written to a store, its queue is read, and perhaps the sessions in it.
        keep_lead: ms(MAX_LATENCY * if world.is_store() { 9 } else { 1 }),
        clock_rate: world.clock_rate,
        log: world.log.clone(),
    });
    let mut processes = Vec::new();
    for _ in 0..fastrand::u32(3..=MAX_CLIENTS) {
        processes.push(start_process(world, &game).await);
    }
    let _crashed = cause_faults(&game, &mut processes).await;
    for process in &processes {
        process.link.heal();
    }
    require_progress(&game, &mut processes).await;
    require_no_residue(world, &processes).await;
}

async fn start_process(world: &World, game: &Arc<Game>) -> Process {
    let ((client, link), mut players) = (world.connect().await, JoinSet::new());
    let mut conditions = link.conditions();
    conditions.latency = 0..fastrand::u64(2..MAX_LATENCY);
    conditions.losses = fastrand::u8(..10);
    conditions.timeout = TTL / fastrand::u32(8..=20);
    conditions.delivers_late = true;
    drop(conditions);
    for _ in 0..PLAYERS_PER_CLIENT {
        players.spawn(game.clone().play(client.clone()));
    }
    if fastrand::u8(..4) == 0 {
        players.spawn(game.clone().operate(client.clone(), TTL * fastrand::u32(1..4)));
    }
    Process { client, link, players }
}

/// Breaks links until the game ends. Returns the process that has crashed, if one has.
async fn cause_faults(game: &Game, processes: &mut Vec<Process>) -> Option<Client> {
    let (longest_pause, mut crashed) = (TTL.mul_f64(0.5 + 3.0 * fastrand::f64()), None);
    loop {
        sleep(longest_pause.mul_f64(fastrand::f64())).await;
        if Instant::now() >= game.ends {
            return crashed;
        }
        let victim = fastrand::usize(..processes.len());
        if crashed.is_none() && fastrand::u8(..16) == 0 {
            let Process { client, link, mut players } = processes.remove(victim);
            link.cut();
            // It goes on trying to connect, which a process that has crashed does not.
            link.conditions().delivers_late = false;
            players.abort_all();
            join(&mut players).await;
            game.log.reach("crash");
            crashed = Some(client);
        } else {
            let outage = OUTAGES[fastrand::usize(..OUTAGES.len())];
            processes[victim].link.fail_for(outage, TTL.mul_f64(2.0 * fastrand::f64()));
        }
    }
}

/// Waits for the players, and passes on what the checker has found.
async fn join(players: &mut JoinSet<()>) {
    while let Some(outcome) = players.join_next().await {
        if let Err(Ok(finding)) = outcome.map_err(|error| error.try_into_panic()) {
            panic::resume_unwind(finding);
        }
    }
}

async fn require_progress(game: &Game, processes: &mut [Process]) {
    // Each player has one request left at most.
    let drain = LONGEST_HOLD * MAX_CLIENTS * PLAYERS_PER_CLIENT + CLEANUP;
    for Process { players, .. } in processes.iter_mut() {
        timeout(drain, join(players)).await.expect("a request is stuck after healing");
    }
    for Process { client, .. } in processes {
        for (name, checker) in &game.names {
            let guard = client.lock_timeout(name, LONGEST_HOLD + CLEANUP).await;
            let guard = checker.lock().granted(guard.expect("a name is stuck after healing"), None);
            let guard = checker.lock().finished(guard);
            guard.release().await.unwrap();
        }
    }
}

async fn require_no_residue(world: &World, processes: &[Process]) {
    sleep(CLEANUP).await;
    for process in processes {
        world.assert_nothing_is_left(&process.client).await;
    }
    for process in processes {
        process.client.close().await.unwrap();
    }
    if world.is_store() {
        assert_eq!(world.store().keys(), [""; 0]);
    }
}

/// Prints the trace of a run that fails.
struct PrintOnPanic(Log);

impl Drop for PrintOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            println!("{}", self.0.take().trace);
        }
    }
}

fn run_seed(new_world: impl Fn(u64) -> World, seed: u64) -> Events {
    println!("seed {seed}");
    simulate(async {
        let world = new_world(seed);
        let _trace = env::var_os("LOCK_TEST_SEED").map(|_| PrintOnPanic(world.log.clone()));
        run(&world).await;
        world.log.take()
    })
}

fn number_in(variable: &str) -> Option<u64> {
    env::var(variable).ok().map(|number| number.parse().expect(variable))
}

/// Runs many seeds, which together must reach each of `cases`; or the one in `LOCK_TEST_SEED`.
fn explore(new_world: fn(u64) -> World, cases: &[&str]) {
    if let Some(seed) = number_in("LOCK_TEST_SEED") {
        return println!("{}", run_seed(new_world, seed).trace);
    }
    let seeds = 0..number_in("LOCK_TEST_SEEDS").unwrap_or(150);
    let reached: BTreeSet<_> = seeds.flat_map(|seed| run_seed(new_world, seed).reached).collect();
    for case in COMMON_CASES.iter().chain(cases) {
        assert!(reached.contains(case), "no run has reached this case: {case}");
    }
}

const COMMON_CASES: [&str; 9] = [
    "exclusive",
    "unfair",
    "shared",
    "permit",
    "keep longer than the TTL",
    "extended keep",
    "evicted holder",
    "lost guard",
    "crash",
];

#[test]
fn random_runs_keep_the_contract_on_a_server_with_queues() {
    explore(queue_world, &["expired session", "late join"]);
}

#[test]
fn random_runs_keep_the_contract_on_a_store() {
    explore(store_world, &["call for help", "late create", "late swap"]);
}

#[test]
fn random_runs_keep_the_contract_on_a_store_with_edits_and_signals() {
    explore(|seed| world(Kind::Database, seed), &["late append", "late edit"]);
}

#[test]
fn run_replays_exactly_from_its_seed() {
    for new_world in [queue_world, store_world] {
        let mut traces = BTreeSet::new();
        for seed in 0..12 {
            // A thread of its own has other addresses, hash keys and random state in Tokio.
            let trace = || thread::spawn(move || run_seed(new_world, seed).trace).join().unwrap();
            let (first, second) = (trace(), trace());
            let difference = first.lines().zip(second.lines()).find(|(one, other)| one != other);
            assert!(first == second, "seed {seed} differs at {difference:?}");
            assert!(traces.insert(first), "seed {seed} repeats an earlier one");
        }
    }
}

const SEEDS_TO_CATCH_A_DEFECT: Range<u64> = 0..50;

fn run_on_broken_store(defect: Defect) {
    let new_world = |seed| {
        let world = world(Kind::STORE, seed);
        world.store().defect = Some(defect);
        world
    };
    for seed in SEEDS_TO_CATCH_A_DEFECT {
        run_seed(new_world, seed);
    }
}

#[test]
#[should_panic(expected = "two holders")]
fn store_that_deletes_any_version_is_caught() {
    run_on_broken_store(Defect::DeleteIgnoresVersion);
}

#[test]
#[should_panic(expected = "a token fell")]
fn store_that_reuses_versions_is_caught() {
    run_on_broken_store(Defect::VersionsRestartAfterDelete);
}

#[test]
#[should_panic(expected = "two holders")]
fn drift_of_more_than_a_tenth_is_caught() {
    let new_world = |seed| {
        let mut world = World::with_seed(Kind::QUEUES, seed);
        world.set_clock_rate(1.15);
        world
    };
    for seed in SEEDS_TO_CATCH_A_DEFECT {
        run_seed(new_world, seed);
    }
}
