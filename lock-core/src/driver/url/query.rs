//! The `key=value` settings of a URL.

use std::{str::FromStr, time::Duration};

use super::decode;
use crate::{Error, Fairness, Options, Result};

const KEYS: &str = "ttl, namespace, fairness, request_timeout, max_waiters, tls, ca, cert, key, \
                    replicas, sentinel_user and sentinel_password";

#[derive(Default)]
pub(super) struct Query {
    pub(super) options: Options,
    pub(super) sentinel_user: Option<String>,
    pub(super) sentinel_password: Option<String>,
}

impl Query {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let mut query = Self::default();
        for pair in text.split('&').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            query.set(&key.trim().to_ascii_lowercase(), &decode(value.trim())?)?;
        }
        Ok(query)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let options = &mut self.options;
        // A value with `=` in it has swallowed the next setting, which may be a password.
        let shown = value.split_once('=').map_or(value, |(start, _)| start);
        let shown = if key == "sentinel_password" { "..." } else { shown };
        let outcome = match key {
            "ttl" => put(&mut options.ttl, duration(value)),
            "request_timeout" => put(&mut options.request_timeout, duration(value)),
            "fairness" => put(&mut options.fairness, fairness(value)),
            "max_waiters" => put(&mut options.max_waiters, number(value)),
            "replicas" => put(&mut options.replicas, number(value)),
            "tls" => put(&mut options.tls, switch(value)),
            "sentinel_password" => put(&mut self.sentinel_password, Ok(value.into())),
            "namespace" => put(&mut options.namespace, text(value)),
            "ca" => put(&mut options.ca, text(value)),
            "cert" => put(&mut options.cert, text(value)),
            "key" => put(&mut options.key, text(value)),
            "sentinel_user" => put(&mut self.sentinel_user, text(value)),
            _ if self.sentinel_password.is_some() => {
                return Err(Error::invalid(format!(
                    "an unknown setting follows sentinel_password; write `&` in a password as %26. \
                     The settings are {KEYS}"
                )));
            }
            _ => {
                return Err(Error::invalid(format!(
                    "unknown setting {key:?}; the settings are {KEYS}"
                )));
            }
        };
        outcome.map_err(|cure| Error::invalid(format!("{:?}: {cure}", format!("{key}={shown}"))))
    }
}

/// A value, or the cure for what is wrong with it.
type Parsed<T> = Result<T, &'static str>;

fn put<T>(setting: &mut Option<T>, value: Parsed<T>) -> Parsed<()> {
    setting.replace(value?).map_or(Ok(()), |_| Err("this setting is given twice; keep one"))
}

fn duration(value: &str) -> Parsed<Duration> {
    humantime::parse_duration(&value.to_ascii_lowercase())
        .map_err(|_| "expected a duration with a unit, such as 10s, 1500ms or 2m")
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

fn switch(value: &str) -> Parsed<bool> {
    match &*value.to_ascii_lowercase() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err("expected true or false"),
    }
}

fn text<T: for<'a> From<&'a str>>(value: &str) -> Parsed<T> {
    match value {
        "" => Err("expected a value"),
        _ if value.contains('=') && value.contains(['?', ';', ',', ' ']) => {
            Err("separate settings with `&`")
        }
        _ => Ok(value.into()),
    }
}
