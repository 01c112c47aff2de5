//! The results, as JSON rows and as Markdown tables.

use serde::Serialize;

use crate::{
    contenders::{Contender, Role},
    workload::{IDLE, Workload},
};

/// Rates and times are those of the median round; waits, CPU and requests cover all rounds.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Row {
    pub(crate) group: &'static str,
    pub(crate) server: String,
    pub(crate) workload: &'static str,
    pub(crate) contender: String,
    pub(crate) role: Role,
    pub(crate) rounds: usize,
    pub(crate) grants_per_second: f64,
    pub(crate) round_ms: f64,
    pub(crate) final_stock: i64,
    pub(crate) p50_wait_ms: f64,
    pub(crate) p99_wait_ms: f64,
    pub(crate) longest_wait_ms: f64,
    /// Jain's index over the tasks' grants.
    pub(crate) fairness: f64,
    pub(crate) cpu_ms_per_round: f64,
    pub(crate) cpu_us_per_grant: f64,
    /// Unknown on a store, and on a user's own server.
    pub(crate) requests_per_round: Option<f64>,
    pub(crate) requests_per_grant: Option<f64>,
    pub(crate) refused_per_round: f64,
    /// From the start of a round until a task can ask for the lock, which is its session's set-up.
    pub(crate) mean_arrival_ms: f64,
}

impl Row {
    pub(crate) fn new(
        group: &'static str,
        server: &str,
        workload: Workload,
        contender: Contender,
    ) -> Self {
        let (server, workload, role) = (server.to_owned(), workload.label, contender.role());
        Self { group, server, workload, contender: contender.label(), role, ..Self::default() }
    }

    pub(crate) fn is_same_cell(&self, other: &Self) -> bool {
        self.is_same_race(other) && self.contender == other.contender
    }

    pub(crate) fn is_same_race(&self, other: &Self) -> bool {
        (self.group, &self.server, self.workload) == (other.group, &other.server, other.workload)
    }
}

/// Three significant digits, or all before the point.
pub(crate) fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 4.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

fn optional(value: Option<f64>) -> String {
    value.map_or(String::new(), figure)
}

type Column<'a> = (&'a str, &'a dyn Fn(&Row) -> String);

pub(crate) fn tables(rows: &[Row]) -> String {
    let against_best = |role: Role, row: &Row| {
        let rivals = rows.iter().filter(|rival| rival.role == role && rival.is_same_race(row));
        let best = rivals.map(|rival| rival.grants_per_second).reduce(f64::max);
        optional(best.filter(|_| row.role == Role::Ours).map(|best| row.grants_per_second / best))
    };
    let argument: [Column<'_>; 6] = [
        ("time ms", &|row| figure(row.round_ms)),
        ("stock", &|row| row.final_stock.to_string()),
        ("refused", &|row| format!("{:.0}", row.refused_per_round)),
        ("set-up ms", &|row| format!("{:.0}", row.mean_arrival_ms)),
        ("CPU ms", &|row| figure(row.cpu_ms_per_round)),
        ("requests/grant", &|row| optional(row.requests_per_grant)),
    ];
    let idle: [Column<'_>; 2] = [
        ("requests", &|row| optional(row.requests_per_round)),
        ("CPU ms", &|row| figure(row.cpu_ms_per_round)),
    ];
    let hand_over: [Column<'_>; 2] = [
        ("median ms", &|row| figure(row.p50_wait_ms)),
        ("longest ms", &|row| figure(row.longest_wait_ms)),
    ];
    let comparison: [Column<'_>; 9] = [
        ("grants/s", &|row| figure(row.grants_per_second)),
        ("x best peer", &|row| against_best(Role::Peer, row)),
        ("x floor", &|row| against_best(Role::Floor, row)),
        ("p50 ms", &|row| figure(row.p50_wait_ms)),
        ("p99 ms", &|row| figure(row.p99_wait_ms)),
        ("longest ms", &|row| figure(row.longest_wait_ms)),
        ("fairness", &|row| format!("{:.3}", row.fairness)),
        ("CPU us/grant", &|row| figure(row.cpu_us_per_grant)),
        ("requests/grant", &|row| optional(row.requests_per_grant)),
    ];
    table(rows, "argument", "ZooKeeper against Redis: the textbook recipes", &argument)
        + &table(rows, "idle", &format!("The cost of waiting for {IDLE:?}"), &idle)
        + &table(rows, "uncontended", "Locks that nobody else wants", &comparison)
        + &table(rows, "contended", "Locks that many want", &comparison)
        + &table(rows, "hand-over", "From a release to the next client's grant", &hand_over)
        + &table(rows, "scale", "Many waiters, readers and clients", &comparison)
}

fn table(rows: &[Row], group: &str, title: &str, figures: &[Column<'_>]) -> String {
    let rows: Vec<&Row> = rows.iter().filter(|row| row.group == group).collect();
    if rows.is_empty() {
        return String::new();
    }
    let names: [Column<'_>; 3] = [
        ("server", &|row| row.server.clone()),
        ("workload", &|row| row.workload.to_owned()),
        ("contender", &|row| row.contender.clone()),
    ];
    let mut lines = vec![String::from("|"); rows.len() + 2];
    for (index, (heading, cell)) in names.iter().chain(figures).enumerate() {
        let mut cells: Vec<String> =
            [heading.to_string()].into_iter().chain(rows.iter().map(|row| cell(row))).collect();
        let width = cells.iter().map(String::len).max().unwrap_or(0);
        let is_name = index < names.len();
        cells.insert(1, "-".repeat(width - 1) + if is_name { "-" } else { ":" });
        for (line, cell) in lines.iter_mut().zip(cells) {
            *line +=
                &if is_name { format!(" {cell:<width$} |") } else { format!(" {cell:>width$} |") };
        }
    }
    format!("\n{title}\n\n{}\n", lines.join("\n"))
}
