//! When a job is due.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use croner::{
    Cron,
    errors::CronError,
    parser::{CronParser, FixedTimeRule, Year},
};
use jiff::{Timestamp, tz::TimeZone};

use crate::{
    api::{Error, MAX_KEEP, Result, duration},
    system::runtime_wall_clock,
};

const MAX_BYTES: usize = 1024;
const FIELDS: &str = "the fields are minute 0-59, hour 0-23, day 1-31, month 1-12 and weekday 0-7";
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);

/// The times at which a [`Job`](super::Job) is due. Every host works out the same ones.
/// **Needs the feature `cron`.**
///
/// | Text | Due |
/// |---|---|
/// | `0 2 * * *` | as in a crontab, in UTC. With six fields, the first is the second |
/// | `CRON_TZ=Europe/Berlin 0 2 * * *` | in that time zone |
/// | `@hourly`, `@daily`, `@weekly`, `@monthly`, `@yearly` | at the start of each |
/// | `@every 90s` | at each multiple of that time since 1970 |
///
/// When daylight saving changes, a time of day that is left out is due at the end of the gap, and one
/// that comes twice is due the first time. A schedule with `*` or `/` in its hour, minute or second
/// follows the clock instead.
///
/// ```
/// let nightly: lock_core::Schedule = "CRON_TZ=Europe/Berlin 30 2 * * *".parse()?;
/// assert!(nightly.next_after(std::time::SystemTime::now()).is_some());
/// # Ok::<(), lock_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Schedule {
    text: String,
    times: Times,
}

#[derive(Clone)]
enum Times {
    Cron(Box<Cron>, TimeZone),
    /// In milliseconds.
    Every(u64),
}

impl Schedule {
    /// The first time after `time`, unless that is before 1970 or thousands of years away.
    pub fn next_after(&self, time: SystemTime) -> Option<SystemTime> {
        let since_epoch = time.duration_since(UNIX_EPOCH).ok()?;
        match &self.times {
            Times::Cron(cron, zone) => {
                let second = Timestamp::from_second(since_epoch.as_secs().try_into().ok()?).ok()?;
                let next = cron
                    .find_next_occurrence(&second.to_zoned_datetime(zone.clone()), false)
                    .ok()?;
                next.timestamp().try_into().ok()
            }
            Times::Every(period) => {
                let periods = u64::try_from(since_epoch.as_millis()).ok()? / period + 1;
                UNIX_EPOCH.checked_add(Duration::from_millis(periods.checked_mul(*period)?))
            }
        }
    }
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.len() > MAX_BYTES {
            let message =
                format!("the schedule has {} bytes; at most {MAX_BYTES} are allowed", text.len());
            return Err(Error::invalid(message));
        }
        // Env files leave quotes and a byte order mark on a value.
        let text = text.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\"'".contains(c));
        let refusal = |problem: &str| Error::invalid(format!("bad schedule {text:?}: {problem}"));
        let words: Vec<&str> = text.split_whitespace().collect();
        let times = parse(&words).map_err(|problem| refusal(&problem))?;
        let schedule = Self { text: words.join(" "), times };
        match schedule.next_after(runtime_wall_clock().max(UNIX_EPOCH)) {
            Some(_) => Ok(schedule),
            None => Err(refusal("no date matches it")),
        }
    }
}

fn parse(words: &[&str]) -> Result<Times, String> {
    let (zone, words) = match words.first().and_then(|word| word.split_once('=')) {
        Some((key, name)) if ["CRON_TZ", "TZ"].contains(&&*key.to_ascii_uppercase()) => {
            let unknown =
                |_| format!("{name:?} is no time zone; expected one such as Europe/Berlin");
            (TimeZone::get(name).map_err(unknown)?, &words[1..])
        }
        _ => (TimeZone::UTC, words),
    };
    match words {
        [first, period @ ..] if first.eq_ignore_ascii_case("@every") => every(&period.join(" ")),
        [first] if first.starts_with('@') => cron(first, zone).map_err(|_| {
            "expected @hourly, @daily, @weekly, @monthly, @yearly, or @every and a duration"
                .to_owned()
        }),
        _ if matches!(words.len(), 5 | 6) => cron(&words.join(" "), zone),
        _ => Err(format!(
            "expected five fields in one piece of text, as in \"0 2 * * *\", and found {}; {FIELDS}",
            words.len()
        )),
    }
}

fn cron(pattern: &str, zone: TimeZone) -> Result<Times, String> {
    // As in Vixie cron, a list of hours is a list of times of day. A step such as `0/5` is from Quartz.
    let parser = CronParser::builder().year(Year::Disallowed).sloppy_ranges(true);
    match parser.fixed_time_rule(FixedTimeRule::NoWildcard).build().parse(pattern) {
        Ok(cron) => Ok(Times::Cron(Box::new(cron), zone)),
        Err(CronError::InvalidPattern(problem) | CronError::ComponentError(problem)) => {
            Err(format!("{}; {FIELDS}", problem.trim_end_matches('.')))
        }
        Err(error) => Err(error.to_string()),
    }
}

fn every(period: &str) -> Result<Times, String> {
    let period = duration::parse(period)?;
    if !(SHORTEST_PERIOD..=MAX_KEEP).contains(&period) || period.subsec_nanos() % 1_000_000 != 0 {
        return Err("the period must be whole milliseconds, from 100ms to 366 days".to_owned());
    }
    Ok(Times::Every(period.as_millis() as u64))
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Schedule").field(&self.text).finish()
    }
}

/// The key of the runs for `time`: RFC 3339, in UTC.
pub(super) fn key_of(time: SystemTime) -> String {
    Timestamp::try_from(time).unwrap_or(Timestamp::MAX).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(schedule: &str, after: &str, count: usize) -> Vec<String> {
        let (schedule, mut time): (Schedule, SystemTime) =
            (schedule.parse().unwrap(), after.parse::<Timestamp>().unwrap().try_into().unwrap());
        let next = |_| {
            time = schedule.next_after(time).unwrap();
            key_of(time)
        };
        (0..count).map(next).collect()
    }

    #[tokio::test]
    async fn daily_job_is_due_once_on_both_days_of_a_change() {
        let nightly = "CRON_TZ=Europe/Berlin 30 2 * * *";
        let spring = ["2027-03-27T01:30:00Z", "2027-03-28T01:00:00Z", "2027-03-29T00:30:00Z"];
        assert_eq!(times(nightly, "2027-03-27T00:00:00Z", 3), spring);
        let autumn = ["2027-10-30T00:30:00Z", "2027-10-31T00:30:00Z", "2027-11-01T01:30:00Z"];
        assert_eq!(times(nightly, "2027-10-30T00:00:00Z", 3), autumn);
        // A replica that starts in the repeated hour agrees with those that have run.
        assert_eq!(times(nightly, "2027-10-31T01:10:00Z", 1), [autumn[2]]);
        // Santiago leaves midnight out.
        let midnights = ["2027-09-05T04:00:00Z", "2027-09-06T03:00:00Z"];
        assert_eq!(times("CRON_TZ=America/Santiago @daily", "2027-09-04T12:00:00Z", 2), midnights);
    }

    #[tokio::test]
    async fn times_do_not_depend_on_when_a_replica_starts_or_how_the_text_was_saved() {
        for after in ["2027-01-01T00:00:00Z", "2027-01-01T00:01:29.999Z"] {
            assert_eq!(times("@every 1m 30s", after, 1), ["2027-01-01T00:01:30Z"]);
            for text in ["0 2 * * *", "\u{feff}\"0  2\t* * *\"\r\n", "tz=utc 0 0 2 ? * mon-sun"] {
                assert_eq!(times(text, after, 1), ["2027-01-01T02:00:00Z"], "{text:?}");
            }
        }
        assert_eq!(times("@EVERY 500ms", "2027-01-01T00:00:00Z", 1), ["2027-01-01T00:00:00.5Z"]);
    }

    #[tokio::test]
    async fn bad_schedule_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "found 0"),
            ("0 2 * *", "found 4"),
            ("61 2 * * *", "bounds; the fields are minute 0-59"),
            ("0 0 30 2 *", "no date"),
            ("CRON_TZ=Europe/Berln 0 2 * * *", "no time zone"),
            ("CRON_TZ=../../etc/passwd 0 2 * * *", "no time zone"),
            ("@reboot", "@daily"),
            ("@every", "unit"),
            ("@every 10M", "months"),
            ("@every 0s", "from 100ms"),
            (&"1,".repeat(1000), "at most 1024"),
        ] {
            let error = text.parse::<Schedule>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }
}
