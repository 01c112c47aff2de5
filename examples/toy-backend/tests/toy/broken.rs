//! Tests of the suites themselves: they must catch each of these broken drivers. A backend of your
//! own needs nothing like this file.

use std::{future::pending, sync::Arc, time::Duration};

use lock_core::{
    Options, Result, async_trait,
    driver::{Driver, Engine, Entry, Place, Renewal, Roster, Session, Standing, Stored, parse_url},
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
            fn sound_twin_passes() {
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

impl BrokenSession {
    fn sequence(&self, sound: u64) -> u64 {
        if self.defect == Defect::SequenceFalls { (1 << 54) - sound } else { sound }
    }

    fn standing(&self, sound: Standing) -> Standing {
        match sound {
            Standing::Blocked(_) if self.defect == Defect::MissesWakeUps => {
                Standing::Blocked(Box::pin(pending()))
            }
            _ => sound,
        }
    }
}

#[async_trait]
impl Session for BrokenSession {
    fn ttl(&self) -> Duration {
        self.sound.ttl()
    }

    async fn join(&self, entry: &Entry, record: &str) -> Result<(Place, Standing)> {
        let (place, standing) = self.sound.join(entry, record).await?;
        Ok((Place::new(self.sequence(place.sequence)), self.standing(standing)))
    }

    async fn check(&self, entry: &Entry, place: Place) -> Result<Standing> {
        Ok(self.standing(self.sound.check(entry, place).await?))
    }

    async fn amend(&self, entry: &Entry, place: Place, record: &str) -> Result<bool> {
        self.sound.amend(entry, place, record).await
    }

    async fn leave(&self, entry: &Entry) -> Result<bool> {
        match self.defect {
            Defect::LeaveRemovesNothing => Ok(true),
            _ => self.sound.leave(entry).await,
        }
    }

    async fn renew(&self, roster: &Roster) -> Result<Renewal> {
        let unproven = Renewal::new(roster.taken_at());
        match self.defect {
            Defect::RenewsWithoutAsking => Ok(unproven),
            Defect::IgnoresFailedRenewals => Ok(self.sound.renew(roster).await.unwrap_or(unproven)),
            _ => self.sound.renew(roster).await,
        }
    }

    async fn read(&self, name: &str) -> Result<Vec<Stored>> {
        let mut queue = self.sound.read(name).await?;
        for stored in &mut queue {
            stored.sequence = self.sequence(stored.sequence);
        }
        Ok(queue)
    }

    async fn evict(&self, name: &str, stored: &Stored) -> Result<bool> {
        self.sound.evict(name, stored).await
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        self.sound.names(prefix).await
    }

    async fn close(&self) -> Result<()> {
        self.sound.close().await
    }
}
