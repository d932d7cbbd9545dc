//! What the config says about RabbitMQ.

use std::collections::BTreeMap;

use postrider_event::{BrokerName, Fault, Sink};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{names::Names, node::Node};

/// One broker, and what is expected to exist on it.
#[derive(Clone, Default)]
pub struct Settings {
    /// What the config calls it.
    pub name: BrokerName,
    /// Whether the config has other brokers too.
    pub is_one_of_several: bool,
    /// The AMQP listeners of the cluster's nodes.
    pub nodes: Vec<Node>,
    /// Whether any route or queue needs AMQP.
    pub uses_amqp: bool,
    /// The exchanges with fixed names, each with the type to declare it with if it is absent.
    pub exchanges: BTreeMap<String, Option<&'static str>>,
    /// For each route that makes its exchange's name from the event, the names that it can make.
    pub templated_exchanges: Vec<Names>,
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

impl Settings {
    /// Its name, wherever there are other brokers to tell it from.
    pub fn label(&self) -> Option<&str> {
        self.is_one_of_several.then(|| self.name.as_str())
    }

    /// Makes a text say which broker it is about.
    pub fn labelled(&self, text: &str) -> String {
        match self.label() {
            Some(name) => format!("broker {name:?}: {text}"),
            None => text.into(),
        }
    }

    /// Makes a fault say which broker it is about.
    pub fn blame(&self, fault: Fault) -> Fault {
        Fault {
            what: self.labelled(&fault.what),
            ..fault
        }
    }

    /// Where the config file has its settings.
    pub fn section(&self) -> String {
        if self.name.is_default() {
            "[rabbitmq]".into()
        } else {
            format!("the [[broker]] {:?}", self.name.as_str())
        }
    }

    /// The sinks that its routes and queues need.
    pub fn sinks(&self) -> impl Iterator<Item = Sink> + use<> {
        let broker = self.name.id();
        let amqp = self.uses_amqp.then_some(Sink::amqp(broker));
        let stream = (!self.streams.is_empty()).then_some(Sink::stream(broker));
        amqp.into_iter().chain(stream)
    }

    /// Every exchange that must exist, with its type. One that only a binding names is a topic one.
    pub(crate) fn required_exchanges(&self) -> BTreeMap<String, Option<&'static str>> {
        let mut exchanges = self.exchanges.clone();
        for binding in self.queues.iter().flat_map(|queue| &queue.bindings) {
            let name = binding.exchange.clone();
            exchanges.entry(name).or_insert(Some("topic"));
        }
        exchanges
    }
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

impl StreamRoute {
    /// The stream, or the super stream's partitions, as the relay names them.
    pub(crate) fn streams_to_create(&self) -> Vec<String> {
        let name = &self.name;
        match self.partitions {
            Some(count) => (0..count).map(|n| format!("{name}-{n}")).collect(),
            None => vec![name.clone()],
        }
    }
}

/// A `[[queue]]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs, reason = "see docs/configuration.md")]
pub struct QueueConfig {
    pub name: String,
    #[serde(default, skip_serializing_if = "BrokerName::is_default")]
    pub broker: BrokerName,
    #[serde(default, rename = "type")]
    pub kind: QueueType,
    #[serde(default)]
    pub arguments: BTreeMap<String, Value>,
    #[serde(default)]
    pub bindings: Vec<Binding>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declare: Option<bool>,
}

impl QueueConfig {
    /// Whether the relay creates it if it is absent.
    pub fn is_declared(&self) -> bool {
        self.declare.unwrap_or(true)
    }

    /// For a queue that does not exist, and that the relay may not create.
    pub fn absence(&self) -> Fault {
        Fault::setup(
            format!("queue {:?} does not exist", self.name),
            "Start the consumer that creates it, or remove `declare = false` from its [[queue]].",
        )
    }

    /// The arguments that the relay creates it with.
    pub fn declared_arguments(&self) -> BTreeMap<String, Value> {
        let mut arguments = BTreeMap::from([("x-queue-type".into(), json!(self.kind))]);
        if self.kind != QueueType::Stream {
            // A full queue pushes back on the relay, instead of dropping its oldest message.
            arguments.insert("x-overflow".into(), json!("reject-publish"));
        }
        if let Some(dead_letter_queue) = self.dead_letter_queue() {
            arguments.insert("x-dead-letter-exchange".into(), json!(""));
            arguments.insert("x-dead-letter-routing-key".into(), json!(dead_letter_queue));
            if self.kind == QueueType::Quorum {
                arguments.insert("x-dead-letter-strategy".into(), json!("at-least-once"));
            }
        }
        arguments.extend(self.arguments.clone());
        arguments
    }

    /// The exchange that what its consumers reject goes through.
    pub(crate) fn dead_letter_exchange(&self) -> Option<&str> {
        let given = self.arguments.get("x-dead-letter-exchange");
        let own = self.dead_letter_queue().map(|_| "");
        given.and_then(Value::as_str).or(own)
    }

    /// The queue that gets what this one's consumers reject, unless it has other arrangements.
    pub fn dead_letter_queue(&self) -> Option<String> {
        let own = self.is_declared()
            && self.kind != QueueType::Stream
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
    pub arguments: BTreeMap<String, Value>,
}
