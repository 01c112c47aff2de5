//! Judges the leases that are overdue: entries that have expired without leaving.

use std::{collections::HashMap, time::Duration};

use lock_core::driver::{
    Pause,
    recovery::{ServerClock, Sighting},
};

/// How many one look returns at the most, beside those of the locks that it is for.
pub(super) const PER_LOOK: usize = 500;

#[derive(Default)]
pub(super) struct Overdue {
    /// By lock, how long a guard may still be valid.
    pauses: HashMap<String, Pause>,
    /// Each lease that is to be removed, or replaced by the second text.
    pub(super) changes: Vec<(String, String)>,
}

impl Overdue {
    /// `listed` has each lease and then its expiry.
    pub(super) fn judge(listed: &[String], now: Duration, clock: &ServerClock) -> Self {
        let (leases, _) = listed.as_chunks();
        let mut overdue = Self::default();
        for [lease, expiry] in leases {
            let doubt = |(lock, times, sighting)| {
                Some((lock, clock.doubt(times, now, sighting)?, sighting))
            };
            let Some((lock, pause, sighting)) = parse(lease, expiry).and_then(doubt) else {
                overdue.changes.push((lease.clone(), String::new()));
                continue;
            };
            if sighting.is_none() {
                overdue.changes.push((lease.clone(), format!("{lease} {}", Sighting::at(now))));
            }
            if overdue.pauses.get(lock).is_none_or(|other| other.until < pause.until) {
                overdue.pauses.insert(lock.to_owned(), pause);
            }
        }
        overdue
    }

    pub(super) fn pause(&self, lock: &str) -> Option<Pause> {
        self.pauses.get(lock).cloned()
    }
}

type RenewedAndTtl = (Duration, Duration);

/// Reads `<ttl> <id> <lock> [<sighting>]`.
fn parse<'a>(lease: &'a str, expiry: &str) -> Option<(&'a str, RenewedAndTtl, Option<Sighting>)> {
    let time = |millis: &str| millis.parse().ok().map(Duration::from_millis);
    let mut words = lease.split(' ');
    let (ttl, lock) = (time(words.next()?)?, words.nth(1)?);
    Some((lock, (time(expiry)?.saturating_sub(ttl), ttl), words.next().and_then(Sighting::parse)))
}
