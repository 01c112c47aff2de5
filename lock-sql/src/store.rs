//! The [`Store`] on one connection. Operations that arrive together share a script, and a commit.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream};
use lock_core::{
    Error, ErrorKind, Result,
    driver::util::Batcher,
    store::{Item, Store},
};

use crate::{
    protocol::{MARKS, Op, Outcome, Reply, Table},
    statement::Statement,
};

const OPS_PER_SCRIPT: usize = 128;

/// One connection to a database, which is made on first use and replaced when it fails.
#[async_trait]
pub(crate) trait Database: Send + Sync + 'static {
    /// Runs the statements in order, and replies to each. After an error no transaction is open.
    async fn run(&self, statements: &[Statement]) -> Result<Vec<Reply>, Failure>;

    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// As [`Store::hints`].
    fn hints(&self, _key: &str) -> BoxStream<'static, ()> {
        Box::pin(stream::pending())
    }

    /// As [`Store::announce`].
    async fn announce(&self, _key: &str) {}
}

pub(crate) struct Failure {
    pub(crate) error: Error,
    pub(crate) lacks_table: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, lacks_table: false }
    }
}

pub(crate) struct SqlStore {
    database: Arc<dyn Database>,
    batcher: Batcher<Op, Outcome>,
    renewals: Option<Arc<dyn Store>>,
}

impl SqlStore {
    pub(crate) fn new(table: &Arc<Table>, database: impl Database) -> Self {
        let (database, table, mark) = (Arc::new(database), table.clone(), fastrand::u8(..MARKS));
        let sender = database.clone();
        let send = move |ops: Vec<Op>| {
            let (database, table) = (sender.clone(), table.clone());
            async move {
                let script = table.script(&ops, mark);
                let replies = run_on_table(&*database, &table, &script.statements).await?;
                Ok(script.outcomes(&replies)?.into_iter().map(Ok).collect())
            }
        };
        Self { database, batcher: Batcher::spawn(1, OPS_PER_SCRIPT, send), renewals: None }
    }

    /// A store with a second connection, for renewals.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn pair(table: &Arc<Table>, [requests, renewals]: [impl Database; 2]) -> Self {
        Self { renewals: Some(Arc::new(Self::new(table, renewals))), ..Self::new(table, requests) }
    }

    async fn items(&self, op: Op) -> Result<Vec<(String, Item)>> {
        let Outcome::Items(items) = self.batcher.call(op).await? else { return Err(mismatch()) };
        Ok(items)
    }

    async fn swap(&self, op: Op) -> Result<Option<u64>> {
        let Outcome::Swapped(version) = self.batcher.call(op).await? else {
            return Err(mismatch());
        };
        Ok(version)
    }
}

/// Runs `statements`, and makes the table first if it is missing.
async fn run_on_table(
    database: &dyn Database,
    table: &Table,
    statements: &[Statement],
) -> Result<Vec<Reply>> {
    let error = match database.run(statements).await {
        Ok(replies) => return Ok(replies),
        Err(Failure { error, lacks_table: false }) => error,
        Err(_) => {
            // It also fails if another client makes the table at the same moment.
            let created = database.run(&[Statement::plain(table.create())]).await;
            match (database.run(statements).await, created) {
                (Ok(replies), _) => return Ok(replies),
                (Err(Failure { lacks_table: true, .. }), Err(failure)) | (Err(failure), _) => {
                    failure.error
                }
            }
        }
    };
    if error.kind() != ErrorKind::PermissionDenied || !error.to_string().contains(" denied ") {
        return Err(error);
    }
    let (create, name) = (table.create(), &table.name);
    let message = format!(
        "{error}; an administrator can run: {create}; GRANT SELECT, INSERT, UPDATE, DELETE ON {name} TO <user>;"
    );
    Err(Error::new(ErrorKind::PermissionDenied, message))
}

fn mismatch() -> Error {
    Error::new(ErrorKind::Other, "an operation got the outcome of another")
}

fn number(version: &str) -> Result<u64> {
    version
        .parse()
        .map_err(|_| Error::new(ErrorKind::Other, format!("a row has the version {version:?}")))
}

#[async_trait]
impl Store for SqlStore {
    async fn read(&self, key: &str) -> Result<Option<Item>> {
        Ok(self.items(Op::Read(key.to_owned())).await?.pop().map(|(_, item)| item))
    }

    async fn write(
        &self,
        key: &str,
        value: &str,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        let (key, value) = (key.to_owned(), value.to_owned());
        let op = match expected {
            Some(version) => Op::Update { key, value, version: number(version)? },
            None => Op::Insert { key, value },
        };
        Ok(self.swap(op).await?.map(|version| version.to_string()))
    }

    async fn delete(&self, key: &str, expected: &str) -> Result<bool> {
        Ok(self
            .swap(Op::Delete { key: key.to_owned(), version: number(expected)? })
            .await?
            .is_some())
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Item)>> {
        self.items(Op::List(prefix.to_owned())).await
    }

    fn versions_rise(&self) -> bool {
        true
    }

    fn max_value(&self) -> usize {
        1024 * 1024
    }

    fn for_renewals(&self) -> Option<Arc<dyn Store>> {
        self.renewals.clone()
    }

    fn hints(&self, key: &str) -> BoxStream<'static, ()> {
        self.database.hints(key)
    }

    async fn announce(&self, key: &str) {
        self.database.announce(key).await;
    }

    async fn warnings(&self) -> Vec<String> {
        self.database.warnings()
    }
}
