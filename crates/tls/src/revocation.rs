//! Applies certificate revocation lists as libpq does: once there is one, every issuer needs one.

use rustls::{CertificateError, pki_types::CertificateRevocationListDer};
use x509_parser::prelude::{CertificateRevocationList, FromDer, X509Certificate};

use crate::chain::Issuers;

/// Fails unless a current list from each issuer in the leaf's chain leaves the certificate under it out.
pub(crate) fn check(
    leaf: &X509Certificate<'_>,
    issuers: &Issuers<'_>,
    lists: &[CertificateRevocationListDer<'_>],
) -> Result<(), CertificateError> {
    if lists.is_empty() {
        return Ok(());
    }
    let parse = |der| Some(CertificateRevocationList::from_der(der).ok()?.1);
    let lists: Vec<_> = lists.iter().filter_map(|der| parse(der)).collect();
    let chain = issuers
        .above(leaf)
        .ok_or(CertificateError::UnknownRevocationStatus)?;
    let mut serial = &leaf.serial;
    for issuer in chain {
        let is_issuers = |list: &&CertificateRevocationList<'_>| {
            list.issuer() == issuer.subject()
                && issuers.has_signed(
                    issuer,
                    list.tbs_cert_list.as_ref(),
                    &list.signature_value.data,
                )
        };
        let own: Vec<_> = lists.iter().filter(is_issuers).collect();
        let mut revoked = own.iter().flat_map(|list| list.iter_revoked_certificates());
        if revoked.any(|entry| entry.serial() == serial) {
            return Err(CertificateError::Revoked);
        }
        if own.is_empty() {
            return Err(CertificateError::UnknownRevocationStatus);
        }
        let now = issuers.now.as_secs() as i64;
        if own
            .iter()
            .all(|list| list.next_update().is_some_and(|due| due.timestamp() < now))
        {
            return Err(CertificateError::ExpiredRevocationList);
        }
        serial = &issuer.serial;
    }
    Ok(())
}
