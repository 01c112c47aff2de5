//! Tests of the suites themselves: they must catch each of these broken drivers. A backend of your
//! own needs nothing like this file.

use std::{future::pending, sync::Arc, time::Duration};

use lock_core::{
    Options, Result, async_trait,
    driver::{Change, Driver, Engine, Entry, Op, Outcome, Queue, Renewal, Session, parse_url},
};
use lock_testkit::{
    Kit, Site,
    conformance::{exclusion, order},
    faults::link,
};
use toy_backend::ToyBackend;

use crate::server::ToyServer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Defect {
    None,
    RenewsWithoutAsking,
    /// Nothing shows this while the server answers.
    IgnoresFailedRenewals,
    SequenceFalls,
    LeaveRemovesNothing,
    MissesWakeUps,
}

/// The suite's `$test` fails with `$message` on a driver with `$defect`, and passes one without.
macro_rules! catches {
    ($name:ident: $defect:ident, $test:path, $message:literal) => {
        mod $name {
            use super::*;

            #[test]
            #[should_panic(expected = $message)]
            fn is_caught() {
                run(Defect::$defect, $test);
            }

            #[test]
            fn sound_driver_passes() {
                run(Defect::None, $test);
            }
        }
    };
}

catches!(renewal_that_does_not_ask: RenewsWithoutAsking,
    link::guard_does_not_outlive_a_ttl_without_an_answer, "renewed without an answer");
catches!(renewal_that_ignores_failure: IgnoresFailedRenewals,
    link::guard_does_not_outlive_a_ttl_without_an_answer, "renewed without an answer");
catches!(falling_sequence: SequenceFalls,
    exclusion::tokens_rise_from_one_client_to_the_next, "< Some(guard.token())");
catches!(leave_that_removes_nothing: LeaveRemovesNothing,
    exclusion::release_has_freed_the_name_when_it_returns, "still taken after its release");
catches!(missed_wake_up: MissesWakeUps,
    order::fair_waiters_are_granted_in_order_and_woken_once, "does not happen");

fn run(defect: Defect, test: impl AsyncFnOnce(&Kit)) {
    let connect = move |url: String| async move {
        let (backend, url) = parse_url(&[&ToyBackend], &url, Options::new())?;
        let driver = BrokenDriver { sound: backend.driver(&url)?, defect };
        Engine::connect(driver, url.to_string(), url.settings().clone()).await.map(BrokenLock)
    };
    let kit = Kit::new(Site::on(ToyServer::start()), connect);
    match defect {
        // It is caught by a wait that never ends.
        Defect::MissesWakeUps => kit.with_deadline(Duration::from_secs(5)).run(test),
        _ => kit.run(test),
    }
}

#[derive(Debug)]
struct BrokenLock(Engine);

lock_core::wrap_engine!(BrokenLock);

struct BrokenDriver {
    sound: Box<dyn Driver>,
    defect: Defect,
}

#[async_trait]
impl Driver for BrokenDriver {
    async fn open(&self) -> Result<Arc<dyn Session>> {
        Ok(Arc::new(BrokenSession { sound: self.sound.open().await?, defect: self.defect }))
    }
}

struct BrokenSession {
    sound: Arc<dyn Session>,
    defect: Defect,
}

#[async_trait]
impl Session for BrokenSession {
    fn ttl(&self) -> Duration {
        self.sound.ttl()
    }

    fn queue(self: Arc<Self>, name: Arc<str>) -> Box<dyn Queue> {
        Box::new(BrokenQueue { sound: self.sound.clone().queue(name), defect: self.defect })
    }

    async fn renew(&self, entries: &[Entry]) -> Result<Renewal> {
        match self.defect {
            Defect::RenewsWithoutAsking => Ok(Renewal::default()),
            Defect::IgnoresFailedRenewals => {
                Ok(self.sound.renew(entries).await.unwrap_or_default())
            }
            _ => self.sound.renew(entries).await,
        }
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        self.sound.names(prefix).await
    }

    async fn close(&self) -> Result<()> {
        self.sound.close().await
    }
}

struct BrokenQueue {
    sound: Box<dyn Queue>,
    defect: Defect,
}

#[async_trait]
impl Queue for BrokenQueue {
    async fn apply(&mut self, ops: &[Op]) -> Vec<Result<Outcome>> {
        if self.defect == Defect::LeaveRemovesNothing && matches!(ops, [Op::Leave(_)]) {
            return vec![Ok(Outcome::Done)];
        }
        let mut outcomes = self.sound.apply(ops).await;
        let invert = |sequence: &mut u64| *sequence = (1 << 54) - *sequence;
        for outcome in outcomes.iter_mut().filter(|_| self.defect == Defect::SequenceFalls) {
            match outcome {
                Ok(Outcome::Joined(position, _)) => invert(&mut position.sequence),
                Ok(Outcome::Queue(queue)) => {
                    queue.iter_mut().for_each(|one| invert(&mut one.sequence))
                }
                _ => {}
            }
        }
        outcomes
    }

    async fn changes(&mut self, waiting: &[Entry]) -> Change {
        match self.defect {
            Defect::MissesWakeUps => pending().await,
            _ => self.sound.changes(waiting).await,
        }
    }
}
