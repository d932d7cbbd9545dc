//! Measures lag and depth at the servers, on connections of its own. So the figures stay true on a
//! standby, and while the relay itself is stalled.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use postrider_admin::Measurements;
use postrider_delivery::{Broker, QueueDepth, Settings};
use postrider_event::Result;
use postrider_postgres::{Target, within};

use crate::config::Config;

const INTERVAL: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(1);

/// The latest measurements. What can't be measured now is absent, never stale or zero.
#[derive(Clone, Default)]
pub(super) struct Seen {
    pub server: Option<Measurements>,
    pub queues: Vec<WatchedQueue>,
}

/// A `[[queue]]`, or its dead-letter queue.
#[derive(Clone)]
pub(super) struct WatchedQueue {
    pub name: String,
    pub holds_dead_letters: bool,
    pub depth: Option<QueueDepth>,
}

pub(super) struct Monitor(Mutex<Seen>);

impl Monitor {
    pub(super) fn start(config: &Config, postgres: Target) -> Arc<Self> {
        let mut seen = Seen::default();
        for queue in &config.delivery.queues {
            seen.queues.push(WatchedQueue {
                name: queue.name.clone(),
                holds_dead_letters: false,
                depth: None,
            });
            if let Some(name) = queue.dead_letter_queue() {
                seen.queues.push(WatchedQueue {
                    name,
                    holds_dead_letters: true,
                    depth: None,
                });
            }
        }
        let monitor = Arc::new(Self(Mutex::new(seen)));
        tokio::task::spawn_local(
            monitor
                .clone()
                .follow_database(postgres, config.slot.clone()),
        );
        if !config.delivery.queues.is_empty() {
            tokio::task::spawn_local(monitor.clone().follow_queues(config.delivery.clone()));
        }
        monitor
    }

    /// Failures are not logged, since the relay itself reports a server that it can't reach.
    async fn follow_database(self: Arc<Self>, postgres: Target, slot: String) {
        // The pause lets the relay make its own first connection before this one.
        tokio::time::sleep(RETRY / 4).await;
        loop {
            let _ = self.watch_database(&postgres, &slot).await;
            self.write().server = None;
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn follow_queues(self: Arc<Self>, settings: Arc<Settings>) {
        loop {
            tokio::time::sleep(RETRY).await;
            let _ = self.watch_queues(&settings).await;
            for queue in &mut self.write().queues {
                queue.depth = None;
            }
        }
    }

    fn write(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn read(&self) -> Seen {
        self.write().clone()
    }

    async fn watch_database(&self, postgres: &Target, slot: &str) -> Result<()> {
        let connection = postgres.connect().await?;
        loop {
            let started = Instant::now();
            let measure = connection.atomically(Measurements::take(&connection, slot));
            self.write().server =
                Some(within(Duration::from_secs(15), "measuring", measure).await?);
            // Counting a million dead letters takes a while, and must stay a small load.
            let pause = (started.elapsed() * 30).clamp(INTERVAL, INTERVAL * 15);
            tokio::select! {
                () = tokio::time::sleep(pause) => {}
                fault = connection.ended() => return Err(fault),
            }
        }
    }

    async fn watch_queues(&self, settings: &Settings) -> Result<()> {
        let broker = Broker::connect(&settings.nodes).await?;
        loop {
            let mut queues = self.read().queues;
            for queue in &mut queues {
                queue.depth = broker.queue_depth(&queue.name).await?;
            }
            // While another queue takes the same messages, nothing else shows that one was deleted.
            if queues
                .iter()
                .any(|queue| queue.depth.is_none() && !queue.holds_dead_letters)
            {
                broker.declare(settings).await?;
            }
            // The broker logs an error for each look at a queue that does not exist.
            let all_exist = queues.iter().all(|queue| queue.depth.is_some());
            let any_exists = queues.iter().any(|queue| queue.depth.is_some());
            self.write().queues = queues;
            tokio::time::sleep(if all_exist || !any_exists {
                INTERVAL
            } else {
                INTERVAL * 5
            })
            .await;
        }
    }
}
