use std::{fs, path::PathBuf, process::Command};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use tempfile::TempDir;

use crate::output_of;

/// A new authority, and a server and a client certificate from it, for 127.0.0.1 only.
#[derive(Debug)]
pub struct Certificates(TempDir);

impl Certificates {
    /// Writes `ca.crt`, and `.crt`, `.key` and `.pem` (both in one) for `server` and `client`.
    pub fn generate() -> Self {
        Self::generate_for("127.0.0.1")
    }

    /// As [`Self::generate`], for another name.
    pub fn generate_for(host: &str) -> Self {
        let certificates = Self(TempDir::new().unwrap());
        let write = |name: &str, pem: &str| fs::write(certificates.file(name), pem).unwrap();
        let params = |name: &str| {
            let mut params = CertificateParams::new([host.to_owned()]).unwrap();
            params.distinguished_name.push(DnType::CommonName, name);
            (params, KeyPair::generate().unwrap())
        };
        let (mut authority, key) = params("lock-testkit");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        write("ca.crt", &authority.self_signed(&key).unwrap().pem());
        write("ca.key", &key.serialize_pem());
        let issuer = Issuer::new(authority, key);
        for name in ["server", "client"] {
            let (params, key) = params(name);
            let (certificate, key) =
                (params.signed_by(&key, &issuer).unwrap().pem(), key.serialize_pem());
            write(&format!("{name}.crt"), &certificate);
            write(&format!("{name}.key"), &key);
            write(&format!("{name}.pem"), &(key + &certificate));
        }
        certificates
    }

    /// As [`Self::generate`], but the server's certificate is the authority's own.
    pub fn generate_self_signed() -> Self {
        let certificates = Self::generate();
        for (from, to) in [("ca.crt", "server.crt"), ("ca.key", "server.key")] {
            fs::copy(certificates.file(from), certificates.file(to)).unwrap();
        }
        certificates
    }

    /// As [`Self::generate`], but the server's certificate is X.509 version 1, as PostgreSQL's manual
    /// has `openssl` before 3.2 make it.
    pub fn generate_version_1() -> Self {
        let certificates = Self::generate();
        for arguments in [
            "req -new -key server.key -subj /CN=127.0.0.1 -out server.csr",
            "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out server.crt",
        ] {
            output_of(
                Command::new("openssl").args(arguments.split(' ')).current_dir(&certificates.0),
            );
        }
        certificates
    }

    /// The path of one of the files.
    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn path(&self, name: &str) -> String {
        self.file(name).display().to_string()
    }
}
