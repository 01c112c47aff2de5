//! Takes several names, all or nothing.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, join_all};
use tokio::time::Instant;

use crate::api::{Error, ErrorKind, GRACE, Guard, Loss, Mode, Request, Result};

pub(crate) async fn acquire_all<'a>(
    acquire: impl Fn(Request) -> BoxFuture<'a, Result<Guard>>,
    requests: Vec<Request>,
    timeout: Option<Duration>,
) -> Result<Vec<Guard>> {
    acquire_in_order(|_, request| acquire(request), &one_per_name(requests)?, timeout).await
}

/// Returns a guard for each request. `acquire` also gets the request's index.
pub(crate) async fn acquire_in_order<'a>(
    acquire: impl Fn(usize, Request) -> BoxFuture<'a, Result<Guard>>,
    requests: &[Request],
    timeout: Option<Duration>,
) -> Result<Vec<Guard>> {
    let start = Instant::now();
    loop {
        let mut guards = Vec::with_capacity(requests.len());
        for (index, request) in requests.iter().enumerate() {
            let granted = match with_time_left(request, start, timeout) {
                Ok(request) => acquire(index, request).await,
                Err(error) => Err(error),
            };
            let guard = match granted {
                Ok(guard) => guard,
                // Waiting for the releases would take another request timeout. Dropping is enough.
                Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
                Err(error) => {
                    join_all(guards.into_iter().map(Guard::release)).await;
                    return Err(error);
                }
            };
            // A hold is kept only once the caller has them all.
            if request.keep_for.is_some() {
                guard.cancel_keep();
            }
            guards.push(guard);
        }
        if confirm(&guards, requests) {
            return Ok(guards);
        }
        // An early name was lost during the wait for a later one. Taking them all again is no use if
        // that was its maximum hold.
        if let Some(guard) = guards.iter().find(|guard| guard.is_past_max_hold()) {
            return Err(Loss::Expired.error(guard.name()));
        }
    }
}

/// Whether all are still held. If so, those that are to be kept are from now on.
fn confirm(guards: &[Guard], requests: &[Request]) -> bool {
    let kept = || guards.iter().zip(requests).filter(|(_, request)| request.keep_for.is_some());
    if guards.iter().all(Guard::is_held) && kept().all(|(guard, _)| guard.confirm_keep()) {
        return true;
    }
    for (guard, _) in kept() {
        guard.cancel_keep();
    }
    false
}

fn with_time_left(request: &Request, start: Instant, timeout: Option<Duration>) -> Result<Request> {
    let left = match timeout {
        None | Some(Duration::ZERO) => timeout,
        Some(timeout) if start.elapsed() > timeout.saturating_add(GRACE) => {
            let message = format!(
                "lock {:?}: the {timeout:?} for all names were over before its turn",
                request.name
            );
            return Err(Error::unavailable(message));
        }
        // Not zero, which would allow a whole request timeout.
        Some(timeout) => Some(timeout.saturating_sub(start.elapsed()).max(Duration::from_nanos(1))),
    };
    Ok(Request { timeout: shorter(request.timeout, left), ..request.clone() })
}

/// Sorted by name, so that two callers cannot deadlock.
fn one_per_name(requests: Vec<Request>) -> Result<Vec<Request>> {
    let mut by_name = BTreeMap::<Arc<str>, Request>::new();
    for mut request in requests {
        request.validate()?;
        if let Some(earlier) = by_name.remove(&request.name) {
            request = merge(earlier, request);
        }
        by_name.insert(request.name.clone(), request);
    }
    Ok(by_name.into_values().collect())
}

fn merge(one: Request, other: Request) -> Request {
    let admits = |mode: &Mode| (*mode != Mode::Exclusive, mode.limit());
    Request {
        name: one.name,
        mode: std::cmp::min_by_key(one.mode, other.mode, admits),
        timeout: shorter(one.timeout, other.timeout),
        fairness: one.fairness.or(other.fairness),
        metadata: one.metadata.or(other.metadata),
        label: one.label.or(other.label),
        max_hold: shorter(one.max_hold, other.max_hold),
        keep_for: one.keep_for.max(other.keep_for),
        leaves_unconfirmed_keep: false,
    }
}

/// `None` is no limit.
fn shorter(one: Option<Duration>, other: Option<Duration>) -> Option<Duration> {
    one.into_iter().chain(other).min()
}
