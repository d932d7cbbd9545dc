//! The relay: a core that makes every decision without sockets or a clock, and a thin driver that
//! moves batches between it and the servers.

mod acknowledger;
mod backfill;
mod config;
mod core;
mod dispatcher;
mod instruments;
mod intake;
mod jobs;
mod retention;
mod spans;
mod status;
mod supervisor;
mod survey;
mod term;

pub use backfill::{Backfilled, backfill};
pub use config::RelayConfig;
pub use dispatcher::Dispatcher;
pub use instruments::LATENCY_BUCKETS;
pub use status::{Drain, State, Status, StatusBoard};
pub use supervisor::{Mode, run};

pub use crate::core::{Confirmed, Core, Limits};
