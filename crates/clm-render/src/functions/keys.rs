//! Keys, certificates and the documents of an OIDC issuer.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use gotemplate::Value;
use pkcs1::der::asn1::{AnyRef, BitStringRef};
use pkcs1::der::{self, Decode, Encode};
use pkcs1::{ObjectIdentifier, RsaPrivateKey, RsaPublicKey};
use sha2::{Digest, Sha256};
use x509_cert::spki::{AlgorithmIdentifierRef, SubjectPublicKeyInfoRef};

use super::{Function, Outcome, one_text};
use crate::records::json_string;

const RSA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.1");

pub fn find(name: &str) -> Option<Function> {
    Some(match name {
        "publicKey" => public_key,
        "certificateExpiry" => certificate_expiry,
        "generateJWKSDocument" => key_set,
        "generateOIDCDiscoveryDocument" => discovery_document,
        _ => return None,
    })
}

fn first_block(args: &[Value]) -> Result<Vec<u8>, String> {
    pem::parse(one_text(args)?).map(pem::Pem::into_contents).map_err(|_| "expected PEM text".to_owned())
}

fn public_key(args: &[Value]) -> Outcome {
    let derive = |private: &[u8]| -> der::Result<Vec<u8>> {
        let public = RsaPrivateKey::from_der(private)?.public_key().to_der()?;
        let algorithm = AlgorithmIdentifierRef { oid: RSA, parameters: Some(AnyRef::NULL) };
        SubjectPublicKeyInfoRef { algorithm, subject_public_key: BitStringRef::from_bytes(&public)? }.to_der()
    };
    let public = derive(&first_block(args)?).map_err(|_| "expected an RSA private key in PKCS#1 form")?;
    let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    Ok(pem::encode_config(&pem::Pem::new("PUBLIC KEY", public), style).into())
}

fn certificate_expiry(args: &[Value]) -> Outcome {
    let certificate = x509_cert::Certificate::from_der(&first_block(args)?).map_err(|_| "expected a certificate")?;
    Ok(certificate.tbs_certificate.validity.not_after.to_date_time().to_string().into())
}

fn key_set(args: &[Value]) -> Outcome {
    let der = first_block(args)?;
    let info = SubjectPublicKeyInfoRef::from_der(&der).ok().filter(|info| info.algorithm.oid == RSA);
    let key = info
        .and_then(|info| RsaPublicKey::from_der(info.subject_public_key.raw_bytes()).ok())
        .ok_or("expected an RSA public key")?;
    let encode = |bytes: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(bytes);
    let exponent = encode(key.public_exponent.as_bytes());
    let modulus = encode(key.modulus.as_bytes());
    let keys = [encode(&Sha256::digest(&der)), String::new()].map(|id| {
        let fields =
            [("alg", "RS256"), ("e", &exponent), ("kid", &id), ("kty", "RSA"), ("n", &modulus), ("use", "sig")];
        format!(
            "        {{\n{}\n        }}",
            fields.map(|(name, value)| format!("            \"{name}\": \"{value}\"")).join(",\n")
        )
    });
    Ok(format!("{{\n    \"keys\": [\n{}\n    ]\n}}", keys.join(",\n")).into())
}

fn discovery_document(args: &[Value]) -> Outcome {
    let url = one_text(args)?;
    let list = |items: &[&str]| format!("[\n        \"{}\"\n    ]", items.join("\",\n        \""));
    let fields = [
        ("issuer", json_string(url)),
        ("authorization_endpoint", json_string("urn:kubernetes:programmatic_authorization")),
        ("jwks_uri", json_string(&format!("{url}/openid-configuration/keys.json"))),
        ("response_types_supported", list(&["id_token"])),
        ("subject_types_supported", list(&["public"])),
        ("id_token_signing_alg_values_supported", list(&["RS256"])),
        ("claims_supported", list(&["sub", "iss"])),
    ];
    Ok(format!("{{\n{}\n}}", fields.map(|(name, value)| format!("    \"{name}\": {value}")).join(",\n")).into())
}
