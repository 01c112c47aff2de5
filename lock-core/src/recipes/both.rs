use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::{join, try_join};

use crate::api::{
    DistributedLock, Guard, Holder, LockAdmin, Request, Result, Status, Token, acquire_in_order,
};
use crate::runtime::steps::{allow_steps, end_steps, is_kept};

/// Takes every lock on two backends, for a fleet that moves from one to the other. It is what a client
/// with two URLs uses.
///
/// It excludes those who use only the old backend, and those who use only the new one. A guard is lost
/// if either lock is. Its [`token`](Guard::token) is the old backend's, and its
/// [`next_token`](Guard::next_token) the new one's.
#[derive(Clone, Debug)]
pub struct Both {
    old: Arc<dyn LockAdmin>,
    new: Arc<dyn LockAdmin>,
}

impl Both {
    /// Every process must give the two in the same order, or they can deadlock.
    pub fn new(old: impl LockAdmin, new: impl LockAdmin) -> Self {
        Self { old: Arc::new(old), new: Arc::new(new) }
    }

    /// The backends on which the holder of `token` holds `name`, each with the token that it has there.
    /// The token's own backend is last, so that a call that fails halfway can be repeated.
    async fn find(&self, name: &str, token: Token) -> Result<Vec<(&dyn LockAdmin, Token)>> {
        let (on_old, on_new) = try_join(self.old.inspect(name), self.new.inspect(name)).await?;
        let (old, new, merged) = (&*self.old, &*self.new, merge(&on_old, &on_new));
        let holder = merged.holders.iter().find(|holder| holder.has_token(token));
        let holds_in =
            |status: &Status| status.holders.iter().any(|holder| holder.has_token(token));
        Ok(match holder.and_then(|holder| holder.token.zip(holder.next_token)) {
            Some((first, next)) if first == token => vec![(new, next), (old, first)],
            Some((first, next)) => vec![(old, first), (new, next)],
            None if holds_in(&on_new) && !holds_in(&on_old) => vec![(new, token)],
            None => vec![(old, token)],
        })
    }
}

fn is_same_request(one: &Holder, other: &Holder) -> bool {
    (one.mode(), one.client(), one.metadata()) == (other.mode(), other.client(), other.metadata())
}

/// A request that holds on both shows once. One that holds on the old backend and waits on the new is
/// a waiter.
fn merge(old: &Status, new: &Status) -> Status {
    let (mut only_new, mut waiting_on_new) = (new.holders.clone(), new.waiters.clone());
    let mut holders = Vec::new();
    for holder in &old.holders {
        let mut next_token = None;
        if let Some(at) = only_new.iter().position(|other| is_same_request(holder, other)) {
            next_token = only_new.remove(at).token;
        } else if let Some(at) =
            waiting_on_new.iter().position(|other| is_same_request(holder, &other.0))
        {
            waiting_on_new.remove(at);
            continue;
        }
        holders.push(Holder { next_token, ..holder.clone() });
    }
    holders.extend(only_new);
    let waiters = [&new.waiters[..], &old.waiters].concat();
    Status { holders, waiting: old.waiting + new.waiting, waiters }
}

#[async_trait]
impl DistributedLock for Both {
    async fn acquire(&self, request: Request) -> Result<Guard> {
        let timeout = request.timeout();
        let acquire =
            |index: usize, request| [&self.old, &self.new][index].as_ref().acquire(request);
        let mut guards = acquire_in_order(acquire, &[request.clone(), request], timeout).await?;
        let (new, mut old) = (guards.remove(1), guards.remove(0));
        old.next_token = Some(new.token());
        Ok(old.and(new))
    }

    async fn inspect(&self, name: &str) -> Result<Status> {
        let (old, new) = try_join(self.old.inspect(name), self.new.inspect(name)).await?;
        Ok(merge(&old, &new))
    }

    async fn next_status(&self, name: &str, seen: Option<&Status>) -> Result<Status> {
        loop {
            let (old, new) =
                try_join(self.old.next_status(name, None), self.new.next_status(name, None))
                    .await?;
            let status = merge(&old, &new);
            if seen.is_none_or(|seen| !status.has_same_holders(seen)) {
                return Ok(status);
            }
            tokio::select! {
                biased;
                changed = self.old.next_status(name, Some(&old)) => changed?,
                changed = self.new.next_status(name, Some(&new)) => changed?,
            };
        }
    }

    fn as_admin(&self) -> Option<&dyn LockAdmin> {
        Some(self)
    }
}

#[async_trait]
impl LockAdmin for Both {
    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let (mut names, on_new) = try_join(self.old.list(prefix), self.new.list(prefix)).await?;
        names.extend(on_new);
        names.sort();
        names.dedup();
        Ok(names)
    }

    async fn force_release(&self, name: &str, token: Token) -> Result<bool> {
        let (halves, mut was_held) = (self.find(name, token).await?, false);
        // Between the two releases, a step would find the second half, and ask both backends for its lock.
        let no_further_steps = match halves[..] {
            // With equal tokens, the first backend's own release takes that lock.
            [(first, own), (_, second)] if own != second && is_kept(first, name, own).await? => {
                end_steps(first, name, second).await?
            }
            _ => None,
        };
        for (backend, token) in halves {
            was_held |= backend.force_release(name, token).await?;
        }
        allow_steps(no_further_steps).await;
        Ok(was_held)
    }

    async fn extend(&self, name: &str, token: Token, keep_for: Duration) -> Result<bool> {
        for (backend, token) in self.find(name, token).await? {
            if !backend.extend(name, token, keep_for).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn close(&self) -> Result<()> {
        let (old, new) = join(self.old.close(), self.new.close()).await;
        old.and(new)
    }
}
