//! One client's link to the server, and the log of a run.

use std::{
    collections::BTreeSet,
    fmt::{self, Write},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep};

use super::{TTL, ms};
use crate::{
    api::{Error, Result},
    system,
};

/// What has happened in a run. Clones are the same log.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Events>>);

#[derive(Default)]
pub(crate) struct Events {
    /// Every message and grant, with its time.
    pub(crate) trace: String,
    /// The rare cases that the run has reached.
    pub(crate) reached: BTreeSet<&'static str>,
}

impl Log {
    pub(super) fn write(&self, event: fmt::Arguments<'_>) {
        writeln!(self.0.lock().trace, "{:?} {event}", system::elapsed()).unwrap();
    }

    pub(super) fn reach(&self, case: &'static str) {
        self.0.lock().reached.insert(case);
    }

    pub(crate) fn take(&self) -> Events {
        std::mem::take(&mut self.0.lock())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outage {
    /// Requests fail at once.
    Refused,
    /// Requests are lost.
    Silent,
    /// Requests arrive, and their replies are lost.
    NoReplies,
}

pub(crate) const OUTAGES: [Outage; 3] = [Outage::Refused, Outage::Silent, Outage::NoReplies];

pub(crate) struct Conditions {
    /// One way, in milliseconds.
    pub(crate) latency: Range<u64>,
    /// Of a hundred messages.
    pub(crate) losses: u8,
    /// How long the driver waits for a message that is lost.
    pub(crate) timeout: Duration,
    /// Whether a write that was lost arrives after all, much later.
    pub(crate) delivers_late: bool,
    /// And when it ends.
    outage: Option<(Outage, Instant)>,
    requests: usize,
}

/// Clones are the same link.
#[derive(Clone)]
pub(crate) struct Link {
    client: usize,
    conditions: Arc<Mutex<Conditions>>,
    pub(super) log: Log,
}

impl Link {
    pub(super) fn new(client: usize, latency: u64, log: Log) -> Self {
        let conditions = Conditions {
            latency: latency..latency + 1,
            losses: 0,
            timeout: TTL / 20,
            delivers_late: false,
            outage: None,
            requests: 0,
        };
        Self { client, conditions: Arc::new(Mutex::new(conditions)), log }
    }

    pub(crate) fn conditions(&self) -> MutexGuard<'_, Conditions> {
        self.conditions.lock()
    }

    pub(crate) fn fail_for(&self, outage: Outage, duration: Duration) {
        self.log.write(format_args!("link {}: {outage:?} for {duration:?}", self.client));
        self.conditions().outage = Some((outage, Instant::now() + duration));
    }

    /// Loses everything until [`Self::heal`]. To the server, the client is dead.
    pub(crate) fn cut(&self) {
        self.fail_for(Outage::Silent, TTL * 10_000);
    }

    pub(crate) fn heal(&self) {
        let mut conditions = self.conditions();
        (conditions.outage, conditions.losses) = (None, 0);
    }

    /// How many requests the client has sent.
    pub(crate) fn requests(&self) -> usize {
        self.conditions().requests
    }

    /// Carries `request` to the server, where `serve` runs, and the reply back.
    pub(super) async fn round_trip<T>(
        &self,
        request: &str,
        serve: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.conditions().requests += 1;
        if self.outage() == Some(Outage::Refused) {
            return Err(Error::unavailable("refused"));
        }
        self.carry(self.outage() == Some(Outage::Silent)).await?;
        self.log.write(format_args!("link {}: {request}", self.client));
        let reply = serve.await;
        self.carry_to_client().await.and(reply)
    }

    pub(super) async fn carry_to_client(&self) -> Result<()> {
        self.carry(self.outage().is_some()).await
    }

    /// How long a copy of a lost write is under way, if there is one. Most are soon there.
    pub(super) fn late_delivery(&self) -> Option<Duration> {
        self.conditions().delivers_late.then(|| TTL.mul_f64(fastrand::f64().powi(3) * 3.0))
    }

    fn outage(&self) -> Option<Outage> {
        let (outage, until) = self.conditions().outage?;
        (Instant::now() < until).then_some(outage)
    }

    async fn carry(&self, is_down: bool) -> Result<()> {
        let (latency, losses, timeout) = {
            let Conditions { latency, losses, timeout, .. } = &*self.conditions();
            (latency.clone(), *losses, *timeout)
        };
        if is_down || fastrand::u8(..100) < losses {
            sleep(timeout).await;
            return Err(Error::unavailable("lost"));
        }
        sleep(ms(fastrand::u64(latency))).await;
        Ok(())
    }
}
