//! Reads a file without making or changing any. Each request opens it anew.
//!
//! Even a read-only connection makes a log for a database in WAL mode, or fails if it may not. But
//! without a log or a journal nobody is writing, and the file can be read as one that never changes.

use std::{
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Instant, SystemTime},
};

use lock_core::{Error, Result};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use rusqlite::OpenFlags;

use super::{
    clock::{Clock, boot_id},
    connection::{Config, Connection},
    error::{classify, of_io},
};
use crate::{protocol::Reply, statement::Statement, store::Failure};

pub(super) fn run(config: &Config, statements: &[Statement]) -> Result<Vec<Reply>, Failure> {
    config.check_path()?;
    let failed = |error: io::Error| Failure {
        lacks_table: error.kind() == io::ErrorKind::NotFound,
        ..of_io(&format!("{:?}", config.path), error).into()
    };
    let (path, boot) = (config.path.canonicalize().map_err(failed)?, boot_id()?);
    let read = |is_at_rest: bool| -> rusqlite::Result<Vec<Reply>> {
        let file = percent_encode(path.as_os_str().as_bytes(), NON_ALPHANUMERIC);
        let uri = format!("file:{file}?immutable={}", u8::from(is_at_rest));
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
        let db = rusqlite::Connection::open_with_flags(uri, flags)?;
        db.busy_timeout(config.timeouts.renewal)?;
        let clock = Clock::without_storing(&db, &config.table.name, &boot)?;
        let connection = Connection { db, clock, is_wal: false };
        statements.iter().map(|statement| connection.run(statement)).collect()
    };
    let give_up = Instant::now() + config.timeouts.renewal;
    while Instant::now() < give_up {
        let before = at_rest_since(&path);
        let outcome = read(before.is_some());
        // Otherwise a writer has come or gone meanwhile.
        if at_rest_since(&path) == before || before.is_none() && outcome.is_ok() {
            return outcome.map_err(|error| Failure {
                lacks_table: error.to_string().starts_with("no such table"),
                ..classify(error).into()
            });
        }
    }
    Err(Error::unavailable("the file keeps changing while it is read").into())
}

/// The time of the last change, unless a process may be writing.
fn at_rest_since(path: &Path) -> Option<SystemTime> {
    let exists = |ending: &&str| {
        let mut beside = path.as_os_str().to_owned();
        beside.push(ending);
        PathBuf::from(beside).exists()
    };
    let is_in_use = ["-wal", "-journal"].iter().any(exists);
    fs::metadata(path).ok()?.modified().ok().filter(|_| !is_in_use)
}
