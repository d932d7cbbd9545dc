//! Tells the failures of TLS apart from those of the network, and from each other.

use rustls::{AlertDescription, CertificateError};

/// Whether a connection failed in TLS itself, as over a certificate, rather than on the network.
pub fn is_refusal(error: &std::io::Error) -> bool {
    tls_error(error).is_some()
}

/// Whether TLS failed in a way that may be a limit of this library, such as an algorithm that it lacks.
///
/// That is every failure but the plain verdicts on a certificate, which OpenSSL would reach too.
pub fn may_be_our_limit(error: &std::io::Error) -> bool {
    match tls_error(error) {
        None => false,
        Some(rustls::Error::InvalidCertificate(verdict)) => !matches!(
            verdict,
            CertificateError::UnknownIssuer
                | CertificateError::NotValidForName
                | CertificateError::Revoked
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

fn tls_error(error: &std::io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}
