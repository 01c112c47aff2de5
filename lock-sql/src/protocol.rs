//! Compare-and-swap in SQL, written once for the three dialects.
//!
//! A batch of operations becomes one script, sent as one request: a transaction with the writes, and
//! then the reads. The server runs it to the end whatever becomes of the client, so no transaction
//! stays open, and nothing in it outlasts the request, which is what a pooler needs.
//!
//! Tokens are made from versions, so those of a key must rise in commit order, also across a delete.
//! A sequence cannot do that: an insert may draw its number, stall, and land after a higher one has
//! come and gone. So an update adds one, and a delete raises a *floor row*, which stays, to the
//! version that it removes. An insert takes its version from the floor rows, but only after it has the
//! row, when every earlier delete of that key has committed.

use std::{collections::HashMap, time::Duration};

use lock_core::{
    Error, ErrorKind, Result,
    store::{Edit, Edited, Item},
};

use crate::{
    recovery::Probe,
    statement::{Statement, Value},
};

/// Clients raise different floor rows, so that their deletes seldom wait for each other.
pub(crate) const FLOOR_ROWS: u8 = 16;

/// A new row's version is at least the time in microseconds, shifted by this.
const TIME_SHIFT: u32 = 7;

/// What differs between the databases.
pub(crate) struct Dialect {
    pub(crate) columns: &'static str,
    /// The database's time, in microseconds.
    pub(crate) now: &'static str,
    pub(crate) greatest: &'static str,
    /// The function that gives the position of its second argument in its first, or 0.
    pub(crate) find: &'static str,
    pub(crate) length: &'static str,
    pub(crate) concat: fn(parts: &[String]) -> String,
    /// The statements that start a transaction in which each statement sees all that has committed.
    pub(crate) begin: &'static [&'static str],
    /// The same for one whose commit need not wait for the disk.
    pub(crate) begin_lazily: &'static [&'static str],
    /// Whether a client can outlive a crash that loses lazy commits.
    pub(crate) is_server: bool,
    /// A statement that must come before a script's reads.
    pub(crate) before_reads: fn(table: &str) -> Option<String>,
    /// Ends an insert, so that it leaves a row that exists alone.
    pub(crate) keep_existing: &'static str,
    /// Ends an insert, so that it raises the version of a row that exists to `?`, the same as inserted.
    pub(crate) raise_existing: fn(table: &str) -> String,
    /// Makes an update that sets the version to a value, and tells it in [`Reply::number`].
    pub(crate) set_and_tell: fn(table: &str, value: &str, condition: &str) -> String,
    /// The statements that do what [`Table::create`] says, in one step.
    pub(crate) create: fn(&Table) -> Vec<Statement>,
    pub(crate) probe: Probe,
}

#[derive(Clone)]
pub(crate) enum RowOp {
    Read(String),
    /// The keys that start with `prefix`, in order from `from`, and at most `limit` of them.
    List {
        prefix: String,
        from: String,
        limit: Option<usize>,
    },
    Insert {
        key: String,
        value: String,
    },
    Update {
        key: String,
        value: String,
        version: u64,
    },
    Delete {
        key: String,
        version: u64,
        is_lazy: bool,
    },
    Edit {
        key: String,
        edit: Edit,
    },
}

#[derive(Clone)]
pub(crate) enum RowOutcome {
    Items(Vec<(String, Item)>),
    /// The row's version, or `None` if the condition did not hold.
    Swapped(Option<u64>),
    /// With the least version that it can have given the row.
    Edited(Edited, u64),
}

/// What a database answers to one statement.
pub(crate) struct Reply {
    pub(crate) affected: u64,
    pub(crate) number: Option<u64>,
    pub(crate) rows: Vec<Vec<String>>,
}

impl Reply {
    /// The first row, which must have this many columns. `NULL` is empty.
    pub(crate) fn row<const N: usize>(&self) -> Result<&[String; N]> {
        self.rows.first().and_then(|row| row.first_chunk()).ok_or_else(malformed)
    }

    /// For a database that tells a number as a row.
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) fn of_rows(affected: u64, rows: Vec<Vec<String>>) -> Self {
        let number = rows.first().and_then(|row| row.first()?.parse().ok());
        Self { affected, number, rows }
    }
}

/// The statements for a batch, and where the answer to each operation will be.
pub(crate) struct Script<'a> {
    pub(crate) statements: Vec<Statement>,
    ops: &'a [RowOp],
    /// For each operation, the index of its statement.
    indexes: Vec<usize>,
    numbering: usize,
    /// The index of the statement that reads rows by their keys.
    reading: usize,
    /// The least version that an update gives.
    least_version: u64,
}

/// The table as one client uses it.
#[derive(Clone)]
pub(crate) struct Table {
    /// Quoted.
    pub(crate) name: String,
    pub(crate) dialect: &'static Dialect,
    /// On PostgreSQL, the schemas to prefer for a new table.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub(crate) search_path: Option<String>,
}

impl RowOp {
    fn written_key(&self) -> Option<&str> {
        match self {
            Self::Insert { key, .. } | Self::Update { key, .. } => Some(key),
            Self::Delete { key, .. } | Self::Edit { key, .. } => Some(key),
            Self::Read(_) | Self::List { .. } => None,
        }
    }

    fn read_key(&self) -> Option<&str> {
        match self {
            Self::Read(key) | Self::Edit { key, edit: Edit { reads_back: true, .. } } => Some(key),
            _ => None,
        }
    }

    fn must_be_durable(&self, dialect: &Dialect) -> bool {
        match self {
            Self::Delete { is_lazy, .. } => !is_lazy,
            Self::Edit { edit, .. } => !edit.is_lazy || dialect.is_server,
            _ => self.written_key().is_some(),
        }
    }

    pub(crate) fn may_show_a_grant(&self) -> bool {
        !matches!(
            self,
            Self::Delete { .. } | Self::Edit { edit: Edit { reads_back: false, .. }, .. }
        )
    }
}

impl Table {
    /// Makes the table, and gives it a first floor row, which tells it from one that was emptied.
    pub(crate) fn create(&self) -> [String; 2] {
        let Dialect { columns, keep_existing, .. } = self.dialect;
        let create = format!("CREATE TABLE IF NOT EXISTS {} {columns}", self.name);
        [create, format!("{} ('#0', 0, 0, '') {keep_existing}", self.insert())]
    }

    pub(crate) fn script<'a>(
        &self,
        ops: &'a [RowOp],
        floor_row: u8,
        least_version: u64,
    ) -> Script<'a> {
        let mut script = Script {
            statements: Vec::new(),
            ops,
            indexes: vec![0; ops.len()],
            numbering: 0,
            reading: 0,
            least_version,
        };
        if ops.iter().any(|op| op.written_key().is_some()) {
            self.add_transaction(&mut script, floor_row);
        }
        if ops.iter().any(|op| op.read_key().is_some() || op.written_key().is_none()) {
            script.statements.extend((self.dialect.before_reads)(&self.name).map(Statement::plain));
        }
        if let Some(keys) = one_of(ops.iter().filter_map(RowOp::read_key)) {
            script.reading = script.push(self.select(keys));
        }
        for (index, op) in ops.iter().enumerate() {
            if let RowOp::List { prefix, from, limit } = op {
                // `~` sorts after every byte that a key has.
                let range = [Value::text(prefix.max(from)), Value::Text(format!("{prefix}~"))];
                let order =
                    limit.map_or(String::new(), |rows| format!(" ORDER BY name LIMIT {rows}"));
                let condition = Statement::new(format!("name >= ? AND name < ?{order}"), range);
                script.indexes[index] = script.push(self.select(condition));
            }
        }
        script
    }

    /// Rows are locked in the order of their keys, and one floor row last, so scripts cannot deadlock.
    fn add_transaction(&self, script: &mut Script<'_>, floor_row: u8) {
        let (Self { name: table, dialect, .. }, ops) = (self, script.ops);
        let is_durable = ops.iter().any(|op| op.must_be_durable(dialect));
        let begin = if is_durable { dialect.begin } else { dialect.begin_lazily };
        script.statements.extend(begin.iter().copied().map(Statement::plain));
        let mut writes: Vec<_> = ops.iter().enumerate().collect();
        writes.sort_by_key(|(_, op)| op.written_key());
        for (index, op) in writes {
            if let Some(statement) = self.write(op, script.least_version) {
                script.indexes[index] = script.push(statement);
            }
        }

        let deleted =
            |op: &RowOp| if let RowOp::Delete { version, .. } = op { Some(*version) } else { None };
        if let Some(version) = ops.iter().filter_map(deleted).max() {
            let raise = (dialect.raise_existing)(table);
            let sql = format!("{} ('#{floor_row}', ?, 0, 'mark') {raise}", self.insert());
            script.push(Statement::new(sql, [Value::Number(version), Value::Number(version)]));
        }
        let inserts = ops.iter().filter(|op| matches!(op, RowOp::Insert { .. }));
        if let Some(keys) = one_of(inserts.filter_map(RowOp::written_key)) {
            // The clock keeps versions rising if the table is lost, or restored from a backup.
            let Dialect { greatest, now, .. } = dialect;
            let next = format!(
                "(SELECT n FROM (SELECT {greatest}(COALESCE(MAX(version), 0) + 1, {now} >> {TIME_SHIFT}) AS n \
                 FROM {table} WHERE name < '$') AS floors)"
            );
            let condition = format!("{} AND version = 0", keys.sql);
            let sql = (dialect.set_and_tell)(table, &next, &condition);
            script.numbering = script.push(Statement::new(sql, keys.values));
        }
        script.push(Statement::plain("COMMIT"));
    }

    fn write(&self, op: &RowOp, least_version: u64) -> Option<Statement> {
        let (table, Dialect { now, keep_existing, .. }) = (&self.name, self.dialect);
        match op {
            RowOp::Insert { key, value } => Some(Statement::new(
                format!("{} (?, 0, {now}, ?) {keep_existing}", self.insert()),
                [Value::text(key), Value::text(value)],
            )),
            RowOp::Update { key, value, version } => Some(Statement::new(
                format!(
                    "UPDATE {table} SET version = ?, written = {now}, value = ? \
                     WHERE name = ? AND version = ?"
                ),
                [
                    Value::Number(next(*version, least_version)),
                    Value::text(value),
                    Value::text(key),
                    Value::Number(*version),
                ],
            )),
            RowOp::Delete { key, version, .. } => Some(Statement::new(
                format!("DELETE FROM {table} WHERE name = ? AND version = ?"),
                [Value::text(key), Value::Number(*version)],
            )),
            RowOp::Edit { key, edit } => Some(self.edit(key, edit, least_version)),
            RowOp::Read(_) | RowOp::List { .. } => None,
        }
    }

    /// The version is set last, since MySQL would use the new one in the assignments after it.
    fn edit(&self, key: &str, edit: &Edit, least_version: u64) -> Statement {
        let (table, Dialect { now, greatest, find, length, concat, .. }) =
            (&self.name, self.dialect);
        let version = format!("{greatest}(version + 1, {least_version})");
        let mut parts = vec!["REPLACE(value, ?, ?)".to_owned()];
        let mut values = vec![Value::text(&edit.old), Value::text(&edit.new)];
        for (index, (before, after)) in edit.appended.iter().enumerate() {
            let number = format!("({version} * {} + {index})", Edit::NUMBERS_PER_VERSION);
            parts.extend(["?".to_owned(), number, "?".to_owned()]);
            values.extend([Value::text(before), Value::text(after)]);
        }
        values.extend([Value::text(key), Value::text(&edit.old)]);
        let sql = format!(
            "UPDATE {table} SET value = {}, written = {now}, version = {version} \
             WHERE name = ? AND {find}(value, ?) > 0 AND {length}(value) <= {}",
            concat(&parts),
            edit.max_len
        );
        Statement::new(sql, values)
    }

    /// `statements` as one durable transaction.
    pub(crate) fn transaction(
        &self,
        statements: impl IntoIterator<Item = Statement>,
    ) -> Vec<Statement> {
        let begin = self.dialect.begin.iter().copied().map(Statement::plain);
        begin.chain(statements).chain([Statement::plain("COMMIT")]).collect()
    }

    pub(crate) fn insert(&self) -> String {
        format!("INSERT INTO {} (name, version, written, value) VALUES", self.name)
    }

    fn select(&self, Statement { sql: condition, values }: Statement) -> Statement {
        let (table, now) = (&self.name, self.dialect.now);
        let sql =
            format!("SELECT name, value, version, written, {now} FROM {table} WHERE {condition}");
        Statement::new(sql, values)
    }
}

fn next(version: u64, least_version: u64) -> u64 {
    version.saturating_add(1).max(least_version)
}

/// The version that the clock gives a new row at `time`.
pub(crate) fn version_at(time: Duration) -> u64 {
    u64::try_from(time.as_micros() >> TIME_SHIFT).unwrap_or(u64::MAX)
}

pub(crate) fn malformed() -> Error {
    Error::new(ErrorKind::Other, "the database's reply is not what was asked for")
}

/// The condition that a row has one of `keys`, unless there are none.
fn one_of<'a>(keys: impl Iterator<Item = &'a str>) -> Option<Statement> {
    let keys: Vec<Value> = keys.map(Value::text).collect();
    let further = keys.len().checked_sub(1)?;
    Some(Statement::new(format!("name IN (?{})", ", ?".repeat(further)), keys))
}

impl Script<'_> {
    fn push(&mut self, statement: Statement) -> usize {
        self.statements.push(statement);
        self.statements.len() - 1
    }

    /// The outcome of each operation, from the reply to each statement.
    pub(crate) fn outcomes(&self, replies: &[Reply]) -> Result<Vec<RowOutcome>> {
        let reads = self.ops.iter().any(|op| op.read_key().is_some());
        let rows =
            if reads { &replies.get(self.reading).ok_or_else(malformed)?.rows[..] } else { &[] };
        let rows: HashMap<&str, _> =
            rows.iter().filter_map(|row| Some((&**row.first()?, row))).collect();
        let read =
            |key: &str| rows.get(key).map(|row| item(row)).into_iter().collect::<Option<Vec<_>>>();
        let outcome = |(op, index): (&RowOp, &usize)| {
            let reply = replies.get(*index)?;
            Some(match op {
                RowOp::Read(key) => RowOutcome::Items(read(key)?),
                RowOp::Edit { key, .. } => RowOutcome::Edited(
                    Edited {
                        is_applied: reply.affected > 0,
                        item: read(key)?.pop().map(|(_, item)| item),
                    },
                    self.least_version,
                ),
                RowOp::List { .. } => RowOutcome::Items(
                    reply.rows.iter().map(|row| item(row)).collect::<Option<_>>()?,
                ),
                _ if reply.affected == 0 => RowOutcome::Swapped(None),
                RowOp::Insert { .. } => {
                    RowOutcome::Swapped(Some(replies.get(self.numbering)?.number?))
                }
                RowOp::Update { version, .. } => {
                    RowOutcome::Swapped(Some(next(*version, self.least_version)))
                }
                RowOp::Delete { version, .. } => RowOutcome::Swapped(Some(*version)),
            })
        };
        self.ops.iter().zip(&self.indexes).map(outcome).collect::<Option<_>>().ok_or_else(malformed)
    }
}

fn item(row: &[String]) -> Option<(String, Item)> {
    let [key, value, version, written, now] = row else { return None };
    let time = |micros: &String| micros.parse().ok().map(Duration::from_micros);
    // A row with a bad time becomes an item that cannot be read, which harms no other.
    let (value, written) =
        time(written).map(|written| (value.clone(), written)).unwrap_or_default();
    Some((key.clone(), Item::new(value, version.clone(), written, time(now)?)))
}

/// [`Dialect::raise_existing`] in PostgreSQL and SQLite.
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) fn raise_on_conflict(table: &str) -> String {
    format!("ON CONFLICT (name) DO UPDATE SET version = excluded.version WHERE {table}.version < ?")
}

/// [`Dialect::set_and_tell`] in PostgreSQL and SQLite.
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) fn set_returning(table: &str, value: &str, condition: &str) -> String {
    format!("UPDATE {table} SET version = {value} WHERE {condition} RETURNING version")
}

/// [`Dialect::concat`] in PostgreSQL and SQLite.
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) fn concat_by_bars(parts: &[String]) -> String {
    parts.join(" || ")
}
