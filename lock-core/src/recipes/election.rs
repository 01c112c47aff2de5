use std::sync::Arc;

use futures_util::{Stream, StreamExt};

use crate::api::{
    DistributedLock, ErrorKind, Guard, Holder, Request, Result, Status, Token, watch_name,
};

/// Leader election: the leader is the holder of a name, and its value is the holder's metadata.
///
/// ```
/// # use lock_core::{Election, MemoryLock};
/// # #[tokio::main] async fn main() -> lock_core::Result<()> {
/// let election = Election::new(MemoryLock::new(), "scheduler");
/// let term = election.campaign("10.0.0.7:8080").await?;
/// let leader = election.leader().await?.expect("there is a leader");
/// assert_eq!(leader.metadata(), Some("10.0.0.7:8080"));
/// term.release().await
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Election {
    locks: Arc<dyn DistributedLock>,
    name: Arc<str>,
}

impl Election {
    /// The election that is held on the lock `name`. It does no I/O.
    pub fn new(locks: impl DistributedLock, name: impl AsRef<str>) -> Self {
        Self { locks: Arc::new(locks), name: name.as_ref().into() }
    }

    /// Waits to lead, behind the candidates that came first. `value` is up to 4 KiB of text for
    /// observers, such as an address. The term lasts as long as the guard.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future withdraws the candidate.
    pub async fn campaign(&self, value: impl AsRef<str>) -> Result<Guard> {
        self.locks.acquire(Request::new(&self.name).with_metadata(value)).await
    }

    /// Asks the server who leads.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    pub async fn leader(&self) -> Result<Option<Holder>> {
        self.locks.inspect(&self.name).await.map(leader_in)
    }

    /// The leader, and then each change of leader, as [`watch`](crate::DistributedLockExt::watch)
    /// sees them. An observer is no candidate.
    ///
    /// # Cancel safety
    ///
    /// Dropping a call to `next` loses nothing.
    pub fn observe(&self) -> impl Stream<Item = Result<Option<Holder>>> + Send + Unpin + use<> {
        watch_name(self.locks.clone(), &self.name).map(|status| status.map(leader_in))
    }

    /// Leads with `work`, which gets the fencing token, until it returns; the next candidate then
    /// takes over at once. If the lead is lost, `work` is dropped before another leader starts, and
    /// this campaigns to call it again.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops `work`, and then hands the lead over.
    pub async fn run<F, Fut>(&self, value: impl AsRef<str>, mut work: F) -> Result<Fut::Output>
    where
        F: FnMut(Token) -> Fut,
        Fut: Future,
    {
        loop {
            let term = self.campaign(value.as_ref()).await?;
            let Ok(output) = term.while_held(work(term.token())).await else { continue };
            // Work that finished under the lock is a success, even if the release gets no answer.
            match term.release().await {
                Err(error) if error.kind() == ErrorKind::Lost => {}
                _ => return Ok(output),
            }
        }
    }
}

fn leader_in(status: Status) -> Option<Holder> {
    status.holders().first().cloned()
}
