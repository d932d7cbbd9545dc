//! RabbitMQ's management API.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use postrider_delivery::Node;
use serde::de::IgnoredAny;

use crate::http_client;

const TIMEOUT: Duration = Duration::from_secs(5);

/// How many bindings an exchange has, or why that can't be told. It asks with the node's login.
pub(crate) fn count_bindings(
    management_url: &str,
    node: &Node,
    exchange: &str,
) -> Result<usize, String> {
    let base = management_url.trim_end_matches('/');
    let vhost = utf8_percent_encode(node.vhost(), NON_ALPHANUMERIC);
    let exchange = utf8_percent_encode(exchange, NON_ALPHANUMERIC);
    let url = format!("{base}/api/exchanges/{vhost}/{exchange}/bindings/source");
    let (user, password) = node.credentials();
    let login = BASE64_STANDARD.encode(format!("{user}:{password}"));
    let request = http_client::agent(TIMEOUT)
        .get(url)
        .header("authorization", format!("Basic {login}"));
    let body = request
        .call()
        .and_then(|mut response| response.body_mut().read_to_string());
    let body = body.map_err(|error| match error {
        // These errors would quote the URL, which may hold a password.
        ureq::Error::BadUri(_) | ureq::Error::Http(_) => "`management_url` is not a URL".into(),
        other => format!("the management API failed: {other}"),
    })?;
    let bindings: Vec<IgnoredAny> =
        serde_json::from_str(&body).map_err(|_| "the management API gave no list")?;
    Ok(bindings.len())
}
