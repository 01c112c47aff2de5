//! Notices that a database has lost writes, and has the [`Gate`] hold new grants back.
//!
//! Each script that can show a grant ends with a check of the server, the marker row and the session's
//! own row. Only if one of them has changed does the client look closer, before it uses the replies.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use lock_core::{
    Error, Result,
    driver::{
        recovery::{Cause, Gate, Observed, Redial},
        util::Timeouts,
    },
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::{
    protocol::{Reply, RowOp, RowOutcome, Table, malformed, version_at},
    statement::{Statement, Value},
    store::{Database, run_on_table},
};

/// It counts among the floor rows, so that its version is a floor for those of new rows.
const MARKER: &str = "'#marker'";
/// Each attempt but the last has lost a race for the marker, or met the turn of a second.
const ATTEMPTS: usize = 5;

/// How to ask one kind of database about itself. Each text is an SQL expression.
pub(crate) struct Probe {
    /// Makes a statement of a list of expressions.
    pub(crate) one_row: fn(&str) -> String,
    /// Cheap, and another on another server or after a restart.
    pub(crate) stamp: &'static str,
    /// 1 on a replica, and else 0.
    pub(crate) is_read_only: &'static str,
    /// What the marker has as `written`, and the condition that its row is no copy.
    pub(crate) seal: &'static str,
    pub(crate) is_sealed: &'static str,
    /// The statements whose replies `description` reads.
    pub(crate) describe: fn(table: &str) -> Vec<String>,
    /// `None` if the statements must be run again.
    pub(crate) description: fn(&[Reply]) -> Option<Description>,
}

/// A server, in the terms of [`Observed`].
#[derive(Default)]
pub(crate) struct Description {
    pub(crate) run: String,
    pub(crate) started: Duration,
    pub(crate) lineage: String,
    pub(crate) was_replica: bool,
    pub(crate) has_replica: bool,
}

/// The checks of one session, on both its connections.
pub(crate) struct Recovery {
    pub(crate) gate: Arc<Gate>,
    databases: Vec<Arc<dyn Database>>,
    timeouts: Timeouts,
    redial: Redial,
    state: Mutex<State>,
    /// Locked during a review.
    reviewing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    /// As they were at the last review.
    stamp: String,
    marker: String,
    floor: u64,
    /// The floor that a queue was written below, before this client knew of it.
    missed_floor: u64,
    reviewed: Option<Instant>,
    has_had_replica: bool,
    own_row: Option<OwnRow>,
}

/// The session's row, as this client last wrote it.
#[derive(Clone)]
pub(crate) struct OwnRow {
    key: String,
    version: u64,
    written: Duration,
}

/// The reply to [`Recovery::check`].
struct Checked<'a> {
    stamp: &'a str,
    now: Duration,
    /// Empty if it is missing or a copy.
    marker: &'a str,
    own_version: Option<u64>,
}

impl Recovery {
    pub(crate) fn new(
        gate: Arc<Gate>,
        databases: Vec<Arc<dyn Database>>,
        timeouts: Timeouts,
    ) -> Self {
        let (redial, (state, reviewing)) =
            (Redial::new(timeouts, Instant::now()), Default::default());
        Self { gate, databases, timeouts, redial, state, reviewing }
    }

    /// The least version for any write. It is above all that a server before this one gave out.
    pub(crate) fn floor(&self) -> u64 {
        self.state.lock().floor
    }

    /// See [`Store::outdated_below`](lock_core::store::Store::outdated_below). After a restart no other
    /// server has gone on granting, so waiters keep their positions.
    pub(crate) fn outdated_below(&self) -> u64 {
        let has_only_restarted = matches!(self.gate.reopening(), Some((Cause::Start, _)));
        let state = self.state.lock();
        if has_only_restarted { state.missed_floor } else { state.floor }
    }

    /// The statement that ends a script of `ops`, and the row that it looks for.
    pub(crate) fn check(&self, table: &Table, ops: &[RowOp]) -> (Statement, Option<OwnRow>) {
        let own_row = &mut self.state.lock().own_row;
        own_row.take_if(|own| {
            ops.iter().any(|op| matches!(op, RowOp::Delete { key, .. } if *key == own.key))
        });
        let (name, Probe { stamp, is_read_only, is_sealed, one_row, .. }) =
            (&table.name, &table.dialect.probe);
        let sql = one_row(&format!(
            "{stamp}, {is_read_only}, {}, (SELECT value FROM {name} WHERE name = {MARKER} AND {is_sealed}), \
             (SELECT version FROM {name} WHERE name = ?)",
            table.dialect.now
        ));
        let key = own_row.as_ref().map_or("", |own| &own.key);
        (Statement::new(sql, [Value::text(key)]), own_row.clone())
    }

    /// Takes the reply to [`Self::check`]. Returns whether all is as it was at the last review.
    pub(crate) fn is_unchanged(
        &self,
        database: &dyn Database,
        (reply, own_row): (&Reply, Option<&OwnRow>),
        writes: (&[RowOp], &[RowOutcome]),
    ) -> Result<bool> {
        let (checked, state) = (Checked::parse(database, reply)?, &mut *self.state.lock());
        let is_unchanged = (checked.stamp, checked.marker) == (&state.stamp, &state.marker);
        if !is_unchanged || self.lacks(own_row, &checked) {
            return Ok(false);
        }
        self.gate.confirm();
        if queue_versions(writes).next().is_some() {
            self.redial.note_use();
        }
        note_own_writes(&mut state.own_row, writes, checked.now);
        Ok(true)
    }

    /// Whether the server has not been asked for half a TTL what no check shows, such as a new replica.
    pub(crate) fn is_review_due(&self) -> bool {
        self.state.lock().reviewed.is_none_or(|at| at.elapsed() > self.timeouts.ttl / 2)
    }

    /// Asks the server about itself, and brings the marker up to date. `writes` have just been made.
    pub(crate) async fn review(
        &self,
        database: &Arc<dyn Database>,
        table: &Table,
        writes: (&[RowOp], &[RowOutcome]),
    ) -> Result<()> {
        let _reviewing = self.reviewing.lock().await;
        let (probe, mut write) = (&table.dialect.probe, Vec::new());
        for _ in 0..ATTEMPTS {
            let (check, own_row) = self.check(table, &[]);
            let (mut script, first) = (std::mem::take(&mut write), marker_details(table));
            let start = script.len();
            script.extend([check, first]);
            script.extend((probe.describe)(&table.name).into_iter().map(Statement::plain));
            let replies = run_on_table(&**database, table, &script).await?;
            let Some([check, details, described @ ..]) = replies.get(start..) else {
                return Err(malformed());
            };
            let checked = Checked::parse(&**database, check)?;
            let Some(description) = (probe.description)(described) else { continue };
            let [marker, floor, is_sealed, is_in_use] = details.row()?;

            self.follow(
                database,
                checked.stamp,
                description.has_replica || description.was_replica,
            );
            let mut server = observed(description, checked.now, marker, is_in_use == "1");
            server.is_copy = !marker.is_empty() && is_sealed != "1";
            server.lacks_own_write = self.lacks(own_row.as_ref(), &checked);
            let Some(new) = self.gate.review(&server) else {
                let state = &mut *self.state.lock();
                (state.stamp, state.marker) = (checked.stamp.to_owned(), marker.clone());
                (state.floor, state.reviewed) = (floor.parse().unwrap_or(0), Some(Instant::now()));
                if queue_versions(writes).any(|version| version < state.floor) {
                    state.missed_floor = state.floor;
                }
                state.own_row.take_if(|_| server.lacks_own_write);
                note_own_writes(&mut state.own_row, writes, checked.now);
                return Ok(());
            };
            let floor = self.gate.reopening().map_or(0, |(_, time)| version_at(time));
            write = replace_marker(table, server.marker.as_deref(), &new, floor);
        }
        Err(Error::unavailable("the row #marker keeps changing"))
    }

    /// See [`Store::confirm_server`](lock_core::store::Store::confirm_server).
    pub(crate) async fn confirm_server(
        &self,
        database: &dyn Database,
        table: &Table,
        is_holding: bool,
    ) -> Result<Option<Instant>> {
        let has_had_replica = self.state.lock().has_had_replica;
        let dial = async { self.dial(database.new_connections().await, table).await };
        self.redial.confirm(has_had_replica, is_holding, Box::pin(dial)).await
    }

    /// Fails if the URL lists another primary than this session's. Its clients would not exclude ours.
    pub(crate) async fn expect_one_primary(
        &self,
        database: &dyn Database,
        table: &Table,
    ) -> Result<()> {
        let hosts = database.new_connections().await;
        if hosts.len() > 1 && matches!(self.dial(hosts, table).await, Ok(false)) {
            let message =
                "two of the URL's hosts take writes, so their clients would not exclude each other";
            return Err(Error::unavailable(message));
        }
        Ok(())
    }

    /// Whether the new connections `hosts` reach the same primary, and no other.
    async fn dial(&self, hosts: Vec<Box<dyn Database>>, table: &Table) -> Result<bool> {
        let (probe, started) = (&table.dialect.probe, Instant::now());
        let stamp = [Statement::plain((probe.one_row)(probe.stamp))];
        let ask = async |host: &dyn Database| {
            let replies = host.run(&stamp).await.map_err(|failure| failure.error)?;
            Ok::<_, Error>(replies.first().ok_or_else(malformed)?.row::<1>()?[0].clone())
        };
        let mut answers: FuturesUnordered<_> = hosts.iter().map(|host| ask(&**host)).collect();
        let silence = Error::unavailable("no host answers");
        let mut outcome = if hosts.is_empty() { Ok(true) } else { Err(silence) };
        let mut give_up = started + self.redial.limit() * 7 / 8;
        while let Ok(Some(answer)) = timeout_at(give_up, answers.next()).await {
            match answer {
                Ok(stamp) if stamp != self.state.lock().stamp => {
                    self.databases.iter().for_each(|database| database.disconnect());
                    return Ok(false);
                }
                // A host that is down must not use up the time that a renewal has.
                Ok(_) => {
                    give_up =
                        give_up.min(Instant::now() + started.elapsed() + self.redial.limit() / 8);
                    outcome = Ok(true);
                }
                Err(error) => outcome = outcome.or(Err(error)),
            }
        }
        outcome
    }

    /// Once one connection has reached another server, the other must not stay with the old one.
    fn follow(&self, database: &Arc<dyn Database>, stamp: &str, has_replica: bool) {
        let mut state = self.state.lock();
        state.has_had_replica |= has_replica;
        if state.reviewed.is_some() && state.stamp != stamp {
            let others = self.databases.iter().filter(|other| !Arc::ptr_eq(other, database));
            others.for_each(|other| other.disconnect());
        }
    }

    /// Whether the session's row is older than it was written, or gone before its time.
    fn lacks(&self, own_row: Option<&OwnRow>, checked: &Checked<'_>) -> bool {
        own_row.is_some_and(|own| match checked.own_version {
            Some(version) => version < own.version,
            None => checked.now < own.written + self.timeouts.ttl / 2,
        })
    }
}

impl<'a> Checked<'a> {
    /// A primary that has been demoted still takes the writes of a privileged user.
    fn parse(database: &dyn Database, reply: &'a Reply) -> Result<Self> {
        let [stamp, is_read_only, now, marker, own_version] = reply.row()?;
        if is_read_only != "0" {
            database.disconnect();
            return Err(Error::unavailable("this is a read-only replica"));
        }
        let now = Duration::from_micros(now.parse().map_err(|_| malformed())?);
        Ok(Self { stamp, now, marker, own_version: own_version.parse().ok() })
    }
}

/// The versions that queues have been given, where entries may be numbered by them.
fn queue_versions<'a>(
    (ops, outcomes): (&'a [RowOp], &'a [RowOutcome]),
) -> impl Iterator<Item = u64> + 'a {
    ops.iter().zip(outcomes).filter_map(|write| match write {
        (RowOp::Insert { key, .. } | RowOp::Update { key, .. }, RowOutcome::Swapped(version))
            if key.contains("/locks/") =>
        {
            *version
        }
        (RowOp::Edit { edit, .. }, RowOutcome::Edited(edited, least)) => {
            (edited.is_applied && !edit.appended.is_empty()).then_some(*least)
        }
        _ => None,
    })
}

/// Only its owner inserts a session's row.
fn note_own_writes(
    own_row: &mut Option<OwnRow>,
    (ops, outcomes): (&[RowOp], &[RowOutcome]),
    now: Duration,
) {
    for (op, outcome) in ops.iter().zip(outcomes) {
        let key = match op {
            RowOp::Insert { key, .. } if key.contains("/sessions/") => key,
            RowOp::Update { key, .. } if own_row.as_ref().is_some_and(|own| own.key == *key) => key,
            _ => continue,
        };
        if let RowOutcome::Swapped(Some(version)) = outcome {
            *own_row = Some(OwnRow { key: key.clone(), version: *version, written: now });
        }
    }
}

/// Selects the marker, its version, whether it is sealed, and without one, whether the table is new or from before there were
/// markers. It then has a session or a floor row without a value. No client leaves either in an emptied table.
fn marker_details(table: &Table) -> Statement {
    let (name, is_sealed) = (&table.name, table.dialect.probe.is_sealed);
    Statement::plain(format!(
        "SELECT (SELECT value FROM {name} WHERE name = {MARKER}), (SELECT version FROM {name} WHERE name = {MARKER}), \
         (SELECT 1 FROM {name} WHERE name = {MARKER} AND {is_sealed}), \
         CASE WHEN EXISTS (SELECT 1 FROM {name} WHERE name = {MARKER}) THEN 1 \
         WHEN EXISTS (SELECT 1 FROM {name} WHERE value = '' OR name LIKE '%/sessions/%') THEN 1 ELSE 0 END"
    ))
}

fn observed(description: Description, now: Duration, marker: &str, is_in_use: bool) -> Observed {
    let mut server = Observed::default();
    server.marker = (!marker.is_empty()).then(|| marker.to_owned());
    (server.now, server.started) = (now, description.started.min(now));
    (server.run, server.lineage) = (description.run, description.lineage);
    server.if_unmarked = if description.was_replica {
        Some(Cause::Failover)
    } else {
        (!is_in_use).then_some(Cause::Wipe)
    };
    server
}

fn replace_marker(table: &Table, old: Option<&str>, new: &str, floor: u64) -> Vec<Statement> {
    let (name, dialect, seal) = (&table.name, table.dialect, table.dialect.probe.seal);
    let write = match old {
        Some(old) => Statement::new(
            format!(
                "UPDATE {name} SET version = {}(version, ?), written = {seal}, value = ? \
                 WHERE name = {MARKER} AND value = ?",
                dialect.greatest
            ),
            [Value::Number(floor), Value::text(new), Value::text(old)],
        ),
        None => Statement::new(
            format!("{} ({MARKER}, ?, {seal}, ?) {}", table.insert(), dialect.keep_existing),
            [Value::Number(floor), Value::text(new)],
        ),
    };
    table.transaction([write])
}
