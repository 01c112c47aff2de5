//! Judges a history.

use std::{collections::BTreeMap, fmt};

use crate::{
    history::{History, Hold},
    worker::NAMES,
};

#[derive(Debug, Default)]
pub(crate) struct Report {
    figures: Vec<(&'static str, String)>,
    pub(crate) violations: Vec<(&'static str, String)>,
}

pub(crate) fn check(history: &History) -> Report {
    let mut report = Report { violations: history.failures.clone(), ..Report::default() };
    let mut by_name: BTreeMap<&str, Vec<&Hold>> = BTreeMap::new();
    history.holds.iter().for_each(|hold| by_name.entry(&hold.name).or_default().push(hold));
    for holds in by_name.values_mut() {
        holds.sort_by_key(|hold| hold.valid.start);
        check_name(holds, &mut report);
    }
    for (name, counter) in
        history.counters.iter().filter(|(_, counter)| counter.value != counter.writes)
    {
        report.violations.push(("lost update", format!("{name}: {counter:?}")));
    }
    report.figures = figures(history);
    report
}

/// What shows whether the run put the lock to the test.
fn figures(history: &History) -> Vec<(&'static str, String)> {
    let holds: Vec<&Hold> =
        history.holds.iter().filter(|hold| NAMES.contains(&&*hold.name)).collect();
    let mut kinds: BTreeMap<&str, u64> = BTreeMap::new();
    let (mut struck, mut outlasted) = (0, 0);
    for fault in &history.faults {
        *kinds.entry(fault.kind).or_default() += 1;
        let held = holds.iter().filter(|hold| hold.valid.contains(&fault.during.start));
        if let Some(last_end) = held.map(|hold| hold.valid.end).max() {
            struck += 1;
            outlasted += u64::from(last_end > fault.during.end);
        }
    }
    let writes: u64 = history.counters.values().map(|counter| counter.writes).sum();
    let refusals: u64 = history.counters.values().map(|counter| counter.refusals).sum();
    vec![
        ("faults", format!("{} {kinds:?}", history.faults.len())),
        ("faults that struck while a guard was held", struck.to_string()),
        ("faults that a guard outlasted", outlasted.to_string()),
        ("grants", holds.len().to_string()),
        ("grants to bystanders", format!("{} in {:?}", history.bystander_grants, history.bursts)),
        ("guards lost", history.losses.to_string()),
        ("writes accepted", writes.to_string()),
        ("stale tokens refused", refusals.to_string()),
    ]
}

/// `holds` are in the order of their grants.
fn check_name(holds: &[&Hold], report: &mut Report) {
    let mut valid: Vec<&Hold> = Vec::new();
    // The holds with the greatest token so far: among all, and among the exclusive.
    let (mut top, mut top_exclusive): (Option<&Hold>, Option<&Hold>) = (None, None);
    for &hold in holds {
        let mut found = |kind, others: &[&Hold]| {
            report.violations.push((kind, format!("{hold:?} against {others:?}")));
        };
        valid.retain(|other| other.valid.end > hold.valid.start);
        let together = || valid.iter().chain([&hold]);
        let newest = together().max_by_key(|other| other.token).unwrap_or(&hold);
        if !valid.is_empty()
            && (together().any(|other| other.limit == 1) || valid.len() >= newest.limit as usize)
        {
            found("overlap", &valid);
        }
        let rival = if hold.limit == 1 { top } else { top_exclusive };
        if let Some(rival) = rival.filter(|rival| rival.token >= hold.token) {
            found("token order", &[rival]);
        }
        valid.push(hold);
        top = top.filter(|top| top.token >= hold.token).or(Some(hold));
        if hold.limit == 1 {
            top_exclusive = top_exclusive.filter(|top| top.token >= hold.token).or(Some(hold));
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.figures.iter().try_for_each(|(what, figure)| writeln!(f, "{what}: {figure}"))?;
        writeln!(f, "violations: {}", self.violations.len())?;
        self.violations
            .iter()
            .take(20)
            .try_for_each(|(kind, detail)| writeln!(f, "  {kind}: {detail}"))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::history::Fault;

    const SHARED: u32 = u32::MAX;

    /// Each hold is its limit, its token, and its start and end in seconds.
    fn judge(holds: &[(u32, u64, u64, u64)], mut history: History) -> Vec<&'static str> {
        history.holds.extend(holds.iter().map(|&(limit, token, start, end)| {
            let valid = Duration::from_secs(start)..Duration::from_secs(end);
            Hold { worker: 0, name: "a".into(), limit, token: token << 8, valid }
        }));
        check(&history).violations.into_iter().map(|(kind, _)| kind).collect()
    }

    #[test]
    fn readers_and_permits_may_overlap_within_their_limit() {
        let holds =
            [(1, 1, 0, 1), (SHARED, 3, 1, 5), (2, 2, 2, 5), (SHARED, 4, 3, 5), (1, 5, 5, 6)];
        assert_eq!(judge(&holds, History::default()), [""; 0]);
        assert_eq!(
            judge(&[(2, 1, 0, 9), (2, 2, 1, 9), (2, 3, 2, 9)], History::default()),
            ["overlap"]
        );
        assert_eq!(judge(&[(1, 1, 0, 2), (SHARED, 2, 1, 3)], History::default()), ["overlap"]);
        assert_eq!(judge(&[(SHARED, 2, 0, 1), (1, 2, 1, 2)], History::default()), ["token order"]);
    }

    #[test]
    fn overlap_right_after_a_fault_is_a_violation() {
        let mut history = History::default();
        let during = Duration::from_millis(9500)..Duration::from_millis(9600);
        history.faults.push(Fault { kind: "server killed", during });
        assert_eq!(judge(&[(1, 1, 9, 11), (1, 2, 10, 11)], history), ["overlap"]);
    }

    #[test]
    fn write_from_an_old_read_is_a_lost_update() {
        let mut history = History::default();
        for line in ["read a 1", "write a 1 1", "write a 1 1"] {
            history.hear(0, line);
        }
        assert_eq!(judge(&[], history), ["lost update"]);
    }
}
