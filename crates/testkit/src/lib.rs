//! Private servers on loopback, a fault proxy, the relay as a process, and a delivery auditor.
//!
//! Everything started here ends when its owner is dropped or its process dies, however that happens.

mod audit;
mod collector;
mod consumer;
pub mod install;
mod pgbouncer;
mod postgres;
mod process;
mod prometheus;
mod proxy;
mod rabbitmq;
mod relay;
mod release;
mod stack;
mod stream_consumer;

use std::time::{Duration, Instant};

pub use anyhow::Result;
pub use audit::{Audit, Expected};
pub use collector::collector;
pub use consumer::{Amqp, Received};
pub use nix::sys::signal::Signal;
pub use pgbouncer::{OptionsDropper, PgBouncer};
pub use postgres::{Postgres, Sql};
pub use process::{Daemon, Scratch, free_port};
pub use prometheus::Prometheus;
pub use proxy::Proxy;
pub use rabbitmq::RabbitMq;
pub use relay::{Finished, Relay, http_get};
pub use release::FirstRelease;
pub use stack::{OUTBOX, QUEUE, Stack, Writers};

/// Waits for a condition, for at most `seconds`.
pub async fn within(
    seconds: u64,
    what: &str,
    mut condition: impl AsyncFnMut() -> Result<bool>,
) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    loop {
        let outcome = condition().await;
        if matches!(outcome, Ok(true)) {
            return Ok(());
        }
        anyhow::ensure!(
            Instant::now() < deadline,
            "waited {seconds} s for {what}; last saw {outcome:?}"
        );
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

/// Waits for a condition on which no deadline is promised.
pub async fn eventually(what: &str, condition: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    within(90, what, condition).await
}
