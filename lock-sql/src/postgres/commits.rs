//! Ends the commits that a client has given up.
//!
//! A server process that waits for a synchronous standby has no timeout, and does not notice that its
//! client has gone. So each script that writes starts with a tag, and the client's next connection
//! cancels what still waits under an old one. The protocol's own cancel request would crash
//! PgBouncer 1.18.

use std::collections::HashMap;

use lock_core::{Error, Result, driver::util::Endpoint};
use parking_lot::Mutex;

/// The commits of one client that were sent and not answered.
#[derive(Default)]
pub(super) struct Commits(Mutex<State>);

#[derive(Default)]
struct State {
    by_tag: HashMap<String, Endpoint>,
    is_shut_down: bool,
}

impl Commits {
    /// Returns the comment that the script must start with.
    pub(super) fn begin(&self, endpoint: &Endpoint) -> Result<String> {
        let (mut state, tag) = (self.0.lock(), format!("/* {:016x} */", fastrand::u64(..)));
        if state.is_shut_down {
            return Err(Error::unavailable("the client has shut down"));
        }
        state.by_tag.insert(tag.clone(), endpoint.clone());
        Ok(tag)
    }

    pub(super) fn end(&self, tag: &str) {
        self.0.lock().by_tag.remove(tag);
    }

    /// The tags of those whose connection has been closed.
    pub(super) fn given_up(&self) -> Vec<String> {
        let state = self.0.lock();
        let closed = state.by_tag.iter().filter(|(_, endpoint)| endpoint.is_closed());
        closed.map(|(tag, _)| tag.clone()).collect()
    }

    /// Gives all up, and refuses further ones. Returns whether there are any.
    pub(super) fn shut_down(&self) -> bool {
        let mut state = self.0.lock();
        state.is_shut_down = true;
        state.by_tag.values().for_each(Endpoint::close);
        !state.by_tag.is_empty()
    }
}

/// The statement that cancels the waiting scripts with these tags, if this role may.
pub(super) fn cancel(tags: &[String]) -> String {
    let patterns: Vec<_> = tags.iter().map(|tag| format!("'{tag}%'")).collect();
    format!(
        "DO $lock_any$ BEGIN PERFORM pg_cancel_backend(pid) FROM pg_stat_activity \
         WHERE (wait_event = 'SyncRep' OR wait_event_type = 'Lock') AND query LIKE ANY (ARRAY[{}]); \
         EXCEPTION WHEN insufficient_privilege THEN NULL; END $lock_any$",
        patterns.join(", ")
    )
}
