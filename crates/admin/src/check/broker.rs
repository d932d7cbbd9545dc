//! The checks of RabbitMQ. None of them declares or publishes anything.

use std::sync::Arc;

use futures_util::future::join_all;
use postrider_delivery::{Broker, Brokers, Settings};
use postrider_event::{Fault, Result, Unroutable};
use postrider_management::{Management, Topology};
use postrider_routing::{Router, Target};

use super::findings::Findings;

const CHECK: &str = "exchanges";

/// Checks every broker that is in use, all at the same time. With several, each finding names its own.
pub async fn rabbitmq(brokers: &Brokers, router: &Router, findings: &mut Findings) {
    let checks = brokers
        .in_use()
        .map(|settings| one_broker(settings, router));
    for own in join_all(checks).await {
        findings.all.extend(own.all);
        findings.needs_a_person |= own.needs_a_person;
    }
    for settings in brokers.unused() {
        let message = settings.labelled("no route or queue names it, so it gets nothing");
        let fix = format!(
            "Add `broker = {:?}` to a [[route]], or remove it.",
            settings.name.as_str()
        );
        findings.warn("rabbitmq", message, fix);
    }
}

async fn one_broker(settings: &Settings, router: &Router) -> Findings {
    let mut findings = Findings::default();
    if let Err(fault) = settings.try_login().await {
        findings.fail("rabbitmq", fault);
        return findings;
    }
    findings.ok("rabbitmq", "the broker accepts the login");
    if let Err(fault) = after_login(settings, router, &mut findings).await {
        findings.fail("rabbitmq", fault);
    }
    for finding in &mut findings.all {
        finding.message = settings.labelled(&finding.message);
    }
    findings
}

/// Checks the permissions, the management API, and the routes' exchanges and queues. It fails where it
/// can't go on checking.
async fn after_login(settings: &Settings, router: &Router, findings: &mut Findings) -> Result<()> {
    let mut refusals = settings.stream_refusals().await?;
    if settings.uses_amqp {
        let topology = read_topology(settings, findings).await?;
        let broker = Broker::connect(&settings.nodes).await?;
        exchanges(&broker, settings, topology.as_deref(), findings).await?;
        queues(&broker, settings, findings).await?;
        if let Some(topology) = &topology {
            delaying_exchanges(settings, topology, router, findings);
            full_queues(topology, findings);
        }
        refusals.extend(broker.refusals(settings).await?);
        broker.close().await;
    }
    if refusals.is_empty() {
        findings.ok("permissions", "the broker allows what this config needs");
    }
    for refusal in refusals {
        findings.fail("permissions", refusal);
    }
    Ok(())
}

async fn exchanges(
    broker: &Broker,
    settings: &Settings,
    topology: Option<&Topology>,
    findings: &mut Findings,
) -> Result<()> {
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
            topology.map(|topology| topology.bound_queues(exchange).len())
        } else {
            Some(configured)
        };
        judge_bindings(settings, exchange, count, findings);
    }
    Ok(())
}

async fn queues(broker: &Broker, settings: &Settings, findings: &mut Findings) -> Result<()> {
    for queue in &settings.queues {
        if broker.has_queue(&queue.name).await? {
            continue;
        }
        if !queue.is_declared() {
            findings.fail("queues", queue.absence());
            continue;
        }
        let message = format!(
            "{:?} will be created, durable and with the arguments {}. A consumer that declares it \
            with others gets a 406: pass these, or set `declare = false` on the [[queue]]",
            queue.name,
            serde_json::json!(queue.declared_arguments())
        );
        findings.ok("queues", message);
    }
    Ok(())
}

fn delaying_exchanges(
    settings: &Settings,
    topology: &Topology,
    router: &Router,
    findings: &mut Findings,
) {
    for (route, target) in router.routes() {
        if let Target::Exchange(exchange, _) = target
            && route.sink.broker == settings.name.id()
            && topology.delays_messages(exchange)
            && route.unroutable != Unroutable::Drop
        {
            let message = format!(
                "{exchange:?} is an x-delayed-message exchange, which returns each message that \
                it delays. Those would become dead letters, and be delivered too"
            );
            let fix = format!("Set `unroutable = \"drop\"` on route {:?}.", route.name);
            findings.warn(CHECK, message, fix);
        }
    }
}

fn full_queues(topology: &Topology, findings: &mut Findings) {
    for queue in topology.refusing_queues() {
        let message = format!(
            "{:?} is full, with {} messages and a limit of {}",
            queue.name, queue.depth, queue.limit
        );
        findings.warn(
            "queues",
            message,
            "Start its consumers, or raise its limit.",
        );
    }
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

fn judge_bindings(
    settings: &Settings,
    exchange: &str,
    count: Option<usize>,
    findings: &mut Findings,
) {
    let broker = if settings.name.is_default() {
        String::new()
    } else {
        format!("broker = {:?}, ", settings.name.as_str())
    };
    let fix = format!(
        "Start its consumers first, or add: [[queue]] name = \"...\", {broker}\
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
                "Set `management_url` under {}, or look with `rabbitmqctl list_bindings`. \
                If nothing is bound: {fix}",
                settings.section()
            );
            findings.warn(CHECK, message, fix);
        }
    }
}
