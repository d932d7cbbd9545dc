//! What a running relay shows of itself.

mod advice;
mod broker_monitor;
pub(crate) mod logs;
mod monitor;
pub(crate) mod one_look;
pub(crate) mod problems;
mod prometheus;
mod queues;
mod seen;
pub(crate) mod traces;
mod waiting_metrics;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use metrics_exporter_prometheus::PrometheusHandle;
use postrider_postgres::Target;
use postrider_relay::{State, StatusBoard};
use serde_json::json;

use self::{advice::Commands, monitor::Monitor, problems::Diagnosis, queues::Role, seen::ApiState};
use crate::config::Config;

/// What a reload replaces.
#[derive(Clone)]
struct Configured {
    config: Arc<Config>,
    monitor: Arc<Monitor>,
}

pub(crate) struct Telemetry {
    configured: Mutex<Configured>,
    database: String,
    board: StatusBoard,
    prometheus: PrometheusHandle,
}

impl Telemetry {
    pub(crate) fn start(config: Arc<Config>, postgres: Target, board: StatusBoard) -> Arc<Self> {
        let prometheus = prometheus::install();
        let upkeep = prometheus.clone();
        // Histogram samples pile up until this folds them into buckets, whether or not anyone scrapes.
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_millis(500)).await;
                upkeep.run_upkeep();
            }
        });
        let database = postgres.database().to_owned();
        Arc::new(Self {
            configured: Mutex::new(Configured {
                monitor: Monitor::start(&config, postgres),
                config,
            }),
            database,
            board,
            prometheus,
        })
    }

    pub(crate) fn reload(&self, config: Arc<Config>, postgres: Target) {
        let mut configured = self.configured();
        configured.monitor = configured.monitor.restart(&config, postgres);
        configured.config = config;
    }

    fn configured(&self) -> MutexGuard<'_, Configured> {
        self.configured
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn state(&self) -> State {
        self.board.read().state
    }

    pub(crate) fn metrics(&self) -> String {
        let Configured { config, monitor } = self.configured().clone();
        let seen = monitor.read();
        let status = self.board.read();
        let lasting = prometheus::render(&self.prometheus, &status, &seen);
        let of_config = prometheus::render_config(&config, &self.database);
        lasting + &of_config + &waiting_metrics::render(&config, &status, &seen)
    }

    pub(crate) fn status(&self) -> serde_json::Value {
        let Configured { config, monitor } = &self.configured().clone();
        let status = self.board.read();
        let seen = monitor.read();
        let in_state = status.since.and_then(|since| since.elapsed().ok());
        let routes = config.router.routes().map(|(route, target)| {
            let (kind, name) = match target {
                postrider_routing::Target::Exchange(name, _)
                | postrider_routing::Target::Templated(name) => ("exchange", name),
                postrider_routing::Target::Stream {
                    name,
                    partitions: None,
                    ..
                } => ("stream", name),
                postrider_routing::Target::Stream { name, .. } => ("super_stream", name),
            };
            let broker = config.delivery.label_of(route);
            json!({ "name": route.name, "broker": broker, "kind": kind, "target": name })
        });
        let queues = seen.queues().map(|queue| {
            let mut described = json!(queue);
            described["dead_letter_queue"] = json!(queue.role == Role::DeadLetter);
            described["fill"] = json!(queue.fill());
            described
        });
        let commands = Commands::of(config);
        let diagnosis = Diagnosis {
            status: &status,
            seen: &seen,
            max_spool_bytes: config.limits.max_spool_bytes,
            commands: &commands,
        };
        let letter_groups = seen
            .server
            .iter()
            .flat_map(|server| &server.dead_letter_groups);
        let advice = letter_groups.map(|group| commands.advise(group));
        let brokers = seen.brokers.iter().map(|broker| {
            let management = broker.management.name();
            json!({ "name": broker.label, "up": status.is_up(broker.id), "management": management })
        });
        json!({
            "state": status.state.name(),
            "reason": status.reason.as_ref().map(|fault| &fault.what),
            "fix": status.reason.as_ref().and_then(|fault| fault.fix.as_ref()),
            "problems": diagnosis.problems(),
            "state_seconds": in_state.map(|elapsed| elapsed.as_secs()),
            "version": env!("CARGO_PKG_VERSION"),
            "config_hash": config.hash,
            "database": self.database,
            "slot": config.slot,
            "tables": config.outboxes.iter().map(|outbox| &outbox.table).collect::<Vec<_>>(),
            "published": status.published,
            "oldest_unsettled_seconds": status.oldest_unsettled_seconds(),
            "window": {
                "messages": status.window_messages,
                "limit": config.limits.window_events,
                "bytes": status.window_bytes,
                "unconfirmed": status.unconfirmed,
                "waiting_on_keys": status.waiting_on_keys,
            },
            "server": seen.server,
            "dead_letter_advice": advice.collect::<Vec<_>>(),
            "spool_limit_bytes": config.limits.max_spool_bytes,
            "management": ApiState::worst(&seen.brokers),
            "brokers": brokers.collect::<Vec<_>>(),
            "routes": routes.collect::<Vec<_>>(),
            "queues": queues.collect::<Vec<_>>(),
        })
    }
}
