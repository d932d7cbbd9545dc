//! Everything that speaks RabbitMQ's stream protocol.

pub(crate) mod client;
mod encode;
mod layout;
mod publisher;
pub(crate) mod sink;
