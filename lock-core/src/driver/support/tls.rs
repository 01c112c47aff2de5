//! The files that a URL's TLS settings name.

use std::{fs, path::Path};

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use crate::{Error, Result, driver::url::Tls};

/// PEM text. It is read for every new connection, so renewed certificates need no restart.
pub struct Pems {
    pub ca: Option<String>,
    /// The client's certificate and key.
    pub identity: Option<(String, String)>,
}

impl Tls {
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

fn read<Expected: PemObject>(setting: &str, file: &Path) -> Result<String> {
    let problem = |problem: String| Error::invalid(format!("{setting}={file:?}: {problem}"));
    let bytes = fs::read(file).map_err(|error| problem(error.to_string()))?;
    // Editors add byte order marks, and tools add comments in any encoding.
    let text = String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned();
    match Expected::from_pem_slice(text.as_bytes()) {
        Ok(_) => Ok(text),
        Err(error) => Err(problem(format!("expected an unencrypted PEM file ({error})"))),
    }
}
