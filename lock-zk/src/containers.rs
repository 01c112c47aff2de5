//! Removes the containers that the session made and no longer uses. The server reaps only 10,000 a
//! minute, so with a new name each time they would pile up.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::future::join_all;
use lock_core::{
    Error,
    driver::util::{Batcher, shrink},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::{
    connection::Server,
    error::classify,
    protocol::{self, OPS_PER_MULTI},
};

/// A container is kept for this long after its last entry, in case the name is used again.
const IDLE_TIME: Duration = Duration::from_millis(40);
/// Removals fall on multiples of this, so that they share a request.
const TICK: Duration = Duration::from_millis(20);
/// How often, with doubling pauses, to try to remove a container that others still use.
const ATTEMPTS: u32 = 8;

pub(crate) struct Containers {
    /// The paths of those that are still to be removed.
    pub(crate) own: Mutex<HashMap<String, ()>>,
    removals: Batcher<String, bool>,
    start: Instant,
}

impl Containers {
    pub(crate) fn new(server: Arc<Server>) -> Self {
        // It makes no connection, which could revive a session that has been given up.
        let remove = move |paths: Vec<String>| {
            let (link, limit) = (server.current(), server.timeouts().request);
            async move {
                let link = link.ok_or_else(|| Error::unavailable("there is no connection"))?;
                let removed =
                    link.call(limit, protocol::delete_all(&link.client()?, &paths)).await?;
                Ok(removed
                    .map_err(classify)?
                    .into_iter()
                    .map(|one| one.map_err(classify))
                    .collect())
            }
        };
        Self {
            own: Mutex::default(),
            removals: Batcher::spawn(1, OPS_PER_MULTI, remove),
            start: Instant::now(),
        }
    }

    /// Waits for the idle time, and then removes the container if it is ours. In the end it is left
    /// to the server. `exists` is cleared before the removal, which goes on if this future is dropped.
    pub(crate) async fn remove_in_time(&self, path: String, exists: &mut bool) {
        for attempt in 0..ATTEMPTS {
            let ticks = (self.start.elapsed() + IDLE_TIME * (1 << attempt)).div_duration_f64(TICK);
            sleep_until(self.start + TICK.mul_f64(ticks.ceil())).await;
            *exists = false;
            if !self.own.lock().contains_key(&path)
                || self.removals.call(path.clone()).await.is_ok()
            {
                break;
            }
        }
        let mut own = self.own.lock();
        own.remove(&path);
        shrink(&mut own);
    }

    pub(crate) async fn remove_all(&self) {
        let own = std::mem::take(&mut *self.own.lock());
        join_all(own.into_keys().map(|path| self.removals.call(path))).await;
    }
}
