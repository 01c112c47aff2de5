//! Names as users give them, and as servers store them.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::api::{Error, Result};

pub(crate) const MAX_BYTES: usize = 512;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b':').remove(b'-');

pub(crate) fn validate(name: &str) -> Result<()> {
    match name.len() {
        0 => Err(Error::invalid("the lock name is empty")),
        1..=MAX_BYTES => Ok(()),
        bytes => Err(Error::invalid(format!(
            "the lock name {:?}... is too long: it has {bytes} bytes, and at most {MAX_BYTES} are allowed",
            &name[..name.floor_char_boundary(24)]
        ))),
    }
}

pub(crate) fn escape(name: &str) -> String {
    match name {
        "." | ".." => "%2E".repeat(name.len()),
        _ => utf8_percent_encode(name, ESCAPED).to_string(),
    }
}

/// What the stored form of every name that starts with `prefix` starts with.
pub(crate) fn escape_prefix(prefix: &str) -> String {
    if matches!(prefix, "." | "..") { String::new() } else { escape(prefix) }
}

/// The name that is stored as `stored`, if there is one.
pub(crate) fn unescape(stored: &str) -> Option<String> {
    let name = percent_decode_str(stored).decode_utf8().ok()?;
    (validate(&name).is_ok() && escape(&name) == stored).then(|| name.into_owned())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::system::seeded;

    #[test]
    fn stored_names_are_those_of_layout_version_1() {
        let names = ["aZ09._:-", "a/b", "a%2Fb", ".", "..", "...", "{a} *", "é"];
        let stored =
            ["aZ09._:-", "a%2Fb", "a%252Fb", "%2E", "%2E%2E", "...", "%7Ba%7D%20%2A", "%C3%A9"];
        assert_eq!(names.map(escape), stored);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn escaping_is_reversible_and_harmless(name in "(?s).{1,40}|[./%a]{1,4}") {
            let stored = escape(&name);
            prop_assert!(stored.bytes().all(|b| b.is_ascii_alphanumeric() || b"._:-%".contains(&b)));
            for (end, _) in name.char_indices() {
                prop_assert!(stored.starts_with(&escape_prefix(&name[..end])));
            }
            prop_assert_eq!(unescape(&stored), Some(name));
        }

        #[test]
        fn a_name_has_one_stored_form(stored in "[%2EeF./a]{0,6}") {
            prop_assert!(unescape(&stored).is_none_or(|name| escape(&name) == stored));
        }
    }
}
