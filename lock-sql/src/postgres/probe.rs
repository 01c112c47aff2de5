//! What PostgreSQL tells any role of its restarts, failovers and standbys.

use std::time::Duration;

use crate::{
    protocol::Reply,
    recovery::{Description, Probe},
};

const STARTED: &str = "(date_part('epoch', pg_postmaster_start_time()) * 1000000)::bigint";

pub(super) const PROBE: Probe = Probe {
    one_row: |list| format!("VALUES ({list})"),
    stamp: STARTED,
    is_read_only: "current_setting('transaction_read_only')::boolean::integer",
    // A row that a dump brings back is written by another transaction.
    seal: "txid_current() % 4294967296",
    is_sealed: "xmin::text = written::text",
    describe: |_| {
        // A promotion starts a new timeline. Aurora has no WAL files to tell it by.
        vec![format!(
            "SELECT {STARTED}, CASE WHEN to_regproc('aurora_version') IS NULL AND NOT pg_is_in_recovery() \
             THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END, \
             EXISTS (SELECT 1 FROM pg_stat_replication) \
             OR EXISTS (SELECT 1 FROM pg_replication_slots WHERE slot_type = 'physical'), current_setting('port')"
        )]
    },
    description,
};

fn description(replies: &[Reply]) -> Option<Description> {
    let [started, timeline, has_standby, port] = replies.first()?.row().ok()?;
    Some(Description {
        run: started.clone(),
        started: Duration::from_micros(started.parse().ok()?),
        // Without a timeline, any restart may be a failover.
        lineage: format!("{port}:{}", if timeline.is_empty() { started } else { timeline }),
        was_replica: !matches!(&**timeline, "" | "00000001"),
        has_replica: has_standby == "t",
    })
}
