//! One attempt at a key, and how it is written as the metadata of a kept hold:
//! `run/1 <attempt> <outcome> <started> [ended=<time>] [status=<number>]`, and then a newline and a
//! message if there is one. Times are Unix milliseconds, and a reader skips further words.

use std::{
    collections::BTreeMap,
    fmt::{self, Write},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::{
    api::{Holder, Status},
    system::runtime_wall_clock,
};

const VERSION: &str = "run/1";
const MAX_MESSAGE_BYTES: usize = 500;

/// How a run has ended, or that it has not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RunOutcome {
    /// Its process is at work, or has been dead for less than a TTL.
    Running,
    /// The work finished under the lock, and succeeded.
    Succeeded,
    /// The work finished under the lock, and failed.
    Failed,
    /// Its process died, lost the lock or dropped the work. The work may be done in part, or in full.
    Interrupted,
    /// A scheduled time came while an earlier run was still going.
    Skipped,
}

impl RunOutcome {
    /// If one attempt has several records, the later in this list counts.
    const BY_WEIGHT: [Self; 5] =
        [Self::Skipped, Self::Interrupted, Self::Running, Self::Failed, Self::Succeeded];

    fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Interrupted => "interrupted",
            Self::Skipped => "skipped",
        }
    }
}

impl fmt::Display for RunOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// One attempt at one key, as the server remembers it. Its times are by the clock of the host that ran it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    key: String,
    attempt: u32,
    outcome: RunOutcome,
    client: Option<String>,
    started: SystemTime,
    ended: Option<SystemTime>,
    status: Option<u8>,
    message: Option<String>,
}

impl Run {
    /// The key; for a scheduled job, the time in RFC 3339.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// 1 for the first attempt at the key.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// How it has ended.
    pub fn outcome(&self) -> RunOutcome {
        self.outcome
    }

    /// The process that ran it, as `host:pid`.
    pub fn client(&self) -> Option<&str> {
        self.client.as_deref()
    }

    /// When it started.
    pub fn started(&self) -> SystemTime {
        self.started
    }

    /// When it ended, if its process could tell.
    pub fn ended(&self) -> Option<SystemTime> {
        self.ended
    }

    /// The exit status, if the work was a command.
    pub fn status(&self) -> Option<u8> {
        self.status
    }

    /// The first 500 bytes of the error with which the work failed.
    pub fn message(&self) -> Option<&str> {
        self.message.as_deref()
    }

    pub(crate) fn starting(key: &str, attempt: u32) -> Self {
        let (key, outcome, started) = (key.to_owned(), RunOutcome::Running, runtime_wall_clock());
        let (client, ended, status, message) = Default::default();
        Self { key, attempt, outcome, client, started, ended, status, message }
    }

    pub(crate) fn ending(
        self,
        outcome: RunOutcome,
        status: Option<u8>,
        message: Option<&str>,
    ) -> Self {
        let start = |text: &str| text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
        let (ended, message) = (Some(runtime_wall_clock()), message.map(start));
        Self { outcome, ended, status, message, ..self }
    }

    /// For when the run is known not to hold its lock any more.
    pub(super) fn stopped(mut self) -> Self {
        if self.outcome == RunOutcome::Running {
            self.outcome = RunOutcome::Interrupted;
        }
        self
    }

    /// Whether no attempt may follow this one.
    pub(crate) fn is_last(&self, retries: u32) -> bool {
        self.attempt > retries
            || matches!(self.outcome, RunOutcome::Succeeded | RunOutcome::Skipped)
    }

    /// Whether it has ended, and no attempt may follow it.
    pub(crate) fn is_final(&self, retries: u32) -> bool {
        self.outcome != RunOutcome::Running && self.is_last(retries)
    }

    pub(super) fn to_metadata(&self) -> String {
        let millis =
            |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        let mut text =
            format!("{VERSION} {} {} {}", self.attempt, self.outcome, millis(self.started));
        if let Some(ended) = self.ended {
            let _ = write!(text, " ended={}", millis(ended));
        }
        if let Some(status) = self.status {
            let _ = write!(text, " status={status}");
        }
        if let Some(message) = &self.message {
            let _ = write!(text, "\n{message}");
        }
        text
    }

    fn parse(key: &str, metadata: &str) -> Option<Self> {
        let (head, message) =
            metadata.split_once('\n').map_or((metadata, None), |(h, m)| (h, Some(m)));
        let [VERSION, attempt, outcome, started, further @ ..] = &*Vec::from_iter(head.split(' '))
        else {
            return None;
        };
        let word = |key| further.iter().find_map(|word| word.strip_prefix(key));
        let time = |word: &str| UNIX_EPOCH.checked_add(Duration::from_millis(word.parse().ok()?));
        Some(Self {
            key: key.to_owned(),
            attempt: attempt.parse().ok()?,
            outcome: RunOutcome::BY_WEIGHT.into_iter().find(|known| known.as_str() == *outcome)?,
            client: None,
            started: time(started)?,
            ended: word("ended=").and_then(time),
            status: word("status=").and_then(|status| status.parse().ok()),
            message: message.map(str::to_owned),
        })
    }

    fn of(key: &str, holder: &Holder) -> Self {
        // A record that cannot be read may stand for any run, so nothing may follow it.
        let unreadable = || Self {
            outcome: RunOutcome::Interrupted,
            started: holder.since().unwrap_or(UNIX_EPOCH),
            message: Some("its record cannot be read".to_owned()),
            ..Self::starting(key, u32::MAX)
        };
        let run =
            holder.metadata().and_then(|text| Self::parse(key, text)).unwrap_or_else(unreadable);
        let run = Self { client: holder.client().map(str::to_owned), ..run };
        if holder.is_present() { run } else { run.stopped() }
    }

    /// The attempts at `key`, in order, from the status of the name that has its records.
    pub(super) fn all_in(key: &str, status: &Status) -> Vec<Self> {
        // A hold that is not kept yet would vanish if its process died, and no work rests on it.
        let kept = status.holders().iter().filter(|holder| holder.kept_until().is_some());
        let mut runs: Vec<_> = kept.map(|holder| Self::of(key, holder)).collect();
        // The record of a start stays beside that of its end.
        let weight = |run: &Self| RunOutcome::BY_WEIGHT.iter().position(|own| *own == run.outcome);
        runs.sort_by_key(|run| {
            (run.ended.is_some() && run.outcome != RunOutcome::Skipped, weight(run))
        });
        BTreeMap::from_iter(runs.into_iter().map(|run| (run.attempt, run))).into_values().collect()
    }

    /// The attempt that decides what happens next: one that has succeeded, or else the latest.
    pub(super) fn decisive_in(key: &str, status: &Status) -> Option<Self> {
        let runs = Self::all_in(key, status).into_iter();
        runs.max_by_key(|run| (run.outcome == RunOutcome::Succeeded, run.attempt))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Mode;

    fn status(records: &[(&str, bool)]) -> Status {
        let holder = |&(text, is_present)| {
            Holder::new(Mode::Shared).with_metadata(text).with_keep(UNIX_EPOCH, is_present)
        };
        Status::new(records.iter().map(holder).collect(), 0)
    }

    #[test]
    fn record_is_stored_as_the_manual_says() {
        for text in ["run/1 1 running 5", "run/1 2 failed 5 ended=9 status=3\ntwo\nlines"] {
            assert_eq!(Run::parse("k", text).unwrap().to_metadata(), text);
        }
        let later = Run::parse("k", "run/1 1 succeeded 5 new=1 ended=9").unwrap();
        assert_eq!(later.ended(), Some(UNIX_EPOCH + Duration::from_millis(9)));
    }

    #[test]
    fn end_outweighs_start_and_success_outweighs_later_attempts() {
        use RunOutcome::*;
        let (start, second) = ("run/1 1 running 5", "run/1 2 running 7");
        for (records, expected) in [
            (&[(start, true)][..], (1, Running)),
            (&[(start, false)], (1, Interrupted)),
            (&[("run/1 1 interrupted 5 ended=6", false), (start, true)], (1, Interrupted)),
            (&[(start, false), ("run/1 1 skipped 5 ended=5", false)], (1, Interrupted)),
            (&[("run/1 1 failed 5 ended=6", false), (second, true)], (2, Running)),
            (&[(second, false), ("run/1 1 succeeded 5 ended=6", false)], (1, Succeeded)),
            (&[(start, true), ("run/2 what comes next", false)], (u32::MAX, Interrupted)),
        ] {
            let run = Run::decisive_in("k", &status(records)).unwrap();
            assert_eq!((run.attempt(), run.outcome()), expected, "{records:?}");
        }
    }
}
