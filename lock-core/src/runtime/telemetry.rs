//! Events and metrics. No metric has a lock name as a label: there may be millions of names.

use std::{sync::Arc, time::Duration};

use crate::api::{Error, Loss, Result, Token};

/// One of the requests that a gauge counts, until it is dropped.
pub(crate) struct Counted {
    #[cfg(feature = "metrics")]
    gauge: metrics::Gauge,
    /// The caller's label, if there is one.
    #[cfg(feature = "metrics")]
    labels: Vec<metrics::Label>,
}

impl Counted {
    #[cfg(feature = "metrics")]
    pub(crate) fn new(gauge: &'static str, label: Option<&Arc<str>>) -> Self {
        let labels = Vec::from_iter(label.map(|label| metrics::Label::new("label", label.clone())));
        let gauge = metrics::gauge!(gauge, labels.clone());
        gauge.increment(1);
        Self { gauge, labels }
    }

    #[cfg(not(feature = "metrics"))]
    pub(crate) fn new(_gauge: &'static str, _label: Option<&Arc<str>>) -> Self {
        Self {}
    }

    pub(crate) fn waited(self, time: Duration, outcome: Result<Token, &Error>) {
        match outcome {
            Ok(token) => tracing::debug!(%token, waited = ?time, "granted"),
            Err(error) => tracing::debug!(%error, waited = ?time, "not granted"),
        }
        #[cfg(feature = "metrics")]
        {
            let outcome = if outcome.is_ok() { "granted" } else { "failed" };
            let labels = [&[metrics::Label::new("outcome", outcome)], &self.labels[..]].concat();
            metrics::histogram!("lock_wait_seconds", labels).record(time);
        }
    }

    pub(crate) fn held(&self, name: &str, token: Token, time: Duration) {
        tracing::debug!(?name, %token, held = ?time, "released");
        #[cfg(feature = "metrics")]
        metrics::histogram!("lock_hold_seconds", self.labels.clone()).record(time);
    }
}

#[cfg(feature = "metrics")]
impl Drop for Counted {
    fn drop(&mut self) {
        self.gauge.decrement(1);
    }
}

pub(crate) fn lost(server: &str, name: &str, loss: Loss) {
    tracing::warn!(server, ?name, "lock lost: {loss}");
    #[cfg(feature = "metrics")]
    {
        let cause = format!("{loss:?}").to_lowercase();
        metrics::counter!("lock_losses_total", "cause" => cause).increment(1);
    }
}
