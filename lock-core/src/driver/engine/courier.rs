//! The job that takes one entry from join to withdrawal. It outlives the callers, which is what
//! makes every request cancel-safe.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, pending};
use tokio::{sync::SemaphorePermit, time::timeout};

use super::{
    Shared,
    line::{Line, Order},
    slot::{Amendment, Chore, Terms},
    watchdog::Live,
};
use crate::{
    Error, ErrorKind, Loss, Mode, Result, Token,
    driver::{
        Entry, Place, Standing, Wake,
        record::{Progress, Record},
        telemetry,
        timing::Backoff,
    },
};

const LINGER: Duration = Duration::from_millis(1);

pub(super) async fn run(shared: Arc<Shared>, order: Order) {
    let courier = Courier { shared, order };
    let outcome = match courier.prepare().await {
        Some((live, admitted, progress)) => courier.deliver(&live, admitted, progress).await,
        None => Ok(()),
    };
    courier.line(|line| line.remove(courier.order.slot, &outcome));
}

struct Courier {
    shared: Arc<Shared>,
    order: Order,
}

/// What the courier knows of its entry.
enum Known {
    Nothing,
    Blocked(BoxFuture<'static, Wake>),
    Granted,
}

impl Courier {
    /// Waits for admission and a session, for as long as anyone wants the entry.
    async fn prepare(&self) -> Option<(Arc<Live>, SemaphorePermit<'_>, Progress)> {
        if self.order.may_linger {
            let _ = timeout(LINGER, self.order.signal.notified()).await;
        }
        let mut ready =
            pin!(async { (self.shared.admission.acquire().await, self.shared.live().await) });
        while !matches!(self.chore(), Chore::Leave) {
            let (admitted, live) = tokio::select! {
                biased;
                ready = &mut ready => ready,
                () = self.order.signal.notified() => continue,
            };
            let live = live.inspect_err(|error| self.fail(error)).ok()?;
            return Some((live, admitted.ok()?, self.line(|line| line.seal(self.order.slot))??));
        }
        None
    }

    async fn deliver(
        &self,
        live: &Live,
        admitted: SemaphorePermit<'_>,
        progress: Progress,
    ) -> Result<()> {
        let mode =
            if let Terms::Solo { mode, .. } = self.order.terms { mode } else { Mode::Exclusive };
        let entry = live.enrol(self.order.stored_name.clone(), mode);
        let loss = tokio::select! {
            biased;
            loss = entry.lease().enforce() => {
                // A join may have been cut short just now.
                if entry.place().is_none() {
                    entry.set_in_doubt();
                }
                loss
            }
            loss = self.serve(live, &entry, admitted, progress) => loss,
        };
        // The guard ends before the entry leaves, and so before anyone else can be granted.
        entry.lease().end(loss);
        let slot = self.order.slot;
        if let Some((true, ())) = self.line(|line| (line.is_held(slot), line.retire(slot, loss))) {
            telemetry::lost(&self.shared.server, &self.order.name, loss);
        }
        let outcome = tokio::select! {
            biased;
            _ = live.lease.ended() => Err(Error::unavailable("the session ended; the entry expires with it")),
            outcome = self.leave(live, &entry) => outcome,
        };
        live.strike(&entry);
        outcome
    }

    /// Keeps the server and the line in step, until the entry is unwanted or gone.
    async fn serve(
        &self,
        live: &Live,
        entry: &Entry,
        admitted: SemaphorePermit<'_>,
        progress: Progress,
    ) -> Loss {
        let mut admitted = Some(admitted);
        let mut backoff = Backoff::new(live.ttl);
        let mut known = Known::Nothing;
        loop {
            let step = match (self.chore(), entry.place(), &mut known) {
                (Chore::Leave, ..) => return Loss::Released,
                (_, None, _) => self.join(live, entry, progress).await.map(Some),
                (_, Some(place), Known::Nothing) => {
                    self.call(live, live.session.check(entry, place)).await.map(Some)
                }
                (Chore::Amend(amendment), Some(place), known) => {
                    self.amend(live, entry, place, amendment, known).await
                }
                (Chore::Rest, _, known) => Ok(self.rest(known).await),
            };
            drop(admitted.take());
            match step.and_then(|standing| self.learn(entry, standing, &mut known)) {
                Ok(true) => backoff = Backoff::new(live.ttl),
                Ok(false) => return Loss::Revoked,
                Err(error) => {
                    // A holder keeps its lock whatever goes wrong with the requests behind it.
                    if !error.is_transient() {
                        self.fail(&error);
                    }
                    if error.is_transient() || !matches!(self.chore(), Chore::Leave) {
                        backoff.pause().await;
                    }
                }
            }
        }
    }

    async fn join(&self, live: &Live, entry: &Entry, progress: Progress) -> Result<Standing> {
        let record = self.record(progress);
        let joined = self.call(live, live.session.join(entry, &record)).await;
        let (place, standing) = joined.inspect_err(|_| entry.set_in_doubt())?;
        entry.set_place(place);
        Ok(standing)
    }

    async fn amend(
        &self,
        live: &Live,
        entry: &Entry,
        place: Place,
        amendment: Amendment,
        known: &mut Known,
    ) -> Result<Option<Standing>> {
        let record = self.record(amendment.progress);
        let standing = match self.call(live, live.session.amend(entry, place, &record)).await {
            // A full server takes no writes, but can still show that the entry exists.
            Err(error) if error.kind() == ErrorKind::Overloaded => {
                *known = Known::Nothing;
                Some(self.call(live, live.session.check(entry, place)).await?)
            }
            amended => (!amended?).then_some(Standing::Gone),
        };
        if matches!(standing, Some(Standing::Gone)) {
            return Ok(standing);
        }
        self.line(|line| line.amended(self.order.slot, amendment));
        Ok(standing)
    }

    /// Waits for news from the line or the server.
    async fn rest(&self, known: &mut Known) -> Option<Standing> {
        let woken =
            async { if let Known::Blocked(woken) = known { woken.await } else { pending().await } };
        let wake = tokio::select! {
            biased;
            wake = woken => wake,
            () = self.order.signal.notified() => return None,
        };
        *known = Known::Nothing;
        (wake == Wake::Granted).then_some(Standing::Granted)
    }

    /// Tells the line what the server said. Returns false if the entry is gone.
    fn learn(&self, entry: &Entry, standing: Option<Standing>, known: &mut Known) -> Result<bool> {
        let slot = self.order.slot;
        match standing {
            None => {}
            Some(Standing::Gone) => return Ok(false),
            Some(Standing::Blocked(woken)) => {
                *known = Known::Blocked(woken);
                self.line(|line| line.blocked(slot));
            }
            Some(Standing::Granted) if entry.is_granted() => *known = Known::Granted,
            Some(Standing::Granted) => {
                let token = entry.place().and_then(|place| Token::first_of(place.sequence));
                let token = token.ok_or_else(|| {
                    Error::new(ErrorKind::Other, "the server's sequence is too large for a token")
                })?;
                if let Terms::Solo { max_hold: Some(max_hold), .. } = self.order.terms {
                    entry.lease().cap(max_hold);
                }
                entry.set_granted();
                *known = Known::Granted;
                self.line(|line| line.granted(slot, token, entry.lease().clone()));
            }
        }
        Ok(true)
    }

    async fn leave(&self, live: &Live, entry: &Entry) -> Result<()> {
        if entry.place().is_none() && !entry.in_doubt() {
            return Ok(());
        }
        let mut backoff = Backoff::new(live.ttl);
        let mut may_have_left = false;
        loop {
            match self.call(live, live.session.leave(entry)).await {
                Ok(removed) if removed || may_have_left => return Ok(()),
                Ok(_) => return Err(Loss::Revoked.error(&self.order.name)),
                Err(error) if error.is_transient() => may_have_left = true,
                Err(error) => return Err(error),
            }
            backoff.pause().await;
        }
    }

    async fn call<T>(&self, live: &Live, call: BoxFuture<'_, Result<T>>) -> Result<T> {
        let _permit = self.shared.in_flight.acquire().await;
        self.shared.observe(live, call.await)
    }

    fn record(&self, progress: Progress) -> String {
        let metadata = match &self.order.terms {
            Terms::Solo { metadata, .. } => metadata.as_deref(),
            _ => None,
        };
        Record::of_this_process(progress, metadata).to_string()
    }

    fn chore(&self) -> Chore {
        self.line(|line| line.chore(self.order.slot)).unwrap_or(Chore::Leave)
    }

    fn fail(&self, error: &Error) {
        self.line(|line| line.fail(self.order.slot, error));
    }

    fn line<T>(&self, change: impl FnOnce(&mut Line) -> T) -> Option<T> {
        self.shared.advance(&self.order.name, change)
    }
}
