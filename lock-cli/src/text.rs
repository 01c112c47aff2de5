//! Output. Names and notes come from other machines, so nothing in them may act on a terminal.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::{Duration, SystemTime},
};

use unicode_width::UnicodeWidthStr;

/// Control characters, line separators, and those that change the direction of text.
fn is_hazard(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    text.chars().map(|c| if is_hazard(c) { escape(c) } else { c.to_string() }).collect()
}

pub(crate) fn plain(text: &str) -> String {
    escaped(text, |c| c.escape_default().to_string())
}

pub(crate) fn json(value: &serde_json::Value) -> String {
    escaped(&value.to_string(), |c| format!("\\u{:04x}", u32::from(c))) + "\n"
}

/// `None` past the year 9999, which only a broken record has.
pub(crate) fn timestamp(time: SystemTime) -> Option<String> {
    let mut text = String::new();
    write!(text, "{}", humantime::format_rfc3339_millis(time)).ok().map(|()| text)
}

/// As one word, such as `1m30s`.
pub(crate) fn duration(time: Duration) -> String {
    humantime::format_duration(time).to_string().replace(' ', "")
}

pub(crate) fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let rows: Vec<[String; N]> =
        rows.iter().map(|row| row.each_ref().map(|cell| plain(cell))).collect();
    let widths: Vec<usize> = (0..N)
        .map(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0))
        .collect();
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.width() + 2));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Returns false if the reader has gone, as `head` does. That is no failure.
pub(crate) fn print(text: &str) -> io::Result<bool> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true),
    }
}

pub(crate) fn complain(message: &str) {
    let _ = writeln!(io::stderr(), "lockctl: {}", plain(message));
}
