//! What the URLs of all three databases have in common.

use lock_core::{Error, Result, driver::LockUrl};

/// A key has a namespace and up to 1,536 bytes of an escaped name, and must fit an index.
const MAX_NAMESPACE: usize = 255;

/// Checks the URL, and returns the table's name with each part between `quote`s.
pub(crate) fn table(url: &LockUrl, quote: char) -> Result<String> {
    if url.settings().namespace.len() > MAX_NAMESPACE {
        return Err(Error::invalid(format!("the namespace has more than {MAX_NAMESPACE} bytes")));
    }
    let table = url.setting("table").unwrap_or("lock_any");
    let is_plain = |part: &&str| {
        let is_allowed = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_';
        (1..=63).contains(&part.len()) && part.bytes().all(is_allowed)
    };
    let parts: Vec<&str> = table.split('.').collect();
    if parts.len() > 2 || !parts.iter().all(is_plain) {
        return Err(Error::invalid(format!(
            "{table:?} is no table; write `name` or `schema.name`, with a to z, digits and `_`"
        )));
    }
    Ok(parts.iter().map(|part| format!("{quote}{part}{quote}")).collect::<Vec<_>>().join("."))
}
