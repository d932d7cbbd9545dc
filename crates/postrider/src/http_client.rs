//! The HTTP client that traces are sent with.

use std::time::Duration;

/// An agent that trusts the system's certificate authorities.
pub(crate) fn agent(timeout: Duration) -> ureq::Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = roots
        .iter()
        .map(|root| ureq::tls::Certificate::from_der(root).to_owned());
    let provider = postrider_tls::crypto_provider();
    let tls = ureq::tls::TlsConfig::builder()
        .root_certs(roots.into())
        .unversioned_rustls_crypto_provider(provider)
        .build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_global(Some(timeout))
        .build()
        .into()
}
