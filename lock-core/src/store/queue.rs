//! A name's queue as it is stored, and what each operation does to it. There is no I/O here.
//!
//! It has a line for each entry: `<id> <mode> <sequence> <session> <keep> <record>`, with `-` for
//! what an entry lacks. A writer cannot know the version and the time that its write will get. So it
//! leaves the sequence of a new entry out, and stores a new keep as `<until>+<duration>`. Readers
//! work both out from the item, and the next writer stores them.

use std::{fmt, time::Duration};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::{
    records::{millis, parse_millis},
    sessions::SessionId,
};
use crate::{
    Mode,
    driver::{EntryId, Stored, rule, util::label},
    engine::client_of_record,
};

/// How many entries one write can number.
pub(super) const SEQUENCES_PER_NUMBER: u64 = 256;
/// The most that a line has beside the record.
const LINE_OVERHEAD: usize = 96;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Queue {
    pub(super) entries: Vec<Queued>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Queued {
    pub(super) id: EntryId,
    pub(super) mode: Mode,
    pub(super) sequence: Option<u64>,
    /// `None` once the holder has gone, and only its keep is left.
    pub(super) session: Option<SessionId>,
    pub(super) keep: Option<Keep>,
    /// Escaped.
    record: String,
}

/// It lasts until the later of two times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Keep {
    pub(super) until: Duration,
    after_write: Duration,
}

#[derive(Clone, Debug)]
pub(super) enum Op {
    /// Changes nothing.
    Look,
    Join(Queued),
    Amend(EntryId, String),
    Keep(EntryId, String, Duration),
    /// Removes an entry, with its keep.
    Remove(EntryId),
    /// Leaves an entry to its keep.
    Detach(EntryId),
    Evict(Stored),
    /// Turns an entry into a placeholder with this record, which is kept for so long.
    Revoke(Stored, String, Duration),
    Extend(Stored, Duration),
}

impl Queued {
    pub(super) fn new(id: EntryId, mode: Mode, session: Option<SessionId>, record: &str) -> Self {
        Self { id, mode, sequence: None, session, keep: None, record: escape(record) }
    }

    pub(super) fn size(&self) -> usize {
        LINE_OVERHEAD + self.record.len()
    }

    pub(super) fn is_kept(&self, now: Duration) -> bool {
        self.keep.is_some_and(|keep| keep.until > now || !keep.after_write.is_zero())
    }

    pub(super) fn stored(&self, now: Duration) -> Stored {
        let record = percent_decode_str(&self.record).collect();
        let mut stored =
            Stored::new(self.id.to_string(), self.mode, self.sequence.unwrap_or(0), record);
        stored.kept = self.is_kept(now);
        stored.version = self.session.map_or(0, SessionId::to_bits);
        stored
    }

    fn is_still(&self, stored: &Stored) -> bool {
        Some(self.id) == EntryId::parse(&stored.key)
            && percent_decode_str(&self.record).eq(stored.record.iter().copied())
    }

    fn keep_for(&mut self, duration: Duration) {
        let keep = self.keep.get_or_insert_default();
        keep.after_write = keep.after_write.max(duration);
    }

    fn parse(line: &str, written: Duration) -> Option<Self> {
        let mut words = line.splitn(6, ' ');
        let (id, mode) = (EntryId::parse(words.next()?)?, label::parse_mode(words.next()?));
        let sequence = optional(words.next()?, |word| word.parse().ok())?;
        let session = optional(words.next()?, SessionId::parse)?;
        let keep = optional(words.next()?, |word| Keep::parse(word, written))?;
        Some(Self { id, mode, sequence, session, keep, record: words.next()?.to_owned() })
    }
}

impl Keep {
    fn parse(word: &str, written: Duration) -> Option<Self> {
        let until = match word.split_once('+') {
            Some((until, after)) => {
                parse_millis(until)?.max(written.checked_add(parse_millis(after)?)?)
            }
            None => parse_millis(word)?,
        };
        Some(Self { until, after_write: Duration::ZERO })
    }
}

impl Queue {
    /// `written` is the time of the write that stored `body`.
    pub(super) fn parse(body: &str, written: Duration) -> Option<Self> {
        let entries = body.lines().map(|line| Queued::parse(line, written));
        Some(Self { entries: entries.collect::<Option<_>>()? })
    }

    /// Returns whether the entry that `op` is about was there. `now` matters only to keeps.
    pub(super) fn apply(&mut self, op: &Op, now: Duration) -> bool {
        let is_meant = |queued: &Queued| match op {
            Op::Look => false,
            Op::Join(Queued { id, .. }) | Op::Amend(id, _) | Op::Keep(id, ..) => queued.id == *id,
            Op::Remove(id) | Op::Detach(id) => queued.id == *id,
            Op::Evict(stored) | Op::Revoke(stored, ..) => queued.is_still(stored),
            Op::Extend(stored, _) => queued.is_still(stored) && queued.is_kept(now),
        };
        let Some(at) = self.entries.iter().position(is_meant) else {
            match op {
                Op::Join(queued) => self.entries.push(queued.clone()),
                // The holder knows of its forced release, so the placeholder is left to its keep.
                Op::Remove(id) | Op::Detach(id) => {
                    let placeholder =
                        self.entries.iter_mut().find(|queued| queued.id == id.of_placeholder());
                    placeholder.into_iter().for_each(|queued| queued.session = None);
                }
                _ => {}
            }
            return false;
        };
        let queued = &mut self.entries[at];
        match op {
            Op::Look | Op::Join(_) => {}
            Op::Amend(_, record) => queued.record = escape(record),
            Op::Keep(_, record, duration) => {
                queued.record = escape(record);
                queued.keep_for(*duration);
            }
            Op::Extend(_, duration) => queued.keep_for(*duration),
            Op::Detach(_) => queued.session = None,
            // It stays in the holder's session too, in case a step of the clock ends the keep early.
            Op::Revoke(_, record, ttl) if queued.session.is_some() => {
                (queued.id, queued.record, queued.keep) =
                    (queued.id.of_placeholder(), escape(record), None);
                queued.keep_for(*ttl);
            }
            Op::Remove(_) | Op::Evict(_) | Op::Revoke(..) => drop(self.entries.remove(at)),
        }
        true
    }

    /// Removes the entries that have neither a holder nor a keep.
    pub(super) fn prune(
        &mut self,
        now: Duration,
        is_abandoned: impl Fn(SessionId, EntryId) -> bool,
    ) {
        self.entries.retain_mut(|queued| {
            if queued.session.is_some_and(|session| is_abandoned(session, queued.id)) {
                queued.session = None;
            }
            queued.session.is_some() || queued.is_kept(now)
        });
    }

    pub(super) fn lacks_sequences(&self) -> bool {
        self.entries.last().is_some_and(|queued| queued.sequence.is_none())
    }

    /// Gives the new entries their sequences. `number` is above all that the name has had.
    pub(super) fn number(&mut self, number: u64) {
        let new = self.entries.iter_mut().filter(|queued| queued.sequence.is_none());
        for (index, queued) in (0..).zip(new) {
            queued.sequence =
                Some(number.saturating_mul(SEQUENCES_PER_NUMBER).saturating_add(index));
        }
    }

    pub(super) fn has_keeps(&self) -> bool {
        self.entries.iter().any(|queued| queued.keep.is_some())
    }

    pub(super) fn size(&self) -> usize {
        self.entries.iter().map(Queued::size).sum()
    }

    /// The entries, each with whether it is granted.
    pub(super) fn with_grants(&self) -> impl Iterator<Item = (&Queued, bool)> {
        self.entries.iter().zip(rule::grants(self.entries.iter().map(|queued| queued.mode)))
    }

    /// Such as `web-1:4711 and 2 more`.
    pub(super) fn summary(&self) -> String {
        let first = self.entries.first().map(|queued| queued.stored(Duration::ZERO).record);
        let client = first.as_deref().and_then(client_of_record).unwrap_or("unknown");
        match self.with_grants().filter(|(_, is_granted)| *is_granted).count() {
            0 | 1 => client.to_owned(),
            holders => format!("{client} and {} more", holders - 1),
        }
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Queued { id, mode, sequence, session, keep, record } in &self.entries {
            let (sequence, session, keep) = (OrDash(sequence), OrDash(session), OrDash(keep));
            writeln!(f, "{id} {} {sequence} {session} {keep} {record}", label::mode_code(*mode))?;
        }
        Ok(())
    }
}

impl fmt::Display for Keep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match millis(self.after_write) {
            0 => write!(f, "{}", millis(self.until)),
            after => write!(f, "{}+{after}", millis(self.until)),
        }
    }
}

struct OrDash<'a, T>(&'a Option<T>);

impl<T: fmt::Display> fmt::Display for OrDash<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(value) => value.fmt(f),
            None => f.write_str("-"),
        }
    }
}

/// Reads what [`OrDash`] wrote; `None` if `word` is malformed.
fn optional<T>(word: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<Option<T>> {
    if word == "-" { Some(None) } else { parse(word).map(Some) }
}

fn escape(record: &str) -> String {
    utf8_percent_encode(record, ESCAPED).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn queue_is_stored_as_the_manual_says_and_completed_by_its_reader() {
        let (mut queue, session) = (Queue::default(), SessionId::parse("00000000000000aa"));
        let record = "lock-any/1 0 0 web:7\n5% é\0";
        for (id, mode) in [(1, Mode::Shared), (2, Mode::Permit { limit: 2 })] {
            queue.apply(&Op::Join(Queued::new(EntryId(id), mode, session, record)), SECOND);
        }
        queue.apply(&Op::Keep(EntryId(1), record.to_owned(), SECOND * 3), SECOND);
        let body = "0000000000000001 s - 00000000000000aa 0+3000 lock-any/1 0 0 web:7%0A5%25 %C3%A9%00\n\
                    0000000000000002 p2 - 00000000000000aa - lock-any/1 0 0 web:7%0A5%25 %C3%A9%00\n";
        assert_eq!((&*queue.to_string(), &*queue.summary()), (body, "web:7 and 1 more"));

        let mut read = Queue::parse(body, SECOND * 10).unwrap();
        read.number(5);
        let completed = body.replace("s - ", "s 1280 ").replace("p2 - ", "p2 1281 ");
        assert_eq!(read.to_string(), completed.replace("0+3000", "13000"));
        assert_eq!(read.entries[1].stored(SECOND).record, record.as_bytes());

        for (now, left) in [(12, 1), (13, 0)] {
            read.prune(SECOND * now, |_, _| true);
            assert_eq!(read.entries.len(), left);
        }
    }

    #[test]
    fn malformed_line_is_no_queue() {
        for line in ["x", "0000000000000001 x - -", "0000000000000001 x 1.5 - - r"] {
            assert_eq!(Queue::parse(line, SECOND), None, "{line}");
        }
    }
}
