//! A name's queue as it is stored, and what each operation does to it. There is no I/O here.
//!
//! It has a line for each entry: `<id> <mode> <sequence> <session> <keep> <record>`, with `-` for
//! what an entry lacks. A writer cannot know the version and the time that its write will get. So it
//! leaves the sequence of a new entry out, and stores a new keep as `<until>+<duration>`. Readers
//! work both out from the item, and the next writer stores them.

use std::{fmt, time::Duration};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::{
    liveness::SessionId,
    namespace::{millis, new_value, parse_millis},
};
use crate::{
    api::{Error, ErrorKind, Mode, Result},
    proto::{EntryId, Op, Record, Stored, label, rule},
    system::HashSet,
};

/// How many entries one write can number.
pub(super) const SEQUENCES_PER_NUMBER: u64 = 256;
/// The most that a line has beside the record.
const LINE_OVERHEAD: usize = 96;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct StoredQueue {
    pub(super) lines: Vec<Line>,
}

/// One entry.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Line {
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Keep {
    pub(super) until: Duration,
    after_write: Duration,
}

impl Line {
    pub(super) fn new(id: EntryId, mode: Mode, session: Option<SessionId>, record: &str) -> Self {
        Self { id, mode, sequence: None, session, keep: None, record: escape(record) }
    }

    fn size(&self) -> usize {
        LINE_OVERHEAD + self.record.len()
    }

    pub(super) fn is_kept(&self, now: Duration) -> bool {
        self.keep.is_some_and(|keep| keep.until > now || !keep.after_write.is_zero())
    }

    /// Whether it has neither a holder nor a keep.
    pub(super) fn is_dead(
        &self,
        now: Duration,
        is_abandoned: impl Fn(SessionId, EntryId) -> bool,
    ) -> bool {
        self.session.is_none_or(|session| is_abandoned(session, self.id)) && !self.is_kept(now)
    }

    pub(super) fn stored(&self, now: Duration) -> Stored {
        let record = percent_decode_str(&self.record).collect();
        let mut stored =
            Stored::new(self.id.to_string(), self.mode, self.sequence.unwrap_or(0), record);
        let keep = self.keep.filter(|_| self.is_kept(now));
        stored.keep_left = keep.map(|keep| keep.until.saturating_sub(now));
        stored.is_detached = self.session.is_none();
        stored.version = self.session.map_or(0, SessionId::to_bits);
        stored
    }

    fn keep_for(&mut self, duration: Duration) {
        let keep = self.keep.get_or_insert_default();
        keep.after_write = keep.after_write.max(duration);
    }

    /// The text of a line that has no sequence yet, before and after the place for that.
    pub(super) fn around_sequence(&self) -> (String, String) {
        let text = self.to_string();
        let (before, after) = text.split_once(" - ").unwrap_or_default();
        (format!("{before} "), format!(" {after}"))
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

impl StoredQueue {
    /// `written` is the time of the write that stored `body`.
    pub(super) fn parse(body: &str, written: Duration) -> Option<Self> {
        let lines = body.lines().map(|line| Line::parse(line, written));
        Some(Self { lines: lines.collect::<Option<_>>()? })
    }

    /// Applies an operation of `session`, and returns whether its entry was there. `now` matters only to
    /// keeps. Fails if a join would make the queue larger than `max_size`.
    pub(super) fn apply(
        &mut self,
        op: &Op,
        session: SessionId,
        now: Duration,
        max_size: usize,
    ) -> Result<bool> {
        let found = match op {
            Op::Check(_) | Op::Read | Op::Watch => None,
            Op::Join(entry, record) => {
                // An earlier attempt may have been granted and revoked, without ever having a guard.
                self.detach_placeholder(entry.id);
                return self.join(Line::new(entry.id, entry.mode, Some(session), record), max_size);
            }
            Op::Leave(entry) => return Ok(self.leave(entry.id, false)),
            Op::Detach(entry) => return Ok(self.leave(entry.id, true)),
            Op::Update(entry, _) | Op::Keep(entry, _) => self.line(entry.id),
            Op::Evict(stored) | Op::Revoke(stored, ..) => self.unchanged(stored),
            Op::Extend(stored, _) => self.unchanged(stored).filter(|line| line.is_kept(now)),
        };
        let Some(line) = found else { return Ok(false) };
        match op {
            Op::Update(_, record) => line.record = escape(record),
            Op::Keep(entry, record) => {
                line.record = escape(record);
                line.keep_for(entry.keep_for.unwrap_or_default());
            }
            Op::Extend(_, duration) => line.keep_for(*duration),
            // It stays in the holder's session too, in case a step of the clock ends the keep early.
            Op::Revoke(_, record, ttl) if line.session.is_some() => {
                (line.id, line.record, line.keep) =
                    (line.id.of_placeholder(), escape(record), None);
                line.keep_for(*ttl);
            }
            _ => {
                let id = line.id;
                self.lines.retain(|line| line.id != id);
            }
        }
        Ok(true)
    }

    /// Returns whether the entry was there already.
    pub(super) fn join(&mut self, line: Line, max_size: usize) -> Result<bool> {
        if self.line(line.id).is_some() {
            return Ok(true);
        }
        if self.lines.iter().chain([&line]).map(Line::size).sum::<usize>() > max_size {
            let message = format!(
                "its {} entries are all that fit in one record of this store",
                self.lines.len()
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        self.lines.push(line);
        Ok(false)
    }

    /// Returns whether the entry was there.
    pub(super) fn leave(&mut self, id: EntryId, is_kept: bool) -> bool {
        self.detach_placeholder(id);
        let is_found = self.line(id).map(|line| line.session = None).is_some();
        self.lines.retain(|line| line.id != id || is_kept);
        is_found
    }

    /// Leaves the placeholder of an entry to its keep, once no guard of the entry can be in use.
    fn detach_placeholder(&mut self, id: EntryId) {
        if let Some(placeholder) = self.line(id.of_placeholder()) {
            placeholder.session = None;
        }
    }

    fn line(&mut self, id: EntryId) -> Option<&mut Line> {
        self.lines.iter_mut().find(|line| line.id == id)
    }

    /// The line of `stored`, if it still has the record that was read.
    fn unchanged(&mut self, stored: &Stored) -> Option<&mut Line> {
        let line = self.line(EntryId::parse(&stored.key)?)?;
        percent_decode_str(&line.record).eq(stored.record.iter().copied()).then_some(line)
    }

    /// Removes the entries that have neither a holder nor a keep, and lines that a late append has repeated.
    pub(super) fn prune(
        &mut self,
        now: Duration,
        is_abandoned: impl Fn(SessionId, EntryId) -> bool,
    ) {
        let mut seen = HashSet::default();
        self.lines.retain_mut(|line| {
            line.session.take_if(|session| is_abandoned(*session, line.id));
            !line.is_dead(now, |_, _| false) && seen.insert(line.id)
        });
    }

    pub(super) fn lacks_sequences(&self) -> bool {
        self.lines.last().is_some_and(|line| line.sequence.is_none())
    }

    /// Gives the new entries their sequences. `number` is above all that the name has had.
    pub(super) fn number(&mut self, number: u64) {
        let new = self.lines.iter_mut().filter(|line| line.sequence.is_none());
        for (index, line) in (0..).zip(new) {
            line.sequence = Some(number.saturating_mul(SEQUENCES_PER_NUMBER).saturating_add(index));
        }
    }

    /// Whether a keep counts from the write that is to store it.
    pub(super) fn has_new_keep(&self) -> bool {
        self.lines.iter().filter_map(|line| line.keep).any(|keep| !keep.after_write.is_zero())
    }

    pub(super) fn has_keeps(&self) -> bool {
        self.lines.iter().any(|line| line.keep.is_some())
    }

    /// The entries, each with whether it is granted.
    pub(super) fn with_grants(&self) -> impl Iterator<Item = (&Line, bool)> {
        self.lines.iter().zip(rule::grants(self.lines.iter().map(|line| line.mode)))
    }

    pub(super) fn grants(&self, id: EntryId) -> bool {
        self.with_grants().any(|(line, is_granted)| is_granted && line.id == id)
    }

    /// The value to store. Its first line is the client of the first entry.
    pub(super) fn to_value(&self) -> Result<String> {
        let first = self.lines.first().map(|line| line.stored(Duration::ZERO).record);
        let client =
            first.as_deref().and_then(Record::parse).map_or("unknown", |record| record.client);
        new_value(client, !self.lacks_sequences() && !self.has_new_keep(), self)
    }
}

impl fmt::Display for StoredQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| line.fmt(f))
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, mode, sequence, session, keep, record } = self;
        let (sequence, session, keep) = (OrDash(sequence), OrDash(session), OrDash(keep));
        writeln!(f, "{id} {} {sequence} {session} {keep} {record}", label::mode_code(*mode))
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
    use crate::proto::Entry;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn queue_is_stored_as_the_manual_says_and_completed_by_its_reader() {
        let (mut queue, session) = (StoredQueue::default(), SessionId::parse("00000000000000aa"));
        let record = "lock-any/1 0 0 web:7\n5% é\0";
        for (id, mode) in [(1, Mode::Shared), (2, Mode::Permit { limit: 2 })] {
            queue.join(Line::new(EntryId(id), mode, session, record), 1000).unwrap();
        }
        let kept = Entry { keep_for: Some(SECOND * 3), ..Entry::for_test(1, Mode::Shared) };
        queue.apply(&Op::Keep(kept, record.to_owned()), session.unwrap(), SECOND, 1000).unwrap();
        let body = "0000000000000001 s - 00000000000000aa 0+3000 lock-any/1 0 0 web:7%0A5%25 %C3%A9%00\n\
                    0000000000000002 p2 - 00000000000000aa - lock-any/1 0 0 web:7%0A5%25 %C3%A9%00\n";
        let value = queue.to_value().unwrap();
        assert!(value.starts_with("web:7\nlock-any/1 ") && value.ends_with(body), "{value}");

        let mut read = StoredQueue::parse(body, SECOND * 10).unwrap();
        read.number(5);
        let completed = body.replace("s - ", "s 1280 ").replace("p2 - ", "p2 1281 ");
        assert_eq!(read.to_string(), completed.replace("0+3000", "13000"));
        assert_eq!(read.lines[1].stored(SECOND).record, record.as_bytes());

        for (now, left) in [(12, 1), (13, 0)] {
            read.prune(SECOND * now, |_, _| true);
            assert_eq!(read.lines.len(), left);
        }
    }

    #[test]
    fn repeated_line_takes_no_second_permit() {
        let line = |id, sequence| format!("{id:016x} p2 {sequence} 00000000000000aa - record\n");
        let body = [line(1, 256), line(1, 512), line(2, 768)].concat();
        let mut queue = StoredQueue::parse(&body, SECOND).unwrap();
        queue.prune(SECOND, |_, _| false);
        assert_eq!(queue.to_string(), line(1, 256) + &line(2, 768));
    }

    #[test]
    fn malformed_line_is_no_queue() {
        for line in ["x", "0000000000000001 x - -", "0000000000000001 x 1.5 - - r"] {
            assert_eq!(StoredQueue::parse(line, SECOND), None, "{line}");
        }
    }
}
