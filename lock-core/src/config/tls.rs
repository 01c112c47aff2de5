//! The TLS settings of a URL, and the files that they name.

use std::path::PathBuf;
#[cfg(feature = "tls")]
use std::{fs, path::Path};

#[cfg(feature = "tls")]
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use super::host::Host;
use crate::{
    api::{Error, Result},
    config::Options,
};

/// The settings of a URL that asks for TLS. The default verifies with the system's authorities.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tls {
    /// A PEM file with the authorities to trust in place of the system's.
    pub ca: Option<PathBuf>,
    /// PEM files with the client's certificate and key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// The name to verify in place of the host's.
    pub server_name: Option<String>,
    /// Whether any certificate is accepted, as `ssl_cert_reqs=none` asks.
    pub unverified: bool,
    /// Whether a certificate from the authority is accepted for any name, as `sslmode=verify-ca` asks.
    pub any_name: bool,
}

/// The text of the files in a [`Tls`].
#[cfg(feature = "tls")]
#[non_exhaustive]
pub struct Pems {
    /// The authorities.
    pub ca: Option<String>,
    /// The client's certificate and key.
    pub identity: Option<(String, String)>,
}

impl Tls {
    pub(super) fn from_options(options: &Options, secure_scheme: bool) -> Result<Option<Self>> {
        let identity = match (options.cert.clone(), options.key.clone()) {
            (Some(cert), Some(key)) => Some((cert, key)),
            (None, None) => None,
            _ => return Err(Error::invalid("a client certificate needs both cert and key")),
        };
        let (ca, server_name) = (options.ca.clone(), options.server_name.clone());
        let has_settings = ca.is_some() || server_name.is_some() || options.verify_server.is_some();
        let implied = secure_scheme || has_settings || identity.is_some();
        let unverified = options.verify_server == Some(false);
        match options.tls.unwrap_or(implied) {
            true => Ok(Some(Self { ca, identity, server_name, unverified, any_name: false })),
            false if implied => {
                Err(Error::invalid("tls=false contradicts the scheme or another TLS setting"))
            }
            false => Ok(None),
        }
    }

    /// The name that the certificate of `host` must have.
    pub fn name_of<'a>(&'a self, host: &'a Host) -> &'a str {
        self.server_name.as_deref().unwrap_or(&host.name)
    }

    /// Reads and checks the files. Call it for every new connection, so that renewed certificates
    /// need no restart. If the process has no default rustls provider, it installs one.
    #[cfg(feature = "tls")]
    pub fn load(&self) -> Result<Pems> {
        // The client crates use the process's default provider, and rustls panics if there is none
        // while the build has two. One that the application installed stays.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let identity = self.identity.as_ref().map(|(cert, key)| -> Result<_> {
            Ok((read::<CertificateDer<'_>>("cert", cert)?, read::<PrivateKeyDer<'_>>("key", key)?))
        });
        let ca = self.ca.as_deref().map(|ca| read::<CertificateDer<'_>>("ca", ca));
        Ok(Pems { ca: ca.transpose()?, identity: identity.transpose()? })
    }
}

#[cfg(feature = "tls")]
fn read<Expected: PemObject>(setting: &str, file: &Path) -> Result<String> {
    // The name may have swallowed the next setting, as in `ca=f%26password=pw`.
    let has_password = super::query::has_password_setting(&file.to_string_lossy());
    let shown = if has_password { Path::new("...") } else { file };
    let problem = |problem: String| Error::invalid(format!("{setting}={shown:?}: {problem}"));
    let bytes = fs::read(file).map_err(|error| problem(error.to_string()))?;
    // Editors add byte order marks, and tools add comments in any encoding.
    let text = String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned();
    match Expected::from_pem_slice(text.as_bytes()) {
        Ok(_) => Ok(text),
        Err(error) => Err(problem(format!("expected an unencrypted PEM file ({error})"))),
    }
}
