//! Decides whether a server is the one that was meant.

use std::fmt;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::der::Decode;
use x509_cert::ext::pkix::ExtendedKeyUsage;

use crate::Certificate;

/// Serving TLS, and anything.
const SERVER_PURPOSES: [&str; 2] = ["1.3.6.1.5.5.7.3.1", "2.5.29.37.0"];

enum Trust {
    Authorities { roots: RootCertStore, certificates: Vec<Certificate> },
    Pinned(Box<dyn Fn(&CertificateDer) -> bool + Send + Sync>),
}

pub struct Verifier {
    trust: Trust,
    algorithms: WebPkiSupportedAlgorithms,
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Verifier")
    }
}

impl Verifier {
    fn new(trust: Trust) -> Self {
        Self { trust, algorithms: aws_lc_rs::default_provider().signature_verification_algorithms }
    }

    /// The server's certificate must be signed by one of these, or be one of them. Either way it must have the
    /// server's name, and be valid now.
    pub fn with_authorities(certificates: Vec<Certificate>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Self::new(Trust::Authorities { roots, certificates })
    }

    /// The server must have the key of a certificate that the caller knows. Its name does not matter.
    pub fn pinned(is_known: impl Fn(&CertificateDer) -> bool + Send + Sync + 'static) -> Self {
        Self::new(Trust::Pinned(Box::new(is_known)))
    }

    pub fn into_client_config(self) -> Result<ClientConfig, Error> {
        let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
        let builder = builder.with_safe_default_protocol_versions()?.dangerous();
        Ok(builder.with_custom_certificate_verifier(Arc::new(self)).with_no_client_auth())
    }
}

/// What is left to check of a certificate that needs no signature.
fn check_alone(certificate: &CertificateDer, now: UnixTime) -> Result<(), CertificateError> {
    let parsed = x509_cert::Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
    let fields = parsed.tbs_certificate;
    let purposes = fields.get::<ExtendedKeyUsage>().map_err(|_| CertificateError::BadEncoding)?;
    let may_serve =
        purposes.is_none_or(|(_, all)| all.0.iter().any(|id| SERVER_PURPOSES.contains(&id.to_string().as_str())));
    if now.as_secs() < fields.validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > fields.validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else if !may_serve {
        Err(CertificateError::InvalidPurpose)
    } else {
        Ok(())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match &self.trust {
            Trust::Pinned(is_known) if is_known(leaf) => {}
            Trust::Pinned(_) => return Err(CertificateError::UnknownIssuer.into()),
            Trust::Authorities { roots, certificates } => {
                let parsed = ParsedCertificate::try_from(leaf)?;
                if certificates.iter().any(|authority| authority == leaf) {
                    check_alone(leaf, now)?;
                } else {
                    verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, self.algorithms.all)?;
                }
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
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, IsCa, KeyPair, date_time_ymd};

    use super::*;

    /// As `openssl req -x509` makes one.
    fn self_signed(edit: fn(&mut CertificateParams)) -> Certificate {
        let mut params = CertificateParams::new(["api.example.org".to_owned()]).unwrap();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        edit(&mut params);
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().der().clone()
    }

    fn passes(leaf: &Certificate, authority: &Certificate, name: &str) -> bool {
        let verifier = Verifier::with_authorities(vec![authority.clone()]);
        verifier.verify_server_cert(leaf, &[], &name.try_into().unwrap(), &[], UnixTime::now()).is_ok()
    }

    #[test]
    fn a_certificate_that_is_its_own_authority_still_needs_its_name_its_time_and_its_purpose() {
        let good = self_signed(|_| {});
        assert!(passes(&good, &good, "api.example.org"));
        assert!(!passes(&good, &good, "other.example.org"));
        assert!(!passes(&self_signed(|_| {}), &good, "api.example.org"));
        let faults: [fn(&mut CertificateParams); 3] = [
            |it| it.not_after = date_time_ymd(2001, 1, 1),
            |it| it.not_before = date_time_ymd(3001, 1, 1),
            |it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth],
        ];
        for bad in faults.map(self_signed) {
            assert!(!passes(&bad, &bad, "api.example.org"));
        }
    }
}
