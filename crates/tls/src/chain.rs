//! Follows signatures from a server's certificate to a root, for what rustls will not judge.

use rustls::{crypto::WebPkiSupportedAlgorithms, pki_types::UnixTime};
use x509_parser::{
    extensions::ParsedExtension,
    prelude::{X509Certificate, X509Version},
};

/// How many of the certificates that a server sends are looked at. Each costs several signature checks.
const MOST_INTERMEDIATES: usize = 8;

/// The certificates that a chain can be made of.
pub(crate) struct Issuers<'a> {
    pub roots: Vec<X509Certificate<'a>>,
    pub intermediates: Vec<X509Certificate<'a>>,
    pub algorithms: WebPkiSupportedAlgorithms,
    pub now: UnixTime,
}

impl<'a> Issuers<'a> {
    /// The leaf's issuer, that one's issuer and so on, up to and including a root. All are valid now.
    pub(crate) fn above(&self, leaf: &X509Certificate<'_>) -> Option<Vec<&X509Certificate<'a>>> {
        let mut chain: Vec<&X509Certificate<'a>> = Vec::new();
        while chain.len() <= MOST_INTERMEDIATES {
            let is_next = |issuer: &&X509Certificate<'_>| match chain.last() {
                Some(subject) => self.has_issued(issuer, subject),
                None => self.has_issued(issuer, leaf),
            };
            if let Some(root) = self.roots.iter().find(is_next) {
                chain.push(root);
                return Some(chain);
            }
            let next = self
                .intermediates
                .iter()
                .take(MOST_INTERMEDIATES)
                .find(is_next)?;
            chain.push(next);
        }
        None
    }

    /// Whether there is a chain in which every certificate may play its part. One with a condition that
    /// is not checked here, such as a name constraint, may not.
    pub(crate) fn vouch_for(&self, leaf: &X509Certificate<'_>) -> bool {
        let Some(chain) = self.above(leaf) else {
            return false;
        };
        let may_issue = |(below, issuer): (usize, &&X509Certificate<'_>)| {
            let is_root = below + 1 == chain.len();
            let is_old_root = is_root && issuer.version() == X509Version::V1;
            (issuer.is_ca() || is_old_root) && allows(issuer, Part::Issuer { below })
        };
        allows(leaf, Part::Server) && chain.iter().enumerate().all(may_issue)
    }

    fn has_issued(&self, issuer: &X509Certificate<'_>, subject: &X509Certificate<'_>) -> bool {
        // Old tools that make version 1 certificates may also sign with a hash that rustls has dropped.
        let is_signed_the_old_way = || {
            subject.version() == X509Version::V1
                && subject.verify_signature(Some(issuer.public_key())).is_ok()
        };
        let signed_part = subject.tbs_certificate.as_ref();
        issuer.subject() == subject.issuer()
            && is_valid_at(issuer, self.now)
            && (self.has_signed(issuer, signed_part, &subject.signature_value.data)
                || is_signed_the_old_way())
    }

    pub(crate) fn has_signed(
        &self,
        signer: &X509Certificate<'_>,
        message: &[u8],
        signature: &[u8],
    ) -> bool {
        let key = &signer.public_key().subject_public_key.data;
        let mut algorithms = self.algorithms.all.iter();
        algorithms.any(|algorithm| algorithm.verify_signature(key, message, signature).is_ok())
    }
}

/// What a certificate does in a chain.
#[derive(Clone, Copy)]
enum Part {
    Server,
    /// With this many intermediates under it.
    Issuer {
        below: usize,
    },
}

/// Whether each of the certificate's extensions permits this part.
fn allows(certificate: &X509Certificate<'_>, part: Part) -> bool {
    certificate
        .extensions()
        .iter()
        .all(|extension| match (extension.parsed_extension(), part) {
            (ParsedExtension::BasicConstraints(limits), Part::Issuer { below }) => limits
                .path_len_constraint
                .is_none_or(|most| below <= most as usize),
            (ParsedExtension::KeyUsage(usage), Part::Issuer { .. }) => usage.key_cert_sign(),
            (ParsedExtension::KeyUsage(usage), Part::Server) => {
                usage.digital_signature() || usage.key_encipherment() || usage.key_agreement()
            }
            (ParsedExtension::ExtendedKeyUsage(usage), _) => usage.server_auth,
            (ParsedExtension::NameConstraints(_), Part::Issuer { .. }) => false,
            (ParsedExtension::ParseError { .. }, _) => false,
            (
                ParsedExtension::BasicConstraints(_) | ParsedExtension::SubjectAlternativeName(_),
                _,
            ) => true,
            _ => !extension.critical,
        })
}

pub(crate) fn is_valid_at(certificate: &X509Certificate<'_>, now: UnixTime) -> bool {
    let validity = certificate.validity();
    let period = validity.not_before.timestamp()..=validity.not_after.timestamp();
    period.contains(&(now.as_secs() as i64))
}
