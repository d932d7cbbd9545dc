//! Measures lag and depth at the servers, on connections of its own. So the figures stay true on a
//! standby, and while the relay itself is stalled.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use postrider_admin::Measurements;
use postrider_delivery::{Broker, QueueDepth, Settings};
use postrider_event::{Fault, FaultKind, Result};
use postrider_management::Management;
use postrider_postgres::{Target, within};
use tokio::task::JoinSet;

use super::queues::{self, WatchedQueue};
use crate::config::Config;

const INTERVAL: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(1);
/// The broker logs an error for each look at a queue that is absent or forbidden.
const PAUSE_IF_ABSENT: Duration = Duration::from_secs(10);
const PAUSE_IF_FORBIDDEN: Duration = Duration::from_secs(300);

/// The latest measurements. What can't be measured now is absent, never stale or zero.
#[derive(Clone, Default)]
pub(super) struct Seen {
    pub server: Option<Measurements>,
    /// Why the database can't be measured.
    pub server_fault: Option<Fault>,
    pub queues: Vec<WatchedQueue>,
    pub management: ApiState,
}

impl Seen {
    fn set_server(&mut self, measured: Result<Measurements>) {
        self.server_fault = measured.as_ref().err().cloned();
        self.server = measured.ok();
    }
}

/// How the management API answers.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) enum ApiState {
    #[default]
    NotConfigured,
    NotReadYet,
    Up,
    Failing(Fault),
}

/// The API and AMQP are asked apart, so that a slow API does not delay what AMQP can tell.
#[derive(Default)]
struct Measured {
    seen: Seen,
    amqp_depths: BTreeMap<String, QueueDepth>,
    tasks: JoinSet<()>,
}

pub(super) struct Monitor(Mutex<Measured>);

/// Measuring a million dead letters or thousands of queues takes a while, and must stay a small load.
fn pause_after(started: Instant) -> Duration {
    (started.elapsed() * 30).clamp(INTERVAL, INTERVAL * 15)
}

impl Monitor {
    pub(super) fn start(config: &Arc<Config>, postgres: Target) -> Arc<Self> {
        let monitor = Arc::new(Self(Mutex::default()));
        monitor.write().seen.queues = queues::watched(config, None);
        let mut tasks = JoinSet::new();
        tasks.spawn_local(
            monitor
                .clone()
                .follow_database(postgres, config.slot.clone()),
        );
        tasks.spawn_local(monitor.clone().follow_queues(config.delivery.clone()));
        // Loading the config has refused a URL that is not valid.
        if let Ok(Some(management)) = Management::of(&config.delivery) {
            monitor.write().seen.management = ApiState::NotReadYet;
            tasks.spawn_local(monitor.clone().follow_api(management, config.clone()));
        }
        monitor.write().tasks = tasks;
        monitor
    }

    /// Stops, and starts another for a new config. That shows the database's figures until it has its own.
    pub(super) fn restart(&self, config: &Arc<Config>, postgres: Target) -> Arc<Self> {
        let next = Self::start(config, postgres);
        let mut measured = self.write();
        measured.tasks.abort_all();
        next.write().seen.server.clone_from(&measured.seen.server);
        next
    }

    /// Failures are not logged, since the relay itself reports a server that it can't reach.
    async fn follow_database(self: Arc<Self>, postgres: Target, slot: String) {
        // The pause lets the relay make its own first connection before this one.
        tokio::time::sleep(RETRY / 4).await;
        loop {
            let Err(fault) = self.watch_database(&postgres, &slot).await;
            self.write().seen.set_server(Err(fault));
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn follow_queues(self: Arc<Self>, settings: Arc<Settings>) {
        loop {
            tokio::time::sleep(RETRY).await;
            if !self.queues_for_amqp().is_empty() {
                let _ = self.watch_queues(&settings).await;
                self.write().amqp_depths.clear();
            }
        }
    }

    async fn follow_api(self: Arc<Self>, management: Management, config: Arc<Config>) {
        loop {
            let started = Instant::now();
            let state = match management.measure().await {
                Ok(topology) => {
                    self.write().seen.queues = queues::watched(&config, Some(&topology));
                    ApiState::Up
                }
                Err(fault) => {
                    for queue in &mut self.write().seen.queues {
                        queue.forget_api_figures();
                    }
                    ApiState::Failing(fault)
                }
            };
            let before = std::mem::replace(&mut self.write().seen.management, state.clone());
            // A first reading includes connecting, and a failed one waiting, which are no load.
            let pause = match (&before, &state) {
                (ApiState::Up, ApiState::Up) => pause_after(started),
                _ => INTERVAL,
            };
            log_change(&before, &state);
            tokio::time::sleep(pause).await;
        }
    }

    fn write(&self) -> MutexGuard<'_, Measured> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn read(&self) -> Seen {
        let measured = self.write();
        let mut seen = measured.seen.clone();
        for queue in seen.queues.iter_mut().filter(|queue| queue.wants_amqp) {
            if let Some(depth) = measured.amqp_depths.get(&queue.name) {
                queue.add_amqp_depth(*depth);
            }
        }
        seen
    }

    async fn watch_database(&self, postgres: &Target, slot: &str) -> Result<Infallible> {
        let connection = postgres.connect().await?;
        loop {
            let started = Instant::now();
            let measure = connection.atomically(Measurements::take(&connection, slot));
            let measurements = within(Duration::from_secs(15), "measuring", measure).await?;
            self.write().seen.set_server(Ok(measurements));
            tokio::select! {
                () = tokio::time::sleep(pause_after(started)) => {}
                fault = connection.ended() => return Err(fault),
            }
        }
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
fn log_change(before: &ApiState, now: &ApiState) {
    match (before, now) {
        (ApiState::Failing(old), ApiState::Failing(new)) if old.kind == new.kind => {}
        (_, ApiState::Failing(fault)) => {
            tracing::warn!("the broker's queues can't be seen: {fault}")
        }
        (ApiState::Failing(_), _) => tracing::info!("the broker's queues can be seen again"),
        _ => {}
    }
}
