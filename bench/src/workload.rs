//! What the tasks do in one round, and what they count. Every grant checks mutual exclusion.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{sync::Barrier, task::JoinHandle, time::sleep};

use crate::contenders::Locker;

pub(crate) const STOCK: u64 = 10_000;
const WINDOW: Duration = Duration::from_millis(400);
const LONG_WINDOW: Duration = Duration::from_secs(4);
pub(crate) const IDLE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// Each task takes a name of its own, again and again.
    Apart,
    /// Each task takes a name that was never used, again and again.
    Fresh,
    /// All take one name, again and again, and hold it for this long.
    Hot(Duration),
    /// As `Hot` with nothing held, and for long enough that hundreds of clients each get some turns.
    Sustained,
    /// All take one name once, and hold it together before they release it.
    Together,
    /// All take one name once, and sell one item.
    Sale,
    /// One holds, and the others wait.
    Idle,
    /// In each pair, one holds for seconds while the other waits. A wait counts from the release.
    HandOver,
}

impl Shape {
    pub(crate) fn is_uncontended(self) -> bool {
        matches!(self, Self::Apart | Self::Fresh)
    }

    fn window(self) -> Duration {
        if self == Self::Sustained { LONG_WINDOW } else { WINDOW }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Workload {
    pub(crate) label: &'static str,
    pub(crate) clients: usize,
    pub(crate) tasks: usize,
    pub(crate) shape: Shape,
}

/// What one task saw in one round.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) grants: u64,
    pub(crate) waits: Vec<Duration>,
    pub(crate) refused: bool,
    pub(crate) arrival: Duration,
}

pub(crate) struct Round {
    pub(crate) time: Duration,
    pub(crate) tallies: Vec<Tally>,
    pub(crate) stock: u64,
}

/// What one name protects.
struct Resource {
    name: String,
    occupied: AtomicBool,
    stock: AtomicU64,
}

impl Resource {
    fn new(name: String) -> Arc<Self> {
        Arc::new(Self { name, occupied: AtomicBool::new(false), stock: AtomicU64::new(STOCK) })
    }

    /// Returns when the lock was granted.
    async fn visit(&self, locker: &mut dyn Locker, shape: Shape) -> Instant {
        if shape == Shape::Fresh {
            locker.lock(&format!("{}-{:x}", self.name, fastrand::u64(..))).await;
        } else {
            locker.lock(&self.name).await;
        }
        assert!(!self.occupied.swap(true, SeqCst), "two holders of {}", self.name);
        let (granted, stock) = (Instant::now(), self.stock.load(SeqCst));
        match shape {
            Shape::Sale => tokio::task::yield_now().await,
            // Tokio's own sleep would round a millisecond up to two.
            Shape::Hot(hold) if !hold.is_zero() => {
                tokio::task::spawn_blocking(move || std::thread::sleep(hold)).await.unwrap();
            }
            _ => {}
        }
        assert_eq!(
            self.stock.swap(stock.wrapping_sub(1), SeqCst),
            stock,
            "a lost update on {}",
            self.name
        );
        self.occupied.store(false, SeqCst);
        locker.unlock().await;
        granted
    }

    async fn work(
        &self,
        locker: &mut dyn Locker,
        shape: Shape,
        start: Instant,
        all_hold: &Barrier,
    ) -> Tally {
        let mut tally =
            Tally { refused: !locker.arrive().await, arrival: start.elapsed(), ..Tally::default() };
        if shape == Shape::Together {
            locker.lock(&self.name).await;
            (tally.grants, tally.waits) = (1, vec![start.elapsed()]);
            all_hold.wait().await;
            locker.unlock().await;
            return tally;
        }
        let once = matches!(shape, Shape::Sale | Shape::Idle);
        let mut asked = if once { start } else { Instant::now() };
        while !tally.refused {
            let granted = self.visit(locker, shape).await;
            // A wait that ends after the window counts as a wait, though not as a grant.
            tally.waits.push(granted - asked);
            tally.grants += u64::from(once || granted < start + shape.window());
            asked = Instant::now();
            if once || asked >= start + shape.window() {
                break;
            }
        }
        tally
    }
}

/// Each pair has its own name, and releases at another moment, so that no poll is always lucky.
async fn hand_over(name: &str, lockers: &mut [Box<dyn Locker>]) -> Vec<Tally> {
    let pass = async |(index, pair): (u64, &mut [Box<dyn Locker>])| {
        let ([holder, waiter], name) = (pair, format!("{name}-{index}")) else { unreachable!() };
        holder.lock(&name).await;
        let release = async {
            sleep(IDLE + Duration::from_millis(index * 60 + fastrand::u64(..50))).await;
            let released = Instant::now();
            holder.unlock().await;
            released
        };
        let wait = async {
            waiter.lock(&name).await;
            let granted = Instant::now();
            waiter.unlock().await;
            granted
        };
        let (released, granted) = tokio::join!(release, wait);
        assert!(granted > released, "two holders of {name}");
        Tally { grants: 1, waits: vec![granted - released], ..Tally::default() }
    };
    join_all((0..).zip(lockers.chunks_exact_mut(2)).map(pass)).await
}

impl Workload {
    /// Runs one round. `metered` is called at the start and at the end of the part that counts.
    pub(crate) async fn round(
        self,
        name: &str,
        lockers: &mut Vec<Box<dyn Locker>>,
        mut metered: impl FnMut(),
    ) -> Round {
        if self.shape == Shape::HandOver {
            return Round { time: IDLE, tallies: hand_over(name, lockers).await, stock: STOCK };
        }
        let (common, shape) = (Resource::new(name.to_owned()), self.shape);
        let mut holder = lockers.pop_if(|_| shape == Shape::Idle);
        match &mut holder {
            Some(holder) => holder.lock(name).await,
            None => metered(),
        }
        let (start, all_hold) = (Instant::now(), Arc::new(Barrier::new(lockers.len())));
        let spawn = |(index, mut locker): (usize, Box<dyn Locker>)| -> JoinHandle<_> {
            let resource = if shape.is_uncontended() {
                Resource::new(format!("{name}-{index}"))
            } else {
                common.clone()
            };
            let all_hold = all_hold.clone();
            tokio::spawn(async move {
                (resource.work(&mut *locker, shape, start, &all_hold).await, locker)
            })
        };
        let tasks: Vec<_> = lockers.drain(..).enumerate().map(spawn).collect();
        if let Some(holder) = &mut holder {
            sleep(Duration::from_millis(300)).await;
            metered();
            sleep(IDLE).await;
            metered();
            assert_eq!(common.stock.load(SeqCst), STOCK, "a waiter got past the holder");
            holder.unlock().await;
        }
        let (tallies, returned): (Vec<_>, Vec<_>) =
            join_all(tasks).await.into_iter().map(Result::unwrap).unzip();
        let time = match shape {
            Shape::Sale | Shape::Together => start.elapsed(),
            Shape::Idle => IDLE,
            _ => shape.window(),
        };
        if holder.is_none() {
            metered();
        }
        lockers.extend(returned.into_iter().chain(holder));
        Round { time, tallies, stock: common.stock.load(SeqCst) }
    }
}
