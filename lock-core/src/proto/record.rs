//! The text stored with an entry, the same on every backend:
//! `lock-any/1 <turn> <followers> <host:pid> since=<Unix ms> ttl=<ms>`, and then a newline and the
//! metadata if there is any. A placeholder's first line also has the word `revoked`.

use std::{
    fmt::{self, Write},
    str,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;

use crate::{api::name, system::Process};

const VERSION: &str = "lock-any/1";

/// Which of an entry's tokens are in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    /// The turn of the request that holds the entry, or will hold it next.
    pub(crate) turn: u8,
    /// How many requests come after it. An unfair entry does not tell, and stores `*`.
    pub(crate) followers: Option<u8>,
}

impl Progress {
    /// Whether the guard of `turn` may be the holder. The server hears of a local hand-over a
    /// moment after it happened, so later turns count too.
    pub(crate) fn may_hold(self, turn: u8) -> bool {
        turn.checked_sub(self.turn).is_some_and(|later| later <= self.followers.unwrap_or(u8::MAX))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Record<'a> {
    pub(crate) progress: Progress,
    pub(crate) client: &'a str,
    pub(crate) since: Option<SystemTime>,
    /// The TTL of the holder's session.
    pub(crate) ttl: Option<Duration>,
    /// The entry only stands in for one that was released by force.
    pub(crate) is_revoked: bool,
    pub(crate) metadata: Option<&'a str>,
}

/// This process, as `host:pid`.
pub(crate) fn this_client() -> Arc<str> {
    static CLIENT: Mutex<Option<(Arc<str>, Process)>> = Mutex::new(None);
    let mut client = CLIENT.lock();
    client.take_if(|(_, process)| process.is_forked());
    let find = || {
        let host = name::escape(&hostname::get().unwrap_or_default().to_string_lossy());
        (format!("{host}:{}", std::process::id()).into(), Process::default())
    };
    client.get_or_insert_with(find).0.clone()
}

impl<'a> Record<'a> {
    /// `None` for another library's data. Unknown words on the first line are skipped.
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok()?;
        let (head, metadata) = text.split_once('\n').map_or((text, None), |(h, m)| (h, Some(m)));
        let mut words = head.split(' ');
        words.next().filter(|word| *word == VERSION)?;
        let turn = words.next()?.parse().ok()?;
        let followers = match words.next()? {
            "*" => None,
            count => Some(count.parse().ok()?),
        };
        let client = words.next()?;
        let time = |key| {
            let millis = words.clone().find_map(|word| word.strip_prefix(key)?.parse().ok());
            millis.map(Duration::from_millis)
        };
        let (since, ttl) =
            (time("since=").and_then(|time| UNIX_EPOCH.checked_add(time)), time("ttl="));
        let (progress, is_revoked) =
            (Progress { turn, followers }, words.any(|word| word == "revoked"));
        Some(Self { progress, client, since, ttl, is_revoked, metadata })
    }

    /// As `to_string`, with one allocation.
    pub(crate) fn to_text(&self) -> String {
        let mut text = String::with_capacity(96);
        let _ = write!(text, "{self}");
        text
    }
}

impl fmt::Display for Record<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Progress { turn, followers } = self.progress;
        match followers {
            Some(followers) => write!(f, "{VERSION} {turn} {followers} {}", self.client)?,
            None => write!(f, "{VERSION} {turn} * {}", self.client)?,
        }
        if let Some(since) = self.since.and_then(|since| since.duration_since(UNIX_EPOCH).ok()) {
            write!(f, " since={}", since.as_millis())?;
        }
        if let Some(ttl) = self.ttl {
            write!(f, " ttl={}", ttl.as_nanos().div_ceil(1_000_000))?;
        }
        if self.is_revoked {
            f.write_str(" revoked")?;
        }
        self.metadata.map_or(Ok(()), |metadata| write!(f, "\n{metadata}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn record_survives_any_metadata() {
        for metadata in [None, Some(""), Some("two\nlines"), Some("lock-any/1 9 9 x")] {
            for (followers, since) in [(None, None), (Some(3), Some(UNIX_EPOCH))] {
                let (progress, ttl) =
                    (Progress { turn: 2, followers }, since.map(|_| Duration::ZERO));
                let is_revoked = since.is_some();
                let record = Record { progress, client: "web:7", since, ttl, is_revoked, metadata };
                assert_eq!(Record::parse(record.to_string().as_bytes()), Some(record));
            }
        }
    }

    #[test]
    fn foreign_data_is_no_record() {
        for data in [&b""[..], b"127.0.0.1", b"\xff", b"lock-any/1", b"lock-any/1 256 0 h:1"] {
            assert_eq!(Record::parse(data), None);
        }
    }

    #[test]
    fn only_the_current_and_coming_turns_may_hold() {
        let fair = Progress { turn: 2, followers: Some(1) };
        assert_eq!([1, 2, 3, 4].map(|turn| fair.may_hold(turn)), [false, true, true, false]);
        assert!(Progress::default().may_hold(255));
    }
}
