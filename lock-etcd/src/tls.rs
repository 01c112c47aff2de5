//! TLS on a gRPC channel.

use std::sync::Arc;

use etcd_client::{Certificate, Identity, TlsOptions};
use lock_core::{
    Error, ErrorKind, Result,
    driver::{Host, Tls},
};
use rustls::{
    DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tonic::transport::Endpoint;

pub(crate) fn secure(endpoint: Endpoint, tls: &Tls, host: &Host) -> Result<Endpoint> {
    let (pems, mut options) = (tls.load()?, TlsOptions::new().domain_name(tls.name_of(host)));
    if let Some((cert, key)) = pems.identity {
        options = options.identity(Identity::from_pem(cert, key));
    }
    let secured = match pems.ca {
        _ if tls.unverified => endpoint.tls_config_with_verifier(options, Arc::new(Anyone)),
        Some(ca) => endpoint.tls_config(options.ca_certificate(Certificate::from_pem(ca))),
        None => endpoint.tls_config(options.with_native_roots()),
    };
    secured.map_err(|error| Error::from_cause(ErrorKind::InvalidInput, error))
}

/// For `ssl_cert_reqs=none`. Where any certificate will do, its signature would prove nothing.
#[derive(Debug)]
struct Anyone;

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}
