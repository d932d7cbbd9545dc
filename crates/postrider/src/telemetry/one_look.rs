//! The status page's problems, for a command that looks once.

use std::time::Duration;

use postrider_admin::Measurements;
use postrider_delivery::Broker;
use postrider_event::Result;
use postrider_management::Management;
use postrider_relay::Status;

use super::{
    advice::Commands,
    monitor::{ApiState, Seen},
    problems::{Diagnosis, Problem},
    queues::{self, WatchedQueue},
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
    let mut seen = Seen {
        server,
        queues: queues::watched(config, None),
        ..Seen::default()
    };
    if config.require_broker().is_ok() {
        ask_api(config, &mut seen).await;
        // A queue that can't be measured has no figures, as on the page.
        let _ = tokio::time::timeout(AMQP_DEADLINE, ask_amqp(config, &mut seen.queues)).await;
    }
    let diagnosis = Diagnosis {
        status,
        seen: &seen,
        max_spool_bytes: config.limits.max_spool_bytes,
        commands: &Commands::of(config),
    };
    diagnosis.problems()
}

async fn ask_api(config: &Config, seen: &mut Seen) {
    // Loading the config has refused a URL that is not valid.
    let Ok(Some(management)) = Management::of(&config.delivery) else {
        return;
    };
    match management.measure().await {
        Ok(topology) => {
            seen.queues = queues::watched(config, Some(&topology));
            seen.management = ApiState::Up;
        }
        Err(fault) => seen.management = ApiState::Failing(fault),
    }
    management.disconnect().await;
}

async fn ask_amqp(config: &Config, queues: &mut [WatchedQueue]) -> Result<()> {
    if !queues.iter().any(|queue| queue.wants_amqp) {
        return Ok(());
    }
    let broker = Broker::connect(&config.delivery.nodes).await?;
    for queue in queues.iter_mut().filter(|queue| queue.wants_amqp) {
        if let Ok(Some(depth)) = broker.queue_depth(&queue.name).await {
            queue.add_amqp_depth(depth);
        }
    }
    broker.close().await;
    Ok(())
}
