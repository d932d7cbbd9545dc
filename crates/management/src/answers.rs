//! The parts of the API's answers that are used.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

/// A binding's arguments.
pub(crate) type Table = BTreeMap<String, Value>;

/// All that one reading has fetched.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Answers {
    pub exchanges: Vec<Exchange>,
    pub bindings: Vec<Binding>,
    pub queues: Vec<Queue>,
    pub policies: Vec<Policy>,
    pub operator_policies: Vec<Policy>,
}

#[derive(Deserialize)]
pub(crate) struct Exchange {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default, deserialize_with = "lenient")]
    pub arguments: Rules,
    #[serde(default, deserialize_with = "lenient")]
    pub policy: String,
}

#[derive(Deserialize)]
pub(crate) struct Binding {
    pub source: String,
    pub destination: String,
    pub destination_type: DestinationType,
    pub routing_key: String,
    #[serde(default, deserialize_with = "lenient")]
    pub arguments: Table,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DestinationType {
    Queue,
    Exchange,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Queue {
    pub name: String,
    #[serde(rename = "type", deserialize_with = "lenient")]
    pub kind: String,
    #[serde(deserialize_with = "lenient")]
    pub state: String,
    #[serde(deserialize_with = "lenient")]
    pub exclusive: bool,
    #[serde(deserialize_with = "lenient")]
    pub arguments: Rules,
    #[serde(deserialize_with = "lenient")]
    pub policy: String,
    #[serde(deserialize_with = "lenient")]
    pub members: Vec<String>,
    #[serde(deserialize_with = "lenient")]
    pub online: Vec<String>,
    #[serde(deserialize_with = "lenient")]
    pub messages_ready: Option<u64>,
    #[serde(deserialize_with = "lenient")]
    pub message_bytes_ready: Option<u64>,
    #[serde(deserialize_with = "lenient")]
    pub consumers: Option<u64>,
}

#[derive(Deserialize)]
pub(crate) struct Policy {
    pub name: String,
    pub pattern: String,
    #[serde(rename = "apply-to", default)]
    pub apply_to: String,
    #[serde(deserialize_with = "lenient")]
    pub definition: Rules,
}

/// The arguments, or a policy's keys, that bear on routing and refusing.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct Rules {
    #[serde(deserialize_with = "lenient")]
    pub alternate_exchange: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub overflow: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub max_length: Option<u64>,
    #[serde(deserialize_with = "lenient")]
    pub max_length_bytes: Option<u64>,
    #[serde(deserialize_with = "lenient")]
    pub x_overflow: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub x_max_length: Option<u64>,
    #[serde(deserialize_with = "lenient")]
    pub x_max_length_bytes: Option<u64>,
}

/// For "nothing", the API writes `null`, `""` or `[]`, whatever type the field has otherwise.
fn lenient<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned + Default,
{
    let value = Value::deserialize(deserializer)?;
    Ok(serde_json::from_value(value).unwrap_or_default())
}
