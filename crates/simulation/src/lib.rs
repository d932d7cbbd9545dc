//! Runs the real engine, and the AMQP sink's real resender, against a model Postgres and RabbitMQ.
//!
//! A *schedule* is a series of small steps and faults that a seed chooses, followed by a calm in which
//! everything must drain. The promises of docs/guarantees.md are checked at each step, and a broken one
//! panics with its number. The same seed always gives the same schedule.

mod amqp_sink;
mod audit;
mod broker;
mod label;
mod leader;
mod nack_budget;
mod operator;
mod postgres;
mod routes;
mod schedule;
mod scheduled;
mod sinks;
mod spool;
mod starvation;
mod stream_sink;
mod wal;
mod world;

pub use schedule::run_schedule;
pub use world::Tracing;
