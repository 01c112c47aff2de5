//! Prepared statements, on a connection that is known to have no pooler on its way.
//!
//! Parsing and planning take two thirds of the server's CPU for a lock. `PREPARE` and `EXECUTE` spare
//! that, and unlike the protocol's own messages for it, they leave a transaction in one request.

use std::{collections::HashMap, net::SocketAddr};

use postgres_protocol::escape::escape_literal;

use crate::statement::Statement;

/// The name of each statement that the connection has prepared, by its SQL.
#[derive(Default)]
pub(super) struct Prepared(HashMap<String, String>);

/// An expression that is true if the server sees the client's own connection, from `local` to `peer`.
///
/// It then also sets up the session as each transaction would have to, and turns sequential scans off. A
/// plan is kept, and one that was made while the table was small would still read all of it once it has
/// grown. A catalog that must be scanned all the same then looks so costly that the server would compile
/// the query, at a large cost in CPU. So that is turned off too.
pub(super) fn probe(local: SocketAddr, peer: SocketAddr, lock_wait: u128) -> String {
    let settings = [
        ("default_transaction_isolation", "read committed"),
        ("synchronous_commit", "on"),
        ("lock_timeout", &lock_wait.to_string()),
        ("enable_seqscan", "off"),
        ("jit", "off"),
    ];
    let set = settings.map(|(name, value)| format!("set_config('{name}', '{value}', false)"));
    format!(
        "CASE WHEN (host(inet_client_addr()), inet_client_port(), inet_server_port()) = ('{}', {}, {}) \
         THEN concat({}) <> '' END",
        local.ip(),
        local.port(),
        peer.port(),
        set.join(", ")
    )
}

impl Prepared {
    /// The SQL that runs `statement`.
    pub(super) fn sql(&self, statement: &Statement) -> String {
        let Some(name) = self.0.get(&statement.sql) else {
            return statement.with_literals(escape_literal);
        };
        let values: Vec<_> =
            statement.values.iter().map(|value| value.literal(escape_literal)).collect();
        format!("EXECUTE {name}({})", values.join(", "))
    }

    /// Returns the SQL that prepares what is new among `statements`, and what will be prepared then.
    pub(super) fn plan(&self, statements: &[&Statement]) -> (Vec<String>, Self) {
        let (mut sql, mut new) = (Vec::new(), Self::default());
        for statement in statements {
            let is_known =
                self.0.contains_key(&statement.sql) || new.0.contains_key(&statement.sql);
            if is_known || !may_prepare(statement) {
                continue;
            }
            // A request that failed may have prepared it already, so no name is used twice.
            let name = format!("lock_any_{:016x}", fastrand::u64(..));
            let numbered = statement.fill((1..).map(|number| format!("${number}")));
            sql.push(format!("PREPARE {name} AS {numbered}"));
            new.0.insert(statement.sql.clone(), name);
        }
        (sql, new)
    }

    pub(super) fn add(&mut self, new: Self) {
        self.0.extend(new.0);
    }
}

fn may_prepare(statement: &Statement) -> bool {
    !statement.values.is_empty() && statement.is_worth_preparing()
}
