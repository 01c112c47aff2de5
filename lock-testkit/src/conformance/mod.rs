//! The tests that [`conformance!`](crate::conformance!) lists.

pub mod admin;
pub mod cancellation;
pub mod exclusion;
pub mod kinds;
mod model;
pub mod order;

use futures_util::{FutureExt, future::BoxFuture};
use lock_core::{DistributedLock, Guard, Request, Result};

use crate::Client;

/// A request that is in its client's line, and that moves on only when the test polls it.
fn started(client: &Client, request: Request) -> BoxFuture<'static, Result<Guard>> {
    let client = client.clone();
    // Unconstrained, since Tokio would otherwise refuse a task that polls hundreds of futures.
    let acquire = tokio::task::unconstrained(async move { client.acquire(request).await });
    let mut acquire = acquire.boxed();
    match (&mut acquire).now_or_never() {
        Some(result) => async { result }.boxed(),
        None => acquire,
    }
}
