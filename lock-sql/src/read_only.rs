//! The reads of a client that only looks. Where there is no table yet, it makes none, and finds nothing.

use lock_core::Result;
use tokio::sync::OnceCell;

use crate::{
    protocol::{RowOp, RowOutcome, Table},
    store::{Database, Failure},
};

/// `found` remembers the table that `named` means.
pub(crate) async fn run(
    database: &dyn Database,
    named: &Table,
    found: &OnceCell<Table>,
    ops: &[RowOp],
) -> Result<Vec<RowOutcome>> {
    if !found.initialized()
        && let Some(table) = database.find(named).await?
    {
        let _ = found.set(table);
    }
    let nothing = vec![RowOutcome::Items(Vec::new()); ops.len()];
    let Some(table) = found.get() else { return Ok(nothing) };
    let script = table.script(ops, 0, 0);
    match database.run(&script.statements).await {
        Ok(replies) => script.outcomes(&replies),
        Err(Failure { lacks_table: true, .. }) => Ok(nothing),
        Err(failure) => Err(failure.error),
    }
}
