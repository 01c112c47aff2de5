//! The driver that runs on any [`Store`].

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{
    liveness::OwnSession,
    namespace::{Namespace, QUEUES},
    queue::StoreQueue,
    shared::Shared,
    shortcuts::Editor,
    swap::{Swapper, View},
    sweep::{names_in_use, sweep_all, sweep_some},
    traits::Store,
};
use crate::{
    api::Result,
    backend::{Driver, Queue, Session},
    config::Settings,
    net::spawn,
    proto::{Entry, EntryId, Gate, Pause, Renewal, ServerClock},
    system::HashSet,
};

/// How many of its holds a session looks for after each renewal, in turn. It is how a holder learns
/// that its queue was deleted by hand, or lost by the store.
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
        let namespace = Namespace::new((self.new_store)(), &self.settings);
        let shared = Arc::new(Shared::new(namespace.clone(), self.clock.clone(), &self.settings)?);
        let renewals =
            if shared.is_read_only { namespace.clone() } else { namespace.for_renewals() };
        let own = Arc::new(OwnSession::new(renewals.clone(), shared.session));
        let create = async { if shared.is_read_only { Ok(()) } else { own.create().await } };
        // The read has the other connection made meanwhile, and shows that it may read.
        let patient = namespace.patient();
        tokio::try_join!(biased; create, patient.probe())?;
        // The sooner there is a first reading, the sooner an overdue holder is known to be dead.
        if let Some(clock) = self.clock.clone() {
            let own = own.clone();
            spawn(async move { own.read_clock(&clock).await });
        }
        let upkeep = Upkeep {
            losses: renewals.store.gate().map_or(0, Gate::losses),
            unchecked: HashSet::default(),
            next_spot_check: 0,
            next_sweep: Instant::now() + self.settings.ttl.mul_f64(1.0 + fastrand::f64()),
        };
        let (upkeep, has_swept) = (Arc::new(Mutex::new(upkeep)), AtomicBool::new(false));
        Ok(Arc::new(StoreSession { shared, renewals, own, upkeep, has_swept }))
    }

    fn can_keep(&self) -> bool {
        true
    }
}

struct StoreSession {
    shared: Arc<Shared>,
    renewals: Namespace,
    own: Arc<OwnSession>,
    upkeep: Arc<Mutex<Upkeep>>,
    has_swept: AtomicBool,
}

/// What one renewal leaves for the next.
struct Upkeep {
    /// [`Gate::losses`] at the last renewal.
    losses: u64,
    /// The entries that have not been looked for since the store last lost data.
    unchecked: HashSet<EntryId>,
    /// The least entry id to look for next.
    next_spot_check: u64,
    next_sweep: Instant,
}

#[async_trait]
impl Session for StoreSession {
    fn ttl(&self) -> Duration {
        self.renewals.timeouts.ttl
    }

    fn queue(self: Arc<Self>, name: Arc<str>) -> Box<dyn Queue> {
        Box::new(StoreQueue::new(self.shared.clone(), &name))
    }

    async fn renew(&self, entries: &[Entry]) -> Result<Renewal> {
        self.shared.others.forget_older_than(self.ttl() * 2);
        if self.shared.is_read_only {
            return self.renewals.probe().await.map(|()| Renewal::default());
        }
        self.own.renew().await?;
        // After the write, which has shown what server the connection leads to now.
        let is_holding = entries.iter().any(|entry| entry.is_granted);
        let proven = self.renewals.store.confirm_server(is_holding).await?;
        let mut renewal = Renewal { proven, ..Renewal::default() };
        self.look_for_lost_entries(entries, &mut renewal).await;
        self.start_spot_checks(entries);
        self.start_sweep_if_due();
        Ok(renewal)
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        names_in_use(&self.shared, self.shared.namespace.list(QUEUES, prefix).await?).await
    }

    async fn close(&self) -> Result<()> {
        if self.shared.is_read_only {
            return Ok(());
        }
        self.shared.entries.lock().clear();
        // Otherwise a fleet of short jobs would never clean up.
        let sweep = async {
            if self.shared.has_joined.load(Relaxed) && !self.has_swept.swap(true, Relaxed) {
                let _ = sweep_some(&self.shared).await;
            }
            Ok(())
        };
        tokio::try_join!(self.own.close(), sweep).map(drop)
    }

    async fn warnings(&self) -> Vec<String> {
        let warnings = self.renewals.store.warnings();
        timeout(self.renewals.timeouts.renewal, warnings).await.unwrap_or_default()
    }

    async fn missing_rights(&self) -> Result<Vec<String>> {
        self.shared.namespace.store.missing_rights().await
    }

    fn pause(&self) -> Option<Pause> {
        self.renewals.store.gate()?.admit().ok()?
    }
}

impl StoreSession {
    /// Looks for the entries that somebody has tried to revoke, and after a loss of data for all. One
    /// that cannot be looked for keeps its old deadline.
    async fn look_for_lost_entries(&self, entries: &[Entry], renewal: &mut Renewal) {
        let wanted: Vec<_> = {
            let (own, mut revoked) = (self.shared.entries.lock(), self.own.revoked.lock());
            let Upkeep { losses, unchecked, next_sweep, .. } = &mut *self.upkeep.lock();
            let before =
                std::mem::replace(losses, self.renewals.store.gate().map_or(0, Gate::losses));
            let has_lost_data = self.own.has_gone_back.swap(false, Relaxed) || before != *losses;
            if has_lost_data {
                unchecked.extend(own.keys());
            }
            // Entries that have left may be back, and only their session can tell that they are unused.
            let editor = self.renewals.store.editor();
            if editor.is_some_and(Editor::may_have_undone_deletes) || has_lost_data {
                *next_sweep = Instant::now();
            }
            revoked.retain(|id| own.contains_key(id));
            unchecked.retain(|id| own.contains_key(id));
            let is_wanted =
                |entry: &&Entry| revoked.contains(&entry.id) || unchecked.contains(&entry.id);
            entries.iter().filter(|entry| entry.position.is_some()).filter(is_wanted).collect()
        };
        let look = |entry| timeout(self.renewals.timeouts.renewal, find(&self.renewals, entry));
        for (entry, found) in wanted.iter().zip(join_all(wanted.iter().copied().map(look)).await) {
            match found {
                Ok(Ok(Found::Gone)) => renewal.gone.push(entry.id),
                Ok(Ok(_)) => drop(self.upkeep.lock().unchecked.remove(&entry.id)),
                _ => renewal.unconfirmed.push(entry.id),
            }
        }
    }

    /// They run in the background, since they must not hold up a renewal.
    fn start_spot_checks(&self, entries: &[Entry]) {
        let next = &mut self.upkeep.lock().next_spot_check;
        let mut holds: Vec<_> = entries.iter().filter(|entry| entry.is_granted).collect();
        holds.sort_unstable_by_key(|entry| entry.id.0.wrapping_sub(*next));
        for entry in holds.into_iter().take(SPOT_CHECKS).cloned() {
            *next = entry.id.0.wrapping_add(1);
            let (shared, own) = (self.shared.clone(), self.own.clone());
            spawn(async move {
                match find(&shared.namespace, &entry).await {
                    Ok(Found::Gone) if entry.lease.loss().is_none() => {
                        own.has_gone_back.store(true, Relaxed)
                    }
                    Ok(Found::Renumbered) => {
                        drop(Swapper::new(shared, &entry.name).run(None, &[]).await)
                    }
                    _ => {}
                }
            });
        }
    }

    fn start_sweep_if_due(&self) {
        let next_sweep = &mut self.upkeep.lock().next_sweep;
        if *next_sweep > Instant::now() {
            return;
        }
        *next_sweep = Instant::now() + self.ttl() * 2;
        self.has_swept.store(true, Relaxed);
        let (shared, upkeep) = (self.shared.clone(), self.upkeep.clone());
        spawn(async move {
            let pause = match sweep_all(&shared).await {
                Ok(pause) => pause.mul_f64(0.5 + fastrand::f64()),
                // Entries that a crash has brought back may be blocking their names.
                Err(error) if error.is_transient() => shared.namespace.timeouts.renewal,
                Err(_) => return,
            };
            upkeep.lock().next_sweep = Instant::now() + pause;
        });
    }
}

enum Found {
    Unchanged,
    /// See [`Shared::entries`]. The next swap mends it.
    Renumbered,
    /// Also if a late write has brought it back, further behind.
    Gone,
}

async fn find(namespace: &Namespace, entry: &Entry) -> Result<Found> {
    let view = View::read(namespace, &namespace.key(QUEUES, &entry.name)).await?;
    let line = view.queue.lines.iter().find(|line| line.id == entry.id);
    Ok(match line.and_then(|line| line.sequence) {
        Some(sequence) if sequence == entry.sequence() => Found::Unchanged,
        Some(sequence) if sequence > entry.sequence() && !entry.has_unanswered_join => {
            Found::Renumbered
        }
        _ => Found::Gone,
    })
}
