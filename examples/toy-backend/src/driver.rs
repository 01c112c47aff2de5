//! The driver. Retries, deadlines, cancellation and when to renew are the engine's business.

use std::{pin::Pin, sync::Arc, time::Duration};

use lock_core::driver::{util::*, *};
use lock_core::{Error, ErrorKind, Result, async_trait};
use tarpc::{context, serde_transport::tcp, tokio_serde::formats::Json};

use crate::protocol::{Action, Reply, Row, ToyClient};

pub(crate) struct ToyDriver(pub(crate) LockUrl);

#[async_trait]
impl Driver for ToyDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let (url, Settings { ttl, namespace, .. }) = (&self.0, self.0.settings());
        let server = Reconnector::new(url.hosts(), Timeouts::new(url.settings(), *ttl));
        let session = ToySession { id: fastrand::u64(..), root: format!("{namespace}/"), server };
        session.call(Action::Open(*ttl, url.setting("secret").unwrap_or("").into())).await?;
        Ok(Arc::new(session))
    }
}

/// The server knows a session by its id, so it outlives a connection.
struct ToySession {
    id: u64,
    root: String,
    server: Reconnector<ToyClient>,
}

impl ToySession {
    /// Makes one attempt. If it goes unanswered, the next call gets a new connection.
    async fn call(&self, action: Action) -> Result<(Vec<Row>, u64)> {
        let limit = match action {
            Action::Renew => self.server.timeouts().renewal,
            Action::Wait(..) => Duration::from_secs(24 * 3600),
            _ => self.server.timeouts().request,
        };
        let (link, mut context) = (self.server.get(connect).await?, context::current());
        context.deadline += limit;
        let reply = async { link.run(context, self.id, action).await.map_err(unavailable) };
        match link.request(limit, reply).await? {
            Reply::Rows(rows, version) => Ok((rows, version)),
            Reply::NoSuchSession => Err(Error::new(ErrorKind::Lost, "the session has ended")),
            Reply::WrongSecret => Err(Error::new(ErrorKind::PermissionDenied, "wrong ?secret=")),
        }
    }
}

async fn connect(endpoint: Endpoint) -> Result<ToyClient> {
    let transport = tcp::connect(endpoint.address(), Json::default).await.map_err(unavailable)?;
    transport.get_ref().set_nodelay(true).map_err(unavailable)?;
    let new = ToyClient::new(Default::default(), transport);
    endpoint.clone().spawn(async move { (new.dispatch.await, endpoint.close()) });
    Ok(new.client)
}

/// The call may or may not have landed, so the engine makes it again.
fn unavailable(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::from_cause(ErrorKind::Unavailable, cause)
}

#[async_trait]
impl Session for ToySession {
    fn ttl(&self) -> Duration {
        self.server.timeouts().ttl
    }

    fn queue(self: Arc<Self>, name: Arc<str>) -> Box<dyn Queue> {
        Box::new(ToyQueue { key: self.root.clone() + &name, session: self, wait: None })
    }

    async fn renew(&self, entries: &[Entry]) -> Result<Renewal> {
        let (rows, _) = self.call(Action::Renew).await?;
        let gone =
            entries.iter().filter(|own| own.position.is_some() && find(&rows, own).is_none());
        Ok(Renewal { gone: gone.map(|entry| entry.id).collect(), ..Renewal::default() })
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let (rows, _) = self.call(Action::List(self.root.clone() + prefix)).await?;
        Ok(rows.iter().map(|row| row.key.replacen(&self.root, "", 1)).collect())
    }

    async fn close(&self) -> Result<()> {
        self.call(Action::Close).await.map(drop)
    }
}

struct ToyQueue {
    session: Arc<ToySession>,
    key: String,
    /// For the first change after a read. It is kept here, since the engine may drop `changes`.
    wait: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

#[async_trait]
impl Queue for ToyQueue {
    async fn apply(&mut self, ops: &[Op]) -> Vec<Result<Outcome>> {
        let mut outcomes = Vec::new();
        for op in ops {
            outcomes.push(self.apply_one(op).await);
        }
        outcomes
    }

    async fn changes(&mut self, waiting: &[Entry]) -> Change {
        if let Some(wait) = &mut self.wait {
            wait.await;
        }
        self.wait = None;
        Change::check_all(waiting)
    }
}

impl ToyQueue {
    async fn apply_one(&mut self, op: &Op) -> Result<Outcome> {
        let (session, key) = (self.session.clone(), self.key.clone());
        let action = match op.clone() {
            Op::Join(Entry { id, mode, .. }, record) => {
                Action::Join(key.clone(), id.to_string(), label::mode_code(mode), record)
            }
            Op::Update(entry, record) => Action::Update(entry.id.to_string(), record),
            Op::Leave(entry) => Action::Remove(entry.id.to_string(), None),
            Op::Evict(stored) => Action::Remove(stored.key, Some(stored.record)),
            Op::Revoke(stored, record, _) => Action::Revoke(stored.key, stored.record, record),
            _ => Action::Read(key.clone()),
        };
        let (rows, version) = session.call(action).await?;
        let wait = async move { drop(session.call(Action::Wait(key, version)).await) };
        self.wait.get_or_insert(Box::pin(wait));
        let stored =
            |row: Row| Stored::new(row.id, label::parse_mode(&row.mode), row.sequence, row.record);
        Ok(match (op, op.entry().and_then(|entry| find(&rows, entry))) {
            (Op::Join(..), Some((position, status))) => Outcome::Joined(position, status),
            (Op::Check(_), found) => {
                found.map_or(Outcome::GONE, |(_, status)| Outcome::Status(status))
            }
            (Op::Read | Op::Watch, _) => Outcome::Queue(rows.into_iter().map(stored).collect()),
            _ => Outcome::done_if(!rows.is_empty()),
        })
    }
}

fn find(rows: &[Row], entry: &Entry) -> Option<(Position, EntryStatus)> {
    let row = rows.iter().find(|row| row.id == entry.id.to_string())?;
    let status = if row.is_granted { EntryStatus::Granted } else { EntryStatus::Waiting };
    Some((Position::new(row.sequence), status))
}
