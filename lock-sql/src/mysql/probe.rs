//! What MySQL and MariaDB tell any user of their restarts, identity and replicas.

use std::time::Duration;

use crate::{
    protocol::Reply,
    recovery::{Description, Probe},
};

const SERVER: &str = "CONCAT_WS(':', @@server_id, @@port, CRC32(@@hostname))";

pub(super) const PROBE: Probe = Probe {
    one_row: |list| format!("SELECT {list}"),
    // The high bits of UUID_SHORT are the time of the start. They also move on after 2^24 calls.
    stamp: "CONCAT_WS(':', @@server_id, @@port, CRC32(@@hostname), UUID_SHORT() >> 24)",
    is_read_only: "CONCAT(@@read_only) NOT IN ('0', 'OFF')",
    seal: "0",
    is_sealed: "TRUE",
    describe,
    description,
};

/// The start is the time less the uptime. Both are whole seconds, so the time is read on both sides.
fn describe(table: &str) -> Vec<String> {
    let plain = table.replace('`', "'");
    let (schema, name) = plain.split_once('.').unwrap_or(("DATABASE()", &plain));
    vec![
        "SELECT UNIX_TIMESTAMP()".to_owned(),
        "SHOW GLOBAL STATUS WHERE Variable_name IN ('Uptime', 'Slave_connections')".to_owned(),
        // A dump makes the table anew.
        format!(
            "SELECT UNIX_TIMESTAMP(), {SERVER}, @@log_bin AND @@server_id <> 1, (SELECT UNIX_TIMESTAMP(CREATE_TIME) \
             FROM information_schema.TABLES WHERE TABLE_SCHEMA = {schema} AND TABLE_NAME = {name})"
        ),
    ]
}

fn description(replies: &[Reply]) -> Option<Description> {
    let [before, status, after] = replies.first_chunk()?;
    let ([before], [now, server, may_replicate, created]) = (before.row().ok()?, after.row().ok()?);
    let status = |name: &str| {
        status
            .rows
            .iter()
            .find(|row| row.first().is_some_and(|first| first == name))?
            .get(1)?
            .parse::<u64>()
            .ok()
    };
    let started =
        now.parse::<u64>().ok().filter(|_| before == now)?.checked_sub(status("Uptime")?)?;
    Some(Description {
        run: format!("{server}:{started}"),
        started: Duration::from_secs(started.saturating_add(1)),
        lineage: format!("{server}:{created}"),
        was_replica: false,
        // Only MariaDB counts its replicas. A MySQL that stands alone seldom has an id of its own.
        has_replica: status("Slave_connections").map_or(may_replicate == "1", |count| count > 0),
    })
}
