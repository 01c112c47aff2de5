//! A run that is under way in this process.

use std::sync::Arc;

use tokio::{task::JoinSet, time::sleep};

use super::{
    records::Records,
    run::{Run, RunOutcome},
};
use crate::api::{Guard, Result};

/// The right to run the work for one key, from [`Once::begin`](super::Once::begin). Its start has been
/// recorded. Unless it is finished or withdrawn, it counts as [interrupted](RunOutcome::Interrupted).
#[derive(Debug)]
#[must_use = "dropping an attempt records it as interrupted"]
pub struct Attempt {
    guard: Guard,
    records: Records,
    run: Run,
    /// Keeps the record of the start from running out under work that outlasts the retention.
    _refresher: JoinSet<()>,
    pub(crate) report: Report,
}

impl Attempt {
    /// Records the start of attempt `number`, under `guard`.
    pub(super) async fn begin(guard: Guard, records: Records, number: u32) -> Result<Self> {
        let run = Run::starting(&records.key, number);
        let write = async {
            let start = records.write(&run).await?;
            if !guard.is_held() {
                start.cancel_keep();
            }
            Result::Ok(start)
        };
        let start = guard.while_held(write).await??;
        let (mut refresher, own, token) = (JoinSet::new(), records.clone(), start.token());
        refresher.spawn(async move {
            loop {
                sleep(own.retention / 3).await;
                own.refresh(token).await;
            }
        });
        // Others take a start that is no longer held for interrupted, so the work must end with it.
        let guard = guard.and(start);
        Ok(Self { guard, records, run, _refresher: refresher, report: Report(None) })
    }

    /// The lock under which to do the work.
    pub fn guard(&self) -> &Guard {
        &self.guard
    }

    /// 1 for the first attempt at the key.
    pub fn number(&self) -> u32 {
        self.run.attempt()
    }

    /// The key.
    pub fn key(&self) -> &str {
        self.run.key()
    }

    /// Records how the work has ended, with a command's exit `status` or an error's `message`, and
    /// releases the lock.
    ///
    /// Fails with [`Lost`](crate::ErrorKind::Lost) if the lock had been lost before this call, and for no
    /// other reason. If the server cannot be told before the lock runs out, that is logged, and others
    /// see the run as interrupted.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the run may count as interrupted.
    pub async fn finish(
        mut self,
        outcome: RunOutcome,
        status: Option<u8>,
        message: Option<&str>,
    ) -> Result<()> {
        if !self.guard.is_held() {
            return self.guard.release().await;
        }
        let run = self.run.ending(outcome, status, message);
        self.report.ended(outcome);
        match self.guard.while_held(self.records.write(&run)).await.flatten() {
            Ok(end) => drop(self.guard.and(end).release().await),
            Err(error) => {
                let (name, key) = (self.guard.name(), run.key());
                tracing::warn!(?name, ?key, %outcome, %error, "the end of a run was not recorded");
            }
        }
        Ok(())
    }

    /// As [`finish`](Self::finish), for work that has succeeded, or else failed with this message.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the run may count as interrupted.
    pub async fn finish_with(self, failure: Option<String>) -> Result<()> {
        let outcome = if failure.is_some() { RunOutcome::Failed } else { RunOutcome::Succeeded };
        self.finish(outcome, None, failure.as_deref()).await
    }

    /// For work that was never started: removes the record, so that the attempt is not used up.
    ///
    /// # Cancel safety
    ///
    /// The record is withdrawn as soon as this is called.
    pub fn withdraw(mut self) -> impl Future<Output = Result<()>> + Send {
        self.guard.cancel_keep();
        self.report.0 = None;
        self.guard.release()
    }
}

/// Has the name of a scheduled job, until the outcome of its run has been counted.
#[derive(Debug)]
pub(crate) struct Report(pub(crate) Option<Arc<str>>);

impl Report {
    pub(crate) fn ended(&mut self, outcome: RunOutcome) {
        let Some(job) = self.0.take() else { return };
        tracing::info!(?job, %outcome, "a scheduled run has ended");
        #[cfg(feature = "metrics")]
        {
            let labels = [("job", job.to_string()), ("outcome", outcome.to_string())];
            metrics::counter!("lock_job_runs_total", &labels).increment(1);
            if outcome == RunOutcome::Succeeded {
                let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
                metrics::gauge!("lock_job_last_success_timestamp_seconds", "job" => job).set(now);
            }
        }
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        self.ended(RunOutcome::Interrupted);
    }
}
