//! Waits for the server and then for the lock, for `run` and `acquire`.

use std::time::{Duration, Instant};

use lock_any::{Client, Config, ErrorKind, LockAdmin, Result};

use super::{outcome::Outcome, progress, signals::Signals};
use crate::{arguments::Claim, failure::Failure, text};

/// Has `take` wait for the lock that `claim` asks for, with the time that is left, and gives it to `hold`.
pub(super) async fn with_lock<G>(
    config: &Config,
    claim: &Claim,
    signals: &mut Signals,
    take: impl AsyncFnOnce(&Client, Option<Duration>) -> Result<G>,
    hold: impl AsyncFnOnce(&Client, G, &mut Signals) -> Result<Outcome, Failure>,
) -> Result<Outcome, Failure> {
    let started = Instant::now();
    let (client, has_waited) = (config.connect_lazy()?, claim.timeout() != Some(Duration::ZERO));
    let granted = tokio::select! {
        granted = acquire(&client, take, claim.timeout(), started) => Ok(granted),
        signal = signals.interruption() => Err(signal),
        never = progress::show(&client, &claim.name) => match never {},
    };
    let was_granted = matches!(granted, Ok(Ok(_)));
    // Whatever a server that is slow to answer still has of ours, it will expire.
    let is_unreachable =
        matches!(&granted, Ok(Err(error)) if error.kind() == ErrorKind::Unavailable);
    let outcome = match granted {
        Ok(Ok(guard)) => {
            if claim.verbose {
                let seconds = started.elapsed().as_secs_f64();
                text::complain(&format!("getting the lock took {seconds:.3} seconds"));
            }
            hold(&client, guard, signals).await
        }
        Ok(Err(error)) if error.kind() == ErrorKind::Busy => {
            if has_waited {
                text::complain(&progress::who_holds(&client, &claim.name).await);
            }
            if claim.verbose {
                text::complain(&error.to_string());
            }
            Ok(Outcome::Exit(claim.conflict_exit_code))
        }
        Ok(Err(error)) => Err(error.into()),
        Err(signal) => Ok(Outcome::Interrupted(signal)),
    };
    let closed = if is_unreachable {
        client.close_within(Duration::ZERO).await
    } else if was_granted && outcome.is_ok() && client.last_failure().is_none() {
        // This includes a sweep, which takes several round trips.
        client.close().await
    } else {
        client.close_within(Duration::from_secs(1)).await
    };
    let is_unconfirmed = was_granted && outcome.is_ok() && closed.is_err();
    if let Some(failure) = client.last_failure().filter(|_| is_unconfirmed) {
        text::complain(&format!(
            "lock {:?} may stay taken until its TTL is over: {failure}",
            claim.name
        ));
    }
    outcome
}

/// The timeout counts from `started`. If a server that grants nothing yet has used it up, there is still
/// one attempt.
async fn acquire<G>(
    client: &Client,
    take: impl AsyncFnOnce(&Client, Option<Duration>) -> Result<G>,
    timeout: Option<Duration>,
    started: Instant,
) -> Result<G> {
    client.until_connected(timeout).await?;
    if timeout.is_some() {
        client.until_granting().await;
    }
    take(client, timeout.map(|timeout| timeout.saturating_sub(started.elapsed()))).await
}
