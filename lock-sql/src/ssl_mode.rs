//! The databases' own TLS settings, merged with the common ones.

use std::path::PathBuf;

use lock_core::{
    Error, ErrorKind, Result,
    driver::{LockUrl, Tls},
};

use crate::config::invalid;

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

/// `fallback` is the mode for a URL that says nothing of TLS.
pub(crate) fn parse(url: &LockUrl, fallback: Option<&str>) -> Result<(SslMode, Tls)> {
    let any_of = |keys: &[&str]| keys.iter().find_map(|key| url.setting(key));
    let mut tls = url.tls().cloned().unwrap_or_default();
    let ca = any_of(&["sslrootcert", "ssl-root-cert", "ssl-ca", "sslca"]);
    tls.ca = tls.ca.or(ca.filter(|ca| *ca != "system").map(PathBuf::from));
    match (any_of(&["sslcert", "ssl-cert"]), any_of(&["sslkey", "ssl-key"])) {
        (Some(cert), Some(key)) => tls.identity = Some((cert.into(), key.into())),
        (None, None) => {}
        _ => return Err(invalid("a client certificate needs both sslcert and sslkey")),
    }

    let asks_for_tls = url.tls().is_some() || ca == Some("system");
    let named = any_of(&["sslmode", "ssl-mode"]).or(fallback.filter(|_| !asks_for_tls));
    let mode = match named.map(|mode| mode.to_ascii_lowercase().replace('_', "-")).as_deref() {
        None if tls.unverified => SslMode::Require,
        None if asks_for_tls => SslMode::VerifyFull,
        Some("disable" | "disabled") => SslMode::Disable,
        None | Some("allow" | "prefer" | "preferred") => SslMode::Prefer,
        Some("require" | "required") => SslMode::Require,
        Some("verify-ca") => SslMode::VerifyCa,
        Some("verify-full" | "verify-identity") => SslMode::VerifyFull,
        Some(other) => {
            return Err(invalid(format!(
                "{other:?} is no sslmode; use disable, prefer, require, verify-ca or verify-full"
            )));
        }
    };
    if (asks_for_tls && mode < SslMode::Require) || (tls.unverified && mode > SslMode::Require) {
        return Err(invalid("sslmode contradicts another TLS setting"));
    }
    // Whoever names an authority wants it to be checked.
    let names_an_authority = tls.ca.is_some() && !tls.unverified && mode != SslMode::Disable;
    let mode = if names_an_authority { mode.max(SslMode::VerifyCa) } else { mode };
    match mode {
        _ if cfg!(feature = "tls") => Ok((mode, tls)),
        SslMode::Disable | SslMode::Prefer => Ok((SslMode::Disable, tls)),
        _ => Err(Error::new(
            ErrorKind::Unsupported,
            format!("{url}: this build has no TLS; enable the `tls` feature"),
        )),
    }
}
