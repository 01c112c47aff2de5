//! Waits for the server and then for the lock, for `run` and `acquire`.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, future::pending};
use lock_any::{
    Client, Config, DistributedLock, ErrorKind, Guard, Health, LockAdmin, Request, Result,
};

use super::{outcome::Outcome, progress, signals::Signals};
use crate::{arguments::Claim, failure::Failure, text};

/// Takes the lock that `claim` asks for, and gives it to `hold`.
pub(super) async fn with_lock(
    config: &Config,
    claim: &Claim,
    request: Request,
    signals: &mut Signals,
    hold: impl AsyncFnOnce(&Client, Guard, &mut Signals) -> Result<Outcome, Failure>,
) -> Result<Outcome, Failure> {
    let started = Instant::now();
    let client = tokio::select! {
        connected = connect(config, &request) => connected?,
        signal = signals.interruption() => return Ok(Outcome::Interrupted(signal)),
    };
    let granted = tokio::select! {
        granted = acquire(&client, request, started) => Ok(granted),
        signal = signals.interruption() => Err(signal),
        never = progress::show(&client, &claim.name) => match never {},
    };
    let was_granted = matches!(granted, Ok(Ok(_)));
    let outcome = match granted {
        Ok(Ok(guard)) => {
            if claim.verbose {
                let seconds = started.elapsed().as_secs_f64();
                text::complain(&format!("getting the lock took {seconds:.3} seconds"));
            }
            hold(&client, guard, signals).await
        }
        Ok(Err(error)) if error.kind() == ErrorKind::Busy => {
            if claim.verbose {
                text::complain(&error.to_string());
            }
            Ok(Outcome::Exit(claim.conflict_exit_code))
        }
        Ok(Err(error)) => Err(error.into()),
        Err(signal) => Ok(Outcome::Interrupted(signal)),
    };
    // Whatever a server that is slow to answer still has of ours, it will expire.
    let closed = tokio::time::timeout(Duration::from_secs(1), client.close()).await;
    let is_unconfirmed = was_granted && outcome.is_ok() && !matches!(closed, Ok(Ok(())));
    if let Some(failure) = client.last_failure().filter(|_| is_unconfirmed) {
        text::complain(&format!(
            "lock {:?} may stay taken until its TTL is over: {failure}",
            claim.name
        ));
    }
    outcome
}

/// A server that is still starting gets the request's timeout, or else the client's.
async fn connect(config: &Config, request: &Request) -> Result<Client> {
    let Some(timeout) = request.timeout() else {
        let client = config.connect_lazy()?;
        tokio::select! {
            biased;
            () = is_connected(&client) => {}
            // This ends with the request timeout, or at once if waiting is futile.
            status = client.inspect(request.name()) => drop(status?),
        }
        return Ok(client);
    };
    // However short the timeout, a server that is up has the time to answer.
    let start = Instant::now();
    match config.connect_now().await {
        Err(error) if error.kind() == ErrorKind::Unavailable && start.elapsed() < timeout => {
            config.connect_lazy()
        }
        connected => connected,
    }
}

/// The timeout counts from `started`. If a server that grants nothing yet has used it up, there is still
/// one attempt.
async fn acquire(client: &Client, request: Request, started: Instant) -> Result<Guard> {
    let Some(timeout) = request.timeout() else { return client.acquire(request).await };
    client.until_granting().await;
    client.acquire(request.with_timeout(timeout.saturating_sub(started.elapsed()))).await
}

async fn is_connected(client: &Client) {
    if !client.health_changes().any(async |health| health == Health::Connected).await {
        pending().await
    }
}
