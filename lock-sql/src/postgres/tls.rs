//! A rustls client for each `sslmode`.

use std::sync::Arc;

use lock_core::{Error, ErrorKind, Result, driver::Host};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    SupportedProtocolVersion,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature,
        verify_tls13_signature, verify_tls13_signature_with_raw_key,
    },
    pki_types::{
        CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
        pem::PemObject,
    },
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
    version,
};
use tokio::net::TcpStream;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres_rustls::MakeRustlsConnect;
use webpki::RawPublicKeyEntity;
use x509_cert::der::{Decode, Encode};

use super::config::Config;
use crate::{keys::Values, ssl_mode::SslMode};

type Connector = <MakeRustlsConnect as MakeTlsConnect<TcpStream>>::TlsConnect;

pub(super) fn connector(settings: &Config, host: &Host) -> Result<Connector> {
    let (mode, tls) = (settings.ssl_mode, &settings.tls);
    let pems = tls.load()?;
    let provider = CryptoProvider::get_default().cloned();
    let provider = provider.unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()));
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions(&settings.values))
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
    let mut config = match &pems.identity {
        Some((cert, key)) => {
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(invalid)?;
            // `with_client_auth_cert` would parse the certificate, and so refuse one of version 1.
            let key =
                builder.crypto_provider().key_provider.load_private_key(key).map_err(invalid)?;
            let identity = SingleCertAndKey::from(CertifiedKey::new(certificates(cert)?, key));
            builder.with_client_cert_resolver(Arc::new(identity))
        }
        None => builder.with_no_client_auth(),
    };
    config.enable_sni = settings.values.get("sslsni") != Some("0");
    MakeTlsConnect::<TcpStream>::make_tls_connect(
        &mut MakeRustlsConnect::new(config),
        tls.name_of(host),
    )
    .map_err(invalid)
}

fn versions(values: &Values) -> Vec<&'static SupportedProtocolVersion> {
    let bound = |key| values.get(key).map(str::to_ascii_lowercase);
    let (least, most) = (bound("ssl_min_protocol_version"), bound("ssl_max_protocol_version"));
    let is_within = |name: &str| {
        least.as_deref().is_none_or(|least| least <= name)
            && most.as_deref().is_none_or(|most| name <= most)
    };
    let known = [("tlsv1.2", &version::TLS12), ("tlsv1.3", &version::TLS13)];
    known.into_iter().filter_map(|(name, version)| is_within(name).then_some(version)).collect()
}

/// webpki reads only certificates of version 3, and `openssl x509 -req` makes version 1.
fn public_key(
    certificate: &CertificateDer<'_>,
) -> Result<SubjectPublicKeyInfoDer<'static>, rustls::Error> {
    let parsed = x509_cert::Certificate::from_der(certificate);
    let key = parsed.and_then(|parsed| parsed.tbs_certificate.subject_public_key_info.to_der());
    Ok(key.map_err(|_| CertificateError::BadEncoding)?.into())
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
        if ParsedCertificate::try_from(certificate).is_ok() {
            return verify_tls12_signature(message, certificate, signature, &self.algorithms);
        }
        let key = public_key(certificate)?;
        let key = RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        let schemes =
            self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signature.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| *algorithms);
        match algorithms
            .any(|one| key.verify_signature(*one, message, signature.signature()).is_ok())
        {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if ParsedCertificate::try_from(certificate).is_ok() {
            return verify_tls13_signature(message, certificate, signature, &self.algorithms);
        }
        let key = public_key(certificate)?;
        verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
