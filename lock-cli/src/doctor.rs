//! `lockctl doctor`.

use std::time::{Duration, Instant};

use lock_any::{
    Client, DistributedLock, Error, ErrorKind, Guard, LockAdmin, Mode, Request, Result,
};

use crate::{
    failure::{DENIED, Failure},
    text,
};

/// A shorter TTL leaves too little time to reconnect and renew after an outage.
const ROUND_TRIPS_PER_TTL: u32 = 40;

pub(crate) async fn doctor(client: &Client) -> Result<String, Failure> {
    client.until_granting().await;
    let (mut missing, mut lacks) = (Vec::new(), Vec::new());
    for right in missing_rights(client).await? {
        match cost_of_lacking(&right) {
            Some(cost) => lacks.push(format!("this user lacks {right}, so {cost}")),
            None => missing.push(right),
        }
    }
    if !missing.is_empty() {
        return Err(Failure::new(DENIED, format!("this user lacks {}", missing.join(", "))));
    }
    // Shared, so that two doctors do not wait for each other.
    let probe = Request::new("lockctl-doctor").with_mode(Mode::Shared).with_timeout(client.ttl());
    let mut times = Vec::new();
    for _ in 0..11 {
        let start = Instant::now();
        client.acquire(probe.clone()).await?.release().await?;
        times.push(start.elapsed());
    }
    times.sort();
    let (median, slowest) = (times[times.len() / 2], times[times.len() - 1]);
    let rights = if lacks.is_empty() { "complete" } else { "enough to lock" };
    let mut rows = vec![
        [
            "lock and release".to_owned(),
            format!("median {median:.1?}, slowest {slowest:.1?}, of {}", times.len()),
        ],
        ["granted TTL".to_owned(), format!("{:?}", client.ttl())],
        ["rights".to_owned(), rights.to_owned()],
    ];
    let mut warnings = client.warnings();
    warnings.extend(lacks);
    warnings.extend(ttl_warning(client.ttl(), median));
    if warnings.is_empty() {
        rows.push(["warnings".to_owned(), "none".to_owned()]);
    }
    rows.extend(warnings.into_iter().map(|warning| ["warning".to_owned(), warning]));
    Ok(text::table(&rows))
}

/// `cycle` is the time to take a lock and release it, which is two round trips.
fn ttl_warning(ttl: Duration, cycle: Duration) -> Option<String> {
    let least_ttl = cycle / 2 * ROUND_TRIPS_PER_TTL;
    (ttl < least_ttl).then(|| format!(
        "the server is slow for this TTL, so locks may be lost; allow at least {ROUND_TRIPS_PER_TTL} round trips: ttl={}s",
        least_ttl.as_secs() + 1
    ))
}

/// What is lost without one of the Redis rights that locks can do without. `None` for any other.
fn cost_of_lacking(right: &str) -> Option<&'static str> {
    match right {
        "+scan" => Some("it cannot list locks"),
        "+info" => Some("a failover or an eviction may go unnoticed"),
        _ if right == "+publish" || right.starts_with('&') => {
            Some("waiters are not told of its releases, and hand-overs are slower")
        }
        _ => None,
    }
}

/// Also fails if the server refuses, which `release` only logs.
async fn release(client: &Client, guard: Guard) -> Result<()> {
    let earlier = client.last_failure().map(|failure| failure.to_string());
    guard.release().await?;
    let is_new_refusal = |failure: &Error| {
        failure.kind() == ErrorKind::PermissionDenied && Some(failure.to_string()) != earlier
    };
    client.last_failure().filter(is_new_refusal).map_or(Ok(()), Err)
}

/// Those that the driver knows of. Unless locks need one of these, also those found by doing each
/// thing that a lock does.
async fn missing_rights(client: &Client) -> Result<Vec<String>> {
    let mut missing = client.missing_rights().await?;
    if missing.iter().any(|right| cost_of_lacking(right).is_none()) {
        return Ok(missing);
    }
    let lacks_scan = missing.iter().any(|right| right == "+scan");
    let mut note = |right: &str, outcome: Result<()>| match outcome {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            missing.push(format!("the right to {right} ({error})"));
            Ok(())
        }
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
        outcome => outcome,
    };
    let name = format!("lockctl-doctor-{}", std::process::id());
    let request = Request::new(&name).with_mode(Mode::Shared).with_timeout(client.ttl());
    if !lacks_scan {
        note("list", client.list(&name).await.map(drop))?;
    }
    note("read", client.inspect(&name).await.map(drop))?;
    match client.acquire(request.clone()).await {
        Ok(guard) => {
            // First, since only the release of a name's last hold deletes its record.
            note("delete", release(client, guard).await)?;
            // Keeping a hold writes its record again, as a hand-over does.
            let kept = client.acquire(request.with_keep_for(Duration::from_millis(1))).await;
            note("update", kept.map(drop))?;
        }
        Err(error) => note("create", Err(error))?,
    }
    Ok(missing)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ttl_must_have_forty_round_trips() {
        let warning = |ttl| ttl_warning(Duration::from_millis(ttl), Duration::from_millis(160));
        assert!(warning(3199).unwrap().ends_with("40 round trips: ttl=4s"));
        assert_eq!(warning(3200), None);
    }
}
