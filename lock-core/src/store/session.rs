//! The driver that runs on any [`Store`].

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{
    name_task::{Answer, Caller, NameTasks, Seen},
    queue::{Op, Queued, SEQUENCES_PER_NUMBER},
    read_only::ReadOnlySession,
    records::{QUEUES, Records},
    sessions::{OtherSessions, OwnSession, SessionId, add_suspect},
    shared::{Shared, is_renumbered},
    swap::View,
    sweep::{names_in_use, sweep_all, sweep_some},
    traits::Store,
};
use crate::{
    Error, Result,
    driver::{
        Driver, Entry, EntryId, Pause, Place, Renewal, Roster, Session, Settings, Standing, Stored,
        Wake,
        recovery::{Gate, ServerClock},
        util::spawn,
    },
    system::HashSet,
};

/// How many of its holds a session looks for after each renewal, in turn. It is how a holder learns
/// that its record was deleted by hand, or lost by the store.
const SPOT_CHECKS: usize = 4;

/// A [`Driver`] that keeps the whole contract on a [`Store`].
pub struct StoreDriver {
    settings: Settings,
    new_store: Box<dyn Fn() -> Arc<dyn Store> + Send + Sync>,
    clock: Option<Arc<ServerClock>>,
}

impl StoreDriver {
    /// A driver for the namespace, TTL and request timeout in `settings`. Each session gets a store
    /// from `new_store`, which should connect on first use, and drops it when it ends.
    pub fn new<S: Store>(
        settings: &Settings,
        new_store: impl Fn() -> S + Send + Sync + 'static,
    ) -> Self {
        Self {
            settings: settings.clone(),
            new_store: Box::new(move || Arc::new(new_store())),
            clock: (!settings.allow_data_loss).then(|| Arc::new(ServerClock::new(settings.ttl))),
        }
    }

    /// For a store whose clock never steps. A client then need not watch a holder that is overdue.
    #[must_use]
    pub fn with_monotonic_clock(self) -> Self {
        Self { clock: None, ..self }
    }
}

#[async_trait]
impl Driver for StoreDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let records = Records::new((self.new_store)(), &self.settings);
        if self.settings.read_only {
            return Ok(Arc::new(ReadOnlySession::open(records).await?));
        }
        let renewals = records.for_renewals();
        // The read has the other connection made meanwhile, and shows that it may read.
        let (first_write, first_read) = (renewals.patient(), records.patient());
        let probe = records.key(QUEUES, "");
        let (own, _) = tokio::try_join!(OwnSession::open(&first_write), first_read.read(&probe))?;
        let first_sweep = Instant::now() + self.settings.ttl.mul_f64(1.0 + fastrand::f64());
        let (own, others) = (Arc::new(own), OtherSessions::new(self.clock.clone()));
        let losses = AtomicU64::new(records.store.gate().map_or(0, Gate::losses));
        // The sooner there is a first reading, the sooner an overdue holder is known to be dead.
        if let Some(clock) = self.clock.clone() {
            let (own, renewals) = (own.clone(), renewals.clone());
            spawn(async move {
                if let Some(now) = own.now(&renewals).await {
                    clock.observe(now);
                }
            });
        }
        Ok(Arc::new(StoreSession {
            tasks: Arc::new(NameTasks::new(Shared::new(records, own.id, others))),
            renewals,
            own,
            losses,
            unchecked: Mutex::default(),
            next_spot_check: Mutex::new(0),
            next_sweep: Arc::new(Mutex::new(first_sweep)),
            has_joined: AtomicBool::new(false),
            has_swept: AtomicBool::new(false),
        }))
    }
}

struct StoreSession {
    tasks: Arc<NameTasks>,
    renewals: Records,
    own: Arc<OwnSession>,
    /// [`Gate::losses`] at the last renewal.
    losses: AtomicU64,
    /// The entries that have not been looked for since the store last lost data.
    unchecked: Mutex<HashSet<EntryId>>,
    /// The least entry id to look for next.
    next_spot_check: Mutex<u64>,
    next_sweep: Arc<Mutex<Instant>>,
    has_joined: AtomicBool,
    has_swept: AtomicBool,
}

impl StoreSession {
    async fn call(&self, entry: &Entry, op: Op) -> Result<Answer> {
        let in_doubt = entry.in_doubt() && entry.place().is_none();
        let caller = if in_doubt { Caller::EntryInDoubt } else { Caller::Entry };
        self.tasks.call(entry.name(), op, caller).await
    }

    /// Whether the store may have lost data since the last call.
    fn has_lost_data(&self) -> bool {
        let losses = self.renewals.store.gate().map_or(0, Gate::losses);
        let is_news = self.losses.swap(losses, Relaxed) != losses;
        self.own.has_gone_back.swap(false, Relaxed) || is_news
    }

    /// Looks for the suspects, and after a loss of data for every entry. One that cannot be looked for
    /// keeps its old deadline.
    async fn check_suspects(&self, roster: &Roster, renewal: &mut Renewal) {
        let suspects: Vec<_> = {
            let (mut ids, mut unchecked) = (self.own.suspects.lock(), self.unchecked.lock());
            if self.has_lost_data() {
                unchecked.extend(self.tasks.shared.entries.lock().keys());
            }
            ids.retain(|id| !roster.is_stray(*id));
            unchecked.retain(|id| !roster.is_stray(*id));
            let is_suspect = |id| ids.contains(&id) || unchecked.contains(&id);
            roster.placed().filter(|(entry, _)| is_suspect(entry.id())).collect()
        };
        let limit = self.renewals.timeouts.renewal;
        let look = |&(entry, place)| timeout(limit, find(&self.renewals, entry, place));
        for ((entry, _), outcome) in suspects.iter().zip(join_all(suspects.iter().map(look)).await)
        {
            match outcome {
                Ok(Ok(Found::Gone)) => renewal.gone.push(entry.id()),
                Ok(Ok(_)) => drop(self.unchecked.lock().remove(&entry.id())),
                _ => renewal.unconfirmed.push(entry.id()),
            }
        }
    }

    /// Starts what is done now and then, and must not hold up a renewal.
    fn start_upkeep(&self, roster: &Roster) {
        let shared = &self.tasks.shared;
        shared.entries.lock().retain(|id, _| !roster.is_stray(*id));
        shared.others.forget_older_than(self.ttl() * 2);
        for name in shared.doubted_names() {
            let tasks = self.tasks.clone();
            spawn(async move {
                let asked = Instant::now();
                if tasks.call(&name, Op::Look, Caller::Entry).await.is_ok() {
                    tasks.shared.cleared(&name, asked);
                }
            });
        }
        for (entry, place) in self.next_spot_checks(roster) {
            let (tasks, own) = (self.tasks.clone(), self.own.clone());
            spawn(async move {
                match find(&tasks.shared.records, &entry, place).await {
                    Ok(Found::Gone) if entry.lease().loss().is_none() => {
                        own.has_gone_back.store(true, Relaxed);
                    }
                    Ok(Found::Renumbered) => {
                        let _ = tasks.call(entry.name(), Op::Look, Caller::Entry).await;
                    }
                    _ => {}
                }
            });
        }
        let mut next_sweep = self.next_sweep.lock();
        if *next_sweep <= Instant::now() {
            *next_sweep = Instant::now() + self.ttl() * 2;
            self.has_swept.store(true, Relaxed);
            let (tasks, next_sweep) = (self.tasks.clone(), self.next_sweep.clone());
            spawn(async move {
                if let Ok(pause) = sweep_all(&tasks).await {
                    *next_sweep.lock() = Instant::now() + pause.mul_f64(0.5 + fastrand::f64());
                }
            });
        }
    }

    fn next_spot_checks(&self, roster: &Roster) -> Vec<(Entry, Place)> {
        let mut next = self.next_spot_check.lock();
        let mut holds: Vec<_> = roster.placed().filter(|(entry, _)| entry.is_granted()).collect();
        holds.sort_unstable_by_key(|(entry, _)| entry.id().0.wrapping_sub(*next));
        holds.truncate(SPOT_CHECKS);
        *next = holds.last().map_or(0, |(entry, _)| entry.id().0.wrapping_add(1));
        holds.into_iter().map(|(entry, place)| (entry.clone(), place)).collect()
    }
}

enum Found {
    InPlace,
    /// See [`is_renumbered`]. The next swap mends it.
    Renumbered,
    /// Also if a late write has brought it back, further behind.
    Gone,
}

async fn find(records: &Records, entry: &Entry, place: Place) -> Result<Found> {
    let view = View::read(records, &records.key(QUEUES, entry.name())).await?;
    Ok(match view.queue.entries.iter().find(|queued| queued.id == entry.id()) {
        Some(queued) if queued.sequence == Some(place.sequence) => Found::InPlace,
        Some(queued) if is_renumbered(entry, queued) => Found::Renumbered,
        _ => Found::Gone,
    })
}

/// Whether the entry is granted; `None` if it is gone.
fn is_granted(seen: &Seen, id: EntryId, place: Place) -> Option<bool> {
    let (sequence, is_granted) = *seen.own.get(&id)?;
    (sequence == place.sequence).then_some(is_granted)
}

/// Where an entry stands that its queue grants, if the store has lost data.
fn hindrance(store: &dyn Store, place: Place) -> Result<Option<Standing>> {
    if let Some(pause) = store.gate().map_or(Ok(None), Gate::admit)? {
        return Ok(Some(Standing::Paused(pause)));
    }
    let is_outdated = place.sequence / SEQUENCES_PER_NUMBER < store.outdated_below();
    Ok(is_outdated.then_some(Standing::Gone))
}

/// The pause that is left, if only overdue sessions are in the entry's way.
fn behind_overdue(shared: &Shared, seen: &Seen, id: EntryId) -> Option<Pause> {
    let (queue, pause) = shared.without_overdue(&seen.view)?;
    queue.with_grants().any(|(queued, is_granted)| is_granted && queued.id == id).then_some(pause)
}

fn standing(shared: &Shared, entry: &Entry, place: Place, answer: Answer) -> Result<Standing> {
    let (Answer { seen, mut later, .. }, id, store) = (answer, entry.id(), &shared.records.store);
    match (is_granted(&seen, id, place), entry.is_granted()) {
        (Some(true), true) => return Ok(Standing::Granted),
        (Some(true), false) => return Ok(hindrance(&**store, place)?.unwrap_or(Standing::Granted)),
        (Some(false), false) => {}
        _ => return Ok(Standing::Gone),
    }
    if let Some(pause) = behind_overdue(shared, &seen, id) {
        return Ok(Standing::Paused(pause));
    }
    let store = store.clone();
    Ok(Standing::Blocked(Box::pin(async move {
        let news = later.wait_for(|seen| is_granted(seen, id, place) != Some(false)).await;
        match news.map(|seen| is_granted(&seen, id, place)) {
            Ok(Some(true)) if matches!(hindrance(&*store, place), Ok(None)) => Wake::Granted,
            _ => Wake::Check,
        }
    })))
}

#[async_trait]
impl Session for StoreSession {
    fn ttl(&self) -> Duration {
        self.renewals.timeouts.ttl
    }

    async fn warnings(&self) -> Vec<String> {
        let warnings = self.renewals.store.warnings();
        timeout(self.renewals.timeouts.renewal, warnings).await.unwrap_or_default()
    }

    async fn missing_rights(&self) -> Result<Vec<String>> {
        self.tasks.shared.records.store.missing_rights().await
    }

    fn pause(&self) -> Option<Pause> {
        self.renewals.store.gate()?.admit().ok()?
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        self.has_joined.store(true, Relaxed);
        self.tasks.shared.entries.lock().insert(entry.id(), entry.clone());
        let queued = Queued::new(entry.id(), entry.mode(), Some(self.own.id), record);
        let answer = self.call(entry, Op::Join(queued)).await?;
        let removed = || Error::unavailable("the entry was removed as it joined");
        let place = Place::new(answer.seen.own.get(&entry.id()).ok_or_else(removed)?.0);
        Ok((place, standing(&self.tasks.shared, entry, place, answer)?))
    }

    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing> {
        standing(&self.tasks.shared, entry, place, self.call(entry, Op::Look).await?)
    }

    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        let answer = self.call(entry, Op::Amend(entry.id(), record.to_owned())).await?;
        Ok(!matches!(standing(&self.tasks.shared, entry, place, answer)?, Standing::Gone))
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        let op = if entry.is_kept() { Op::Detach(entry.id()) } else { Op::Remove(entry.id()) };
        let (answer, shared) = (self.call(entry, op).await, &self.tasks.shared);
        // A write that makes the queue anew cannot be fenced. And the engine may not call again.
        if entry.in_doubt() || answer.is_err() {
            shared.doubt(entry.name());
        }
        let found = answer?.found;
        shared.entries.lock().remove(&entry.id());
        Ok(found)
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        self.own.renew(&self.renewals).await?;
        // After the write, which has shown what server the connection leads to now.
        let confirmed = self.renewals.store.confirm_server(roster.is_holding()).await?;
        let confirmed = confirmed.unwrap_or(roster.taken_at());
        let mut renewal = Renewal::new(roster.taken_at().min(confirmed));
        self.check_suspects(roster, &mut renewal).await;
        self.start_upkeep(roster);
        Ok(renewal)
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        self.tasks.read(name).await
    }

    async fn watch(&self, name: &str) -> Result<BoxFuture<'static, ()>> {
        let mut later = self.tasks.call(name, Op::Look, Caller::Observer).await?.later;
        Ok(Box::pin(async move { drop(later.changed().await) }))
    }

    fn can_keep(&self) -> bool {
        true
    }

    async fn keep(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        let op = Op::Keep(entry.id(), record.to_owned(), entry.keep_for().unwrap_or_default());
        let answer = self.call(entry, op).await?;
        Ok(matches!(standing(&self.tasks.shared, entry, place, answer)?, Standing::Granted))
    }

    async fn extend(&self, name: &str, stored: &Stored, duration: Duration) -> Result<bool> {
        Ok(self.tasks.call(name, Op::Extend(stored.clone(), duration), Caller::Entry).await?.found)
    }

    async fn revoke(&self, name: &str, stored: &Stored, record: &str, _: Duration) -> Result<bool> {
        // First, so that the holder learns of it even if this client dies in between.
        let holder = SessionId::from_bits(stored.version).zip(EntryId::parse(&stored.key));
        let ttl = match holder {
            Some((session, id)) => add_suspect(&self.tasks.shared.records, session, id).await?,
            None => None,
        };
        let op = Op::Revoke(stored.clone(), record.to_owned(), ttl.unwrap_or_default());
        Ok(self.tasks.call(name, op, Caller::Entry).await?.found)
    }

    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool> {
        Ok(self.tasks.call(name, Op::Evict(stored.clone()), Caller::Entry).await?.found)
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        names_in_use(&self.tasks, self.tasks.shared.records.list(QUEUES, prefix).await?).await
    }

    async fn close(&self) -> Result<()> {
        self.tasks.stop_all();
        self.tasks.shared.entries.lock().clear();
        // Otherwise a fleet of short jobs would never clean up.
        let sweep = async {
            if self.has_joined.load(Relaxed) && !self.has_swept.swap(true, Relaxed) {
                let _ = sweep_some(&self.tasks).await;
            }
            Ok(())
        };
        tokio::try_join!(self.own.close(&self.renewals), sweep).map(drop)
    }
}
