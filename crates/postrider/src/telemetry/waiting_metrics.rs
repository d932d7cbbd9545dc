//! The metrics of what waits: in the spool, for its time, and in the brokers' queues.
//!
//! Queues come and go, and so do the spool's routes. A recorder never forgets a series, so each
//! scrape makes these in a recorder of its own.

use std::collections::BTreeMap;

use metrics::{describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use postrider_event::Cause;
use postrider_relay::Status;
use postrider_store::spool::Summary;

use super::{
    queues::WatchedQueue,
    seen::{ApiState, Seen, SeenBroker},
};
use crate::config::Config;

const GAUGES: [(&str, &str); 12] = [
    (
        "postrider_broker_up",
        "1 if the broker takes the leader's messages, else 0. NaN on a relay that does not lead.",
    ),
    (
        "postrider_spooled_events",
        "Events that wait in the spool for a route.",
    ),
    (
        "postrider_spooled_events_by_cause",
        "Spooled events, by what they wait for.",
    ),
    (
        "postrider_spooled_bytes",
        "What the spool holds, as it counts against max_spool_bytes.",
    ),
    (
        "postrider_spool_limit_bytes",
        "The configured max_spool_bytes.",
    ),
    (
        "postrider_oldest_spooled_seconds",
        "Time since the oldest spooled event committed.",
    ),
    (
        "postrider_scheduled_events",
        "Events that wait for their deliver_at.",
    ),
    (
        "postrider_scheduled_overdue_seconds",
        "For how long the first scheduled event has been due. 0 if none is.",
    ),
    (
        "postrider_queue_messages",
        "Ready messages in a queue that is listed or bound. For a stream, those that it retains.",
    ),
    (
        "postrider_queue_consumers",
        "Consumers of a queue that is listed or bound.",
    ),
    (
        "postrider_queue_fill_ratio",
        "How much a queue has used of the limit at which it refuses messages.",
    ),
    (
        "postrider_management_up",
        "1 if the management API answers and belongs to the relay's broker, else 0.",
    ),
];

pub(super) fn render(config: &Config, status: &Status, seen: &Seen) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        for (name, help) in GAUGES {
            describe_gauge!(name, help);
        }
        set_spool_gauges(config, seen.server.as_ref().map(|server| &server.spool));
        let scheduled = seen.server.as_ref().map(|server| server.scheduled);
        gauge!("postrider_scheduled_events").set(or_nan(scheduled.map(|all| all.events)));
        let overdue = scheduled.map_or(f64::NAN, |all| all.overdue_seconds());
        gauge!("postrider_scheduled_overdue_seconds").set(overdue);
        seen.queues().for_each(set_queue_gauges);
        for broker in &seen.brokers {
            set_broker_gauges(broker, status);
        }
    });
    recorder.handle().render()
}

/// All but the limit are NaN while the database can't be measured.
fn set_spool_gauges(config: &Config, spool: Option<&Summary>) {
    let routes = config.router.routes();
    let mut by_route: BTreeMap<&str, u64> = routes.map(|(route, _)| (&*route.name, 0)).collect();
    let mut by_cause = BTreeMap::from(Cause::ALL.map(|cause| (cause.name(), 0)));
    for group in spool.iter().flat_map(|spool| &spool.groups) {
        *by_route.entry(&group.route).or_default() += group.events;
        *by_cause.entry(group.cause).or_default() += group.events;
    }
    let if_measured = |events: u64| or_nan(spool.map(|_| events));
    for (route, events) in by_route {
        gauge!("postrider_spooled_events", "route" => route.to_owned()).set(if_measured(events));
    }
    for (cause, events) in by_cause {
        gauge!("postrider_spooled_events_by_cause", "cause" => cause).set(if_measured(events));
    }
    gauge!("postrider_spooled_bytes").set(or_nan(spool.map(|spool| spool.bytes)));
    gauge!("postrider_spool_limit_bytes").set(config.limits.max_spool_bytes as f64);
    let oldest = spool.map_or(f64::NAN, Summary::oldest_age_seconds);
    gauge!("postrider_oldest_spooled_seconds").set(oldest);
}

/// Empty unless the config has several brokers.
fn broker_label(name: Option<&String>) -> Vec<(&'static str, String)> {
    Vec::from_iter(name.map(|name| ("broker", name.clone())))
}

fn set_broker_gauges(broker: &SeenBroker, status: &Status) {
    let labels = broker_label(broker.label.as_ref());
    gauge!("postrider_broker_up", &labels).set(or_nan(status.is_up(broker.id).map(u64::from)));
    let api_is_up = match broker.management {
        ApiState::NotConfigured => return,
        ApiState::NotReadYet => f64::NAN,
        ApiState::Up => 1.0,
        ApiState::Failing(_) => 0.0,
    };
    gauge!("postrider_management_up", &labels).set(api_is_up);
}

fn set_queue_gauges(queue: &WatchedQueue) {
    let mut labels = broker_label(queue.broker.as_ref());
    labels.push(("queue", queue.name.clone()));
    labels.push(("role", queue.role.name().into()));
    gauge!("postrider_queue_messages", &labels).set(or_nan(queue.messages));
    gauge!("postrider_queue_consumers", &labels).set(or_nan(queue.consumers));
    if let Some(fill) = queue.fill() {
        gauge!("postrider_queue_fill_ratio", &labels).set(fill);
    }
}

fn or_nan(value: Option<u64>) -> f64 {
    value.map_or(f64::NAN, |value| value as f64)
}
