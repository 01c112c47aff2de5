//! How a connection to a database server is kept and given up.

use std::time::Duration;

use lock_core::{
    Result,
    driver::{
        Host, Settings,
        util::{Endpoint, Link, Reconnector, Timeouts},
    },
};

use crate::store::Failure;

pub(crate) fn reconnector<T>(hosts: &[Host], settings: &Settings) -> Reconnector<T> {
    let mut timeouts = Timeouts::new(settings, settings.ttl);
    // Logging in to a database takes several round trips more than on the other backends.
    timeouts.renewal = (timeouts.renewal * 2).min(timeouts.request);
    Reconnector::new(hosts, timeouts)
}

/// How long a statement may wait for someone else's transaction. The server gives up before the client
/// would, so that the error tells why, and no request of a client that has died stays behind.
pub(crate) fn lock_wait(settings: &Settings) -> Duration {
    Timeouts::new(settings, settings.ttl).store_call() * 2 / 3
}

/// Awaits `request`, and closes the connection unless the server answers it. That includes a request
/// that is dropped, which is how a connection that has fallen silent is replaced.
pub(crate) async fn exchange<T, O>(
    link: &Link<T>,
    request: impl Future<Output = Result<O, Failure>>,
) -> Result<O, Failure> {
    struct Unanswered<'a>(Option<&'a Endpoint>);
    impl Drop for Unanswered<'_> {
        fn drop(&mut self) {
            if let Some(endpoint) = self.0 {
                endpoint.close();
            }
        }
    }

    let mut unanswered = Unanswered(Some(link.endpoint()));
    let outcome = request.await;
    if !outcome.as_ref().is_err_and(Failure::needs_new_connection) {
        unanswered.0 = None;
    }
    outcome
}
