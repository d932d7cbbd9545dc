//! The HTTP client that traces are sent with.

use std::time::Duration;

use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, TlsConfig};

/// The paths of PEM files.
pub(crate) struct TlsFiles {
    /// The certificate authorities to trust in place of the system's.
    pub authorities: Option<String>,
    pub certificate: Option<String>,
    /// Without it, the key is in the certificate's file.
    pub key: Option<String>,
}

/// Fails with the reason why one of the files can't be used.
pub(crate) fn agent(timeout: Duration, files: &TlsFiles) -> Result<ureq::Agent, String> {
    let roots = match &files.authorities {
        Some(path) => certificates(path)?,
        None => system_roots(),
    };
    let identity = match &files.certificate {
        Some(path) => {
            let key = private_key(files.key.as_ref().unwrap_or(path))?;
            Some(ClientCert::new_with_certs(&certificates(path)?, key))
        }
        None => None,
    };
    let tls = TlsConfig::builder()
        .root_certs(roots.into())
        .client_cert(identity)
        .unversioned_rustls_crypto_provider(postrider_tls::crypto_provider())
        .build();
    let config = ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_global(Some(timeout));
    Ok(config.build().into())
}

fn system_roots() -> Vec<Certificate<'static>> {
    let roots = rustls_native_certs::load_native_certs().certs;
    let owned = roots
        .iter()
        .map(|root| Certificate::from_der(root).to_owned());
    owned.collect()
}

fn read(path: &str) -> Result<Vec<u8>, String> {
    std::fs::read(path).map_err(|error| format!("can't read {path}: {error}"))
}

fn certificates(path: &str) -> Result<Vec<Certificate<'static>>, String> {
    let mut certificates = Vec::new();
    for item in ureq::tls::parse_pem(&read(path)?) {
        if let Ok(PemItem::Certificate(certificate)) = item {
            certificates.push(certificate);
        }
    }
    if certificates.is_empty() {
        return Err(format!("{path} holds no certificate"));
    }
    Ok(certificates)
}

fn private_key(path: &str) -> Result<PrivateKey<'static>, String> {
    PrivateKey::from_pem(&read(path)?).map_err(|_| format!("{path} holds no unencrypted key"))
}
