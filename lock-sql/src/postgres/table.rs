//! Finds the table by the catalog. Left to the search path, each role could have a table of its own,
//! and exclude nobody else.

use lock_core::{Error, ErrorKind, Result};

use crate::{
    protocol::{Table, malformed},
    statement::{Statement, Value},
    store::Database,
};

/// Held while a table is made, so that two roles do not make one each. It is "lock_any" in ASCII.
const ADVISORY_LOCK: i64 = 0x6c6f_636b_5f61_6e79;

/// Selects the tables that `table` may mean: each one's name and schema, and whether this role may use that.
fn candidates(table: &Table) -> String {
    let name = table.name.replace('\'', "''");
    format!(
        "SELECT format('%I.%I', n.nspname, c.relname), quote_ident(n.nspname), has_schema_privilege(n.oid, 'USAGE') \
         FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace \
         WHERE parse_ident('{name}') IN (ARRAY[c.relname::text], ARRAY[n.nspname::text, c.relname::text]) \
         AND c.relname = (parse_ident('{name}'))[cardinality(parse_ident('{name}'))]::name \
         AND c.relkind IN ('r', 'p') AND c.relpersistence <> 't' ORDER BY 1"
    )
}

/// The statements that make the table, unless any schema has it.
pub(super) fn create(table: &Table) -> Vec<Statement> {
    let ([create, fill], candidates) = (table.create(), candidates(table));
    let block = format!(
        "DO $lock_any$ BEGIN PERFORM pg_advisory_xact_lock({ADVISORY_LOCK}); \
         IF NOT EXISTS ({candidates}) THEN {create}; {fill}; END IF; END $lock_any$"
    );
    let prefer = |schemas: &String| {
        let sql = "SELECT set_config('search_path', concat_ws(',', ?::text, \
                   nullif(current_setting('search_path'), '')), true)";
        Statement::new(sql.to_owned(), [Value::text(schemas)])
    };
    table.transaction(table.search_path.iter().map(prefer).chain([Statement::plain(block)]))
}

/// The one table of this name in the database, with its schema.
pub(super) async fn find(database: &dyn Database, table: &Table) -> Result<Option<Table>> {
    let replies = database.run(&[Statement::plain(candidates(table))]).await;
    let first = replies.map_err(|failure| failure.error)?.into_iter().next();
    let found = first.ok_or_else(malformed)?.rows;
    let found: Vec<&[String; 3]> = found.iter().filter_map(|row| row.first_chunk()).collect();
    match found[..] {
        [] => Ok(None),
        [[name, ..]] if name.contains('?') => Err(Error::invalid(format!(
            "the table is {name}, and a schema with `?` in its name cannot be used"
        ))),
        [[name, _, may_use]] if may_use == "t" => {
            Ok(Some(Table { name: name.clone(), ..table.clone() }))
        }
        [[name, schema, _]] => {
            let message = format!(
                "the locks of this database are in {name}; an administrator can run: GRANT USAGE ON SCHEMA \
                 {schema} TO <user>; GRANT SELECT, INSERT, UPDATE, DELETE ON {name} TO <user>;"
            );
            Err(Error::new(ErrorKind::PermissionDenied, message))
        }
        _ => {
            let names: Vec<&str> = found.iter().map(|[name, ..]| &**name).collect();
            Err(Error::invalid(format!(
                "this database has the tables {}, whose users do not exclude each other; name one, as \
                 in table={}",
                names.join(" and "),
                names[0]
            )))
        }
    }
}
