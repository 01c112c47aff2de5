//! Removes from the server what an entry's own `leave` cannot.

use std::time::Duration;

use super::{record::Record, session_manager::SessionManager};
use crate::driver::{entry::Stored, timing::Backoff};

/// What is to go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Leftover {
    /// A keep whose session has ended before any caller got its guard.
    Keep,
    /// What a forced release has put in the entry's place, now that no guard of the entry is in use.
    Placeholder,
}

/// Removes the leftover of the entry that had `sequence`, on whichever session is open.
pub(super) async fn remove(
    sessions: &SessionManager,
    (name, sequence): (&str, u64),
    leftover: Leftover,
    ttl: Duration,
) {
    let is_meant = |stored: &&Stored| {
        let is_placeholder =
            || Record::parse(&stored.record).is_some_and(|record| record.is_revoked);
        stored.sequence == sequence && (leftover == Leftover::Keep || is_placeholder())
    };
    let mut backoff = Backoff::new(ttl);
    while let Ok(open) = sessions.alive().await {
        let is_gone = async {
            let limits = open.limits(name);
            let _room = limits.in_flight.enter().await;
            let queue = open.session.read(name).await?;
            match queue.iter().find(is_meant) {
                Some(stored) => open.session.evict(name, stored).await,
                None => Ok(true),
            }
        };
        match sessions.observe(&open, is_gone.await) {
            Ok(false) => {}
            Err(error) if error.is_transient() => {}
            _ => return,
        }
        backoff.pause().await;
    }
}
