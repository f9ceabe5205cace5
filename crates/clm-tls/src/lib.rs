//! Certificates, for the clients and the server. It accepts what Go's programs do, such as kubectl, and rustls alone
//! does not: an authority that is the server's own certificate, and a client certificate of X.509 version 1.

mod verifier;

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

pub use verifier::Verifier;

pub type Certificate = CertificateDer<'static>;

/// At least one, from PEM.
pub fn certificates(pem: &[u8]) -> Result<Vec<Certificate>, String> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    found.filter(|all| !all.is_empty()).ok_or_else(|| "it holds no certificate in PEM".to_owned())
}

/// A chain and its key, both in PEM. That they belong together is for the caller to check, or for the other side.
pub fn identity(chain: &[u8], key: &[u8]) -> Result<CertifiedKey, String> {
    let chain = certificates(chain).map_err(|fault| format!("the certificate: {fault}"))?;
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "the key: it holds no unencrypted private key in PEM")?;
    let key = aws_lc_rs::sign::any_supported_type(&key).map_err(|error| format!("the key: {error}"))?;
    Ok(CertifiedKey::new(chain, key))
}
