//! A rustls client for each `sslmode`.

use std::sync::Arc;

use lock_core::{
    Error, ErrorKind, Result,
    driver::{Host, Tls},
};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature,
        verify_tls13_signature,
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use tokio::net::TcpStream;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::ssl_mode::SslMode;

type Connector = <MakeRustlsConnect as MakeTlsConnect<TcpStream>>::TlsConnect;

pub(super) fn connector(mode: SslMode, tls: &Tls, host: &Host) -> Result<Connector> {
    let pems = tls.load()?;
    let provider = CryptoProvider::get_default().cloned();
    let provider = provider.unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()));
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(invalid)?;
    let mut roots = RootCertStore::empty();
    let named = pems.ca.as_deref().map(certificates).transpose()?;
    roots.add_parsable_certificates(match &named {
        Some(named) => named.clone(),
        None if mode >= SslMode::VerifyCa => rustls_native_certs::load_native_certs().certs,
        None => Vec::new(),
    });
    let algorithms = builder.crypto_provider().signature_verification_algorithms;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(Verifier {
        mode,
        roots,
        named: named.unwrap_or_default(),
        algorithms,
    }));
    let config = match &pems.identity {
        Some((cert, key)) => {
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(invalid)?;
            builder.with_client_auth_cert(certificates(cert)?, key).map_err(invalid)?
        }
        None => builder.with_no_client_auth(),
    };
    MakeTlsConnect::<TcpStream>::make_tls_connect(
        &mut MakeRustlsConnect::new(config),
        tls.name_of(host),
    )
    .map_err(invalid)
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().map_err(invalid)
}

fn invalid(error: impl std::error::Error) -> Error {
    Error::from_cause(ErrorKind::InvalidInput, error)
}

/// Checks as much of the server's certificate as the mode asks for.
#[derive(Debug)]
struct Verifier {
    mode: SslMode,
    roots: RootCertStore,
    /// The certificates in the authority's file.
    named: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.mode >= SslMode::VerifyCa {
            let parsed = ParsedCertificate::try_from(certificate)?;
            let verified = verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            );
            match verified {
                // PostgreSQL's manual makes a self-signed certificate that is its own authority. webpki
                // checks its dates, and then refuses it for being one, which psql does not.
                Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                    if self.named.iter().any(|named| named == certificate) => {}
                verified => verified?,
            }
            if self.mode == SslMode::VerifyFull {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
