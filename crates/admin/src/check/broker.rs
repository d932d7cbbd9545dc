//! The checks of RabbitMQ. None of them declares or publishes anything.

use postrider_delivery::{Broker, Settings};
use postrider_event::{Fault, Result};

use super::findings::Findings;

const CHECK: &str = "exchanges";

/// Checks the login and the routes' exchanges. It fails where it can't go on checking.
///
/// AMQP can't list bindings, so `count_bindings` says how many an exchange has, or why it can't.
pub async fn rabbitmq(
    settings: &Settings,
    count_bindings: impl Fn(&str) -> Result<usize, String>,
    findings: &mut Findings,
) -> Result<()> {
    settings.try_login().await?;
    findings.ok("rabbitmq", "the broker accepts the login");
    if !settings.uses_amqp {
        return Ok(());
    }
    let broker = Broker::connect(&settings.nodes).await?;
    for (exchange, declared_as) in &settings.exchanges {
        // The default exchange has every queue bound to it.
        if exchange.is_empty() {
            continue;
        }
        let exists = broker.has_exchange(exchange).await?;
        if !exists && declared_as.is_none() {
            let what = format!("exchange {exchange:?} does not exist");
            let fix = "Create it, or remove `declare = false` from its route.";
            findings.fail(CHECK, Fault::setup(what, fix));
            continue;
        }
        let bindings = settings.queues.iter().flat_map(|queue| &queue.bindings);
        let configured = bindings
            .filter(|binding| binding.exchange == *exchange)
            .count();
        let count = if configured == 0 && exists {
            count_bindings(exchange)
        } else {
            Ok(configured)
        };
        judge_bindings(exchange, count, findings);
    }
    broker.close().await;
    Ok(())
}

fn judge_bindings(exchange: &str, count: Result<usize, String>, findings: &mut Findings) {
    let fix = format!(
        "Start its consumers first, or add: [[queue]] name = \"...\", \
        bindings = [{{ exchange = {exchange:?}, routing_key = \"#\" }}]"
    );
    match count {
        Ok(1..) => findings.ok(CHECK, format!("{exchange:?} has a binding")),
        Ok(0) => {
            let message =
                format!("nothing is bound to {exchange:?}, so its events would be unroutable");
            findings.warn(CHECK, message, fix);
        }
        Err(why) => {
            let message = format!(
                "no [[queue]] is bound to {exchange:?}, and other bindings can't be seen: {why}"
            );
            let fix = format!(
                "Set `management_url` under [rabbitmq], or look with `rabbitmqctl list_bindings`. \
                If nothing is bound: {fix}"
            );
            findings.warn(CHECK, message, fix);
        }
    }
}
