//! The `key=value` settings of a URL.

use std::{collections::BTreeMap, str::FromStr};

use percent_encoding::percent_decode_str;

use super::password::PasswordSource;
use crate::{
    api::{Error, Fairness, Result, duration},
    config::Options,
};

const COMMON_KEYS: [&str; 16] = [
    "ttl",
    "namespace",
    "fairness",
    "request_timeout",
    "max_waiters",
    "thread",
    "allow_data_loss",
    "user",
    "password",
    "password_file",
    "tls",
    "ca",
    "cert",
    "key",
    "server_name",
    "ssl_cert_reqs",
];

/// A backend with more keys of its own than this does not get them listed in an error.
const MOST_KEYS_SHOWN: usize = 12;

#[derive(Default)]
pub(super) struct Query {
    pub(super) options: Options,
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
    /// The backend's own settings.
    pub(super) own: BTreeMap<String, String>,
}

impl Query {
    pub(super) fn parse(text: &str, own_keys: &[&str]) -> Result<Self> {
        let mut query = Self::default();
        for pair in text.split('&').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            query.set(&key.trim().to_ascii_lowercase(), value.trim(), own_keys)?;
        }
        Ok(query)
    }

    fn set(&mut self, key: &str, encoded: &str, own_keys: &[&str]) -> Result<()> {
        let (options, value) = (&mut self.options, &*decode(encoded)?);
        let is_own = own_keys.iter().any(|own| own.eq_ignore_ascii_case(key));
        let is_known = is_own || COMMON_KEYS.contains(&key) || key == "username";
        if is_known && !is_secret(key) && has_password_setting(value) {
            return Err(Error::invalid(format!(
                "the value of {key} seems to contain a password; separate settings with a plain `&`"
            )));
        }
        let outcome = match key {
            _ if is_known && !is_secret(key) && has_swallowed_a_setting(encoded) => {
                Err("separate settings with `&`")
            }
            "ttl" => put(&mut options.ttl, duration::parse(value)),
            "request_timeout" => put(&mut options.request_timeout, duration::parse(value)),
            "fairness" => put(&mut options.fairness, fairness(value)),
            "max_waiters" => put(&mut options.max_waiters, number(value)),
            "thread" => put(&mut options.own_thread, own_thread(value)),
            "allow_data_loss" => put(&mut options.allow_data_loss, switch(value)),
            // The spelling of Go's MySQL driver.
            "tls" if value == "skip-verify" => put(&mut options.verify_server, Ok(false)),
            "tls" => put(&mut options.tls, switch(value)),
            "namespace" => put(&mut options.namespace, text(value)),
            "ca" => put(&mut options.ca, text(value)),
            "cert" => put(&mut options.cert, text(value)),
            "key" => put(&mut options.key, text(value)),
            "server_name" => put(&mut options.server_name, text(value)),
            "ssl_cert_reqs" => put(&mut options.verify_server, verifies(value)),
            "user" | "username" => put(&mut self.user, text(value)),
            "password" | "pass" => put(&mut self.password, Ok(value.to_owned())),
            "password_file" => {
                put(&mut options.password_source, text(value).map(PasswordSource::File))
            }
            _ if is_own => self.put_own(key, value),
            _ => return Err(self.unknown(key, own_keys)),
        };
        outcome.map_err(|cure| bad_value(key, value, cure))
    }

    fn put_own(&mut self, key: &str, value: &str) -> Parsed<()> {
        let value = if is_secret(key) { value.to_owned() } else { text(value)? };
        match self.own.insert(key.to_owned(), value) {
            Some(_) => Err(GIVEN_TWICE),
            None => Ok(()),
        }
    }

    fn unknown(&self, key: &str, own_keys: &[&str]) -> Error {
        let all = [&COMMON_KEYS[..], own_keys].concat();
        let keys = match own_keys.len() {
            0..=MOST_KEYS_SHOWN => all.join(", "),
            _ => format!("{}, and those on the backend's page", COMMON_KEYS.join(", ")),
        };
        // Anything else may be a key and its value, as in `password:pw`.
        let is_word = key.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b));
        // After a secret, the key may be the rest of that secret.
        let secret = self.own.keys().map(String::as_str).find(|key| is_secret(key));
        Error::invalid(match secret.or(self.password.as_ref().map(|_| "password")) {
            Some(secret) => format!(
                "an unknown setting follows {secret}; write `&` in a password as %26. The settings \
                 are {keys}"
            ),
            None if is_word => match most_similar(key, &all) {
                Some(meant) => format!("unknown setting {key:?}; did you mean {meant}?"),
                None => format!("unknown setting {key:?}; the settings are {keys}"),
            },
            None => format!("a setting is not written as key=value; the settings are {keys}"),
        })
    }
}

/// The known key that `key` may be a slip for: one edit away, and one more for each six letters.
fn most_similar<'a>(key: &str, known: &[&'a str]) -> Option<&'a str> {
    let comparable = known.iter().filter(|known| key.len() <= known.len() * 2);
    let distances = comparable.map(|known| (strsim::osa_distance(key, known), *known));
    let (distance, nearest) = distances.min_by_key(|(distance, _)| *distance)?;
    (distance <= 1 + key.len() / 6).then_some(nearest)
}

fn is_secret(key: &str) -> bool {
    key == "pass" || ["password", "secret", "token"].iter().any(|word| key.ends_with(word))
}

pub(super) fn bad_value(key: &str, value: &str, cure: &str) -> Error {
    // A value with `=` in it has swallowed the next setting, which may be a password.
    let shown = value.split_once('=').map_or(value, |(start, _)| start);
    let shown = if is_secret(key) { "..." } else { shown };
    Error::invalid(format!("{:?}: {cure}", format!("{key}={shown}")))
}

pub(super) fn decode(text: &str) -> Result<String> {
    match percent_decode_str(text).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(Error::invalid("a %XX escape is not UTF-8; write a plain `%` as %25")),
    }
}

const GIVEN_TWICE: &str = "this setting is given twice; keep one";

/// A value, or the cure for what is wrong with it.
type Parsed<T> = Result<T, &'static str>;

fn put<T>(setting: &mut Option<T>, value: Parsed<T>) -> Parsed<()> {
    setting.replace(value?).map_or(Ok(()), |_| Err(GIVEN_TWICE))
}

fn number<T: FromStr>(value: &str) -> Parsed<T> {
    value.parse().map_err(|_| "expected a whole number")
}

fn fairness(value: &str) -> Parsed<Fairness> {
    match &*value.to_ascii_lowercase() {
        "fair" => Ok(Fairness::Fair),
        "unfair" => Ok(Fairness::Unfair),
        _ => Err("expected fair or unfair"),
    }
}

fn own_thread(value: &str) -> Parsed<bool> {
    match &*value.to_ascii_lowercase() {
        "own" => Ok(true),
        "runtime" => Ok(false),
        _ => Err("expected own or runtime"),
    }
}

/// The words are those of Python's `ssl` module. For a client, `optional` means the same as `required`.
fn verifies(value: &str) -> Parsed<bool> {
    match value.to_ascii_lowercase().trim_start_matches("cert_") {
        "required" | "optional" => Ok(true),
        "none" => Ok(false),
        _ => Err("expected required or none"),
    }
}

fn switch(value: &str) -> Parsed<bool> {
    match &*value.to_ascii_lowercase() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err("expected true or false"),
    }
}

fn text<T: for<'a> From<&'a str>>(value: &str) -> Parsed<T> {
    if value.is_empty() { Err("expected a value") } else { Ok(value.into()) }
}

fn has_swallowed_a_setting(value: &str) -> bool {
    value.contains('=') && value.contains(['?', ';', ',', ' '])
}

/// Whether `text` has `password=` in it, or a `pass=` that follows a separator.
pub(super) fn has_password_setting(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let mut later_parts = text.split(['&', '?', ';', ',', ' ']).skip(1);
    text.contains("password=") || later_parts.any(|part| part.starts_with("pass="))
}
