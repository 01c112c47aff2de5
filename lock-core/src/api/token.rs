use std::{fmt, str::FromStr};

use crate::api::{Error, Result};

/// A fencing token: of two conflicting grants on one name, the later has the greater token.
///
/// Send it with every write, and let the resource refuse a token lower than one it has seen. That
/// stops a holder that was paused while its lock expired. A token always fits a SQL `BIGINT`, but
/// not a JSON number. Tokens from different stores are not comparable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(i64);

impl Token {
    /// The first token of the entry with this sequence, unless the sequence is too large.
    pub(crate) fn first_of(sequence: u64) -> Option<Self> {
        i64::try_from(sequence).ok()?.checked_mul(256).map(Self)
    }

    /// The token of the same entry after `turn` local hand-overs.
    pub(crate) fn at_turn(self, turn: u8) -> Self {
        Self(self.0 & !0xff | i64::from(turn))
    }

    /// The sequence of the token's entry.
    pub(crate) fn sequence(self) -> u64 {
        self.0.cast_unsigned() >> 8
    }

    pub(crate) fn turn(self) -> u8 {
        self.0.to_le_bytes()[0]
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().parse() {
            Ok(value @ 0..) => Ok(Self(value)),
            _ => Err(Error::invalid(format!(
                "{text:?} is not a token: expected a whole number from 0 to {}",
                i64::MAX
            ))),
        }
    }
}

impl TryFrom<i64> for Token {
    type Error = Error;

    /// Fails if `value` is negative.
    fn try_from(value: i64) -> Result<Self> {
        match value {
            0.. => Ok(Self(value)),
            _ => Err(Error::invalid(format!("{value} is not a token: it is negative"))),
        }
    }
}

impl From<Token> for i64 {
    fn from(token: Token) -> Self {
        token.0
    }
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        token.0.unsigned_abs()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_is_the_sequence_and_the_turn() {
        let token = Token::first_of(3).unwrap().at_turn(7);
        assert_eq!(u64::from(token), 3 << 8 | 7);
        assert_eq!(token.to_string().parse::<Token>().unwrap(), token);
    }

    #[test]
    fn token_never_exceeds_a_bigint() {
        assert_eq!(i64::from(Token::first_of((1 << 55) - 1).unwrap().at_turn(255)), i64::MAX);
        assert_eq!(Token::first_of(1 << 55), None);
        for text in ["-1", "9223372036854775808", "", "1.0"] {
            assert!(text.parse::<Token>().is_err(), "{text}");
        }
    }
}
