//! Follows the schedule, and settles with the other replicas who runs each time.
//!
//! That the job's lock is taken does not say whether it is for this time or an earlier one. So the
//! replicas first queue for the time itself, on `<name>#time=<key>`. Only its holder tries the job's
//! lock, and so knows that whoever has that is at another time. It holds both while it runs, and the next in
//! the queue takes over if it dies.

use std::{
    convert::Infallible,
    mem,
    time::{Duration, SystemTime},
};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::mpsc::{UnboundedSender, error::SendError},
    time::{sleep, timeout},
};

use super::{Fire, Job, schedule::key_of};
use crate::{
    api::{Error, ErrorKind, Guard, Mode, Request, Result},
    recipes::{
        background::{RETRY_PAUSE, pause_or_fail},
        once::{Attempt, Begun, DEFAULT_RETENTION, Records, Report, Run, RunOutcome},
    },
    system::runtime_wall_clock,
};

/// A first attempt may be late until the next time comes, and by this much in any case.
const LEAST_LATENESS: Duration = Duration::from_secs(10);
/// No timer follows a step of the wall clock or a suspend, so the clock is read this often.
const CLOCK_CHECK: Duration = Duration::from_secs(10);
const PERIODS_REMEMBERED: u32 = 1500;
const LEAST_RETENTION: Duration = Duration::from_mins(10);

type Sender = UnboundedSender<(Fire, Attempt)>;

/// One scheduled time.
struct Due {
    time: SystemTime,
    /// After this, no first attempt is made.
    latest: SystemTime,
    records: Records,
}

impl Job {
    pub(super) async fn follow_schedule(self, sender: Sender) -> Result<Infallible> {
        let mut due = self.due_after(self.now())?;
        let mut unsettled = FuturesUnordered::new();
        unsettled.push(self.stay_present(due.records.retention).boxed());
        loop {
            tokio::select! {
                biased;
                Some(settled) = unsettled.next() => settled?,
                () = self.sleep_until(due.time) => {
                    let next = self.due_after(due.time.max(self.now() - LEAST_LATENESS))?;
                    unsettled.push(self.settle(mem::replace(&mut due, next), &sender).boxed());
                }
            }
        }
    }

    fn due_after(&self, after: SystemTime) -> Result<Due> {
        let next_after = |time| {
            let ended =
                || Error::invalid(format!("the schedule {} has no further time", self.schedule));
            self.schedule.next_after(time).ok_or_else(ended)
        };
        let time = next_after(after)?;
        let period = next_after(time)?.duration_since(time).unwrap_or_default();
        let default = (period * PERIODS_REMEMBERED).clamp(LEAST_RETENTION, DEFAULT_RETENTION);
        let retention = self.retention.unwrap_or(default);
        // A late replica must still find the record of one that was on time.
        let latest = time + period.max(LEAST_LATENESS).min(retention / 2);
        let records = Records::new(&self.once.locks, &self.once.name, &key_of(time), retention)?;
        Ok(Due { time, latest, records })
    }

    /// Holds `<name>#replicas`, which shows operators who is up, and ends when the client is closed. It first
    /// tries a keep, so that a server which refuses them says so now, and not in the night.
    async fn stay_present(&self, retention: Duration) -> Result<()> {
        let (locks, name) = (&self.once.locks, format!("{}#replicas", self.once.name));
        let request =
            Request::new(name).with_mode(Mode::Shared).with_metadata(self.schedule.to_string());
        loop {
            let present = async {
                locks
                    .acquire(request.clone().with_keep_for(retention.min(LEAST_RETENTION)))
                    .await?
                    .cancel_keep();
                let guard = locks.acquire(request.clone()).await?;
                Result::Ok(guard.lost().await)
            };
            if let Err(error) = present.await {
                pause_or_fail(error).await?;
            }
        }
    }

    /// Returns once this replica can have no further attempt at `due`.
    async fn settle(&self, due: Due, sender: &Sender) -> Result<()> {
        // Times must not pile up during an outage.
        let left = due.latest.duration_since(self.now()).unwrap_or_default();
        match timeout(left, due.records.read()).await {
            Ok(Ok(Some(run))) if run.is_final(self.once.retries) => return Ok(()),
            Ok(Ok(_)) => {}
            Ok(Err(error)) => pause_or_fail(error).await?,
            Err(_) => {
                self.report_missed(&due);
                return Ok(());
            }
        }
        let request = Request::new(format!("{}#time={}", self.once.name, due.records.key));
        loop {
            let begun = tokio::select! {
                biased;
                turn = self.once.locks.acquire(request.clone()) => match turn {
                    Ok(turn) => self.take_turn(turn, &due).await,
                    Err(error) => Err(error),
                },
                last = due.records.until_final(self.once.retries) => last.map(|_| None),
            };
            match begun {
                Ok(Some(attempt)) => self.hand_out(attempt, &due, sender),
                Ok(None) => return Ok(()),
                Err(error) if self.once.retries == 0 && self.now() > due.latest => {
                    return pause_or_fail(error).await;
                }
                Err(error) => pause_or_fail(error).await?,
            }
        }
    }

    /// Begins the next attempt at `due`, if there is to be one. `turn` holds the time's own lock.
    async fn take_turn(&self, turn: Guard, due: &Due) -> Result<Option<Attempt>> {
        let request = self.once.request(&due.records.key);
        let last = turn.while_held(due.records.read_under_lock()).await??;
        let earlier = last.as_ref().map_or(0, Run::attempt);
        let request = match last {
            Some(run) if run.is_last(self.once.retries) => return Ok(None),
            // A retry waits for the job's lock, which may still be that of the replica that died.
            Some(_) => {
                sleep(RETRY_PAUSE).await;
                request
            }
            None if self.now() > due.latest => {
                self.report_missed(due);
                return Ok(None);
            }
            None => request.with_timeout(Duration::ZERO),
        };
        let guard = match turn.while_held(self.once.locks.acquire(request)).await? {
            Err(error) if error.kind() == ErrorKind::Busy => {
                return turn.while_held(self.skip(due)).await?.map(|()| None);
            }
            guard => guard?,
        };
        match self.once.begin_under(guard.and(turn), &due.records, earlier).await? {
            Begun::Here(attempt) => Ok(Some(*attempt)),
            Begun::Earlier(_) => Ok(None),
        }
    }

    /// Records that `due` was skipped, unless the job's lock turns out not to be taken by another run.
    async fn skip(&self, due: &Due) -> Result<()> {
        let (status, key) = (self.once.locks.inspect(&self.once.name).await?, &*due.records.key);
        // A replica that has lost this very time may not have let go of both locks yet.
        if status.holders().iter().all(|holder| holder.metadata() == Some(key)) {
            return Err(Error::unavailable(format!(
                "lock {:?} is about to be free",
                self.once.name
            )));
        }
        let skipped = Run::starting(key, 1).ending(RunOutcome::Skipped, None, None);
        drop(due.records.write(&skipped).await?);
        Report(Some(self.once.name.clone())).ended(RunOutcome::Skipped);
        Ok(())
    }

    fn hand_out(&self, mut attempt: Attempt, due: &Due, sender: &Sender) {
        attempt.report = Report(Some(self.once.name.clone()));
        let (token, next_token) = (attempt.guard().token(), attempt.guard().next_token());
        let fire = Fire { time: due.time, attempt: attempt.number(), token, next_token };
        if let Err(SendError((_, attempt))) = sender.send((fire, attempt)) {
            drop(attempt.withdraw());
        }
    }

    fn report_missed(&self, due: &Due) {
        let (job, time) = (&*self.once.name, &*due.records.key);
        tracing::warn!(?job, time, "this replica has missed a scheduled time");
    }

    async fn sleep_until(&self, time: SystemTime) {
        while let Some(left) = time.duration_since(self.now()).ok().filter(|left| !left.is_zero()) {
            sleep(left.min(CLOCK_CHECK)).await;
        }
    }

    fn now(&self) -> SystemTime {
        #[cfg(test)]
        return runtime_wall_clock() + self.skew;
        #[cfg(not(test))]
        runtime_wall_clock()
    }
}
