//! `lockctl run --token`: one step of a pipeline, under a hold that an earlier step has kept.
//!
//! A keep whose holder has left would be free at once on a forced release, with the step still running. So
//! each step holds `<name>#step=<token>` shared, and a release first takes that for itself.

use std::{
    convert::Infallible,
    time::{Duration, Instant, SystemTime},
};

use futures_util::TryStreamExt;
use lock_any::{
    Client, Config, DistributedLock, DistributedLockExt, Guard, Holder, Loss, Mode, Result,
    Revoker, Token,
};
use tokio::time::sleep;

use super::{obtain, outcome::Outcome, signals::Signals, task::Task};
use crate::{
    arguments::Claim,
    failure::{Failure, LOST},
};

/// How often a step looks for an extension, which no watch tells of.
const POLL: Duration = Duration::from_millis(500);

/// With two URLs a hold has two tokens, and hosts that have only one URL know it by either.
fn names_of_steps(name: &str, hold: &Holder) -> Vec<String> {
    let tokens = hold.token().into_iter().chain(hold.next_token());
    tokens.map(|token| format!("{name}#step={token}")).collect()
}

async fn kept_hold(client: &Client, name: &str, token: Token) -> Result<Option<Holder>> {
    let is_meant = |holder: &&Holder| holder.has_token(token) && holder.kept_until().is_some();
    Ok(client.inspect(name).await?.holders().iter().find(is_meant).cloned())
}

pub(super) async fn run(
    config: &Config,
    claim: &Claim,
    token: Token,
    mut task: Task,
    signals: &mut Signals,
) -> Result<Outcome, Failure> {
    task.expiry = "is kept no longer";
    let name = &claim.name;
    let take = async |client: &Client, timeout| {
        let Some(hold) = kept_hold(client, name, token).await? else { return Ok(None) };
        let request = |steps| claim.request(None, None).with_name(steps).with_mode(Mode::Shared);
        let requests = names_of_steps(name, &hold).into_iter().map(request).collect();
        let steps = client.acquire_all(requests, timeout).await?;
        // A release may have come in between.
        Ok(time_left(client, name, token).await?.map(|left| (hold, steps, left)))
    };
    let hold = async |client: &Client,
                      taken: Option<(Holder, Vec<Guard>, _)>,
                      signals: &mut Signals| {
        let Some((hold, steps, left)) = taken else {
            let message =
                format!("token {token} has no kept hold on {name:?}; it may have run out");
            return Err(Failure::new(LOST, message));
        };
        task.variables.extend(hold.next_token().map(|next| ("LOCK_NEXT_TOKEN", next.to_string())));
        let (kept, revoker) = Guard::new(name, hold.mode(), hold.token().unwrap_or(token), ());
        revoker.hold_for(left);
        let guard = steps.into_iter().fold(kept, Guard::and);
        tokio::select! {
            ending = task.run(client, &guard, signals) => Ok(ending?.outcome()),
            never = follow(client, name, token, &revoker) => match never {},
        }
    };
    obtain::with_lock(config, claim, signals, take, hold).await
}

/// For how long the hold is sure to last, unless it is over.
async fn time_left(client: &Client, name: &str, token: Token) -> Result<Option<Duration>> {
    let asked = Instant::now();
    let Some(until) = kept_hold(client, name, token).await?.and_then(|hold| hold.kept_until())
    else {
        return Ok(None);
    };
    let left = until.duration_since(SystemTime::now()).unwrap_or_default();
    // As for a guard, a tenth covers clocks that run at different rates.
    Ok(Some((left - left / 10).saturating_sub(asked.elapsed())))
}

/// Moves the guard's deadline with the keep. If the hold has gone, the name may be another's already, so the
/// command gets no grace.
async fn follow(client: &Client, name: &str, token: Token, revoker: &Revoker) -> Infallible {
    let mut changes = client.watch(name);
    loop {
        tokio::select! {
            () = sleep(POLL) => {}
            Ok(Some(_)) = changes.try_next() => {}
        }
        match time_left(client, name, token).await {
            Ok(Some(left)) => revoker.hold_for(left),
            Ok(None) => revoker.end(Loss::Expired),
            Err(_) => {}
        }
    }
}
