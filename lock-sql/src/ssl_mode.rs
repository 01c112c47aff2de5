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

/// What a database's own client takes from its environment where the URL is silent.
#[derive(Default)]
pub(crate) struct Defaults {
    pub(crate) mode: Option<String>,
    /// A file, or `system`.
    pub(crate) authority: Option<String>,
}

pub(crate) fn parse(url: &LockUrl, defaults: &Defaults) -> Result<(SslMode, Tls)> {
    let any_of = |keys: &[&str]| keys.iter().find_map(|key| url.setting(key));
    let mut tls = url.tls().cloned().unwrap_or_default();
    let ca = any_of(&["sslrootcert", "ssl-root-cert", "ssl-ca", "sslca"]);
    tls.ca = tls.ca.or(ca.filter(|ca| *ca != "system").map(PathBuf::from));
    // The common TLS settings mean the same on every backend, whatever the environment says.
    let default_ca = defaults.authority.as_deref().filter(|_| ca.is_none() && url.tls().is_none());
    let trusts_system = ca.or(default_ca) == Some("system");
    match (any_of(&["sslcert", "ssl-cert"]), any_of(&["sslkey", "ssl-key"])) {
        (Some(cert), Some(key)) => tls.identity = Some((cert.into(), key.into())),
        (None, None) => {}
        _ => return Err(invalid("a client certificate needs both sslcert and sslkey")),
    }

    let asks_for_tls = url.tls().is_some() || trusts_system;
    let named =
        any_of(&["sslmode", "ssl-mode"]).or(defaults.mode.as_deref().filter(|_| !asks_for_tls));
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
    if trusts_system && mode < SslMode::VerifyFull {
        return Err(invalid(
            "sslrootcert=system needs sslmode=verify-full, since anyone can get a certificate from a \
             public authority",
        ));
    }
    if (asks_for_tls && mode < SslMode::Require) || (tls.unverified && mode > SslMode::Require) {
        return Err(invalid("sslmode contradicts another TLS setting"));
    }
    // Under `prefer` it would protect nothing, since an impostor can decline TLS.
    if let Some(file) = default_ca.filter(|_| !trusts_system && mode >= SslMode::Require) {
        tls.ca = Some(file.into());
    }
    if mode == SslMode::VerifyCa && tls.ca.is_none() {
        return Err(invalid(
            "verify-ca needs the server's own authority, since anyone can get a certificate from a \
             public one; add sslrootcert=FILE (ssl-ca on MySQL), or use verify-full",
        ));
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
