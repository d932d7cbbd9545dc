//! Copies a message that the consumer has given up on to the dead-letter queue.

use std::time::Duration;

use lapin::{
    BasicProperties, Channel, Confirmation,
    options::{BasicPublishOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable, ShortString},
};
use postrider_delivery::{
    Broker, ERROR_HEADER, Node, Pauses, REJECTED_BY_HEADER, ROUTING_KEY_HEADER,
};
use postrider_event::{Fault, FaultKind};

use super::{errors::connection_lost, incoming::Incoming, settings::Settings};

const ERROR_CHARACTERS: usize = 2000;
/// An alarm can block the connection for ever, so the wait is logged this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(30);
const PERSISTENT: u8 = 2;

/// Returns once the copy is confirmed. It never fails, because giving the message back would count
/// against the queue's delivery limit, for it and for all that wait behind it.
pub(super) async fn reject(settings: &Settings, message: &Incoming, error: &str) {
    let dead_letters = format!("{}.dlq", settings.queue);
    let warn = |what: String| {
        tracing::warn!(
            event_id = message.id(),
            correlation_id = message.correlation_id(),
            "{what}"
        )
    };
    let mut pauses = Pauses::default();
    loop {
        let properties = properties_of_copy(&settings.queue, message, error);
        let copying = send_copy(&settings.nodes, &dead_letters, message.body(), properties);
        let mut copying = std::pin::pin!(copying);
        let outcome = loop {
            match tokio::time::timeout(WARNING_INTERVAL, &mut copying).await {
                Ok(outcome) => break outcome,
                Err(_) => warn(format!(
                    "RabbitMQ has yet to take a message for {dead_letters}, and its key waits"
                )),
            }
        };
        let Err(fault) = outcome else {
            break;
        };
        warn(format!(
            "can't send a message to {dead_letters}, and its key waits: {fault}"
        ));
        pauses.wait().await;
    }
    warn(format!(
        "gave up on a message, and sent it to {dead_letters}"
    ));
}

/// It opens a connection of its own, because an alarm blocks each connection that publishes, and would
/// hold up the consumer's acknowledgements.
async fn send_copy(
    nodes: &[Node],
    queue: &str,
    body: &[u8],
    properties: BasicProperties,
) -> Result<(), Fault> {
    let broker = Broker::connect(nodes).await?;
    let queue_exists = broker.has_queue(queue).await?;
    let channel = broker.channel().await?;
    if !queue_exists {
        channel
            .queue_declare(
                queue.into(),
                QueueDeclareOptions::durable(),
                FieldTable::default(),
            )
            .await
            .map_err(connection_lost)?;
    }
    let confirmation = publish(&channel, queue, body, properties)
        .await
        .map_err(connection_lost)?;
    broker.close().await;
    if confirmation != Confirmation::Ack(None) {
        return Err(Fault::new(FaultKind::Pushback, "RabbitMQ refused it"));
    }
    Ok(())
}

async fn publish(
    channel: &Channel,
    queue: &str,
    body: &[u8],
    properties: BasicProperties,
) -> lapin::Result<Confirmation> {
    channel.confirm_select(Default::default()).await?;
    let options = BasicPublishOptions {
        mandatory: true,
        immediate: false,
    };
    let confirmation = channel
        .basic_publish("".into(), queue.into(), options, body, properties)
        .await?;
    confirmation.await
}

/// The copy has no `expiration`, by which it would vanish, and no `user_id`, which only that user may set.
fn properties_of_copy(queue: &str, message: &Incoming, error: &str) -> BasicProperties {
    let given = &message.0.properties;
    let mut headers = match given.headers() {
        Some(headers) => headers.inner().clone(),
        None => Default::default(),
    };
    // The broker would also route the copy to the queues that this header names.
    headers.remove("CC");
    let error: String = error.chars().take(ERROR_CHARACTERS).collect();
    for (name, text) in [
        (REJECTED_BY_HEADER, queue),
        (ERROR_HEADER, &error),
        (ROUTING_KEY_HEADER, message.routing_key()),
    ] {
        headers.insert(name.into(), AMQPValue::LongString(text.into()));
    }
    let mut kept = BasicProperties::default()
        .with_headers(headers.into())
        .with_delivery_mode(PERSISTENT);

    type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
    let texts: [(_, Setter); 7] = [
        (given.message_id(), BasicProperties::with_message_id),
        (given.app_id(), BasicProperties::with_app_id),
        (given.kind(), BasicProperties::with_type),
        (given.correlation_id(), BasicProperties::with_correlation_id),
        (given.content_type(), BasicProperties::with_content_type),
        (
            given.content_encoding(),
            BasicProperties::with_content_encoding,
        ),
        (given.reply_to(), BasicProperties::with_reply_to),
    ];
    for (text, set) in texts {
        if let Some(text) = text {
            kept = set(kept, text.clone());
        }
    }
    if let Some(priority) = *given.priority() {
        kept = kept.with_priority(priority);
    }
    if let Some(timestamp) = *given.timestamp() {
        kept = kept.with_timestamp(timestamp);
    }
    kept
}
