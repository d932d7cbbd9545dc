//! What the config says about RabbitMQ.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::node::Node;

/// The brokers, and what is expected to exist on them.
#[derive(Clone, Default)]
pub struct Settings {
    /// The AMQP listeners of the cluster's nodes.
    pub nodes: Vec<Node>,
    /// Whether any route or queue needs AMQP.
    pub uses_amqp: bool,
    /// The exchanges with fixed names, each with the type to declare it with if it is absent.
    pub exchanges: BTreeMap<String, Option<&'static str>>,
    /// Whether some route makes its exchange's name from each event.
    pub has_templated_exchange: bool,
    /// The management API. It may hold a password.
    pub management_url: Option<String>,
    /// The queues to declare and watch.
    pub queues: Vec<QueueConfig>,
    /// The stream listeners of the cluster's nodes.
    pub stream_nodes: Vec<Node>,
    /// The stream routes, in the order that messages number them.
    pub streams: Vec<StreamRoute>,
    /// The largest frame to send on a stream connection.
    pub stream_frame_max: u32,
}

/// Where one stream route publishes.
#[derive(Clone, Debug)]
pub struct StreamRoute {
    /// The stream or super stream.
    pub name: String,
    /// For a super stream, how many partitions to create it with.
    pub partitions: Option<u16>,
    /// Whether to create it if it is absent.
    pub declare: bool,
}

/// A `[[queue]]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs, reason = "see docs/configuration.md")]
pub struct QueueConfig {
    pub name: String,
    #[serde(default, rename = "type")]
    pub kind: QueueType,
    #[serde(default)]
    pub arguments: BTreeMap<String, serde_json::Value>,
    #[serde(default)]
    pub bindings: Vec<Binding>,
}

impl QueueConfig {
    /// The queue that gets what this one's consumers reject, unless it has other arrangements.
    pub fn dead_letter_queue(&self) -> Option<String> {
        let own = self.kind != QueueType::Stream
            && !self.arguments.contains_key("x-dead-letter-exchange");
        own.then(|| format!("{}.dlq", self.name))
    }
}

/// The type that an absent queue is declared with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the names are RabbitMQ's")]
pub enum QueueType {
    #[default]
    Quorum,
    Classic,
    Stream,
}

/// One of a queue's `bindings`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs, reason = "the names are AMQP's")]
pub struct Binding {
    pub exchange: String,
    #[serde(default)]
    pub routing_key: String,
    #[serde(default)]
    pub arguments: BTreeMap<String, serde_json::Value>,
}
