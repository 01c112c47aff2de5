use std::{fmt::Display, sync::Arc, time::Duration};

use lock_core::{Attempt, Begun, Ran, Result, Run};

use super::{background::Background, client::Client, guard::Guard};

/// Work that runs once for each key: see [`crate::Once`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Once {
    once: crate::Once,
    background: Arc<Background>,
}

impl Once {
    /// The runs of the lock `name`. It does no I/O.
    pub fn new(client: Client, name: impl AsRef<str>) -> Self {
        Self { once: crate::Once::new(client.locks, name), background: client.background }
    }

    /// See [`crate::Once::with_retries`].
    pub fn with_retries(self, retries: u32) -> Self {
        Self { once: self.once.with_retries(retries), ..self }
    }

    /// See [`crate::Once::with_retention`].
    pub fn with_retention(self, retention: Duration) -> Self {
        Self { once: self.once.with_retention(retention), ..self }
    }

    /// See [`crate::Once::with_timeout`].
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { once: self.once.with_timeout(timeout), ..self }
    }

    /// See [`crate::Once::with_metadata`].
    pub fn with_metadata(self, metadata: impl AsRef<str>) -> Self {
        Self { once: self.once.with_metadata(metadata), ..self }
    }

    /// See [`crate::Once::run`]. Blocking work cannot be interrupted, so it gets the guard, and must return
    /// once that is no longer held. The result is then [`Lost`](crate::ErrorKind::Lost).
    pub fn run<T, E: Display>(
        &self,
        key: impl AsRef<str>,
        work: impl FnOnce(&Guard) -> Result<T, E>,
    ) -> Result<Ran<T, E>> {
        let (once, key) = (self.once.clone(), key.as_ref().to_owned());
        let attempt = match self.background.run(async move { once.begin(&key).await })? {
            Begun::Here(attempt) => attempt,
            Begun::Earlier(run) => return Ok(Ran::Earlier(run)),
        };
        let output = work(&guard_of(&attempt, &self.background));
        self.background.run(attempt.finish_with(output.as_ref().err().map(E::to_string)))?;
        Ok(Ran::Here(output))
    }

    /// See [`crate::Once::runs`].
    pub fn runs(&self) -> Result<Vec<Run>> {
        let once = self.once.clone();
        self.background.run(async move { once.runs().await })
    }
}

/// A guard that ends with the attempt's.
pub(super) fn guard_of(attempt: &Attempt, background: &Arc<Background>) -> Guard {
    Guard::new(attempt.guard().child(attempt.guard().mode(), ()), background)
}
