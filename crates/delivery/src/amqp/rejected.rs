//! Takes messages out of a dead-letter queue.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::{
    Channel, Consumer,
    message::Delivery,
    options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions},
    types::{AMQPValue, FieldTable, ShortString},
};
use postrider_event::{Destination, Fault, HeaderValue, Message, Properties, Result, Text};

use super::{
    broker::Broker,
    faults::{call, lapin_fault},
};

/// Names the queue whose consumer gave up on a message.
pub const REJECTED_BY_HEADER: &str = "postrider-rejected-by";
/// Says why it did.
pub const ERROR_HEADER: &str = "postrider-error";
/// A replay goes to the queue by name, so this keeps the routing key that it first had.
pub const ROUTING_KEY_HEADER: &str = "postrider-routing-key";

const BATCH: u16 = 200;
const BATCH_BYTES: usize = 8 << 20;

/// A message from a dead-letter queue.
#[derive(Clone, Debug)]
pub struct Rejected {
    /// The queue that it died in, if it says.
    pub queue: Option<String>,
    /// Why.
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

fn plain(value: &AMQPValue) -> serde_json::Value {
    match value {
        AMQPValue::LongString(text) => text.to_string().into(),
        AMQPValue::FieldArray(items) => items.as_slice().iter().map(plain).collect(),
        AMQPValue::FieldTable(table) => table
            .inner()
            .iter()
            .map(|(name, value)| (name.to_string(), plain(value)))
            .collect(),
        // Each other kind serializes as its name and its one value.
        scalar => serde_json::json!(scalar)
            .as_object()
            .and_then(|tagged| tagged.values().next().cloned())
            .unwrap_or_default(),
    }
}

impl Rejected {
    fn read(delivery: Delivery, dead_letter_queue: &str) -> Self {
        let given = &delivery.properties;
        let all = plain(&AMQPValue::FieldTable(
            given.headers().clone().unwrap_or_default(),
        ));
        let (death, named) = (&all["x-death"][0], |value: &serde_json::Value| {
            value.as_str().map(str::to_owned)
        });
        let is_note = |name: &str| {
            name.starts_with("x-") && (name.contains("death") || name.ends_with("-count"))
                || [REJECTED_BY_HEADER, ERROR_HEADER].contains(&name)
        };
        let header = |(name, value): (&String, &serde_json::Value)| {
            let text =
                || HeaderValue::Text(named(value).unwrap_or_else(|| value.to_string()).into());
            (
                name.as_str().into(),
                value
                    .as_i64()
                    .map(HeaderValue::Integer)
                    .or(value.as_bool().map(HeaderValue::Boolean))
                    .unwrap_or_else(text),
            )
        };
        let mut headers: Vec<(Text, _)> = all
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| !is_note(name))
            .map(header)
            .collect();
        let first_key =
            named(&death["routing-keys"][0]).filter(|_| all.get(ROUTING_KEY_HEADER).is_none());
        headers.extend(
            first_key.map(|key| (ROUTING_KEY_HEADER.into(), HeaderValue::Text(key.into()))),
        );
        let text = |text: &Option<ShortString>| text.as_ref().map(|text| Text::from(text.as_str()));
        let properties = Properties {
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
        };
        // Any publisher can set these headers, and the queue decides where a replay goes. Our consumer
        // sends only to its own queue's `.dlq`, so a header that names another queue is not from it.
        let rejected_by = named(&all[REJECTED_BY_HEADER])
            .filter(|queue| dead_letter_queue.strip_suffix(".dlq") == Some(queue));
        let consumers_error = named(&all[ERROR_HEADER]).filter(|_| rejected_by.is_some());
        Self {
            queue: rejected_by.or(named(&death["queue"])),
            error: consumers_error
                .unwrap_or_else(|| format!("the broker's reason is {}", death["reason"])),
            message: Message {
                destination: Destination::Exchange(Text::new()),
                routing_key: Text::new(),
                properties,
                headers,
                body: delivery.data.into(),
            },
        }
    }
}

impl Broker {
    /// Starts to read a dead-letter queue.
    pub async fn rejected_messages(&self, queue: &str) -> Result<RejectedMessages> {
        let missing = || {
            Fault::transient(format!("there is no queue {queue:?}"))
                .with_fix("Name the dead-letter queue, such as billing.dlq.")
        };
        let (left, channel) = (
            self.queue_depth(queue).await?.ok_or_else(missing)?.messages,
            self.channel().await?,
        );
        let subscribe = async {
            channel.basic_qos(BATCH, BasicQosOptions::default()).await?;
            channel
                .basic_consume(
                    queue.into(),
                    "".into(),
                    BasicConsumeOptions::default(),
                    FieldTable::default(),
                )
                .await
        };
        let consumer = call(subscribe).await?;
        Ok(RejectedMessages {
            queue: queue.to_owned(),
            channel,
            consumer,
            left,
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
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while self.left > 0 && batch.len() < BATCH.into() && bytes < BATCH_BYTES {
            // Another consumer may have taken the rest.
            let Ok(Some(delivery)) =
                tokio::time::timeout(Duration::from_secs(3), self.consumer.next()).await
            else {
                break;
            };
            let delivery = delivery.map_err(|error| lapin_fault(&error))?;
            (self.left, self.last_tag, bytes) = (
                self.left - 1,
                delivery.delivery_tag,
                bytes + delivery.data.len(),
            );
            batch.push(Rejected::read(delivery, &self.queue));
        }
        Ok(batch)
    }

    /// Lets the broker forget all that was read.
    pub async fn settle(&self) -> Result<()> {
        call(
            self.channel
                .basic_ack(self.last_tag, BasicAckOptions { multiple: true }),
        )
        .await
    }

    /// Waits until the broker has taken note.
    pub async fn close(self) -> Result<()> {
        call(self.channel.close(200, "done".into())).await
    }
}
