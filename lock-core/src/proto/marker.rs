//! The record by which clients tell each other that a server has lost data, and when:
//! `lock-any/1 <stamp> <since> <wait> <longest> <cause> <longest used> <run> <lineage> <evictions>`.
//! Times are milliseconds on the server's clock, and `-` stands for an empty word.

use std::{fmt, time::Duration};

/// Why a server may lack grants whose guards are still valid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// It has started, perhaps without its data or with old data.
    #[default]
    Start,
    /// It has taken the place of another server.
    Failover,
    /// Its data was removed, or replaced with an older copy.
    Wipe,
    /// It has evicted keys.
    Eviction,
}

const WORDS: [(Cause, &str); 4] = [
    (Cause::Start, "start"),
    (Cause::Failover, "failover"),
    (Cause::Wipe, "wipe"),
    (Cause::Eviction, "eviction"),
];

impl Cause {
    /// Completes "the server ...".
    pub(super) fn event(self) -> &'static str {
        match self {
            Self::Start => "has just started",
            Self::Failover => "has taken over from another",
            Self::Wipe => "has been emptied or restored",
            Self::Eviction => "has evicted keys",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Marker {
    pub(super) stamp: String,
    /// No data was lost after this.
    pub(super) since: Duration,
    /// The longest TTL that was in use at that time.
    pub(super) wait: Duration,
    /// The longest TTL in use now.
    pub(super) longest: Duration,
    pub(super) cause: Cause,
    /// When a client last had that TTL.
    pub(super) longest_used: Duration,
    pub(super) run: String,
    pub(super) lineage: String,
    pub(super) evictions: u64,
}

impl Marker {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let words: Vec<&str> = text.strip_prefix("lock-any/1 ")?.split(' ').collect();
        let [stamp, since, wait, longest, cause, longest_used, run, lineage, evictions] =
            *words.first_chunk()?;
        // The limit keeps sums of these times from overflowing.
        let time =
            |word: &str| word.parse().ok().filter(|ms| *ms < 1 << 50).map(Duration::from_millis);
        let text = |word: &str| if word == "-" { String::new() } else { word.to_owned() };
        Some(Self {
            stamp: text(stamp),
            since: time(since)?,
            wait: time(wait)?,
            longest: time(longest)?,
            cause: WORDS.iter().find(|(_, word)| *word == cause)?.0,
            longest_used: time(longest_used)?,
            run: text(run),
            lineage: text(lineage),
            evictions: evictions.parse().ok()?,
        })
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [stamp, run, lineage] = [&self.stamp, &self.run, &self.lineage]
            .map(|text| if text.is_empty() { "-" } else { text });
        let [since, wait, longest, used] = [self.since, self.wait, self.longest, self.longest_used]
            .map(|time| time.as_nanos().div_ceil(1_000_000));
        let cause = WORDS.iter().find(|(cause, _)| *cause == self.cause).map_or("", |word| word.1);
        write!(f, "lock-any/1 {stamp} {since} {wait} {longest} {cause} {used} ")?;
        write!(f, "{run} {lineage} {}", self.evictions)
    }
}
