//! Where runs are remembered: as shared, kept holds on `<name>#run=<key>`.
//!
//! An attempt takes one when it starts, and holds it while it runs. It takes another when it ends. Each
//! key has a name of its own, so the other keys cost a call nothing.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use percent_encoding::percent_decode_str;
use tokio::time::sleep;

use super::run::{Run, RunOutcome};
use crate::api::{
    DistributedLock, Error, ErrorKind, Guard, MAX_KEEP, Mode, Request, Result, Token, name,
};

pub(super) const INFIX: &str = "#run=";
const KEEP_POLL: Duration = Duration::from_millis(200);
const POLLS_FOR_A_WITHDRAWAL: u32 = 10;
const READS_AT_ONCE: usize = 32;

/// The records of one key.
#[derive(Clone, Debug)]
pub(crate) struct Records {
    locks: Arc<dyn DistributedLock>,
    pub(crate) key: Arc<str>,
    name: Arc<str>,
    pub(crate) retention: Duration,
}

impl Records {
    pub(crate) fn new(
        locks: &Arc<dyn DistributedLock>,
        lock: &str,
        key: &str,
        retention: Duration,
    ) -> Result<Self> {
        name::validate(lock)?;
        // Without a `#` in the key, no two pairs of lock and key have the same name.
        let name = format!("{lock}{INFIX}{}", key.replace('%', "%25").replace('#', "%23"));
        let problem = if key.is_empty() {
            "the key is empty".to_owned()
        } else if name.len() > name::MAX_BYTES {
            let (bytes, most) = (name.len() - INFIX.len(), name::MAX_BYTES - INFIX.len());
            format!("its name and the key have {bytes} bytes together; at most {most} are allowed")
        } else if retention.is_zero() || retention > MAX_KEEP {
            format!(
                "a retention of {retention:?} is out of range; it must be above zero, and at most 366 days"
            )
        } else {
            return Ok(Self {
                locks: locks.clone(),
                key: key.into(),
                name: name.into(),
                retention,
            });
        };
        Err(Error::invalid(format!("lock {lock:?}: {problem}")))
    }

    /// The [decisive](Run::decisive_in) run. It waits through outages.
    pub(crate) async fn read(&self) -> Result<Option<Run>> {
        Ok(Run::decisive_in(&self.key, &self.locks.next_status(&self.name, None).await?))
    }

    /// As [`Self::read`], for the holder of the lock, so that no run can be going. One that seems to be gets a
    /// moment to let go of its record, which it may be withdrawing.
    pub(crate) async fn read_under_lock(&self) -> Result<Option<Run>> {
        for _ in 0..POLLS_FOR_A_WITHDRAWAL {
            match self.read().await? {
                Some(run) if run.outcome() == RunOutcome::Running => sleep(KEEP_POLL).await,
                last => return Ok(last),
            }
        }
        Ok(self.read().await?.map(Run::stopped))
    }

    /// As [`Self::read`], within the request timeout.
    pub(super) async fn try_read(&self) -> Result<Option<Run>> {
        Ok(Run::decisive_in(&self.key, &self.locks.inspect(&self.name).await?))
    }

    /// Waits until the decisive run is [final](Run::is_final). A death does not wake it.
    pub(crate) async fn until_final(&self, retries: u32) -> Result<Run> {
        let mut seen = None;
        loop {
            let status = self.locks.next_status(&self.name, seen.as_ref()).await?;
            if let Some(run) =
                Run::decisive_in(&self.key, &status).filter(|run| run.is_final(retries))
            {
                return Ok(run);
            }
            // No watch tells when a hold becomes kept.
            seen = Some(status).filter(|status| {
                status.holders().iter().all(|holder| holder.kept_until().is_some())
            });
            if seen.is_none() {
                sleep(KEEP_POLL).await;
            }
        }
    }

    /// The record outlasts its guard by the retention, counted from now.
    pub(crate) async fn write(&self, run: &Run) -> Result<Guard> {
        let request = Request::new(&self.name).with_mode(Mode::Shared);
        let request = request.with_metadata(run.to_metadata()).with_keep_for(self.retention);
        self.locks.acquire(Request { leaves_unconfirmed_keep: true, ..request }).await
    }

    /// Counts the retention of the record with `token` from now, if the lock can do that.
    pub(super) async fn refresh(&self, token: Token) {
        if let Some(admin) = self.locks.as_admin()
            && let Err(error) = admin.extend(&self.name, token, self.retention).await
        {
            tracing::warn!(%error, "the record of a run could not be extended");
        }
    }
}

/// Every run of `lock` that is remembered, oldest first.
pub(super) async fn all_runs(locks: &dyn DistributedLock, lock: &str) -> Result<Vec<Run>> {
    name::validate(lock)?;
    let Some(admin) = locks.as_admin() else {
        let message = format!("{locks:?} cannot list runs, since it does not forward `as_admin`");
        return Err(Error::new(ErrorKind::Unsupported, message));
    };
    let prefix = &format!("{lock}{INFIX}");
    let read = |name: String| async move {
        let Some(key) = name.strip_prefix(prefix).filter(|key| !key.contains('#')) else {
            return Ok(Vec::new());
        };
        let status = locks.inspect(&name).await?;
        Result::Ok(Run::all_in(&percent_decode_str(key).decode_utf8_lossy(), &status))
    };
    let names = stream::iter(admin.list(prefix).await?);
    let mut runs = names.map(read).buffered(READS_AT_ONCE).try_concat().await?;
    runs.sort_by_key(Run::started);
    Ok(runs)
}
