//! One connection, on a thread of its own, since SQLite's calls block.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use lock_core::{Error, ErrorKind, Result, driver::util::Timeouts, store::SignalWait};
use rusqlite::{ErrorCode, OpenFlags, types::ValueRef};
use tokio::sync::{Semaphore, oneshot};

use super::{
    claim::Claim,
    clock::{Clock, boot_id},
    error::{classify, of_io},
    location, read_only,
    signals::{self, Listeners},
};
use crate::{
    protocol::{Reply, Table},
    signals::{Changes, MOST_AWAITED, Raised, Wanted},
    statement::{Statement, Value},
    store::{Database, Failure},
};

pub(super) struct Config {
    pub(super) path: PathBuf,
    /// As the URL has it.
    pub(super) typed_path: PathBuf,
    pub(super) may_create: bool,
    pub(super) is_read_only: bool,
    pub(super) table: Table,
    pub(super) timeouts: Timeouts,
}

/// Has the next commit skip the disk. That is safe only in WAL mode, so it is left out in any other.
pub(super) const LAZY: &str = "PRAGMA synchronous = NORMAL";

type Job = (Vec<Statement>, Changes, oneshot::Sender<Result<Vec<Reply>, Failure>>);

/// The thread ends when this is dropped.
pub(super) struct Sqlite {
    jobs: Result<mpsc::Sender<Job>>,
    signals: Wanted,
    raised: Raised,
    descriptors: Arc<Semaphore>,
}

impl Sqlite {
    pub(super) fn start(config: Arc<Config>) -> Self {
        let (sender, jobs) = mpsc::channel::<Job>();
        let serve = move || {
            let (mut connection, mut listeners) = (None, Listeners::default());
            for (statements, changes, reply) in jobs {
                let outcome = listeners.around(changes, || match config.is_read_only {
                    _ if reply.is_closed() => Ok(Vec::new()),
                    true => read_only::run(&config, &statements),
                    false => {
                        open_and_run(&mut connection, &config, &statements).map_err(Failure::from)
                    }
                });
                let _ = reply.send(outcome);
            }
        };
        let started = thread::Builder::new().name("lock-any-sqlite".to_owned()).spawn(serve);
        let jobs = started.map(|_| sender).map_err(|error| of_io("cannot start a thread", error));
        Self {
            jobs,
            signals: Wanted::default(),
            raised: Raised::new(true),
            descriptors: Arc::new(Semaphore::new(MOST_AWAITED)),
        }
    }
}

#[async_trait]
impl Database for Sqlite {
    async fn run(&self, statements: &[Statement]) -> Result<Vec<Reply>, Failure> {
        let (reply, replied) = oneshot::channel();
        let changes = self.raised.changes(&self.signals);
        let _ =
            self.jobs.as_ref().map_err(Error::clone)?.send((statements.to_vec(), changes, reply));
        replied.await.map_err(|_| Error::new(ErrorKind::Lost, "SQLite's thread has ended"))?
    }

    fn signals(&self) -> &Wanted {
        &self.signals
    }

    fn wait(self: Arc<Self>, ids: &[u64]) -> SignalWait {
        signals::wait(ids, self.descriptors.clone())
    }
}

fn open_and_run(
    connection: &mut Option<(Connection, Claim)>,
    config: &Config,
    statements: &[Statement],
) -> Result<Vec<Reply>> {
    let (connection, claim) = match connection {
        Some(connection) => connection,
        None => connection.insert(Connection::open(config)?),
    };
    let give_up = Instant::now() + (config.timeouts.renewal * 2).min(config.timeouts.request / 2);
    claim.check()?;
    let run = |statement: &Statement| while_busy(give_up, || connection.run(statement));
    let replies = statements.iter().map(run).collect();
    if !connection.db.is_autocommit() {
        connection.db.execute_batch("ROLLBACK").map_err(classify)?;
    }
    claim.check()?;
    replies
}

impl Config {
    /// SQLite has one message for all the reasons why it cannot open a file.
    pub(super) fn check_path(&self) -> Result<()> {
        let path = &self.path;
        location::refuse_missing_slash(&self.typed_path, path)?;
        let needed = path.parent().filter(|_| self.may_create).unwrap_or(path);
        fs::metadata(needed).map_err(|error| of_io(&format!("{needed:?}"), error))?;
        if path.is_dir() {
            return Err(Error::invalid(format!("{path:?} is a directory; name a file in it")));
        }
        Ok(())
    }
}

pub(super) struct Connection {
    pub(super) db: rusqlite::Connection,
    pub(super) clock: Clock,
    pub(super) is_wal: bool,
}

impl Connection {
    fn open(config: &Config) -> Result<(Self, Claim)> {
        let (Config { path, table, .. }, boot) = (config, boot_id()?);
        let mut flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        flags.set(OpenFlags::SQLITE_OPEN_CREATE, config.may_create);
        config.check_path()?;
        let db = rusqlite::Connection::open_with_flags(path, flags).map_err(classify)?;
        location::check(path)?;
        let claim = Claim::take(path)?;
        db.busy_timeout(Duration::ZERO).map_err(classify)?;
        db.set_prepared_statement_cache_capacity(64);
        let set_up = || {
            // A database that holds anything may be the application's, whose journal mode stays.
            if db.query_row("PRAGMA page_count", [], |row| row.get::<_, i64>(0))? == 0 {
                db.execute_batch("PRAGMA journal_mode = WAL")?;
            }
            db.execute_batch("PRAGMA synchronous = FULL")?;
            match db.prepare(&format!("SELECT 1 FROM {}", table.name)) {
                Err(error) if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) => {
                    let creation = db.unchecked_transaction()?;
                    creation.execute_batch(&table.create().join(";"))?;
                    creation.commit()?;
                }
                found => drop(found?),
            }
            let mode: String = db.query_row("PRAGMA journal_mode", [], |row| row.get(0))?;
            Ok((Clock::of(&db, &table.name, &boot)?, mode == "wal"))
        };
        let (clock, is_wal) = while_busy(Instant::now() + config.timeouts.request / 2, set_up)?;
        Ok((Self { db, clock, is_wal }, claim))
    }

    pub(super) fn run(&self, statement: &Statement) -> rusqlite::Result<Reply> {
        if statement.sql == LAZY && !self.is_wal {
            Ok(Reply::of_rows(0, Vec::new()))
        } else if statement.is_worth_preparing() {
            self.execute(&mut *self.db.prepare_cached(&statement.sql)?, &statement.values)
        } else {
            self.execute(&mut self.db.prepare(&statement.sql)?, &statement.values)
        }
    }

    fn execute(
        &self,
        statement: &mut rusqlite::Statement<'_>,
        values: &[Value],
    ) -> rusqlite::Result<Reply> {
        let now = statement.parameter_index(":now")?;
        if let Some(now) = now {
            statement.raw_bind_parameter(now, self.clock.now()?)?;
        }
        for (index, value) in (1..).filter(|index| Some(*index) != now).zip(values) {
            match value {
                Value::Text(text) => statement.raw_bind_parameter(index, text)?,
                Value::Number(number) => {
                    statement.raw_bind_parameter(index, number.cast_signed())?
                }
            }
        }
        let columns = statement.column_count();
        let text = |value: ValueRef<'_>| match value {
            ValueRef::Integer(number) => number.to_string(),
            value => String::from_utf8_lossy(value.as_bytes().unwrap_or_default()).into_owned(),
        };
        let (mut found, mut rows) = (statement.raw_query(), Vec::new());
        while let Some(row) = found.next()? {
            rows.push(
                (0..columns)
                    .map(|at| row.get_ref(at).map(text))
                    .collect::<rusqlite::Result<_>>()?,
            );
        }
        Ok(Reply::of_rows(self.db.changes(), rows))
    }
}

/// SQLite's own handler sleeps ever longer, so that a process which has waited loses to newcomers. These
/// pauses start at a fraction of a commit, and stay short.
fn while_busy<T>(give_up: Instant, attempt: impl Fn() -> rusqlite::Result<T>) -> Result<T> {
    let mut longest_pause = 50;
    loop {
        match attempt() {
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
                    && Instant::now() < give_up =>
            {
                thread::sleep(Duration::from_micros(fastrand::u64(1..longest_pause)));
                longest_pause = (longest_pause * 3 / 2).min(2000);
            }
            outcome => return outcome.map_err(classify),
        }
    }
}
