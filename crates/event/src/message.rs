//! What is handed to the broker.

use bytes::Bytes;

use crate::Text;

/// AMQP's limit, in bytes, on names, routing keys and text properties.
pub const SHORT_TEXT_MAX: usize = 255;

/// The header that carries an event's key. Super streams partition by it.
pub const KEY_HEADER: &str = "event-key";

/// The header that carries W3C trace context.
pub const TRACEPARENT_HEADER: &str = "traceparent";

/// Where a message goes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    /// An AMQP exchange.
    Exchange(Text),
    /// The stream or super stream of the broker's stream route with this number, counted from 0.
    Stream(usize),
}

/// The value of a message header.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
pub enum HeaderValue {
    /// A string.
    Text(Text),
    /// A signed integer.
    Integer(i64),
    /// A boolean.
    Boolean(bool),
}

/// AMQP's basic properties, less those that the relay fixes.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the names are AMQP's")]
pub struct Properties {
    pub message_id: Text,
    pub app_id: Text,
    pub content_type: Text,
    pub content_encoding: Option<Text>,
    pub kind: Option<Text>,
    pub correlation_id: Option<Text>,
    pub reply_to: Option<Text>,
    /// In milliseconds.
    pub expiration: Option<u64>,
    pub priority: Option<u8>,
    /// In seconds since 1970.
    pub timestamp: u64,
}

/// What is published. It is always persistent and mandatory.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// Where it goes.
    pub destination: Destination,
    /// Its routing key.
    pub routing_key: Text,
    /// Its properties.
    pub properties: Properties,
    /// Its headers, each name once.
    pub headers: Vec<(Text, HeaderValue)>,
    /// Its body.
    pub body: Bytes,
}

impl Message {
    /// The text of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|(key, value)| match value {
            HeaderValue::Text(text) if key == name => Some(&**text),
            _ => None,
        })
    }

    /// Adds a header or replaces its value.
    pub fn set_header(&mut self, name: Text, value: HeaderValue) {
        match self.headers.iter_mut().find(|(key, _)| *key == name) {
            Some(header) => header.1 = value,
            None => self.headers.push((name, value)),
        }
    }

    /// The bytes of all header names and text values.
    pub fn header_bytes(&self) -> usize {
        let value_bytes = |value: &HeaderValue| match value {
            HeaderValue::Text(text) => text.len(),
            HeaderValue::Integer(_) | HeaderValue::Boolean(_) => 0,
        };
        self.headers
            .iter()
            .map(|(name, value)| name.len() + value_bytes(value))
            .sum()
    }
}
