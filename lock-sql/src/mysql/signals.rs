//! [Signals](crate::signals) as named locks.

use std::time::Duration;

use crate::waits::LOOK;

/// It fails where there are no named locks, as on some versions of Galera.
pub(super) const PROBE: &str =
    "DO GET_LOCK(CONCAT('lock-any:probe:', CONNECTION_ID()), 0), RELEASE_ALL_LOCKS()";

pub(super) const LOWER_ALL: &str = "DO RELEASE_ALL_LOCKS()";

/// The error with which MySQL ends a round.
pub(super) const TIMED_OUT: u16 = 3024;

pub(super) fn raise(ids: &[u64]) -> Option<String> {
    (!ids.is_empty()).then(|| format!("DO {}", for_each(ids, "GET_LOCK(?, 0)", ", ")))
}

pub(super) fn lower(ids: &[u64]) -> Option<String> {
    (!ids.is_empty()).then(|| format!("DO {}", for_each(ids, "RELEASE_LOCK(?)", ", ")))
}

/// Blocks for up to `limit`. The last statement then selects, for each of `ids`, 1 if it is not raised.
pub(super) fn block(ids: &[u64], limit: Duration, is_mariadb: bool) -> [String; 2] {
    if let [_] = ids {
        // MySQL counts a lock's timeout in whole seconds, and a statement's in milliseconds.
        let (seconds, millis) = (limit.as_secs_f64(), limit.as_millis().max(1));
        let wait = match is_mariadb {
            true => format!("DO GET_LOCK(?, {seconds:.3})"),
            false => format!("SELECT /*+ MAX_EXECUTION_TIME({millis}) */ GET_LOCK(?, 1)"),
        };
        return [
            for_each(ids, &wait, ""),
            for_each(ids, "SELECT COALESCE(RELEASE_LOCK(?), 1)", ""),
        ];
    }
    let looks = vec!["SELECT 1"; limit.as_millis().div_ceil(LOOK.as_millis()).max(1) as usize];
    let any_lowered = for_each(ids, "IS_FREE_LOCK(?)", " OR ");
    let wait = format!(
        "SELECT 1 FROM ({}) AS looks WHERE {any_lowered} OR SLEEP({}) LIMIT 1",
        looks.join(" UNION ALL "),
        LOOK.as_secs_f64()
    );
    [wait, format!("SELECT {}", for_each(ids, "IS_FREE_LOCK(?)", ", "))]
}

/// Repeats `sql` with each signal's name in place of its `?`.
fn for_each(ids: &[u64], sql: &str, separator: &str) -> String {
    let with_name = |id: &u64| sql.replace('?', &format!("'lock-any:{id:016x}'"));
    ids.iter().map(with_name).collect::<Vec<_>>().join(separator)
}
