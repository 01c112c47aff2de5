//! The one harness: any contender, in any workload, on any stage, under criterion.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};
use futures_util::future::join_all;
use hdrhistogram::Histogram;
use nix::time::{ClockId, clock_gettime};
use tokio::runtime::Runtime;

use crate::{
    contenders::{Contender, Locker},
    report::Row,
    stage::{Running, Stage},
    workload::{Round, Shape, Workload},
};

pub(crate) struct Harness {
    criterion: Criterion,
    runtime: Runtime,
    cells: Vec<Cell>,
    started: Instant,
}

/// Everything measured for one contender, workload and stage.
struct Cell {
    row: Row,
    /// Per round: its time, its grants, and the stock that was left.
    rounds: Vec<(Duration, u64, u64)>,
    grants_by_task: Vec<u64>,
    waits: Histogram<u64>,
    cpu: Duration,
    requests: Option<u64>,
    refused: u64,
    arrivals: Duration,
}

/// The tasks' lockers, kept from round to round.
struct Team {
    name: String,
    lockers: Vec<Box<dyn Locker>>,
}

impl Team {
    async fn connect(at: &Running, workload: Workload, contender: Contender) -> Self {
        let mut lockers = Vec::new();
        for _ in 0..workload.clients {
            let client = contender.connect(at).await;
            lockers.extend(join_all((0..workload.tasks).map(|_| client.locker())).await);
        }
        // One cycle per client makes its connection and the name's parent, outside the timing.
        let name = format!("lock-{:08x}", fastrand::u32(..));
        for locker in lockers.iter_mut().step_by(workload.tasks) {
            if locker.arrive().await {
                locker.lock(&name).await;
                locker.unlock().await;
            }
        }
        Self { name, lockers }
    }
}

impl Harness {
    pub(crate) fn new() -> Self {
        // With a significance that is never reached, quick mode runs until the time is up.
        let criterion =
            Criterion::default().significance_level(1e-9).nresamples(2000).without_plots();
        let criterion =
            criterion.measurement_time(Duration::from_millis(600)).configure_from_args();
        Self {
            criterion,
            runtime: Runtime::new().unwrap(),
            cells: Vec::new(),
            started: Instant::now(),
        }
    }

    /// Criterion is told the time per grant. The contenders in `warm_up` exercise a server that has just started.
    pub(crate) fn measure(
        &mut self,
        group: &'static str,
        pass: usize,
        stage: &Stage,
        workload: Workload,
        contender: Contender,
        warm_up: &[Contender],
    ) {
        let row = Row::new(group, &stage.label, workload, contender);
        let index =
            self.cells.iter().position(|cell| cell.row.is_same_cell(&row)).unwrap_or_else(|| {
                self.cells.push(Cell::new(row));
                self.cells.len() - 1
            });
        let (runtime, cell, started, mut team) =
            (&self.runtime, &mut self.cells[index], self.started, None);
        let mut group =
            self.criterion.benchmark_group(format!("{group}/{}/{}", stage.label, workload.label));
        let id = contender.label() + &"'".repeat(pass);
        group.sampling_mode(SamplingMode::Flat).bench_function(id, |bencher| {
            let at = stage.running(|at| runtime.block_on(warm(at, warm_up)));
            let team = team.get_or_insert_with(|| {
                eprint!("[{:>3} s] ", started.elapsed().as_secs());
                runtime.block_on(Team::connect(at, workload, contender))
            });
            let mut round = || runtime.block_on(cell.round(at, workload, contender, team));
            bencher.iter_custom(|rounds| (0..rounds).map(|_| round()).sum());
        });
        let _in_the_runtime = runtime.enter();
        drop(team);
    }

    pub(crate) fn finish(self) -> Vec<Row> {
        self.cells.into_iter().filter(|cell| !cell.rounds.is_empty()).map(Cell::into_row).collect()
    }
}

/// A JVM needs some seconds of each kind of request before it runs at full speed.
async fn warm(at: &Running, contenders: &[Contender]) {
    for shape in [Shape::Apart, Shape::Hot(Duration::ZERO)].repeat(2) {
        for &contender in contenders {
            let workload = Workload { label: "", clients: 4, tasks: 4, shape };
            let mut team = Team::connect(at, workload, contender).await;
            workload.round(&team.name, &mut team.lockers, || ()).await;
        }
    }
}

impl Cell {
    fn new(row: Row) -> Self {
        let (rounds, grants_by_task, cpu, requests, refused, arrivals) = Default::default();
        Self {
            row,
            rounds,
            grants_by_task,
            waits: Histogram::new(3).unwrap(),
            cpu,
            requests,
            refused,
            arrivals,
        }
    }

    /// Returns the time per grant.
    async fn round(
        &mut self,
        at: &Running,
        workload: Workload,
        contender: Contender,
        team: &mut Team,
    ) -> Duration {
        let cpu = || Duration::from(clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).unwrap());
        let requests = || {
            at.servers()
                .filter(|servers| !servers.backend().is_store())
                .map(|servers| servers.requests() + servers.redis_calls(contender.plain_commands()))
        };
        let mut before = None;
        let meter = || match before.take() {
            None => before = Some((requests(), cpu())),
            Some((requests_before, cpu_before)) => {
                self.cpu += cpu() - cpu_before;
                self.requests = requests()
                    .zip(requests_before)
                    .map(|(now, before)| self.requests.unwrap_or(0) + now - before);
            }
        };
        let Round { time, tallies, stock } =
            workload.round(&team.name, &mut team.lockers, meter).await;
        self.grants_by_task.resize(tallies.len(), 0);
        for (tally, total) in tallies.iter().zip(&mut self.grants_by_task) {
            *total += tally.grants;
            self.refused += u64::from(tally.refused);
            self.arrivals += tally.arrival;
            tally.waits.iter().for_each(|wait| self.waits.record(wait.as_nanos() as u64).unwrap());
        }
        let grants: u64 = tallies.iter().map(|tally| tally.grants).sum();
        self.rounds.push((time, grants, stock));
        // Sessions that are closing, and releases that cannot be awaited, end before the next round.
        tokio::time::sleep(time.min(Duration::from_millis(100)) / 2).await;
        time.div_f64(grants.max(1) as f64)
    }

    fn into_row(mut self) -> Row {
        let rate = |(time, grants, _): &(Duration, u64, u64)| *grants as f64 / time.as_secs_f64();
        self.rounds.sort_by(|one, other| rate(one).total_cmp(&rate(other)));
        let (median, rounds) = (self.rounds[self.rounds.len() / 2], self.rounds.len() as f64);
        let (cycles, tasks) = (self.waits.len().max(1) as f64, self.grants_by_task.len() as f64);
        let sum = |power| {
            self.grants_by_task.iter().map(|grants| (*grants as f64).powi(power)).sum::<f64>()
        };
        let wait = |quantile| self.waits.value_at_quantile(quantile) as f64 / 1e6;
        Row {
            rounds: self.rounds.len(),
            grants_per_second: rate(&median),
            round_ms: median.0.as_secs_f64() * 1e3,
            final_stock: median.2.cast_signed(),
            p50_wait_ms: wait(0.5),
            p99_wait_ms: wait(0.99),
            longest_wait_ms: wait(1.0),
            fairness: sum(1).powi(2) / (tasks * sum(2)),
            cpu_ms_per_round: self.cpu.as_secs_f64() * 1e3 / rounds,
            cpu_us_per_grant: self.cpu.as_secs_f64() * 1e6 / cycles,
            requests_per_round: self.requests.map(|requests| requests as f64 / rounds),
            requests_per_grant: self.requests.map(|requests| requests as f64 / cycles),
            refused_per_round: self.refused as f64 / rounds,
            mean_arrival_ms: self.arrivals.as_secs_f64() * 1e3 / (rounds * tasks),
            ..self.row
        }
    }
}
