//! Turns a change of a queue into an [`Edit`], which other clients' joins cannot make fail.
//!
//! A join only appends a line, and the server numbers it. Any other change replaces the value's first
//! lines, if they are still as they were read. Those lines have the nonce, which every write but an append
//! changes. So such an edit applies only if nothing but appends came in between, and it keeps them.

use super::{
    namespace::COMPLETE,
    shortcuts::Edit,
    stored_queue::{Line, StoredQueue},
};
use crate::{api::Result, proto::Op};

/// The summary, the nonce, and the entry that the summary is about.
const FIRST_LINES: usize = 3;

/// The edit that makes `new` of `old`, which was read from `value` and changed by `ops`. It is `None`
/// if only a write of the whole value will do.
pub(super) fn between(
    (value, old): (&str, &StoredQueue),
    new: &StoredQueue,
    ops: &[Op],
    max_len: usize,
) -> Result<Option<Edit>> {
    let (known, joined) =
        new.lines.split_at(new.lines.partition_point(|line| line.sequence.is_some()));
    let is_full = !joined.is_empty() && value.len() > max_len;
    if known.is_empty() || new.has_new_keep() || is_full {
        return Ok(None);
    }
    // The outcome of any other operation depends on `old`, so its edit must fail if that is outdated.
    let only_appends = known == old.lines && only_joins(ops) && value.contains(COMPLETE);
    let (old, new) = if only_appends {
        (COMPLETE.to_owned(), COMPLETE.to_owned())
    } else {
        without_common_end(value, &StoredQueue { lines: known.to_vec() }.to_value()?)
    };
    let appended: Vec<_> = joined.iter().map(Line::around_sequence).collect();
    // A full queue must still let its entries change and leave.
    let max_len = if appended.is_empty() { u32::MAX as usize } else { max_len };
    Ok(Some(Edit { old, new, appended, max_len, is_lazy: only_leaves(ops), reads_back: true }))
}

/// Whether `ops` change nothing but the back of the queue.
pub(super) fn only_joins(ops: &[Op]) -> bool {
    ops.iter().all(|op| matches!(op, Op::Join(..) | Op::Check(_) | Op::Read | Op::Watch))
}

/// Whether undoing `ops` would only bring back entries that have neither a guard nor a keep.
pub(super) fn only_leaves(ops: &[Op]) -> bool {
    let is_plain_leave = |op: &Op| matches!(op, Op::Leave(entry) if entry.keep_for.is_none());
    !ops.is_empty() && ops.iter().all(is_plain_leave)
}

fn without_common_end(old: &str, new: &str) -> (String, String) {
    let [old, new] = [old, new].map(|value| Vec::from_iter(value.split_inclusive('\n')));
    let ends = old.iter().skip(FIRST_LINES).rev().zip(new.iter().skip(FIRST_LINES).rev());
    let common = ends.take_while(|(old, new)| old == new).count();
    (old[..old.len() - common].concat(), new[..new.len() - common].concat())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{api::Mode, proto::Entry, store::liveness::SessionId};

    fn join(id: u64) -> Op {
        Op::Join(Entry::for_test(id, Mode::Exclusive), format!("lock-any/1 0 0 host:{id}"))
    }

    fn leave(id: u64) -> Op {
        Op::Leave(Entry::for_test(id, Mode::Exclusive))
    }

    /// The queue in `value`, as a reader numbers it at version 1.
    fn read(value: &str) -> StoredQueue {
        let body = value.splitn(3, '\n').nth(2).unwrap_or_default();
        let mut queue = StoredQueue::parse(body, Duration::ZERO).unwrap();
        queue.number(1);
        queue
    }

    fn changed(value: &str, op: &Op) -> StoredQueue {
        let mut queue = read(value);
        queue.apply(op, SessionId::from_bits(1).unwrap(), Duration::ZERO, 1000).unwrap();
        queue
    }

    fn edit(value: &str, op: Op) -> Edit {
        between((value, &read(value)), &changed(value, &op), &[op], 1000).unwrap().unwrap()
    }

    #[test]
    fn joins_and_a_leave_from_the_same_reading_all_apply() {
        let first = changed("", &join(1)).to_value().unwrap();
        let seen = edit(&first, join(2)).apply(&first, 2).unwrap();
        let mut value = seen.clone();
        for (version, op) in (3..).zip([join(3), leave(1), join(4)]) {
            value = edit(&seen, op).apply(&value, version).unwrap();
        }
        let entries: Vec<_> =
            read(&value).lines.iter().map(|line| (line.id.0, line.sequence.unwrap())).collect();
        assert_eq!(entries, [(2, 2 * 256), (3, 3 * 256), (4, 5 * 256)]);
        assert!(value.starts_with("host:2\n"), "{value}");
        assert_eq!(edit(&seen, leave(2)).apply(&value, 6), None, "it has missed a leave");
    }

    /// A new version would give that entry another sequence.
    #[test]
    fn nothing_is_appended_behind_an_entry_without_a_sequence() {
        let first = changed("", &join(1)).to_value().unwrap();
        let complete = edit(&first, join(2)).apply(&first, 2).unwrap();
        let written_whole = changed(&complete, &join(3)).to_value().unwrap();
        assert_eq!(edit(&complete, join(4)).apply(&written_whole, 4), None);
    }
}
