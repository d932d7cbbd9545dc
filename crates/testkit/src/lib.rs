//! Private servers on loopback, a fault proxy, the relay as a process, and a delivery auditor.
//!
//! Everything started here ends when its owner is dropped or its process dies, however that happens.

mod audit;
mod collector;
mod consumer;
pub mod inbox;
mod pgbouncer;
mod postgres;
mod process;
mod prometheus;
mod proxy;
mod rabbitmq;
mod relay;
mod stack;
mod stream_consumer;
mod wait;
mod writers;

pub use anyhow::Result;
pub use audit::{Audit, Expected};
pub use collector::collector;
pub use consumer::{Amqp, Received};
pub use nix::sys::signal::Signal;
pub use pgbouncer::{OptionsDropper, PgBouncer};
pub use postgres::{Postgres, Sql};
pub use postrider_install::{self as install, FirstRelease};
pub use process::{Daemon, Scratch, free_port};
pub use prometheus::Prometheus;
pub use proxy::Proxy;
pub use rabbitmq::RabbitMq;
pub use relay::{Finished, Relay, http_get};
pub use stack::{LOSE_SLOT, OUTBOX, QUEUE, Stack};
pub use wait::{eventually, within};
pub use writers::Writers;
