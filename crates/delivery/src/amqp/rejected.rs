//! Takes messages out of a dead-letter queue.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::{
    BasicProperties, Channel, Consumer,
    options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions},
    protocol::constants::REPLY_SUCCESS,
    types::{AMQPValue, FieldTable, ShortString},
};
use postrider_event::{
    Destination, Fault, FaultKind, HeaderValue, Message, Properties, Result, Text,
};
use serde_json::Value;

use super::{
    broker::Broker,
    faults::{call, lapin_fault},
};

/// Names the queue whose consumer gave up on a message.
pub const REJECTED_BY_HEADER: &str = "postrider-rejected-by";
/// Says why the consumer gave up.
pub const ERROR_HEADER: &str = "postrider-error";
/// A replay goes to the queue by name, so this keeps the routing key that it first had.
pub const ROUTING_KEY_HEADER: &str = "postrider-routing-key";

const DELIVERY_TIMEOUT: Duration = Duration::from_secs(3);
const BATCH_MESSAGES: u16 = 200;
const BATCH_BYTES: usize = 8 << 20;

/// A message from a dead-letter queue.
#[derive(Clone, Debug)]
pub struct Rejected {
    /// The queue that it died in, if it says.
    pub queue: Option<String>,
    /// Why it was rejected.
    pub error: String,
    /// The message, without the broker's notes on its death.
    pub message: Message,
}

/// Reads the messages that a queue held at the start. Any that are not settled go back to it.
pub struct RejectedMessages {
    queue: String,
    channel: Channel,
    consumer: Consumer,
    left: u32,
    last_tag: u64,
}

impl Rejected {
    fn new(given: &BasicProperties, body: Vec<u8>, dead_letter_queue: &str) -> Self {
        let headers = table_to_json(&given.headers().clone().unwrap_or_default());
        let last_death = &headers["x-death"][0];
        // Any publisher can set our headers, and the queue decides where a replay goes. Our
        // consumer sends only to its own queue's `.dlq`, so a header that names another is ignored.
        let rejected_by = headers[REJECTED_BY_HEADER]
            .as_str()
            .filter(|&queue| dead_letter_queue.strip_suffix(".dlq") == Some(queue));
        let error = match headers[ERROR_HEADER].as_str() {
            Some(error) if rejected_by.is_some() => error.to_owned(),
            _ => format!("the broker's reason is {}", last_death["reason"]),
        };
        let queue = rejected_by.or(last_death["queue"].as_str());
        Self {
            queue: queue.map(str::to_owned),
            error,
            message: Message {
                destination: Destination::Exchange(Text::new()),
                routing_key: Text::new(),
                properties: properties(given),
                headers: replay_headers(&headers),
                body: body.into(),
            },
        }
    }
}

fn properties(given: &BasicProperties) -> Properties {
    let text = |text: &Option<ShortString>| text.as_ref().map(|text| Text::from(text.as_str()));
    Properties {
        message_id: text(given.message_id()).unwrap_or_default(),
        app_id: text(given.app_id()).unwrap_or_default(),
        content_type: text(given.content_type()).unwrap_or_default(),
        content_encoding: text(given.content_encoding()),
        kind: text(given.kind()),
        correlation_id: text(given.correlation_id()),
        reply_to: text(given.reply_to()),
        expiration: None,
        priority: *given.priority(),
        timestamp: given.timestamp().unwrap_or_default(),
    }
}

/// The message's own headers, and the routing key that it first had.
fn replay_headers(headers: &Value) -> Vec<(Text, HeaderValue)> {
    let mut kept = Vec::new();
    for (name, value) in headers.as_object().into_iter().flatten() {
        if !describes_rejection(name) {
            kept.push((name.as_str().into(), header_value(value)));
        }
    }
    if headers.get(ROUTING_KEY_HEADER).is_none()
        && let Some(key) = headers["x-death"][0]["routing-keys"][0].as_str()
    {
        kept.push((ROUTING_KEY_HEADER.into(), HeaderValue::Text(key.into())));
    }
    kept
}

/// Whether the broker or our consumer added this header to say how the message was rejected.
fn describes_rejection(name: &str) -> bool {
    if name.starts_with("x-") {
        name.contains("death") || name.ends_with("-count")
    } else {
        name == REJECTED_BY_HEADER || name == ERROR_HEADER
    }
}

/// A value of a type that the relay can't send becomes JSON text.
fn header_value(value: &Value) -> HeaderValue {
    match value {
        Value::String(text) => HeaderValue::Text(text.as_str().into()),
        Value::Bool(boolean) => HeaderValue::Boolean(*boolean),
        other => match other.as_i64() {
            Some(integer) => HeaderValue::Integer(integer),
            None => HeaderValue::Text(other.to_string().into()),
        },
    }
}

fn table_to_json(table: &FieldTable) -> Value {
    let fields = table.inner().iter();
    fields
        .map(|(name, value)| (name.to_string(), to_json(value)))
        .collect()
}

fn to_json(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::LongString(text) => text.to_string().into(),
        AMQPValue::FieldArray(items) => items.as_slice().iter().map(to_json).collect(),
        AMQPValue::FieldTable(table) => table_to_json(table),
        // Every other type serializes as an object with one field: its name and its value.
        scalar => serde_json::json!(scalar)
            .as_object()
            .and_then(|tagged| tagged.values().next().cloned())
            .unwrap_or_default(),
    }
}

impl Broker {
    /// Starts to read a dead-letter queue.
    pub async fn rejected_messages(&self, queue: &str) -> Result<RejectedMessages> {
        let Some(depth) = self.queue_depth(queue).await? else {
            let fault = Fault::new(FaultKind::Refused, format!("there is no queue {queue:?}"));
            return Err(fault.with_fix("Name the dead-letter queue, such as billing.dlq."));
        };
        let channel = self.channel().await?;
        call(channel.basic_qos(BATCH_MESSAGES, BasicQosOptions::default())).await?;
        let options = BasicConsumeOptions::default();
        let consume = channel.basic_consume(queue.into(), "".into(), options, Default::default());
        let consumer = call(consume).await?;
        Ok(RejectedMessages {
            queue: queue.to_owned(),
            channel,
            consumer,
            left: depth.messages,
            last_tag: 0,
        })
    }
}

impl RejectedMessages {
    /// How many are yet to be read.
    pub fn left(&self) -> u32 {
        self.left
    }

    /// The next few. Empty at the end.
    pub async fn next_batch(&mut self) -> Result<Vec<Rejected>> {
        let mut batch = Vec::new();
        let mut bytes = 0;
        while self.left > 0 && batch.len() < BATCH_MESSAGES.into() && bytes < BATCH_BYTES {
            let next = tokio::time::timeout(DELIVERY_TIMEOUT, self.consumer.next());
            // Another consumer may have taken the rest.
            let Ok(Some(delivery)) = next.await else {
                break;
            };
            let delivery = delivery.map_err(|error| lapin_fault(&error))?;
            self.left -= 1;
            self.last_tag = delivery.delivery_tag;
            bytes += delivery.data.len();
            batch.push(Rejected::new(
                &delivery.properties,
                delivery.data,
                &self.queue,
            ));
        }
        Ok(batch)
    }

    /// Lets the broker forget all that was read.
    pub async fn settle(&self) -> Result<()> {
        let options = BasicAckOptions { multiple: true };
        call(self.channel.basic_ack(self.last_tag, options)).await
    }

    /// Waits until the broker has taken note.
    pub async fn close(self) -> Result<()> {
        call(self.channel.close(REPLY_SUCCESS, "done".into())).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(text: &str) -> AMQPValue {
        AMQPValue::LongString(text.into())
    }

    fn table(fields: Vec<(&str, AMQPValue)>) -> FieldTable {
        let mut table = FieldTable::default();
        for (name, value) in fields {
            table.insert(name.into(), value);
        }
        table
    }

    fn read(headers: Vec<(&str, AMQPValue)>, from: &str) -> Rejected {
        let properties = BasicProperties::default().with_headers(table(headers));
        Rejected::new(&properties, Vec::new(), from)
    }

    #[test]
    fn the_brokers_notes_give_the_queue_and_the_first_key_and_are_then_dropped() {
        let death = AMQPValue::FieldTable(table(vec![
            ("queue", text("billing")),
            ("reason", text("expired")),
            (
                "routing-keys",
                AMQPValue::FieldArray(vec![text("a.b")].into()),
            ),
        ]));
        let headers = vec![
            ("x-death", AMQPValue::FieldArray(vec![death].into())),
            ("x-delivery-count", AMQPValue::LongLongInt(3)),
            ("own", AMQPValue::ShortInt(7)),
        ];
        let rejected = read(headers, "billing.dlq");
        assert_eq!(rejected.queue.as_deref(), Some("billing"));
        assert_eq!(rejected.error, r#"the broker's reason is "expired""#);
        let expected = [
            ("own".into(), HeaderValue::Integer(7)),
            (ROUTING_KEY_HEADER.into(), HeaderValue::Text("a.b".into())),
        ];
        assert_eq!(rejected.message.headers, expected);
    }

    #[test]
    fn a_consumers_headers_count_only_in_its_own_dead_letter_queue() {
        let headers = vec![
            (REJECTED_BY_HEADER, text("billing")),
            (ERROR_HEADER, text("no such customer")),
        ];
        let own = read(headers.clone(), "billing.dlq");
        assert_eq!(own.queue.as_deref(), Some("billing"));
        assert_eq!(own.error, "no such customer");
        assert_eq!(read(headers, "shipping.dlq").queue, None);
    }
}
