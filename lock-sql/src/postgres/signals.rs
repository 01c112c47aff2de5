//! [Signals](crate::signals) as advisory locks of the session.

use std::time::Duration;

use crate::{
    statement::{Statement, Value},
    waits::LOOK,
};

/// An expression that is true if the connection may hold and await signals. Behind a pooler, they would
/// stay on a server process that others use. A pooler passes the application's name on with `SET`, so the
/// name's source is `client` only if the server process has read this client's own login.
pub(super) const PROBE: &str = "(SELECT source = 'client' AND setting = ? FROM pg_settings WHERE name = 'application_name') \
    AND has_function_privilege('pg_try_advisory_lock(bigint)', 'EXECUTE') \
    AND has_function_privilege('pg_advisory_unlock(bigint)', 'EXECUTE') \
    AND has_function_privilege('pg_advisory_unlock_all()', 'EXECUTE')";

pub(super) const LOWER_ALL: &str = "SELECT pg_advisory_unlock_all()";

/// Its reply has the server's process id, as has that of [`lower`].
pub(super) fn raise(ids: &[u64]) -> Option<Statement> {
    for_each("pg_try_advisory_lock", ids)
}

pub(super) fn lower(ids: &[u64]) -> Option<Statement> {
    for_each("pg_advisory_unlock", ids)
}

fn for_each(function: &str, ids: &[u64]) -> Option<Statement> {
    let sql = || format!("SELECT pg_backend_pid(), {function}(unnest(?::bigint[]))");
    (!ids.is_empty()).then(|| Statement::new(sql(), [Value::Text(array(ids))]))
}

/// Blocks for up to `limit`, and then selects those of `ids` that are not raised.
pub(super) fn block(ids: &[u64], limit: Duration) -> String {
    let all = array(ids);
    let lowered =
        format!("FROM unnest('{all}'::bigint[]) id WHERE pg_try_advisory_xact_lock_shared(id)");
    let block = match ids {
        [id] => format!("PERFORM pg_advisory_xact_lock_shared('{}'::bigint);", id.cast_signed()),
        _ => format!(
            "FOR look IN 1..{} LOOP EXIT WHEN EXISTS (SELECT {lowered}); PERFORM pg_sleep({}); END LOOP;",
            limit.as_millis().div_ceil(LOOK.as_millis()),
            LOOK.as_secs_f64()
        ),
    };
    let limit = limit.as_millis().max(1);
    // A timeout that is not caught would be logged as an error. The second is the role's `statement_timeout`.
    let catch = "EXCEPTION WHEN lock_not_available OR query_canceled THEN";
    format!(
        "SET LOCAL lock_timeout = {limit}; DO $$ BEGIN {block} {catch} END $$; SELECT id {lowered}"
    )
}

fn array(ids: &[u64]) -> String {
    let ids: Vec<_> = ids.iter().map(|id| id.cast_signed().to_string()).collect();
    format!("{{{}}}", ids.join(","))
}
