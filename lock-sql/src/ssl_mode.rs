//! The databases' own TLS settings, merged with the common ones.

use std::path::{Path, PathBuf};

use lock_core::{
    Error, ErrorKind, Result,
    driver::{LockUrl, Tls},
};

use crate::keys::Values;

/// In the order of their strength.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SslMode {
    Disable,
    /// If the server offers TLS, and with any certificate.
    Prefer,
    /// With any certificate.
    Require,
    /// With a certificate from the authority, for any name.
    VerifyCa,
    VerifyFull,
}

pub(crate) fn parse(url: &LockUrl, values: &Values) -> Result<(SslMode, Tls)> {
    let mut tls = url.tls().cloned().unwrap_or_default();
    // The common TLS settings mean the same on every backend, whatever the environment says.
    let default = |key| values.default(key).filter(|_| url.tls().is_none());
    let ca = values.in_url("sslrootcert");
    tls.ca = tls.ca.or(ca.filter(|ca| *ca != "system").map(PathBuf::from));
    let default_ca = default("sslrootcert").filter(|_| ca.is_none());
    let trusts_system = ca.or(default_ca) == Some("system");
    tls.identity = identity(values, default)?.or(tls.identity);

    let asks_for_tls = url.tls().is_some() || trusts_system;
    let implied = if tls.unverified { SslMode::Require } else { SslMode::VerifyFull };
    let named = values.in_url("sslmode").map(mode_called).transpose()?;
    let named = named.or(asks_for_tls.then_some(implied));
    let switched = mode_of_switches(url, values)?;
    if named.zip(switched).is_some_and(|(one, other)| {
        one.min(other) < SslMode::Require && one.max(other) >= SslMode::Require
    }) {
        return Err(Error::invalid("sslmode contradicts another TLS setting"));
    }
    let mode = match (named.max(switched), default("sslmode")) {
        (Some(mode), _) => mode,
        (None, Some(mode)) => mode_called(mode)?,
        (None, None) if default("requiressl").is_some_and(|flag| flag.starts_with('1')) => {
            SslMode::Require
        }
        (None, None) => SslMode::Prefer,
    };
    if trusts_system && mode < SslMode::VerifyFull {
        return Err(Error::invalid(
            "sslrootcert=system needs sslmode=verify-full, since anyone can get a certificate from a \
             public authority",
        ));
    }
    if (asks_for_tls && mode < SslMode::Require) || (tls.unverified && mode > SslMode::Require) {
        return Err(Error::invalid("sslmode contradicts another TLS setting"));
    }
    // Under `prefer` it would protect nothing, since an impostor can decline TLS.
    if let Some(file) = default_ca.filter(|_| !trusts_system && mode >= SslMode::Require) {
        tls.ca = Some(file.into());
    }
    if mode == SslMode::VerifyCa && tls.ca.is_none() {
        return Err(Error::invalid(
            "verify-ca needs the server's own authority, since anyone can get a certificate from a \
             public one; add sslrootcert=FILE (ssl-ca on MySQL), or use verify-full",
        ));
    }
    // Whoever names an authority wants it to be checked.
    let names_an_authority = tls.ca.is_some() && !tls.unverified && mode != SslMode::Disable;
    let mode = if names_an_authority { mode.max(SslMode::VerifyCa) } else { mode };
    (tls.unverified, tls.any_name) = (mode < SslMode::VerifyCa, mode < SslMode::VerifyFull);
    match mode {
        _ if cfg!(feature = "tls") => Ok((mode, tls)),
        SslMode::Disable | SslMode::Prefer => Ok((SslMode::Disable, tls)),
        _ => Err(Error::new(
            ErrorKind::Unsupported,
            format!("{url}: this build has no TLS; enable the `tls` feature"),
        )),
    }
}

/// The client's certificate and key. As for psql, a default certificate counts only if it exists.
fn identity<'a>(
    values: &'a Values,
    default: impl Fn(&'static str) -> Option<&'a str>,
) -> Result<Option<(PathBuf, PathBuf)>> {
    let cert =
        values.in_url("sslcert").or(default("sslcert").filter(|file| Path::new(file).exists()));
    match (cert, values.in_url("sslkey").or(cert.and(default("sslkey")))) {
        _ if values.get("sslcertmode") == Some("disable") => Ok(None),
        (Some(cert), Some(key)) => Ok(Some((cert.into(), key.into()))),
        (None, None) => Ok(None),
        _ => Err(Error::invalid("a client certificate needs both sslcert and sslkey")),
    }
}

fn mode_called(name: &str) -> Result<SslMode> {
    Ok(match &*name.to_ascii_lowercase().replace('_', "-") {
        "disable" | "disabled" => SslMode::Disable,
        "allow" | "prefer" | "preferred" => SslMode::Prefer,
        "require" | "required" | "no-verify" | "trust" => SslMode::Require,
        "verify-ca" => SslMode::VerifyCa,
        "verify-full" | "verify-identity" => SslMode::VerifyFull,
        other => {
            return Err(Error::invalid(format!(
                "{other:?} is no sslmode; use disable, prefer, require, verify-ca or verify-full"
            )));
        }
    })
}

/// The strongest mode that the frameworks' own TLS settings ask for.
fn mode_of_switches(url: &LockUrl, values: &Values) -> Result<Option<SslMode>> {
    // To psql and to MySQL's JDBC driver, a switch that is on means any certificate. Other clients
    // verify, unless they are told more.
    let is_told_more =
        ["sslmode", "sslfactory", "sslaccept"].iter().any(|key| values.in_url(key).is_some());
    let is_lax = is_told_more || matches!(url.scheme(), "postgres" | "postgresql" | "jdbc:mysql");
    let on = if is_lax { SslMode::Require } else { SslMode::VerifyFull };
    let mut strongest = None;
    for key in [
        "ssl",
        "usessl",
        "requiressl",
        "sslaccept",
        "verifyservercertificate",
        "ssl_verify_identity",
    ] {
        let Some(value) = values.in_url(key) else { continue };
        let mode = match (key, &*value.to_ascii_lowercase().replace(' ', "")) {
            ("ssl" | "usessl", "true" | "1") => on,
            ("ssl" | "usessl", "false" | "0") => SslMode::Disable,
            (_, "false" | "0") => continue,
            ("requiressl", "true" | "1")
            | ("sslaccept", "accept_invalid_certs")
            | ("ssl", r#"{"rejectunauthorized":false}"#) => SslMode::Require,
            ("verifyservercertificate", "true" | "1") => SslMode::VerifyCa,
            ("ssl_verify_identity", "true" | "1")
            | ("sslaccept", "strict")
            | ("ssl", r#"{"rejectunauthorized":true}"#) => SslMode::VerifyFull,
            ("ssl", name) if !name.starts_with('{') => mode_called(name)?,
            _ => {
                return Err(Error::invalid(format!(
                    "this value of {key} is not understood; use sslmode"
                )));
            }
        };
        strongest = strongest.max(Some(mode));
    }
    Ok(strongest)
}
