//! Judges server certificates as libpq does.
//!
//! rustls applies the public web's rules, which refuse three things that the Postgres manual's own
//! recipes produce: a self-signed certificate used as its own root, a version 1 certificate, and a
//! host name given only as the common name.

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509Version};

use crate::provider;

#[derive(Debug)]
pub(crate) struct Verifier {
    roots: Option<(Vec<CertificateDer<'static>>, RootCertStore)>,
    verify_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub(crate) fn new(
        roots: Option<Vec<CertificateDer<'static>>>,
        verify_name: bool,
        algorithms: WebPkiSupportedAlgorithms,
    ) -> Self {
        let roots = roots.map(|certificates| {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(certificates.iter().cloned());
            (certificates, store)
        });
        Self {
            roots,
            verify_name,
            algorithms,
        }
    }
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    Ok(X509Certificate::from_der(der)
        .map_err(|_| CertificateError::BadEncoding)?
        .1)
}

/// Whether `root` itself signed `leaf`, and is entitled to without any condition.
fn issued(root: &X509Certificate<'_>, leaf: &X509Certificate<'_>) -> bool {
    (root.is_ca() || root.version() == X509Version::V1)
        && matches!(root.name_constraints(), Ok(None))
        && root.validity().is_valid()
        && root.subject() == leaf.issuer()
        && (leaf.verify_signature(Some(root.public_key())).is_ok()
            || provider::signed_with_p521(root, leaf))
}

/// Why no path to a root was found. If a root has the name of an issuer in the chain, OpenSSL may find a
/// path where we can't, so the issuer must not be called unknown.
fn no_path(
    roots: &[CertificateDer<'_>],
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
) -> Error {
    let chain: Vec<_> = intermediates
        .iter()
        .chain([leaf])
        .filter_map(|der| parse(der).ok())
        .collect();
    let mut roots = roots.iter().filter_map(|der| parse(der).ok());
    if roots.any(|root| {
        chain
            .iter()
            .any(|certificate| certificate.issuer() == root.subject())
    }) {
        Error::General(
            "the server's certificate names a trusted issuer, but can't be verified".into(),
        )
    } else {
        CertificateError::UnknownIssuer.into()
    }
}

/// The common name counts only where no alternative name is of the host's kind.
fn names_host(leaf: &X509Certificate<'_>, host: &ServerName<'_>) -> bool {
    let text = host.to_str();
    let matches = |pattern: &str| match (pattern.strip_prefix("*."), text.split_once('.')) {
        (Some(domain), Some((_, rest))) => domain.eq_ignore_ascii_case(rest),
        _ => pattern.eq_ignore_ascii_case(&text),
    };
    let alternatives = leaf.subject_alternative_name().ok().flatten();
    let mut has_name_of_kind = false;
    for name in alternatives
        .iter()
        .flat_map(|extension| &extension.value.general_names)
    {
        let (of_kind, found) = match (name, host) {
            (GeneralName::DNSName(name), _) => {
                (matches!(host, ServerName::DnsName(_)), matches(name))
            }
            (GeneralName::IPAddress(octets), ServerName::IpAddress(address)) => match address {
                rustls::pki_types::IpAddr::V4(address) => (true, address.as_ref() == *octets),
                rustls::pki_types::IpAddr::V6(address) => (true, address.as_ref() == *octets),
            },
            _ => (false, false),
        };
        if found {
            return true;
        }
        has_name_of_kind |= of_kind;
    }
    let common_name = leaf
        .subject()
        .iter_common_name()
        .next()
        .and_then(|name| name.as_str().ok());
    !has_name_of_kind && common_name.is_some_and(matches)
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
        let Some((roots, store)) = &self.roots else {
            return Ok(ServerCertVerified::assertion());
        };
        let leaf = parse(der)?;
        if !leaf.validity().is_valid() {
            return Err(CertificateError::Expired.into());
        }
        if leaf.subject() == leaf.issuer() && roots.contains(der) {
            // It is its own root.
        } else if leaf.version() == X509Version::V1 {
            if !roots
                .iter()
                .filter_map(|root| parse(root).ok())
                .any(|root| issued(&root, &leaf))
            {
                return Err(no_path(roots, der, intermediates));
            }
        } else {
            let parsed = ParsedCertificate::try_from(der)?;
            let algorithms = self.algorithms.all;
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &parsed,
                store,
                intermediates,
                now,
                algorithms,
            )
            .map_err(|error| match error {
                Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
                    no_path(roots, der, intermediates)
                }
                other => other,
            })?;
        }
        if self.verify_name && !names_host(&leaf, host) {
            return Err(CertificateError::NotValidForName.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let leaf = parse(der)?;
        let key = &leaf.public_key().subject_public_key.data;
        let for_scheme = self
            .algorithms
            .mapping
            .iter()
            .filter(|(scheme, _)| *scheme == signed.scheme);
        for_scheme
            .flat_map(|(_, algorithms)| *algorithms)
            .any(|algorithm| {
                algorithm
                    .verify_signature(key, message, signed.signature())
                    .is_ok()
            })
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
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
