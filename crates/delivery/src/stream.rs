//! Everything that speaks RabbitMQ's stream protocol.
//!
//! The official client goes on after a failed batch, and never fails what is pending when the
//! connection is lost. So only its protocol crate is used, for every frame but Publish.

pub(crate) mod client;
mod codec;
mod connection;
mod encode;
mod layout;
mod partition;
mod publish_frames;
mod publisher;
mod requests;
pub(crate) mod sink;
mod trials;
