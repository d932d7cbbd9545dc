//! A message as a handler sees it.

use lapin::{
    message::Delivery,
    types::{AMQPValue, ShortString},
};
use postrider_delivery::ROUTING_KEY_HEADER;
use postrider_event::{KEY_HEADER, TRACEPARENT_HEADER, major_version};

const VERSION_HEADER: &str = "event-version";

/// A message that a [`Consumer`](crate::Consumer) has received.
#[derive(Debug)]
pub struct Incoming(pub(super) Delivery);

fn text(text: &Option<ShortString>) -> Option<&str> {
    text.as_ref().map(ShortString::as_str)
}

/// Clients in other languages send an integer in the smallest type that holds it.
fn integer(value: &AMQPValue) -> Option<i64> {
    match *value {
        AMQPValue::ShortShortInt(number) => Some(number.into()),
        AMQPValue::ShortShortUInt(number) => Some(number.into()),
        AMQPValue::ShortInt(number) => Some(number.into()),
        AMQPValue::ShortUInt(number) => Some(number.into()),
        AMQPValue::LongInt(number) => Some(number.into()),
        AMQPValue::LongUInt(number) => Some(number.into()),
        AMQPValue::LongLongInt(number) => Some(number),
        _ => None,
    }
}

impl Incoming {
    /// The event's id.
    pub fn id(&self) -> &str {
        text(self.0.properties.message_id()).unwrap_or_default()
    }

    /// The scope in which that id is unique.
    pub fn source(&self) -> &str {
        text(self.0.properties.app_id()).unwrap_or_default()
    }

    /// The event's type.
    pub fn kind(&self) -> &str {
        text(self.0.properties.kind()).unwrap_or_default()
    }

    /// The routing key that it was first published with.
    pub fn routing_key(&self) -> &str {
        self.header(ROUTING_KEY_HEADER)
            .unwrap_or(self.0.routing_key.as_str())
    }

    /// The event's key.
    pub fn key(&self) -> Option<&str> {
        self.header(KEY_HEADER)
    }

    /// The major version of the payload's schema: 2 for `2`, `2.1` and `v2`.
    ///
    /// It is 1 for a message without a version, and 0 for a version that starts with no number.
    pub fn version(&self) -> i64 {
        major_version(&self.version_text()).unwrap_or(0)
    }

    /// The whole version, such as `2.1`. It is `1` for a message without a version.
    pub fn version_text(&self) -> String {
        match self.value(VERSION_HEADER) {
            None | Some(AMQPValue::Void) => "1".to_owned(),
            Some(AMQPValue::LongString(text)) => text.to_string(),
            Some(AMQPValue::Float(number)) => number.to_string(),
            Some(AMQPValue::Double(number)) => number.to_string(),
            Some(other) => integer(other)
                .map(|number| number.to_string())
                .unwrap_or_default(),
        }
    }

    /// How often a quorum queue has got it back from consumers. Other queues don't count.
    pub(super) fn times_returned(&self) -> i64 {
        if !self.0.redelivered {
            return 0;
        }
        self.value("x-delivery-count")
            .and_then(integer)
            .unwrap_or(0)
    }

    /// The conversation that it is part of.
    pub fn correlation_id(&self) -> Option<&str> {
        text(self.0.properties.correlation_id())
    }

    /// Its W3C trace context.
    pub fn traceparent(&self) -> Option<&str> {
        self.header(TRACEPARENT_HEADER)
    }

    fn value(&self, name: &str) -> Option<&AMQPValue> {
        self.0.properties.headers().as_ref()?.inner().get(name)
    }

    /// A text header.
    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.value(name)?.as_long_string()?.as_bytes()).ok()
    }

    /// The body.
    pub fn body(&self) -> &[u8] {
        &self.0.data
    }

    /// The body, parsed as JSON.
    pub fn json<T: serde::de::DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_slice(self.body())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_major_version_is_the_leading_number_or_else_zero() {
        for (version, major) in [
            ("3", 3),
            ("-1", -1),
            ("2.1", 2),
            (" V4-rc1", 4),
            ("beta", 0),
            ("", 0),
        ] {
            assert_eq!(major_version(version).unwrap_or(0), major, "{version}");
        }
    }
}
