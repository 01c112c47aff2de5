//! Finds the table by the catalog. Left to the search path, each role could have a table of its own,
//! and exclude nobody else.

use lock_core::{Error, ErrorKind, Result};

use crate::{
    config::invalid,
    protocol::Table,
    statement::Statement,
    store::{Database, with_cure},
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
    table.begin.iter().cloned().chain([block, "COMMIT".to_owned()]).map(Statement::plain).collect()
}

/// The one table of this name in the database, with its schema. It is made if there is none.
pub(super) async fn find(database: &dyn Database, table: &Table) -> Result<Table> {
    let select = Statement::plain(candidates(table));
    let run = async |mut statements: Vec<Statement>| {
        let at = statements.len();
        statements.push(select.clone());
        let replies =
            database.run(&statements).await.map_err(|failure| with_cure(failure.error, table))?;
        Ok::<_, Error>(replies.into_iter().nth(at).map(|reply| reply.rows).unwrap_or_default())
    };
    let mut found = run(Vec::new()).await?;
    if found.is_empty() {
        found = run(create(table)).await?;
    }
    let found: Vec<&[String; 3]> = found.iter().filter_map(|row| row.first_chunk()).collect();
    match found[..] {
        [] => Err(invalid(format!("{} is not a table; name another with table=", table.name))),
        [[name, ..]] if name.contains('?') => Err(invalid(format!(
            "the table is {name}, and a schema with `?` in its name cannot be used"
        ))),
        [[name, _, may_use]] if may_use == "t" => Ok(Table { name: name.clone(), ..table.clone() }),
        [[name, schema, _]] => {
            let message = format!(
                "the locks of this database are in {name}; an administrator can run: GRANT USAGE ON SCHEMA \
                 {schema} TO <user>; GRANT SELECT, INSERT, UPDATE, DELETE ON {name} TO <user>;"
            );
            Err(Error::new(ErrorKind::PermissionDenied, message))
        }
        _ => {
            let names: Vec<&str> = found.iter().map(|[name, ..]| &**name).collect();
            Err(invalid(format!(
                "this database has the tables {}, whose users do not exclude each other; name one, as \
                 in table={}",
                names.join(" and "),
                names[0]
            )))
        }
    }
}
