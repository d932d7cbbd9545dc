//! TLS client settings, shared by the connections to Postgres and RabbitMQ.

mod provider;
pub mod url_parts;
mod verifier;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use postrider_event::{Fault, Result};
use rustls::{
    AlertDescription, CertificateError, ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::io::{AsyncRead, AsyncWrite};

/// Whom a server's certificate must come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Roots {
    /// The operating system's certificate authorities.
    System,
    /// The certificates in this PEM file, and no others.
    File(PathBuf),
}

/// What to check of a server, and how to identify to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsSettings {
    /// None accepts any certificate.
    pub roots: Option<Roots>,
    /// Whether the certificate must name the host.
    pub verify_name: bool,
    /// PEM files with the client's certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl TlsSettings {
    /// Reads the files. Each connection does this anew, so rotated certificates need no restart.
    pub fn client_config(&self) -> Result<ClientConfig> {
        let provider = crypto_provider();
        let roots = match &self.roots {
            None => None,
            Some(Roots::System) => Some(rustls_native_certs::load_native_certs().certs),
            Some(Roots::File(path)) => Some(certificates(path)?),
        };
        let verifier = verifier::Verifier::new(
            roots,
            self.verify_name,
            provider.signature_verification_algorithms,
        );
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| Fault::transient(error.to_string()))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let Some((chain, key_path)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let key =
            PrivateKeyDer::from_pem_file(key_path).map_err(|error| unreadable(key_path, error))?;
        let key = provider
            .key_provider
            .load_private_key(key)
            .map_err(|error| unreadable(key_path, error))?;
        // `with_client_auth_cert` would refuse the version 1 certificates that servers accept.
        let identity = SingleCertAndKey::from(CertifiedKey::new(certificates(chain)?, key));
        Ok(builder.with_client_cert_resolver(Arc::new(identity)))
    }
}

/// The cryptography of every connection.
pub fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(provider::provider())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|e| unreadable(path, e))?;
    if found.is_empty() {
        Err(unreadable(path, "it holds no certificate"))
    } else {
        Ok(found)
    }
}

fn unreadable(path: &Path, error: impl std::fmt::Display) -> Fault {
    Fault::setup(
        format!("can't use {}: {error}", path.display()),
        "Name a readable, unencrypted PEM file in the URL.",
    )
}

/// Whether a connection failed in TLS itself, as over a certificate, rather than on the network.
pub fn is_refusal(error: &std::io::Error) -> bool {
    error
        .get_ref()
        .is_some_and(|inner| inner.is::<rustls::Error>())
}

/// Whether TLS failed in a way that may be a limit of this library, such as an algorithm that it lacks.
///
/// That is every failure but the plain verdicts on a certificate, which OpenSSL would reach too.
pub fn may_be_our_limit(error: &std::io::Error) -> bool {
    match error
        .get_ref()
        .and_then(|inner| inner.downcast_ref::<rustls::Error>())
    {
        None => false,
        Some(rustls::Error::InvalidCertificate(verdict)) => !matches!(
            verdict,
            CertificateError::UnknownIssuer
                | CertificateError::NotValidForName
                | CertificateError::Expired
                | CertificateError::ExpiredContext { .. }
        ),
        Some(rustls::Error::AlertReceived(alert)) => !matches!(
            alert,
            AlertDescription::UnknownCA
                | AlertDescription::CertificateExpired
                | AlertDescription::CertificateRevoked
        ),
        Some(_) => true,
    }
}

/// What a server must use, for the fix of a failure that [may be our limit](may_be_our_limit).
pub const SUPPORTED: &str = "Postrider needs TLS 1.2 or 1.3, a valid chain whose keys are RSA (not RSA-PSS), \
    Ed25519, P-256, P-384 or P-521, and a key exchange on X25519 or one of those curves.";

/// The hash that binds SCRAM authentication to a server's certificate (RFC 5929).
pub fn end_point_hash(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    use sha2::{Digest, Sha256, Sha384, Sha512};
    use x509_parser::oid_registry as oid;

    let algorithm = x509_parser::parse_x509_certificate(certificate)
        .ok()?
        .1
        .signature_algorithm
        .algorithm;
    let is = |candidates: &[oid::Oid<'_>]| candidates.contains(&algorithm);
    if is(&[
        oid::OID_PKCS1_SHA1WITHRSA,
        oid::OID_PKCS1_SHA256WITHRSA,
        oid::OID_SIG_ECDSA_WITH_SHA256,
    ]) {
        Some(Sha256::digest(certificate).to_vec())
    } else if is(&[oid::OID_PKCS1_SHA384WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA384]) {
        Some(Sha384::digest(certificate).to_vec())
    } else if is(&[oid::OID_PKCS1_SHA512WITHRSA, oid::OID_SIG_ECDSA_WITH_SHA512]) {
        Some(Sha512::digest(certificate).to_vec())
    } else {
        None
    }
}

/// A host name or address, as TLS takes it.
pub fn server_name(host: &str) -> Result<rustls::pki_types::ServerName<'static>> {
    let invalid = |_| Fault::setup(format!("{host:?} is not a host name"), "Correct the URL.");
    host.to_owned().try_into().map_err(invalid)
}

/// What a [`Socket`] can do.
pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

/// A byte stream to a server, with or without TLS.
pub type Socket = Box<dyn Duplex>;
