//! Judges server certificates as libpq does.
//!
//! rustls applies the public web's rules, which refuse four things that OpenSSL's and the Postgres
//! manual's recipes produce: a self-signed certificate used as its own root, a version 1 certificate,
//! a server's certificate that is marked as an authority's, and a host name given only as the common name.

#[cfg(test)]
mod tests;

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, CertificateRevocationListDer, IpAddr, ServerName, UnixTime},
    server::ParsedCertificate,
};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509Version};

use crate::{
    chain::{Issuers, is_valid_at},
    revocation,
};

/// Whether a certificate must name the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NameCheck {
    Required,
    Skipped,
}

#[derive(Debug)]
pub(crate) struct Verifier {
    /// Without roots, any certificate is accepted.
    roots: Option<TrustedRoots>,
    revocation_lists: Vec<CertificateRevocationListDer<'static>>,
    name_check: NameCheck,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
struct TrustedRoots {
    certificates: Vec<CertificateDer<'static>>,
    /// Those of the certificates that rustls can use.
    store: RootCertStore,
}

impl TrustedRoots {
    fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(certificates.iter().cloned());
        Self {
            certificates,
            store,
        }
    }

    fn parsed(&self) -> impl Iterator<Item = X509Certificate<'_>> {
        self.certificates.iter().filter_map(|der| parse(der).ok())
    }

    /// The error for a chain that leads to no root.
    ///
    /// If a root has the name of an issuer in the chain, OpenSSL may find a path where we can't. Such
    /// an issuer must not be called unknown, because `sslmode=prefer` would then go on without TLS.
    fn no_path(&self, leaf: &CertificateDer<'_>, intermediates: &[CertificateDer<'_>]) -> Error {
        let chain = intermediates.iter().chain([leaf]);
        let names_a_root = chain.filter_map(|der| parse(der).ok()).any(|certificate| {
            self.parsed()
                .any(|root| root.subject() == certificate.issuer())
        });
        if names_a_root {
            let what = "the server's certificate names a trusted issuer, but can't be verified";
            Error::General(what.into())
        } else {
            CertificateError::UnknownIssuer.into()
        }
    }
}

impl Verifier {
    pub(crate) fn new(
        roots: Option<Vec<CertificateDer<'static>>>,
        name_check: NameCheck,
        algorithms: WebPkiSupportedAlgorithms,
    ) -> Self {
        Self {
            roots: roots.map(TrustedRoots::new),
            revocation_lists: Vec::new(),
            name_check,
            algorithms,
        }
    }

    pub(crate) fn with_revocation_lists(
        self,
        revocation_lists: Vec<CertificateRevocationListDer<'static>>,
    ) -> Self {
        Self {
            revocation_lists,
            ..self
        }
    }

    /// Fails unless the server's certificate is one of the roots, or has a valid path to one.
    fn verify_chain(
        &self,
        roots: &TrustedRoots,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let leaf = parse(der)?;
        if !is_valid_at(&leaf, now) {
            return Err(CertificateError::Expired.into());
        }
        let issuers = Issuers {
            roots: roots.parsed().collect(),
            intermediates: intermediates
                .iter()
                .filter_map(|der| parse(der).ok())
                .collect(),
            algorithms: self.algorithms,
            now,
        };
        let is_its_own_root = leaf.subject() == leaf.issuer() && roots.certificates.contains(der);
        if is_its_own_root {
            // There is no path to check.
        } else if leaf.version() != X509Version::V1 && !leaf.is_ca() {
            self.verify_with_rustls(roots, der, intermediates, now)?;
        } else if !issuers.vouch_for(&leaf) {
            return Err(roots.no_path(der, intermediates));
        }
        Ok(revocation::check(&leaf, &issuers, &self.revocation_lists)?)
    }

    fn verify_with_rustls(
        &self,
        roots: &TrustedRoots,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let outcome = verify_server_cert_signed_by_trust_anchor(
            &ParsedCertificate::try_from(der)?,
            &roots.store,
            intermediates,
            now,
            self.algorithms.all,
        );
        match outcome {
            Err(Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
                Err(roots.no_path(der, intermediates))
            }
            other => other,
        }
    }
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    let (_, certificate) =
        X509Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
    Ok(certificate)
}

/// Whether the certificate is for this host.
///
/// The common name counts only if no alternative name is of the host's kind: DNS name or IP address.
fn names_host(leaf: &X509Certificate<'_>, host: &ServerName<'_>) -> bool {
    let text = host.to_str();
    let alternatives = match leaf.subject_alternative_name() {
        Ok(Some(extension)) => &extension.value.general_names[..],
        _ => &[],
    };
    let mut has_name_of_kind = false;
    for alternative in alternatives {
        let is_match = match (alternative, host) {
            (GeneralName::DNSName(pattern), _) => {
                has_name_of_kind |= matches!(host, ServerName::DnsName(_));
                matches_pattern(&text, pattern)
            }
            (GeneralName::IPAddress(named), ServerName::IpAddress(address)) => {
                has_name_of_kind = true;
                octets(address) == *named
            }
            _ => false,
        };
        if is_match {
            return true;
        }
    }
    !has_name_of_kind && common_name(leaf).is_some_and(|pattern| matches_pattern(&text, pattern))
}

/// A pattern's leading `*` stands for exactly one label.
fn matches_pattern(host: &str, pattern: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, hosts_domain))) => domain.eq_ignore_ascii_case(hosts_domain),
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

fn octets(address: &IpAddr) -> &[u8] {
    match address {
        IpAddr::V4(address) => address.as_ref(),
        IpAddr::V6(address) => address.as_ref(),
    }
}

fn common_name<'a>(certificate: &'a X509Certificate<'_>) -> Option<&'a str> {
    certificate
        .subject()
        .iter_common_name()
        .next()?
        .as_str()
        .ok()
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else {
            return Ok(ServerCertVerified::assertion());
        };
        self.verify_chain(roots, der, intermediates, now)?;
        if self.name_check == NameCheck::Required && !names_host(&parse(der)?, host) {
            return Err(CertificateError::NotValidForName.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    /// rustls' own function for this would refuse a version 1 certificate.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let leaf = parse(der)?;
        let key = &leaf.public_key().subject_public_key.data;
        let mut candidates = self
            .algorithms
            .mapping
            .iter()
            .filter(|(scheme, _)| *scheme == signed.scheme)
            .flat_map(|(_, algorithms)| *algorithms);
        let signature = signed.signature();
        if candidates.any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok()) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let leaf = parse(der)?;
        let key = leaf.public_key().raw.into();
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
