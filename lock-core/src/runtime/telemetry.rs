//! Events and metrics. No metric has a lock name as a label: there may be millions of names.

use std::time::Duration;

use crate::api::{Error, Loss, Result, Token};

pub(crate) fn waited(time: Duration, outcome: Result<Token, &Error>) {
    match outcome {
        Ok(token) => tracing::debug!(%token, waited = ?time, "granted"),
        Err(error) => tracing::debug!(%error, waited = ?time, "not granted"),
    }
    #[cfg(feature = "metrics")]
    {
        let outcome = if outcome.is_ok() { "granted" } else { "failed" };
        metrics::histogram!("lock_wait_seconds", "outcome" => outcome).record(time);
    }
}

pub(crate) fn held(name: &str, token: Token, time: Duration) {
    tracing::debug!(?name, %token, held = ?time, "released");
    #[cfg(feature = "metrics")]
    metrics::histogram!("lock_hold_seconds").record(time);
}

pub(crate) fn lost(server: &str, name: &str, loss: Loss) {
    tracing::warn!(server, ?name, "lock lost: {loss}");
    #[cfg(feature = "metrics")]
    {
        let cause = format!("{loss:?}").to_lowercase();
        metrics::counter!("lock_losses_total", "cause" => cause).increment(1);
    }
}
