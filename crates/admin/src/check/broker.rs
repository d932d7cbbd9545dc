//! The checks of RabbitMQ. None of them declares or publishes anything.

use std::sync::Arc;

use postrider_delivery::{Broker, Settings};
use postrider_event::{Fault, Result};
use postrider_management::{Management, Topology};

use super::findings::Findings;

const CHECK: &str = "exchanges";

/// Checks the login, the management API and the routes' exchanges. It fails where it can't go on
/// checking.
pub async fn rabbitmq(settings: &Settings, findings: &mut Findings) -> Result<()> {
    settings.try_login().await?;
    findings.ok("rabbitmq", "the broker accepts the login");
    if !settings.uses_amqp {
        return Ok(());
    }
    let topology = read_topology(settings, findings).await?;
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
            topology
                .as_ref()
                .map(|topology| topology.bound_queues(exchange).len())
        } else {
            Some(configured)
        };
        judge_bindings(exchange, count, findings);
    }
    broker.close().await;
    Ok(())
}

/// The relay works without the API, so a fault of it is a warning.
async fn read_topology(
    settings: &Settings,
    findings: &mut Findings,
) -> Result<Option<Arc<Topology>>> {
    let Some(management) = Management::of(settings)? else {
        return Ok(None);
    };
    let reading = management.read().await;
    management.disconnect().await;
    match &reading {
        Ok(_) => findings.ok("management", "the API belongs to this broker"),
        Err(fault) => findings.warn_of("management", fault.clone()),
    }
    Ok(reading.ok())
}

fn judge_bindings(exchange: &str, count: Option<usize>, findings: &mut Findings) {
    let fix = format!(
        "Start its consumers first, or add: [[queue]] name = \"...\", \
        bindings = [{{ exchange = {exchange:?}, routing_key = \"#\" }}]"
    );
    match count {
        Some(1..) => findings.ok(CHECK, format!("{exchange:?} has a binding")),
        Some(0) => {
            let message =
                format!("nothing is bound to {exchange:?}, so its events would be unroutable");
            findings.warn(CHECK, message, fix);
        }
        None => {
            let message = format!(
                "no [[queue]] is bound to {exchange:?}, and only the management API shows other bindings"
            );
            let fix = format!(
                "Set `management_url` under [rabbitmq], or look with `rabbitmqctl list_bindings`. \
                If nothing is bound: {fix}"
            );
            findings.warn(CHECK, message, fix);
        }
    }
}
