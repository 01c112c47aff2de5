//! The [`Store`] on one connection. Operations that arrive together share a script, and a commit.

use std::sync::Arc;

use async_trait::async_trait;
use lock_core::{
    Error, ErrorKind, Result,
    driver::{
        Settings,
        recovery::Gate,
        util::{Batcher, Timeouts},
    },
    store::{Edit, Edited, Editor, Item, Page, SignalWait, Signals, Store, StoreDriver},
};
use tokio::{sync::OnceCell, time::Instant};

use crate::{
    protocol::{FLOOR_ROWS, Reply, RowOp, RowOutcome, Table, malformed},
    read_only,
    recovery::Recovery,
    signals::Wanted,
    statement::Statement,
};

const OPS_PER_SCRIPT: usize = 128;

/// One connection to a database, which is made on first use and replaced when it fails.
#[async_trait]
pub(crate) trait Database: Send + Sync + 'static {
    /// Runs the statements in order, and replies to each. After an error no transaction is open.
    async fn run(&self, statements: &[Statement]) -> Result<Vec<Reply>, Failure>;

    /// The table that every user means by this one, unless it is known not to exist.
    async fn find(&self, table: &Table) -> Result<Option<Table>> {
        Ok(Some(table.clone()))
    }

    /// Closes the connection, so that the next request makes another.
    fn disconnect(&self) {}

    /// One for each host of the URL; or none, if they are sure to reach this connection's server.
    async fn new_connections(&self) -> Vec<Box<dyn Database>> {
        Vec::new()
    }

    /// Whether a connection has been replaced since the last call, on a server with lazy commits.
    fn has_reconnected(&self) -> bool {
        false
    }

    /// The signals that [`Self::run`] raises before its statements. It lowers all others after them.
    fn signals(&self) -> &Wanted;

    /// As [`Signals::wait`].
    fn wait(self: Arc<Self>, ids: &[u64]) -> SignalWait;

    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}

pub(crate) struct Failure {
    pub(crate) error: Error,
    pub(crate) lacks_table: bool,
    /// Another transaction was in the way, and the connection is sound.
    #[cfg_attr(not(any(feature = "postgres", feature = "mysql")), expect(dead_code))]
    pub(crate) is_contention: bool,
}

#[cfg(any(feature = "postgres", feature = "mysql"))]
impl Failure {
    pub(crate) fn contention(message: &str) -> Self {
        Self { is_contention: true, ..Error::refusal(message).into() }
    }

    /// A new connection costs the server a login, which must not add to an overload.
    pub(crate) fn needs_new_connection(&self) -> bool {
        self.error.kind() == ErrorKind::Unavailable && !self.is_contention
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, lacks_table: false, is_contention: false }
    }
}

/// `connect` gives each session its connections: one for requests, and perhaps one for renewals.
pub(crate) fn driver<D: Database, const N: usize>(
    settings: &Settings,
    table: Table,
    connect: impl Fn() -> [D; N] + Send + Sync + 'static,
) -> StoreDriver {
    let (gate, timeouts) =
        (Gate::new(settings, None).map(Arc::new), Timeouts::new(settings, settings.ttl));
    let is_read_only = settings.read_only;
    StoreDriver::new(settings, move || {
        let databases = connect().map(|database| Arc::new(database) as Arc<dyn Database>);
        let recovery = gate.clone().map(|gate| Recovery::new(gate, databases.to_vec(), timeouts));
        let shared = Arc::new(SharedTable {
            named: table.clone(),
            table: OnceCell::new(),
            recovery,
            is_read_only,
        });
        let renewals =
            databases.get(1).map(|database| Arc::new(SqlStore::new(&shared, database, true)) as _);
        let for_waits = databases[N - 1].clone();
        SqlStore { renewals, for_waits, ..SqlStore::new(&shared, &databases[0], false) }
    })
}

/// What a session's connections have in common.
struct SharedTable {
    /// As the URL names it.
    named: Table,
    /// Set once it has been found and reviewed. No write comes before that.
    table: OnceCell<Table>,
    recovery: Option<Recovery>,
    is_read_only: bool,
}

impl SharedTable {
    async fn table(&self, database: &Arc<dyn Database>) -> Result<&Table> {
        let find = async || {
            let table = find_or_make(&**database, &self.named).await?;
            if let Some(recovery) = &self.recovery {
                recovery.review(database, &table, (&[], &[])).await?;
                recovery.expect_one_primary(&**database, &table).await?;
            }
            Ok(table)
        };
        self.table.get_or_try_init(|| Box::pin(find())).await
    }

    /// Only the connection that `renews` spends round trips on a review that is merely due.
    async fn run(
        &self,
        database: &Arc<dyn Database>,
        ops: &[RowOp],
        floor_row: u8,
        renews: bool,
    ) -> Result<Vec<RowOutcome>> {
        if self.is_read_only {
            return Box::pin(read_only::run(&**database, &self.named, &self.table, ops)).await;
        }
        let table = self.table(database).await?;
        let mut script =
            table.script(ops, floor_row, self.recovery.as_ref().map_or(0, Recovery::floor));
        let Some(recovery) = &self.recovery else {
            return script.outcomes(&run_on_table(&**database, table, &script.statements).await?);
        };
        let (check, own_row) = recovery.check(table, ops);
        let may_show_a_grant = ops.iter().any(RowOp::may_show_a_grant);
        script.statements.extend(may_show_a_grant.then_some(check));
        let replies = run_on_table(&**database, table, &script.statements).await?;
        let outcomes = script.outcomes(&replies)?;
        if may_show_a_grant {
            let checked =
                (replies.get(script.statements.len() - 1).ok_or_else(malformed)?, own_row.as_ref());
            let is_unchanged = recovery.is_unchanged(&**database, checked, (ops, &outcomes))?;
            if !is_unchanged || renews && recovery.is_review_due() {
                Box::pin(recovery.review(database, table, (ops, &outcomes))).await?;
            }
        }
        Ok(outcomes)
    }
}

struct SqlStore {
    shared: Arc<SharedTable>,
    database: Arc<dyn Database>,
    batcher: Batcher<RowOp, RowOutcome>,
    renewals: Option<Arc<dyn Store>>,
    for_waits: Arc<dyn Database>,
}

impl SqlStore {
    fn new(shared: &Arc<SharedTable>, database: &Arc<dyn Database>, renews: bool) -> Self {
        let (sender, floor_row) = ((shared.clone(), database.clone()), fastrand::u8(..FLOOR_ROWS));
        let send = move |ops: Vec<RowOp>| {
            let (shared, database) = sender.clone();
            async move {
                Ok(shared
                    .run(&database, &ops, floor_row, renews)
                    .await?
                    .into_iter()
                    .map(Ok)
                    .collect())
            }
        };
        let batcher = Batcher::spawn(1, OPS_PER_SCRIPT, send);
        Self {
            shared: shared.clone(),
            database: database.clone(),
            batcher,
            renewals: None,
            for_waits: database.clone(),
        }
    }

    async fn items(&self, op: RowOp) -> Result<Vec<(String, Item)>> {
        let RowOutcome::Items(items) = self.batcher.call(op).await? else { return Err(mismatch()) };
        Ok(items)
    }

    async fn delete_row(&self, key: &str, expected: &str, is_lazy: bool) -> Result<bool> {
        let op = RowOp::Delete { key: key.to_owned(), version: number(expected)?, is_lazy };
        Ok(self.swap(op).await?.is_some())
    }

    async fn swap(&self, op: RowOp) -> Result<Option<u64>> {
        let RowOutcome::Swapped(version) = self.batcher.call(op).await? else {
            return Err(mismatch());
        };
        Ok(version)
    }
}

async fn find_or_make(database: &dyn Database, named: &Table) -> Result<Table> {
    if let Some(table) = database.find(named).await? {
        return Ok(table);
    }
    let created = database.run(&(named.dialect.create)(named)).await;
    created.map_err(|failure| with_cure(failure.error, named))?;
    let missing =
        || Error::invalid(format!("{} is not a table; name another with table=", named.name));
    database.find(named).await?.ok_or_else(missing)
}

/// Runs `statements`, and makes the table first if it is missing.
pub(crate) async fn run_on_table(
    database: &dyn Database,
    table: &Table,
    statements: &[Statement],
) -> Result<Vec<Reply>> {
    let error = match database.run(statements).await {
        Ok(replies) => return Ok(replies),
        Err(Failure { error, lacks_table: false, .. }) => error,
        Err(_) => {
            // It also fails if another client makes the table at the same moment.
            let created = database.run(&(table.dialect.create)(table)).await;
            match (database.run(statements).await, created) {
                (Ok(replies), _) => return Ok(replies),
                (Err(Failure { lacks_table: true, .. }), Err(failure)) | (Err(failure), _) => {
                    failure.error
                }
            }
        }
    };
    Err(with_cure(error, table))
}

/// Adds to a refusal the statements that an administrator can run.
fn with_cure(error: Error, table: &Table) -> Error {
    if error.kind() != ErrorKind::PermissionDenied || !error.to_string().contains(" denied ") {
        return error;
    }
    let ([create, fill], name) = (table.create(), &table.name);
    let message = format!(
        "{error}; an administrator can run: {create}; {fill}; GRANT SELECT, INSERT, UPDATE, DELETE ON {name} TO <user>;"
    );
    Error::new(ErrorKind::PermissionDenied, message)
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
        Ok(self.items(RowOp::Read(key.to_owned())).await?.pop().map(|(_, item)| item))
    }

    async fn write(
        &self,
        key: &str,
        value: &str,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        let (key, value) = (key.to_owned(), value.to_owned());
        let op = match expected {
            Some(version) => RowOp::Update { key, value, version: number(version)? },
            None => RowOp::Insert { key, value },
        };
        Ok(self.swap(op).await?.map(|version| version.to_string()))
    }

    async fn delete(&self, key: &str, expected: &str) -> Result<bool> {
        self.delete_row(key, expected, false).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<(String, Item)>> {
        self.items(RowOp::List { prefix: prefix.to_owned(), from: String::new(), limit: None })
            .await
    }

    async fn list_page(&self, prefix: &str, from: &str, limit: usize) -> Result<Page> {
        let (prefix, from) = (prefix.to_owned(), from.to_owned());
        let mut items = self.items(RowOp::List { prefix, from, limit: Some(limit + 1) }).await?;
        let next = if items.len() > limit { items.pop() } else { None };
        Ok(Page { items, next: next.map(|(key, _)| key).unwrap_or_default() })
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

    fn editor(&self) -> Option<&dyn Editor> {
        Some(self)
    }

    fn signals(&self) -> Option<&dyn Signals> {
        Some(self)
    }

    fn gate(&self) -> Option<&Gate> {
        Some(&self.shared.recovery.as_ref()?.gate)
    }

    fn outdated_below(&self) -> u64 {
        self.shared.recovery.as_ref().map_or(0, Recovery::outdated_below)
    }

    async fn confirm_server(&self, is_holding: bool) -> Result<Option<Instant>> {
        let SharedTable { recovery: Some(recovery), named, .. } = &*self.shared else {
            return Ok(None);
        };
        recovery.confirm_server(&*self.database, named, is_holding).await
    }

    async fn warnings(&self) -> Vec<String> {
        self.database.warnings()
    }
}

#[async_trait]
impl Editor for SqlStore {
    async fn edit(&self, key: &str, edit: Edit) -> Result<Edited> {
        match self.batcher.call(RowOp::Edit { key: key.to_owned(), edit }).await? {
            RowOutcome::Edited(edited, _) => Ok(edited),
            _ => Err(mismatch()),
        }
    }

    async fn delete_lazily(&self, key: &str, expected: &str) -> Result<bool> {
        self.delete_row(key, expected, true).await
    }

    fn may_have_undone_deletes(&self) -> bool {
        self.database.has_reconnected()
    }
}

impl Signals for SqlStore {
    fn raise(&self, id: u64) {
        self.database.signals().0.lock().insert(id);
    }

    fn lower(&self, id: u64) {
        self.database.signals().0.lock().remove(&id);
    }

    fn wait(&self, ids: &[u64]) -> SignalWait {
        self.for_waits.clone().wait(ids)
    }
}
