//! The session of a client that only looks. It has no record, and leaves the dead where they are.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{
    StreamExt, TryStreamExt,
    future::{BoxFuture, try_join_all},
    stream,
};
use tokio::time::timeout;

use super::{
    pace::{POLL, RARE_POLL},
    queue::Queue,
    records::{QUEUES, Records},
    sessions::OtherSessions,
    swap::View,
    sweep::unless_garbled,
};
use crate::{
    Result,
    driver::{Entry, Place, Renewal, Roster, Session, Standing, Stored, session::only_looks},
    system::HashSet,
};

const NAMES_AT_ONCE: usize = 64;

#[derive(Clone)]
pub(super) struct ReadOnlySession {
    records: Records,
    others: Arc<OtherSessions>,
}

impl ReadOnlySession {
    pub(super) async fn open(records: Records) -> Result<Self> {
        records.patient().read(&records.key(QUEUES, "")).await?;
        Ok(Self { records, others: Arc::new(OtherSessions::new(None)) })
    }

    /// The queue without the entries that have run out by the store's clock.
    async fn alive(&self, View { mut queue, now, .. }: View) -> Result<Queue> {
        let sessions: HashSet<_> =
            queue.entries.iter().filter_map(|queued| queued.session).collect();
        let if_dead = async |session| -> Result<_> {
            Ok((!self.others.is_alive(&self.records, session).await?).then_some(session))
        };
        let dead: HashSet<_> =
            try_join_all(sessions.into_iter().map(if_dead)).await?.into_iter().flatten().collect();
        queue.prune(now, |session, _| dead.contains(&session));
        Ok(queue)
    }

    async fn queue(&self, key: &str) -> Result<(Queue, Duration)> {
        let view = View::read(&self.records, key).await?;
        let now = view.now;
        Ok((self.alive(view).await?, now))
    }
}

#[async_trait]
impl Session for ReadOnlySession {
    fn ttl(&self) -> Duration {
        self.records.timeouts.ttl
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        self.others.forget_older_than(self.ttl() * 2);
        self.records.read(&self.records.key(QUEUES, "")).await?;
        Ok(Renewal::new(roster.taken_at()))
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        let (queue, now) = self.queue(&self.records.key(QUEUES, name)).await?;
        Ok(queue.entries.iter().map(|queued| queued.stored(now)).collect())
    }

    async fn watch(&self, name: &str) -> Result<BoxFuture<'static, ()>> {
        let (this, store) = (self.clone(), self.records.store.clone());
        let key = self.records.key(QUEUES, name);
        let mut hints = store.hints(&key).chain(stream::pending());
        let (seen, _) = self.queue(&key).await?;
        Ok(Box::pin(async move {
            loop {
                let pause = if store.hints_are_complete() { RARE_POLL } else { POLL };
                let _ = timeout(pause, hints.next()).await;
                if !this.queue(&key).await.is_ok_and(|(queue, _)| queue == seen) {
                    return;
                }
            }
        }))
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let if_in_use = async |(name, item): (String, _)| -> Result<Option<String>> {
            let queue = async { self.alive(View::of(&self.records, &name, item)?).await };
            let queue = unless_garbled(queue.await)?;
            Ok(queue.is_none_or(|queue| !queue.entries.is_empty()).then_some(name))
        };
        let listed = stream::iter(self.records.list(QUEUES, prefix).await?);
        let names: Vec<_> = listed.map(if_in_use).buffered(NAMES_AT_ONCE).try_collect().await?;
        Ok(names.into_iter().flatten().collect())
    }

    async fn close(&self) -> Result<()> {
        Ok(())
    }

    async fn join(&self, _: &Entry, _: &str) -> Result<(Place, Standing)> {
        Err(only_looks())
    }

    async fn check(&self, _: &Entry, _: Place) -> Result<Standing> {
        Err(only_looks())
    }

    async fn amend(&self, _: &Entry, _: Place, _: &str) -> Result<bool> {
        Err(only_looks())
    }

    async fn leave(&self, _: &Entry) -> Result<bool> {
        Err(only_looks())
    }

    async fn evict(&self, _: &str, _: &Stored) -> Result<bool> {
        Err(only_looks())
    }
}
