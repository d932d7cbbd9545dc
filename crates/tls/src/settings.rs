//! From a URL's TLS settings and their files to a client config.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use postrider_event::{Fault, FaultKind, Result};
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

use crate::{
    provider::crypto_provider,
    verifier::{NameCheck, Verifier},
};

/// Whom a server's certificate must come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Roots {
    /// The operating system's certificate authorities.
    System,
    /// The certificates in this PEM file, and no others.
    File(PathBuf),
    /// The same, less the certificates that have been revoked.
    Revocable {
        /// The PEM file of roots.
        file: PathBuf,
        /// PEM files of revocation lists.
        lists: Vec<PathBuf>,
    },
}

/// What to check of a server, and how to identify to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsSettings {
    /// Without roots, any certificate is accepted.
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
            Some(Roots::File(file) | Roots::Revocable { file, .. }) => {
                Some(read_certificates(file)?)
            }
        };
        let mut revocation_lists = Vec::new();
        if let Some(Roots::Revocable { lists, .. }) = &self.roots {
            for path in lists {
                revocation_lists.extend(read_all(path, "revocation list")?);
            }
        }
        let name_check = if self.verify_name {
            NameCheck::Required
        } else {
            NameCheck::Skipped
        };
        let verifier = Verifier::new(
            roots,
            name_check,
            provider.signature_verification_algorithms,
        )
        .with_revocation_lists(revocation_lists);
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| Fault::new(FaultKind::Unknown, error.to_string()))?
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
        let identity = SingleCertAndKey::from(CertifiedKey::new(read_certificates(chain)?, key));
        Ok(builder.with_client_cert_resolver(Arc::new(identity)))
    }
}

/// A host name or address, as TLS takes it.
pub fn server_name(host: &str) -> Result<ServerName<'static>> {
    ServerName::try_from(host.to_owned()).map_err(|_| {
        Fault::new(FaultKind::Config, format!("{host:?} is not a host name"))
            .with_fix("Correct the URL.")
    })
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    read_all(path, "certificate")
}

/// Fails unless the PEM file has at least one item of this `kind`.
fn read_all<T: PemObject>(path: &Path, kind: &str) -> Result<Vec<T>> {
    let items: Vec<T> = T::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| unreadable(path, error))?;
    if items.is_empty() {
        return Err(unreadable(path, format_args!("it holds no {kind}")));
    }
    Ok(items)
}

fn unreadable(path: &Path, error: impl std::fmt::Display) -> Fault {
    Fault::new(
        FaultKind::Tls,
        format!("can't use {}: {error}", path.display()),
    )
    .with_fix("Name a readable, unencrypted PEM file in the URL.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures;

    fn config_with_roots(file: &str) -> Result<ClientConfig> {
        let settings = TlsSettings {
            roots: Some(Roots::File(fixtures::path(file))),
            verify_name: true,
            identity: None,
        };
        settings.client_config()
    }

    #[test]
    fn a_root_file_that_is_missing_or_holds_no_certificate_is_named() {
        assert!(config_with_roots("root.pem").is_ok());
        for file in ["missing.pem", "generate.sh"] {
            let fault = config_with_roots(file).unwrap_err();
            assert_eq!(fault.kind, FaultKind::Tls);
            assert!(fault.what.contains(file), "{fault}");
        }
    }
}
