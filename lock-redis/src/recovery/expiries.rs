//! Judges the expiries that are overdue: entries that have expired without leaving.

use std::{collections::HashMap, time::Duration};

use lock_core::driver::{
    Pause,
    recovery::{SeenOverdue, ServerClock},
};

/// How many one look returns at the most, beside those of the locks that it is for.
pub(super) const PER_LOOK: usize = 500;

#[derive(Default)]
pub(super) struct Overdue {
    /// By lock, how long a guard may still be valid.
    pauses: HashMap<String, Pause>,
    /// Each expiry that is to be removed, or replaced by the second text.
    pub(super) changes: Vec<(String, String)>,
}

impl Overdue {
    /// `listed` has pairs of an element of `expiries` and the time at which its entry expired.
    pub(super) fn judge(listed: &[String], now: Duration, clock: &ServerClock) -> Self {
        let (expiries, _) = listed.as_chunks();
        let mut overdue = Self::default();
        for [element, expiry] in expiries {
            let with_pause =
                |(lock, times, seen)| Some((lock, clock.may_be_alive(times, now, seen)?, seen));
            let Some((lock, pause, seen)) = parse(element, expiry).and_then(with_pause) else {
                overdue.changes.push((element.clone(), String::new()));
                continue;
            };
            if seen.is_none() {
                overdue
                    .changes
                    .push((element.clone(), format!("{element} {}", SeenOverdue::at(now))));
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

/// Reads `<ttl> <id> <lock> [<seen>]`.
fn parse<'a>(
    element: &'a str,
    expiry: &str,
) -> Option<(&'a str, RenewedAndTtl, Option<SeenOverdue>)> {
    let time = |millis: &str| millis.parse().ok().map(Duration::from_millis);
    let mut words = element.split(' ');
    let (ttl, lock) = (time(words.next()?)?, words.nth(1)?);
    Some((
        lock,
        (time(expiry)?.saturating_sub(ttl), ttl),
        words.next().and_then(SeenOverdue::parse),
    ))
}
