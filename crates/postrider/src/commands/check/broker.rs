//! The checks of RabbitMQ. None of them declares or publishes anything.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use postrider_delivery::{Broker, Node};
use postrider_event::{Fault, Result};

use super::Findings;
use crate::config::Config;

pub(super) async fn check(config: &Config, findings: &mut Findings) -> Result<()> {
    config.require_broker()?;
    let settings = &config.delivery;
    settings.try_login().await?;
    findings.ok("rabbitmq", "the broker accepts the login");
    if !settings.uses_amqp {
        return Ok(());
    }
    let broker = Broker::connect(&settings.nodes).await?;
    // The default exchange has every queue bound to it.
    for (exchange, kind) in settings
        .exchanges
        .iter()
        .filter(|(exchange, _)| !exchange.is_empty())
    {
        let exists = broker.has_exchange(exchange).await?;
        let will_be_bound = settings
            .queues
            .iter()
            .flat_map(|queue| &queue.bindings)
            .any(|binding| binding.exchange == *exchange);
        let fix = format!(
            "Start its consumers first, or add: [[queue]] name = \"...\", bindings = [{{ exchange = {exchange:?}, routing_key = \"#\" }}]"
        );
        if !exists && kind.is_none() {
            let fault = Fault::setup(
                format!("exchange {exchange:?} does not exist"),
                "Create it, or remove `declare = false` from its route.",
            );
            findings.fail("exchanges", fault);
            continue;
        }
        let bound = match (will_be_bound, exists) {
            (true, _) | (_, false) => Ok(will_be_bound),
            (false, true) => has_bindings(
                config.management_url.as_deref(),
                &settings.nodes[0],
                exchange,
            ),
        };
        match bound {
            Ok(true) => findings.ok("exchanges", format!("{exchange:?} has a binding")),
            Ok(false) => findings.warn("exchanges", format!("nothing is bound to {exchange:?}, so its events would be unroutable"), fix),
            Err(why) => findings.warn(
                "exchanges",
                format!("no [[queue]] is bound to {exchange:?}, and other bindings can't be seen: {why}"),
                format!("Set `management_url` under [rabbitmq], or look with `rabbitmqctl list_bindings`. If nothing is bound: {fix}"),
            ),
        }
    }
    broker.close().await;
    Ok(())
}

/// AMQP can't list bindings, so this asks the management plugin, with the same login.
fn has_bindings(management_url: Option<&str>, node: &Node, exchange: &str) -> Result<bool, String> {
    let base = management_url
        .ok_or("AMQP does not list them")?
        .trim_end_matches('/');
    let [vhost, exchange] =
        [node.vhost(), exchange].map(|name| utf8_percent_encode(name, NON_ALPHANUMERIC));
    let (user, password) = node.credentials();
    let request = crate::http_client::agent(Duration::from_secs(5))
        .get(format!(
            "{base}/api/exchanges/{vhost}/{exchange}/bindings/source"
        ))
        .header(
            "authorization",
            format!(
                "Basic {}",
                BASE64_STANDARD.encode(format!("{user}:{password}"))
            ),
        );
    let body = request
        .call()
        .and_then(|mut response| response.body_mut().read_to_string());
    let body = body.map_err(|error| match error {
        ureq::Error::BadUri(_) | ureq::Error::Http(_) => "`management_url` is not a URL".into(),
        other => format!("the management API failed: {other}"),
    })?;
    let bindings: Vec<serde::de::IgnoredAny> =
        serde_json::from_str(&body).map_err(|_| "the management API gave no list")?;
    Ok(!bindings.is_empty())
}
