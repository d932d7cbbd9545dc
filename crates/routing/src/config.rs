//! What users write about routes.

use std::collections::BTreeMap;

use postrider_event::{BrokerName, Ordering, Unroutable};
use serde::{Deserialize, Serialize};

/// A `[[route]]`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs, reason = "see docs/configuration.md")]
pub struct RouteConfig {
    pub name: Option<String>,
    pub when: Option<String>,
    #[serde(default, rename = "continue")]
    pub continues: bool,
    /// The default is left out of the routing hash, which thus stays as it is without further brokers.
    #[serde(default, skip_serializing_if = "BrokerName::is_default")]
    pub broker: BrokerName,
    pub exchange: Option<String>,
    pub exchange_type: Option<ExchangeType>,
    pub declare: Option<bool>,
    pub stream: Option<String>,
    pub super_stream: Option<String>,
    pub partitions: Option<u16>,
    pub routing_key: Option<String>,
    #[serde(default)]
    pub properties: PropertiesConfig,
    #[serde(default)]
    pub headers: BTreeMap<String, HeaderConfig>,
    pub format: Option<Format>,
    pub body: Option<String>,
    pub unroutable: Option<Unroutable>,
    pub ordering: Option<Ordering>,
    /// It changes no message, so it is left out of the hash that names stream producers.
    #[serde(default, skip_serializing)]
    pub independent: bool,
}

/// A route's `properties`. There is no `user_id`: the broker closes the channel over a wrong one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs, reason = "the names are AMQP's")]
pub struct PropertiesConfig {
    pub message_id: Option<String>,
    pub app_id: Option<String>,
    pub content_type: Option<String>,
    pub content_encoding: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub correlation_id: Option<String>,
    pub reply_to: Option<String>,
    pub expiration: Option<HeaderConfig>,
    pub priority: Option<HeaderConfig>,
}

/// A header's value in the config.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "a template, an integer or a boolean")]
pub enum HeaderConfig {
    /// A template.
    Text(String),
    /// A fixed integer.
    Integer(i64),
    /// A fixed boolean.
    Boolean(bool),
}

/// A body's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// The payload as stored.
    Payload,
    /// A CloudEvent in structured JSON.
    CloudEvents,
}

/// The type that an absent exchange is declared with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the names are AMQP's")]
pub enum ExchangeType {
    #[default]
    Topic,
    Direct,
    Fanout,
    Headers,
}

impl ExchangeType {
    /// AMQP's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Topic => "topic",
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Headers => "headers",
        }
    }
}

/// What a route publishes to, as far as the config alone says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// An exchange with a fixed name, and the type to declare it with if it is absent.
    Exchange(String, Option<ExchangeType>),
    /// An exchange whose name this template makes from each event.
    Templated(String),
    /// A stream.
    Stream {
        /// Its name.
        name: String,
        /// For a super stream, how many partitions to create it with.
        partitions: Option<u16>,
        /// Whether to create it if it is absent.
        declare: bool,
    },
}
