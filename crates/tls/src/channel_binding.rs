//! Binds a login to the TLS connection that carries it.

use rustls::pki_types::CertificateDer;
use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_parser::oid_registry::{self as oid, Oid};

// The signature algorithms that call for each hash. RFC 5929 replaces SHA-1 with SHA-256.
const SHA_256: [Oid<'static>; 3] = [
    oid::OID_PKCS1_SHA1WITHRSA,
    oid::OID_PKCS1_SHA256WITHRSA,
    oid::OID_SIG_ECDSA_WITH_SHA256,
];
const SHA_384: [Oid<'static>; 2] = [oid::OID_PKCS1_SHA384WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA384];
const SHA_512: [Oid<'static>; 2] = [oid::OID_PKCS1_SHA512WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA512];

/// The hash that binds SCRAM authentication to a server's certificate (RFC 5929).
pub fn end_point_hash(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let algorithm = parsed.signature_algorithm.algorithm;
    if SHA_256.contains(&algorithm) {
        Some(Sha256::digest(certificate).to_vec())
    } else if SHA_384.contains(&algorithm) {
        Some(Sha384::digest(certificate).to_vec())
    } else if SHA_512.contains(&algorithm) {
        Some(Sha512::digest(certificate).to_vec())
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::certificate;

    #[test]
    fn the_hash_is_the_one_that_the_certificate_was_signed_with() {
        let with_sha_256 = certificate("names");
        assert_eq!(
            end_point_hash(&with_sha_256),
            Some(Sha256::digest(&with_sha_256).to_vec())
        );
        let with_sha_512 = certificate("under-p521");
        assert_eq!(
            end_point_hash(&with_sha_512),
            Some(Sha512::digest(&with_sha_512).to_vec())
        );
    }
}
