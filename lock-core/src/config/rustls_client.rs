//! The rustls client of every driver whose crate accepts one. Those of ZooKeeper and MySQL take only
//! PEM files.

use std::sync::Arc;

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
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsConnector, client::TlsStream};
use webpki::RawPublicKeyEntity;
use x509_cert::der::{Decode, Encode};

use super::{host::Host, tls::Tls};
use crate::api::{Error, ErrorKind, Result};

impl Tls {
    /// Starts TLS on a new connection to `host`, and offers it the application `protocols`.
    pub async fn connect<S>(
        &self,
        host: &Host,
        stream: S,
        protocols: &[&str],
    ) -> Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let mut config = self.client_config(rustls::DEFAULT_VERSIONS)?;
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        let name = ServerName::try_from(self.name_of(host).to_owned()).map_err(invalid)?;
        let connected = TlsConnector::from(Arc::new(config)).connect(name, stream).await;
        connected.map_err(|error| Error::from_cause(ErrorKind::Unavailable, error))
    }

    /// The configuration for one new connection, with the files as they are now.
    pub fn client_config(
        &self,
        versions: &[&'static SupportedProtocolVersion],
    ) -> Result<ClientConfig> {
        let (pems, mut roots) = (self.load()?, RootCertStore::empty());
        let named = pems.ca.as_deref().map(certificates).transpose()?;
        roots.add_parsable_certificates(match &named {
            Some(named) => named.clone(),
            None if self.unverified => Vec::new(),
            None => rustls_native_certs::load_native_certs().certs,
        });
        let provider = CryptoProvider::get_default().cloned();
        let provider = provider.unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()));
        let algorithms = provider.signature_verification_algorithms;
        let verifier =
            Verifier { tls: self.clone(), roots, named: named.unwrap_or_default(), algorithms };
        let builder =
            ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(versions);
        let builder = builder
            .map_err(invalid)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let Some((cert, key)) = &pems.identity else { return Ok(builder.with_no_client_auth()) };
        // `with_client_auth_cert` would parse the certificate, and so refuse one of version 1.
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(invalid)?;
        let key = provider.key_provider.load_private_key(key).map_err(invalid)?;
        let identity = SingleCertAndKey::from(CertifiedKey::new(certificates(cert)?, key));
        Ok(builder.with_client_cert_resolver(Arc::new(identity)))
    }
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

/// Checks as much of the server's certificate as the settings ask for.
#[derive(Debug)]
struct Verifier {
    tls: Tls,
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
        if !self.tls.unverified {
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
            if !self.tls.any_name {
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
