//! The store's clock: the host's monotonic clock, plus an offset that is fixed for each boot.
//!
//! The first client after a boot stores the offset, with the boot's id. It is taken from the wall
//! clock, so a kept hold lasts through a reboot, and no later step of that clock has any effect.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use lock_core::{Error, ErrorKind, Result};
use nix::time::{ClockId, clock_gettime};
use rusqlite::{Connection, OptionalExtension, params};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

#[derive(Clone, Copy)]
pub(super) struct Clock {
    offset: i64,
}

impl Clock {
    /// Finds this boot's offset in `table`, or stores it.
    pub(super) fn of(db: &Connection, table: &str, boot: &str) -> rusqlite::Result<Self> {
        if let Some(clock) = Self::find(db, table, boot).optional()? {
            return Ok(clock);
        }
        // Never before the last write, in case the wall clock has not been set yet.
        let store = format!(
            "INSERT INTO {table} (name, version, written, value) \
             SELECT '$clock', 0, MAX(?1, COALESCE(MAX(written), 0)) - ?2, ?3 FROM {table} WHERE name > '$clock' \
             ON CONFLICT (name) DO UPDATE SET written = excluded.written, value = ?3 WHERE value <> ?3"
        );
        db.execute(&store, params![wall(), monotonic()?, boot])?;
        Self::find(db, table, boot)
    }

    /// Finds this boot's offset, or goes by the wall clock as the first writer will.
    pub(super) fn without_storing(
        db: &Connection,
        table: &str,
        boot: &str,
    ) -> rusqlite::Result<Self> {
        let stored = Self::find(db, table, boot).optional()?;
        Ok(stored.unwrap_or(Self { offset: wall() - monotonic()? }))
    }

    fn find(db: &Connection, table: &str, boot: &str) -> rusqlite::Result<Self> {
        let find = format!("SELECT written FROM {table} WHERE name = '$clock' AND value = ?1");
        db.query_row(&find, [boot], |row| Ok(Self { offset: row.get(0)? }))
    }

    /// In microseconds.
    pub(super) fn now(self) -> rusqlite::Result<i64> {
        Ok(self.offset.saturating_add(monotonic()?))
    }
}

pub(super) fn boot_id() -> Result<String> {
    let id = fs::read_to_string(BOOT_ID).map_err(|error| {
        Error::new(
            ErrorKind::Unsupported,
            format!("locks on SQLite need Linux's {BOOT_ID}: {error}"),
        )
    })?;
    Ok(id.trim().to_owned())
}

fn wall() -> i64 {
    micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn monotonic() -> rusqlite::Result<i64> {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC);
    Ok(micros(now.map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?.into()))
}

fn micros(time: Duration) -> i64 {
    i64::try_from(time.as_micros()).unwrap_or(i64::MAX)
}
