//! Adds the curve P-521, which ring lacks, for servers' keys and for key exchange.

use std::sync::{Arc, LazyLock};

use p521::{
    PublicKey,
    ecdh::EphemeralSecret,
    ecdsa::{Signature, VerifyingKey, signature::hazmat::PrehashVerifier},
    elliptic_curve::Generate,
};
use rustls::{
    Error, NamedGroup, PeerMisbehaved, SignatureScheme,
    crypto::{
        ActiveKeyExchange, CryptoProvider, SharedSecret, SupportedKxGroup,
        WebPkiSupportedAlgorithms,
    },
    pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id},
};
use sha2::{Digest, Sha256, Sha384, Sha512};

type Algorithm = &'static dyn SignatureVerificationAlgorithm;

/// The cryptography of every connection.
///
/// It is ring's, with P-521 last in each order of preference because that curve is the slowest.
pub fn crypto_provider() -> Arc<CryptoProvider> {
    static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> = LazyLock::new(signature_algorithms);
    let mut provider = ring_provider();
    provider.kx_groups.push(&P521Group);
    provider.signature_verification_algorithms = *ALGORITHMS;
    Arc::new(provider)
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but needs only a C compiler to build"
)]
fn ring_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// rustls wants these lists to live for ever, so this leaks them and is called once.
fn signature_algorithms() -> WebPkiSupportedAlgorithms {
    let ring = ring_provider().signature_verification_algorithms;
    let mut all = ring.all.to_vec();
    all.extend::<[Algorithm; 3]>([&Ecdsa::Sha256, &Ecdsa::Sha384, &Ecdsa::Sha512]);

    let mut mapping: Vec<(SignatureScheme, &[Algorithm])> = Vec::new();
    for &(scheme, algorithms) in ring.mapping {
        // In TLS 1.2 a scheme names only the hash, whatever the curve. TLS 1.3 uses a list's first entry.
        let mut algorithms = algorithms.to_vec();
        match scheme {
            SignatureScheme::ECDSA_NISTP256_SHA256 => algorithms.push(&Ecdsa::Sha256),
            SignatureScheme::ECDSA_NISTP384_SHA384 => algorithms.push(&Ecdsa::Sha384),
            _ => {}
        }
        mapping.push((scheme, algorithms.leak()));
    }
    mapping.push((SignatureScheme::ECDSA_NISTP521_SHA512, &[&Ecdsa::Sha512]));
    WebPkiSupportedAlgorithms {
        all: all.leak(),
        mapping: mapping.leak(),
    }
}

/// Signatures by a P-521 key over each of these hashes.
#[derive(Debug)]
enum Ecdsa {
    Sha256,
    Sha384,
    Sha512,
}

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let key = VerifyingKey::from_sec1_bytes(key).map_err(|_| InvalidSignature)?;
        let signature = Signature::from_der(signature).map_err(|_| InvalidSignature)?;
        let hash = match self {
            Self::Sha256 => Sha256::digest(message).to_vec(),
            Self::Sha384 => Sha384::digest(message).to_vec(),
            Self::Sha512 => Sha512::digest(message).to_vec(),
        };
        key.verify_prehash(&hash, &signature)
            .map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self {
            Self::Sha256 => alg_id::ECDSA_SHA256,
            Self::Sha384 => alg_id::ECDSA_SHA384,
            Self::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}

#[derive(Debug)]
struct P521Group;

impl SupportedKxGroup for P521Group {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let secret = EphemeralSecret::try_generate().map_err(|_| Error::FailedToGetRandomBytes)?;
        let public_key = secret.public_key().to_sec1_bytes();
        Ok(Box::new(KeyExchange { secret, public_key }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

struct KeyExchange {
    secret: EphemeralSecret,
    public_key: Box<[u8]>,
}

impl ActiveKeyExchange for KeyExchange {
    fn complete(self: Box<Self>, peer_key: &[u8]) -> Result<SharedSecret, Error> {
        // TLS allows only the uncompressed form of a point, which starts with this byte.
        const UNCOMPRESSED: u8 = 4;
        if peer_key.first() != Some(&UNCOMPRESSED) {
            return Err(PeerMisbehaved::InvalidKeyShare.into());
        }
        let peer_key =
            PublicKey::from_sec1_bytes(peer_key).map_err(|_| PeerMisbehaved::InvalidKeyShare)?;
        Ok(SharedSecret::from(
            &self.secret.diffie_hellman(&peer_key).raw_secret_bytes()[..],
        ))
    }

    fn pub_key(&self) -> &[u8] {
        &self.public_key
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}
