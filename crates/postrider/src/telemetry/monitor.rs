//! Measures lag and depth at the servers, on connections of its own. So the figures stay true on a
//! standby, and while the relay itself is stalled.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use postrider_admin::Measurements;
use postrider_event::Result;
use postrider_postgres::{Target, within};
use tokio::task::JoinSet;

use super::{
    broker_monitor::{BrokerMonitor, RETRY, pause_after},
    seen::Seen,
};
use crate::config::Config;

#[derive(Default)]
struct Measured {
    /// All but the brokers, which have monitors of their own.
    seen: Seen,
    brokers: Vec<Arc<BrokerMonitor>>,
    tasks: JoinSet<()>,
}

impl Measured {
    fn set_server(&mut self, measured: Result<Measurements>) {
        self.seen.server_fault = measured.as_ref().err().cloned();
        self.seen.server = measured.ok();
    }
}

pub(super) struct Monitor(Mutex<Measured>);

impl Monitor {
    pub(super) fn start(config: &Arc<Config>, postgres: Target) -> Arc<Self> {
        let monitor = Arc::new(Self(Mutex::default()));
        let mut tasks = JoinSet::new();
        tasks.spawn_local(
            monitor
                .clone()
                .follow_database(postgres, config.slot.clone()),
        );
        for settings in config.delivery.in_use() {
            let broker = BrokerMonitor::start(settings, &config.router, &mut tasks);
            monitor.write().brokers.push(broker);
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
            self.write().set_server(Err(fault));
            tokio::time::sleep(RETRY).await;
        }
    }

    fn write(&self) -> MutexGuard<'_, Measured> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn read(&self) -> Seen {
        let measured = self.write();
        Seen {
            brokers: measured
                .brokers
                .iter()
                .map(|broker| broker.read())
                .collect(),
            ..measured.seen.clone()
        }
    }

    async fn watch_database(&self, postgres: &Target, slot: &str) -> Result<Infallible> {
        let connection = postgres.connect().await?;
        loop {
            let started = Instant::now();
            let measure = connection.atomically(Measurements::take(&connection, slot));
            let measurements = within(Duration::from_secs(15), "measuring", measure).await?;
            self.write().set_server(Ok(measurements));
            tokio::select! {
                () = tokio::time::sleep(pause_after(started)) => {}
                fault = connection.ended() => return Err(fault),
            }
        }
    }
}
