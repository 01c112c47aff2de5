use std::sync::Arc;

use lock_core::{ErrorKind, Holder, Result};

use super::{background::Background, client::Client, guard::Guard};

/// Leader election: see [`crate::Election`].
#[derive(Clone, Debug)]
pub struct Election {
    election: crate::Election,
    background: Arc<Background>,
}

impl Election {
    /// The election that is held on the lock `name`. It does no I/O.
    pub fn new(client: Client, name: impl AsRef<str>) -> Self {
        Self { election: crate::Election::new(client.locks, name), background: client.background }
    }

    /// See [`crate::Election::campaign`].
    pub fn campaign(&self, value: impl AsRef<str>) -> Result<Guard> {
        let (election, value) = (self.election.clone(), value.as_ref().to_owned());
        let term = self.background.run(async move { election.campaign(value).await })?;
        Ok(Guard::new(term, &self.background))
    }

    /// See [`crate::Election::leader`].
    pub fn leader(&self) -> Result<Option<Holder>> {
        let election = self.election.clone();
        self.background.run(async move { election.leader().await })
    }

    /// See [`crate::Election::observe`].
    pub fn observe(&self) -> impl Iterator<Item = Result<Option<Holder>>> + Send + use<> {
        self.background.iterate(self.election.observe())
    }

    /// See [`crate::Election::run`]. Blocking work cannot be interrupted, so it gets the guard, and
    /// must return once that is no longer held. Its result is then discarded, and this campaigns again.
    pub fn run<T>(&self, value: impl AsRef<str>, mut work: impl FnMut(&Guard) -> T) -> Result<T> {
        loop {
            let term = self.campaign(value.as_ref())?;
            let output = work(&term);
            match term.release() {
                Err(error) if error.kind() == ErrorKind::Lost => {}
                _ => return Ok(output),
            }
        }
    }
}
