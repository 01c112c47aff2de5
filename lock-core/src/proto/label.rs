//! An entry's id and mode as they stand in a node's or key's name: `<id>-x`, `-s` or `-p<limit>`.

use crate::{api::Mode, proto::EntryId};

/// The label of an entry.
pub fn of(id: EntryId, mode: Mode) -> String {
    format!("{id}-{}", mode_code(mode))
}

/// The id and mode in `label`. Anything unknown has no id, and counts as exclusive.
pub fn parse(label: &str) -> (Option<EntryId>, Mode) {
    let known = label.split_once('-').and_then(|(id, mode)| Some((EntryId::parse(id)?, mode)));
    known.map_or((None, Mode::Exclusive), |(id, mode)| (Some(id), parse_mode(mode)))
}

/// The mode's part of a label.
pub fn mode_code(mode: Mode) -> String {
    match mode {
        Mode::Exclusive => "x".to_owned(),
        Mode::Shared => "s".to_owned(),
        Mode::Permit { limit } => format!("p{limit}"),
    }
}

/// Reads what [`mode_code`] wrote. Anything unknown counts as exclusive.
pub fn parse_mode(code: &str) -> Mode {
    match code.strip_prefix('p').map(str::parse) {
        Some(Ok(limit @ 1..)) => Mode::Permit { limit },
        _ if code == "s" => Mode::Shared,
        _ => Mode::Exclusive,
    }
}
