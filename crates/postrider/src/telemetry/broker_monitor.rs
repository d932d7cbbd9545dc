//! Measures one broker's queues.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use postrider_delivery::{Broker, QueueDepth, Settings};
use postrider_event::{FaultKind, Result};
use postrider_management::Management;
use postrider_routing::Router;
use tokio::task::JoinSet;

use super::{
    queues,
    seen::{ApiState, SeenBroker},
};

const INTERVAL: Duration = Duration::from_secs(2);
pub(super) const RETRY: Duration = Duration::from_secs(1);
/// The broker logs an error for each look at a queue that is absent or forbidden.
const PAUSE_IF_ABSENT: Duration = Duration::from_secs(10);
const PAUSE_IF_FORBIDDEN: Duration = Duration::from_secs(300);

/// Measuring a million dead letters or thousands of queues takes a while, and must stay a small load.
pub(super) fn pause_after(started: Instant) -> Duration {
    (started.elapsed() * 30).clamp(INTERVAL, INTERVAL * 15)
}

/// The API and AMQP are asked apart, so that a slow API does not delay what AMQP can tell.
struct Measured {
    seen: SeenBroker,
    amqp_depths: BTreeMap<String, QueueDepth>,
}

pub(super) struct BrokerMonitor {
    settings: Arc<Settings>,
    measured: Mutex<Measured>,
}

impl BrokerMonitor {
    /// It measures for as long as `tasks` run.
    pub(super) fn start(
        settings: &Arc<Settings>,
        router: &Arc<Router>,
        tasks: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let monitor = Arc::new(Self {
            settings: settings.clone(),
            measured: Mutex::new(Measured {
                seen: SeenBroker::as_configured(settings, router),
                amqp_depths: BTreeMap::new(),
            }),
        });
        tasks.spawn_local(monitor.clone().follow_queues());
        // Loading the config has refused a URL that is not valid.
        if let Ok(Some(management)) = Management::of(settings) {
            monitor.write().seen.management = ApiState::NotReadYet;
            tasks.spawn_local(monitor.clone().follow_api(management, router.clone()));
        }
        monitor
    }

    async fn follow_queues(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RETRY).await;
            if !self.queues_for_amqp().is_empty() {
                let _ = self.watch_queues(&self.settings).await;
                self.write().amqp_depths.clear();
            }
        }
    }

    async fn follow_api(self: Arc<Self>, management: Management, router: Arc<Router>) {
        loop {
            let started = Instant::now();
            let state = match management.measure().await {
                Ok(topology) => {
                    self.write().seen.queues =
                        queues::watched(&self.settings, &router, Some(&topology));
                    ApiState::Up
                }
                Err(fault) => {
                    for queue in &mut self.write().seen.queues {
                        queue.forget_api_figures();
                    }
                    ApiState::Failing(self.settings.blame(fault))
                }
            };
            let before = std::mem::replace(&mut self.write().seen.management, state.clone());
            // A first reading includes connecting, and a failed one waiting, which are no load.
            let pause = match (&before, &state) {
                (ApiState::Up, ApiState::Up) => pause_after(started),
                _ => INTERVAL,
            };
            log_change(&before, &state, self.settings.label());
            tokio::time::sleep(pause).await;
        }
    }

    fn write(&self) -> MutexGuard<'_, Measured> {
        self.measured.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn read(&self) -> SeenBroker {
        let measured = self.write();
        let mut seen = measured.seen.clone();
        for queue in seen.queues.iter_mut().filter(|queue| queue.wants_amqp) {
            if let Some(depth) = measured.amqp_depths.get(&queue.name) {
                queue.add_amqp_depth(*depth);
            }
        }
        seen
    }

    fn queues_for_amqp(&self) -> Vec<String> {
        let measured = self.write();
        let wanted = measured.seen.queues.iter().filter(|queue| queue.wants_amqp);
        wanted.map(|queue| queue.name.clone()).collect()
    }

    /// Goes on for as long as any queue needs AMQP.
    async fn watch_queues(&self, settings: &Settings) -> Result<()> {
        let broker = Broker::connect(&settings.nodes).await?;
        let mut next_looks: BTreeMap<String, Instant> = BTreeMap::new();
        let mut must_declare = false;
        while let names @ [_, ..] = &self.queues_for_amqp()[..] {
            let started = Instant::now();
            let mut depths = BTreeMap::new();
            next_looks.retain(|_, at| *at > started);
            for name in names {
                if next_looks.contains_key(name) {
                    continue;
                }
                let pause = match broker.queue_depth(name).await {
                    Ok(Some(depth)) => {
                        depths.insert(name.clone(), depth);
                        continue;
                    }
                    Ok(None) => {
                        must_declare |= settings.queues.iter().any(|own| own.name == *name);
                        PAUSE_IF_ABSENT
                    }
                    // Its node is down, or it is another connection's own.
                    Err(fault) if fault.kind == FaultKind::Pushback => PAUSE_IF_ABSENT,
                    Err(fault) if fault.kind == FaultKind::BrokerPermission => PAUSE_IF_FORBIDDEN,
                    Err(fault) => return Err(fault),
                };
                next_looks.insert(name.clone(), started + pause);
            }
            self.write().amqp_depths = depths;
            let pause = pause_after(started);
            // While another queue takes the same messages, nothing else shows that one was deleted.
            // Declaring fails until a consumer has made any queue that the relay only binds.
            if must_declare && broker.declare(settings).await.is_ok() {
                must_declare = false;
                next_looks.clear();
            }
            tokio::time::sleep(pause).await;
        }
        broker.close().await;
        Ok(())
    }
}

/// The fault's words can differ from one attempt to the next, so only a new kind is news.
fn log_change(before: &ApiState, now: &ApiState, broker: Option<&str>) {
    match (before, now) {
        (ApiState::Failing(old), ApiState::Failing(new)) if old.kind == new.kind => {}
        (_, ApiState::Failing(fault)) => {
            tracing::warn!("the broker's queues can't be seen: {fault}")
        }
        (ApiState::Failing(_), _) => {
            tracing::info!(broker, "the broker's queues can be seen again")
        }
        _ => {}
    }
}
