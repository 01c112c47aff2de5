//! An entry's id and mode as they stand in a node's or key's name: `<id>-x`, `-s` or `-p<limit>`.

use crate::{
    Mode,
    driver::{Entry, EntryId},
};

pub fn of(entry: &Entry) -> String {
    format!("{}-{}", entry.id(), mode_code(entry.mode()))
}

/// The id and mode in `label`. Anything unknown has no id, and counts as exclusive.
pub fn parse(label: &str) -> (Option<EntryId>, Mode) {
    let known = label.split_once('-').and_then(|(id, mode)| Some((EntryId::parse(id)?, mode)));
    known.map_or((None, Mode::Exclusive), |(id, mode)| (Some(id), parse_mode(mode)))
}

pub fn mode_code(mode: Mode) -> String {
    match mode {
        Mode::Exclusive => "x".to_owned(),
        Mode::Shared => "s".to_owned(),
        Mode::Permit { limit } => format!("p{limit}"),
    }
}

pub fn parse_mode(code: &str) -> Mode {
    match code.strip_prefix('p').map(str::parse) {
        Some(Ok(limit @ 1..)) => Mode::Permit { limit },
        _ if code == "s" => Mode::Shared,
        _ => Mode::Exclusive,
    }
}
