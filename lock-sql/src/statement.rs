//! A statement, apart from its values, so that a database can parse and plan it once.

/// Longer lists of keys come in too many lengths for a prepared statement each.
#[cfg(any(feature = "postgres", feature = "sqlite"))]
const MOST_VALUES_TO_PREPARE: usize = 6;

#[derive(Clone)]
pub(crate) enum Value {
    Text(String),
    Number(u64),
}

#[derive(Clone)]
pub(crate) struct Statement {
    /// It has a `?` for each value, and nowhere else.
    pub(crate) sql: String,
    pub(crate) values: Vec<Value>,
}

impl Value {
    pub(crate) fn text(text: &str) -> Self {
        Self::Text(text.to_owned())
    }

    /// The value in SQL. `quote` makes a literal of text.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn literal(&self, quote: fn(&str) -> String) -> String {
        match self {
            Self::Text(text) => quote(text),
            Self::Number(number) => number.to_string(),
        }
    }
}

impl Statement {
    pub(crate) fn new(sql: String, values: impl Into<Vec<Value>>) -> Self {
        Self { sql, values: values.into() }
    }

    /// A statement without values.
    pub(crate) fn plain(sql: impl Into<String>) -> Self {
        Self::new(sql.into(), [])
    }

    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) fn is_worth_preparing(&self) -> bool {
        self.values.len() <= MOST_VALUES_TO_PREPARE
    }

    /// The SQL with its values as literals.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn with_literals(&self, quote: fn(&str) -> String) -> String {
        self.fill(self.values.iter().map(|value| value.literal(quote)))
    }

    /// The SQL with one of `fillers` in place of each `?`.
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    pub(crate) fn fill(&self, fillers: impl Iterator<Item = String>) -> String {
        let mut parts = self.sql.split('?');
        let mut sql = parts.next().unwrap_or_default().to_owned();
        for (part, filler) in parts.zip(fillers) {
            sql.push_str(&filler);
            sql.push_str(part);
        }
        sql
    }
}

#[cfg(all(test, feature = "postgres"))]
mod tests {
    use super::*;

    #[test]
    fn question_mark_in_a_value_stays_text() {
        let values = [Value::text("who?"), Value::Number(7)];
        let statement = Statement::new("SELECT ?, ? + 1".to_owned(), values);
        assert_eq!(statement.with_literals(|text| format!("'{text}'")), "SELECT 'who?', 7 + 1");
    }
}
