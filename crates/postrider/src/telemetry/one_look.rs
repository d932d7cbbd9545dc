//! The status page's problems, for a command that looks once.

use std::time::Duration;

use futures_util::future::join_all;
use postrider_admin::Measurements;
use postrider_delivery::{Broker, Settings};
use postrider_event::Result;
use postrider_management::Management;
use postrider_relay::Status;
use postrider_routing::Router;

use super::{
    advice::Commands,
    problems::{Diagnosis, Problem},
    queues::{self, WatchedQueue},
    seen::{ApiState, Seen, SeenBroker},
};
use crate::config::Config;

/// A broker that is down or silent must not keep the rest of the answer waiting for long.
const AMQP_DEADLINE: Duration = Duration::from_secs(3);

/// What the page of a relay with this status and config lists, the most urgent first.
pub(crate) async fn problems(
    config: &Config,
    status: &Status,
    server: Option<Measurements>,
) -> Vec<Problem> {
    let looks = config
        .delivery
        .in_use()
        .map(|settings| look_at(settings, config));
    let seen = Seen {
        server,
        server_fault: None,
        brokers: join_all(looks).await,
    };
    let diagnosis = Diagnosis {
        status,
        seen: &seen,
        max_spool_bytes: config.limits.max_spool_bytes,
        commands: &Commands::of(config),
    };
    diagnosis.problems()
}

async fn look_at(settings: &Settings, config: &Config) -> SeenBroker {
    let mut seen = SeenBroker::as_configured(settings, &config.router);
    // A command may have been given no URL for the default broker.
    if !settings.nodes.is_empty() {
        ask_api(settings, &config.router, &mut seen).await;
        // A queue that can't be measured has no figures, as on the page.
        let _ = tokio::time::timeout(AMQP_DEADLINE, ask_amqp(settings, &mut seen.queues)).await;
    }
    seen
}

async fn ask_api(settings: &Settings, router: &Router, seen: &mut SeenBroker) {
    // Loading the config has refused a URL that is not valid.
    let Ok(Some(management)) = Management::of(settings) else {
        return;
    };
    match management.measure().await {
        Ok(topology) => {
            seen.queues = queues::watched(settings, router, Some(&topology));
            seen.management = ApiState::Up;
        }
        Err(fault) => seen.management = ApiState::Failing(settings.blame(fault)),
    }
    management.disconnect().await;
}

async fn ask_amqp(settings: &Settings, queues: &mut [WatchedQueue]) -> Result<()> {
    if !queues.iter().any(|queue| queue.wants_amqp) {
        return Ok(());
    }
    let broker = Broker::connect(&settings.nodes).await?;
    for queue in queues.iter_mut().filter(|queue| queue.wants_amqp) {
        if let Ok(Some(depth)) = broker.queue_depth(&queue.name).await {
            queue.add_amqp_depth(depth);
        }
    }
    broker.close().await;
    Ok(())
}
