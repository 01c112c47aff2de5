//! Durations as people write them.

use std::time::Duration;

use crate::api::{Error, Result};

/// Reads a duration as a URL's settings and `lockctl`'s flags have it, such as `90s`, `1.5h` or `1h 30m`.
///
/// Every number needs a unit, in upper or lower case. The unit `M` alone is refused, since it means
/// minutes to some and months to others.
///
/// ```
/// assert_eq!(lock_core::parse_duration("1h30m")?.as_secs(), 5400);
/// assert!(lock_core::parse_duration("10M").is_err());
/// # Ok::<(), lock_core::Error>(())
/// ```
pub fn parse_duration(text: &str) -> Result<Duration> {
    parse(text).map_err(Error::invalid)
}

/// The error is the cure.
pub(crate) fn parse(text: &str) -> Result<Duration, &'static str> {
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("M could be minutes or months; write m for minutes, or d for days");
    }
    humantime::parse_duration(&text.trim().to_ascii_lowercase())
        .map_err(|_| "expected a duration with a unit, such as 10s, 1500ms or 1h30m")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_white_space_do_not_matter_and_a_capital_m_is_refused() {
        for text in ["10m", " 10MIN\r\n", "600S", "600000MS", "9m 60s"] {
            assert_eq!(parse(text), Ok(Duration::from_secs(600)), "{text:?}");
        }
        for (text, cure) in [("10M", "months"), ("1h 30M", "months"), ("10", "unit"), ("", "unit")]
        {
            assert!(parse(text).unwrap_err().contains(cure), "{text:?}");
        }
    }
}
