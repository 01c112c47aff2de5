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
    let (client, request) = tokio::select! {
        connected = connect(config, request) => connected?,
        signal = signals.interruption() => return Ok(Outcome::Interrupted(signal)),
    };
    let granted = tokio::select! {
        granted = client.acquire(request) => Ok(granted),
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

/// A server that is still starting gets the request's timeout, or else the client's. Returns the
/// request with the time that it has left.
async fn connect(config: &Config, request: Request) -> Result<(Client, Request)> {
    let Some(timeout) = request.timeout() else {
        let client = config.connect_lazy()?;
        tokio::select! {
            biased;
            () = is_connected(&client) => {}
            // This ends with the request timeout, or at once if waiting is futile.
            status = client.inspect(request.name()) => drop(status?),
        }
        return Ok((client, request));
    };
    // However short the timeout, a server that is up has the time to answer.
    let start = Instant::now();
    match (config.connect().await, timeout.saturating_sub(start.elapsed())) {
        (Err(error), left) if error.kind() == ErrorKind::Unavailable && !left.is_zero() => {
            Ok((config.connect_lazy()?, request.with_timeout(left)))
        }
        (connected, _) => Ok((connected?, request)),
    }
}

async fn is_connected(client: &Client) {
    if !client.health_changes().any(async |health| health == Health::Connected).await {
        pending().await
    }
}
