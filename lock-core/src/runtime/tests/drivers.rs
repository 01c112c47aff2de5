//! Drivers that misbehave.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::sleep;

use crate::{
    api::{DistributedLock, ErrorKind, LockAdmin, Request, Result},
    backend::{Driver, Queue, Session},
    config::Settings,
    proto::{Change, Entry, EntryStatus, Op, Outcome, Position, Renewal},
    runtime::Engine,
    simulation::ms,
};

/// It grants every join, and panics in the call that it is told to.
#[derive(Clone, Default)]
struct Odd {
    ttl: Duration,
    panics_in: &'static str,
    opened: Arc<AtomicUsize>,
}

impl Odd {
    fn call<T>(&self, name: &str, output: T) -> Result<T> {
        assert!(self.panics_in != name, "trouble in {name}");
        Ok(output)
    }

    async fn connect(&self) -> Engine {
        Engine::connect(self.clone(), "odd".into(), Settings::default()).await.unwrap()
    }
}

#[async_trait]
impl Driver for Odd {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        self.opened.fetch_add(1, SeqCst);
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Session for Odd {
    fn ttl(&self) -> Duration {
        self.ttl
    }
    fn queue(self: Arc<Self>, _: Arc<str>) -> Box<dyn Queue> {
        Box::new(Self::clone(&self))
    }
    async fn renew(&self, _: &[Entry]) -> Result<Renewal> {
        self.call("renew", Renewal::default())
    }
    async fn names(&self, _: &str) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
    async fn close(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Queue for Odd {
    async fn apply(&mut self, ops: &[Op]) -> Vec<Result<Outcome>> {
        let outcome = |op: &Op| match op {
            Op::Join(..) => {
                self.call("join", Outcome::Joined(Position::new(1), EntryStatus::Granted))
            }
            Op::Read => self.call("read", Outcome::Queue(Vec::new())),
            _ => Ok(Outcome::Done),
        };
        ops.iter().map(outcome).collect()
    }
    async fn changes(&mut self, _: &[Entry]) -> Change {
        std::future::pending().await
    }
}

#[tokio::test(start_paused = true)]
async fn session_that_dies_at_birth_is_opened_again_with_a_backoff() {
    crate::system::restart(0);
    let driver = Odd::default();
    let _engine = driver.connect().await;
    sleep(ms(10_000)).await;
    assert!((30..100).contains(&driver.opened.load(SeqCst)), "{:?}", driver.opened);
}

#[tokio::test(start_paused = true)]
async fn panic_in_a_driver_closes_the_client_and_is_named_as_the_cause() {
    for panics_in in ["join", "renew", "read"] {
        let engine = Odd { ttl: ms(1000), panics_in, ..Odd::default() }.connect().await;
        let guard = engine.acquire(Request::new("a")).await;
        let _ = engine.inspect("a").await;
        sleep(ms(500)).await;
        assert!(!guard.is_ok_and(|guard| guard.is_held()));
        let error = engine.acquire(Request::new("b")).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Closed);
        assert!(
            error.to_string().ends_with(&format!("panicked: trouble in {panics_in}")),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn driver_without_keeps_says_so() {
    let engine = Odd { ttl: Duration::MAX, ..Odd::default() }.connect().await;
    let token = engine.acquire(Request::new("a")).await.unwrap().token();
    let kept = engine.acquire(Request::new("a").with_keep_for(ms(1))).await.unwrap_err();
    let extended = engine.extend("a", token, ms(1)).await.unwrap_err();
    assert_eq!([kept.kind(), extended.kind()], [ErrorKind::Unsupported; 2]);
}
